"""Bayesian regression for signals that are far weaker than their noise.

The signal is taken to be a sum of a few effects of one term each (Wang et al. 2020, "SuSiE"), and
of groups in which every term matters a little. Any of them may be absent, and none is sure to be
there, so the posterior mean is close to zero until the data say otherwise.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_EFFECTS = 8
_SWEEPS = 20
# How large an effect may be, as its deviation over the noise's, and how likely each size is.
_SIZES = np.array([0.02, 0.04, 0.08, 0.16, 0.5, 2.0])
_SIZE_PRIOR = np.array([0.2, 0.3, 0.3, 0.1, 0.05, 0.05])
# The chance that a single effect is there, and that a group's is.
_SINGLE, _GROUP = 0.2, 0.2


def posterior_mean(
    gram: Floats, moments: Floats, rows: float, prior: Floats, groups: Sequence[Sequence[int]]
) -> Floats:
    """The coefficients, by coordinate ascent on one effect at a time.

    Args:
        gram: `X.T @ X`, over `rows` rows whose noise has variance 1.
        moments: `X.T @ y`.
        rows: How many rows there were.
        prior: Each term's chance of being behind a single effect.
        groups: The terms of each group.
    """
    norms = gram.diagonal().clip(1e-12)
    spread = 1 + rows * _SIZES[:, None] ** 2  # a statistic's variance, if its effect has that size
    with np.errstate(divide="ignore"):
        odds = np.log(_SINGLE / (1 - _SINGLE) * _SIZE_PRIOR[:, None] * prior / np.sqrt(spread))
    bases = [np.linalg.eigh(gram[np.ix_(group, group)]) for group in groups]
    effects = np.zeros((_EFFECTS + len(groups), len(moments)))
    left = moments.copy()  # what no effect explains yet
    for _ in range(_SWEEPS):
        moved = 0.0
        for number, effect in enumerate(effects):
            own = left + gram @ effect
            new = np.zeros_like(effect)
            if number < _EFFECTS:
                kept = 1 - 1 / spread
                chances = _chances(odds + 0.5 * kept * own**2 / norms)
                new = (chances * kept).sum(0) * own / norms
            else:
                group = groups[number - _EFFECTS]
                new[group] = _ridge(*bases[number - _EFFECTS], own[group], rows)
            left = own - gram @ new
            moved += (new - effect) ** 2 @ norms
            effect[:] = new
        if moved < 1e-3:
            break
    return effects.sum(0)


def _ridge(values: Floats, vectors: Floats, moments: Floats, rows: float) -> Floats:
    """Ridge regression on a group, averaged over its sizes and over its being absent."""
    values, turned = values.clip(0), vectors.T @ moments
    variances = _SIZES[:, None] ** 2 * rows / max(values.sum(), 1e-12)
    gains = variances / (1 + variances * values)
    evidence = 0.5 * (gains * turned**2 - np.log1p(variances * values)).sum(1)
    chances = _chances(evidence + np.log(_GROUP / (1 - _GROUP) * _SIZE_PRIOR))
    return vectors @ (chances @ gains * turned)


def _chances(log_odds: Floats) -> Floats:
    """Of each alternative, given its log odds against there being no effect."""
    peak = max(log_odds.max(), 0.0)
    odds = np.exp(log_odds - peak)
    return odds / (odds.sum() + np.exp(-peak))
