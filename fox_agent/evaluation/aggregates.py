"""Statistics of scores over seeds and envs, after Agarwal and others (2021).

An agent's scores are an array of (envs, seeds). Seeds are resampled or permuted within each env.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import stats

BETTER, WORSE, UNDECIDED = "better", "worse", "not distinguishable"
_RESAMPLES, _PERMUTATIONS, _BATCH = 4_000, 20_000, 500
# If a quarter of seeds fail, five seeds miss them all 24% of the time, and ten 6%. No interval can
# cover what it has not seen. Several envs make up for fewer seeds in each.
MIN_SEEDS, MIN_SEEDS_ON_MANY_ENVS, MANY_ENVS = 10, 5, 5
MAX_SEEDS = 1_000
_POWER = 0.8


def normalised(scores: np.ndarray, bounds: Any) -> np.ndarray:
    """Map ``bounds``, which is (..., 2), to 0 and 1. If they are equal, that score is 0."""
    low, high = np.moveaxis(np.asarray(bounds, float), -1, 0)
    return (scores - low) / np.where(high > low, high - low, 1)


def iqm(scores: np.ndarray) -> np.ndarray:
    """The interquartile mean: (..., envs, seeds) -> (...)."""
    return stats.trim_mean(scores.reshape(*scores.shape[:-2], -1), 0.25, axis=-1)


def iqm_interval(scores: np.ndarray, confidence: float) -> tuple[np.ndarray, np.ndarray]:
    """The interval of `iqm`, which is NaN where there are too few seeds."""
    return _interval([scores], iqm, confidence)


def improvement(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The probability that a run of ``first`` beats one of ``second``, on a random env.

    A tie counts half. Both are (..., envs, seeds).
    """
    return _from_ranks(stats.rankdata(np.concatenate([first, second], -1), axis=-1))


def compare_pairs(scores: Mapping[str, np.ndarray], confidence: float) -> list[dict[str, Any]]:
    """A verdict on each agent against each earlier one. All hold together with ``confidence``.

    It needs Holm's correction of a permutation test of `improvement`, which is exact for any
    distribution of the scores, and an IQM that does not point the other way.
    """
    pairs = [(later, earlier) for earlier, later in itertools.combinations(scores, 2)]
    alpha = (1 - confidence) / max(len(pairs), 1)
    p_values = np.array([_p_value(scores[a], scores[b], alpha) for a, b in pairs])
    order, adjusted = np.argsort(p_values), np.empty(len(pairs))
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(pairs), 0, -1))
    rows, (envs, seeds) = [], next(iter(scores.values())).shape
    for (agent, other), p_value in zip(pairs, adjusted.clip(max=1).tolist(), strict=True):
        both = scores[agent], scores[other]
        probability = float(improvement(*both))
        low, high = map(float, _interval(both, improvement, confidence))
        if low == high:  # Every resample agrees, which says nothing of the uncertainty.
            low = high = math.nan
        agrees = (probability - 0.5) * (iqm(both[0]) - iqm(both[1])) >= 0
        is_decided = p_value <= 1 - confidence and agrees
        rows.append(
            {
                "agent": agent,
                "other": other,
                "verdict": (BETTER if probability > 0.5 else WORSE) if is_decided else UNDECIDED,
                "probability": probability,
                "low": low,
                "high": high,
                "p_value": p_value,
                "seeds_needed": None
                if is_decided
                else _seeds_needed(probability, envs, seeds, alpha),
            }
        )
    return rows


def _from_ranks(ranks: np.ndarray) -> np.ndarray:
    seeds = ranks.shape[-1] // 2
    return ((ranks[..., :seeds].mean(-1) - (seeds + 1) / 2) / seeds).mean(-1)


def _p_value(first: np.ndarray, second: np.ndarray, alpha: float) -> float:
    """Two-sided, from enough permutations to resolve ``alpha``. SciPy's test has no strata."""
    ranks = stats.rankdata(np.concatenate([first, second], -1), axis=-1)
    observed, random = abs(_from_ranks(ranks) - 0.5) - 1e-12, np.random.default_rng(0)
    batches = math.ceil(max(_PERMUTATIONS, 20 / alpha) / _BATCH)
    tiled, extreme = np.tile(ranks, (_BATCH, 1, 1)), 0
    for done in range(1, batches + 1):
        extreme += (abs(_from_ranks(random.permuted(tiled, axis=-1)) - 0.5) >= observed).sum()
        if extreme >= 2 * _BATCH:  # The p-value is known to 3% already.
            return float(extreme / (done * _BATCH))
    return float((extreme + 1) / (batches * _BATCH + 1))


def _interval(
    agents: Sequence[np.ndarray], statistic: Callable[..., np.ndarray], confidence: float
) -> tuple[np.ndarray, np.ndarray]:
    """A stratified percentile bootstrap, expanded for small samples (Hesterberg 2015)."""
    *shape, envs, seeds = agents[0].shape
    if seeds < (MIN_SEEDS_ON_MANY_ENVS if envs >= MANY_ENVS else MIN_SEEDS):
        return np.full(shape, np.nan), np.full(shape, np.nan)

    def of_strata(*strata: np.ndarray, axis: int) -> np.ndarray:
        return statistic(*np.split(np.stack(strata, -2), len(agents), -2))

    reach = math.sqrt(seeds / (seeds - 1)) * stats.t.ppf((1 + confidence) / 2, seeds - 1)
    low, high = stats.bootstrap(
        [scores[..., env, :] for scores in agents for env in range(envs)],
        of_strata,
        n_resamples=_RESAMPLES,
        batch=_BATCH,
        axis=-1,
        confidence_level=min(2 * stats.norm.cdf(reach) - 1, 1 - 1e-9),
        method="percentile",
        rng=np.random.default_rng(0),
    ).confidence_interval
    return low, high


def _seeds_needed(probability: float, envs: int, seeds: int, alpha: float) -> int | None:
    """The seeds at which a real effect of this size is found four times in five (Noether 1987).

    A few runs overstate an effect, so it is first shrunk by two tied runs. None beyond `MAX_SEEDS`.
    """
    effect = abs(probability - 0.5) * envs * seeds / (envs * seeds + 2)
    reach = stats.norm.isf(alpha / 2) + stats.norm.ppf(_POWER)
    needed = max(math.ceil(reach**2 / (6 * envs * max(effect, 1e-9) ** 2)), seeds + 1)
    return needed if needed <= MAX_SEEDS else None
