"""The terms that a regression may use, and how likely each is to matter before any data."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fox_agent.agent.model.terms import Factors

# An input with at most this many values, such as the half-hour of the day, has a factor for each.
_MOST_LEVELS, _MOST_LEVELS_IN_ALL = 48, 512
_STEPS = (0.1, 0.3, 0.5, 0.7, 0.9)
_TAILS = (0.025, 0.1)
# The prior's share for: an input, another function of one input, an input times any such
# function, and a sign times one. Within each kind it is shared equally.
_SHARES = (0.4, 0.2, 0.3, 0.1)

_Row = tuple[int, float, float, float, float, float]


class Candidates(NamedTuple):
    """Any of the first `len(prior)` factors times any factor. Factor 0 is the constant 1.

    Attributes:
        prior: (left factors, factors) chance that a term is the one behind an effect.
        groups: Factors that may all matter a little: the inputs, and each discrete one's levels.
    """

    factors: Factors
    prior: Tensor
    groups: list[list[int]]


def candidates_for(inputs: Tensor) -> Candidates:
    """For standardised inputs, (rows, inputs). Thresholds are at their quantiles."""
    columns = {j: x for j, x in enumerate(np.sort(inputs.numpy().T)) if x[0] < x[-1]}
    table: list[_Row] = [(0, 0.0, 0.0, 0.0, 1.0, 1.0)]
    table += [(j, 1.0, 0.0, 0.0, 0.0, 0.0) for j in columns]
    linear = slice(1, len(table))
    table += [(j, 0.0, _cut(x, 0.5), math.inf, 1.0, -1.0) for j, x in columns.items()]
    signs = slice(linear.stop, len(table))
    groups = [[0], list(range(linear.start, linear.stop))]
    for j, x in columns.items():
        levels = np.unique(x)
        if 2 < len(levels) <= _MOST_LEVELS and sum(map(len, groups[2:])) < _MOST_LEVELS_IN_ALL:
            edges = [-math.inf, *(levels[1:] + levels[:-1]) / 2, math.inf]
            groups.append(list(range(len(table), len(table) + len(levels))))
            table += [(j, 0.0, edges[n], edges[n + 1], 1.0, 0.0) for n in range(len(levels))]
        table += _steps(j, x)

    prior = torch.zeros(signs.stop, len(table))
    kinds = (
        prior[:1, linear],
        prior[:1, linear.stop :],
        prior[linear, 1:],
        prior[signs, signs.start :],
    )
    for kind, share in zip(kinds, _SHARES, strict=True):
        kind.fill_(share / max(kind.numel(), 1))
    prior[1:, : signs.stop] = prior[1:, : signs.stop].triu(1) * 2  # a pair comes once
    column, *rest = zip(*table, strict=True)
    factors = Factors(torch.tensor(column), *(torch.tensor(each).float() for each in rest))
    return Candidates(factors, prior, [group for group in groups if group])


def _steps(column: int, values: np.ndarray) -> list[_Row]:
    """Being above or below a threshold, which of the two, and being in either tail."""
    rows: list[_Row] = []
    for cut in {_cut(values, share) for share in _STEPS}:
        rows += [(column, 0.0, cut, math.inf, *sides) for sides in ((1.0, 0.0), (0.0, 1.0))]
        if cut != _cut(values, 0.5):
            rows.append((column, 0.0, cut, math.inf, 1.0, -1.0))
    tails = {(_cut(values, share), _cut(values, 1 - share)) for share in _TAILS}
    return rows + [(column, 0.0, low, high, 0.0, 1.0) for low, high in tails if low < high]


def _cut(values: np.ndarray, share: float) -> float:
    """A threshold near a quantile of sorted values, and too far from any for rounding to cross."""
    at = values[int(share * (len(values) - 1))]
    above = values.searchsorted(at, "left" if at == values[-1] else "right")
    return float(values[above - 1] + values[above]) / 2
