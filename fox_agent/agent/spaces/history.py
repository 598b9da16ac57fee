"""Stacks of the latest observations, oldest first. An episode's first is repeated."""

import numpy as np
from numpy.typing import NDArray

from fox_agent.agent.spaces.layout import Fields
from fox_agent.agent.spaces.masks import MASK


def begun(fields: Fields, length: int) -> Fields:
    return {
        name: part if name == MASK else np.repeat(part[:, None], length, 1)
        for name, part in fields.items()
    }


def pushed(stacks: Fields, fields: Fields, is_first: NDArray[np.bool_] | None = None) -> Fields:
    """The stacks with `fields` as their latest, or begun from it where it `is_first`."""
    result = dict(fields)
    for name in fields.keys() - {MASK}:
        latest = fields[name][:, None]
        result[name] = np.concatenate([stacks[name][:, 1:], latest], 1)
        if is_first is not None:
            result[name][is_first] = latest[is_first]
    return result
