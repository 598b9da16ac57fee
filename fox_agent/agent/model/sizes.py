"""How large a network is, worked out and limited before any of it is allocated."""

import itertools
from typing import NamedTuple

from fox_agent.agent.settings import C51Settings
from fox_agent.errors import InvalidInputError

_MOST_WEIGHTS = 250_000_000
_MOST_ACTIVATIONS = 1_000_000_000
_MOST_ATOM_PAIRS = 50_000_000


class Size(NamedTuple):
    """The weights after the encoder, and the values that one observation passes through."""

    weights: int
    activations: int


def checked_size(
    settings: C51Settings, features: int, shape: tuple[int, int, int], copies: int = 1
) -> Size:
    """`shape` is the last layer's: (branches, rows, outputs). An ensemble has several `copies`."""
    branches, rows, outputs = shape
    widths = [*settings.hidden_sizes, branches * rows * outputs]
    weights = sum(a * b for a, b in itertools.pairwise([features, *widths]))
    size = Size(copies * weights, copies * sum(widths))
    network = (
        f"{features:,} inputs, hidden_sizes={list(settings.hidden_sizes)} and {widths[-1]:,} "
        "outputs (actions times num_atoms)"
    )
    if size.weights > _MOST_WEIGHTS:
        raise InvalidInputError(
            f"A network of {network} has {size.weights:,} weights, and the limit is "
            f"{_MOST_WEIGHTS:,}. Lower hidden_sizes or num_atoms, or use smaller spaces."
        )
    for name in ("batch_size", "num_envs"):
        if (count := getattr(settings, name) or 1) * size.activations > _MOST_ACTIVATIONS:
            raise InvalidInputError(
                f"{name}={count:,} on a network of {network} makes {count * size.activations:,} "
                f"activations, and the limit is {_MOST_ACTIVATIONS:,}. Lower one of these."
            )
    if branches * outputs**2 > _MOST_ATOM_PAIRS:  # moving atoms compares each old with each new
        raise InvalidInputError(
            f"{branches:,} action branches times the square of num_atoms ({outputs:,}) is "
            f"{branches * outputs**2:,}, and the limit is {_MOST_ATOM_PAIRS:,}. Lower num_atoms."
        )
    return size
