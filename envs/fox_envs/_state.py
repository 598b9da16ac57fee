"""An env's state as plain Python values, for checkpoints."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fox_envs._errors import InvalidInputError
from fox_envs._simulation import Simulation

VERSION = 3


def pack(simulation: Simulation, generators: Sequence[np.random.Generator]) -> dict[str, Any]:
    return {
        "version": VERSION,
        "identity": simulation.identity(),
        "generators": [generator.bit_generator.state for generator in generators],
        "simulation": simulation.state(),
    }


def unpack(simulation: Simulation, state: dict[str, Any]) -> list[np.random.Generator]:
    """Restore `simulation` and return the rows' generators, or raise and change nothing."""
    try:
        if state["version"] > VERSION:
            raise InvalidInputError(
                f"this env state has format version {state['version']}, and only {VERSION} is "
                "known here: upgrade fox-agent"
            )
        if state["identity"] != simulation.identity():
            raise InvalidInputError(
                f"this state was saved by another env ({state['identity']}) than this one "
                f"({simulation.identity()}): use the same bars, settings and num_envs"
            )
        generators = [np.random.default_rng(0) for _ in range(simulation.rows)]
        for generator, saved in zip(generators, state["generators"], strict=True):
            generator.bit_generator.state = saved
        simulation.restore(state["simulation"])
    except (KeyError, TypeError) as error:
        raise InvalidInputError(
            f"this is not what an env's state_dict() returns ({error!r})"
        ) from error
    return generators
