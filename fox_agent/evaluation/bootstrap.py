"""Intervals that count both kinds of luck: which bars came, and which seeds were run."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from arch.bootstrap import StationaryBootstrap, optimal_block_length
from scipy import stats

from fox_agent.evaluation.metrics import moments, ratios

_REPLICATES = 2_000
# Longer series are first summed over runs of consecutive bars, which bounds the time taken and
# keeps more of their dependence, not less.
_MAX_CHUNKS = 2_000


@dataclass(frozen=True)
class Interval:
    estimate: float
    low: float
    high: float


def mean_interval(differences: np.ndarray, confidence: float) -> Interval:
    """An interval for the mean of ``differences`` (seeds, bars).

    It spans both the percentile interval, which follows skew, and Student's interval on the
    bootstrap's standard error. Alone, the first is too narrow for an agent that made a few
    trades and happened to win them all.
    """
    sums, weights, block = _resample(np.stack([np.ones_like(differences), differences], -1))
    means = (sums[..., 1] / sums[..., 0] * weights).sum(axis=1)
    estimate = float(differences.mean())
    tail = (1 - confidence) / 2
    blocks = max(min(differences.shape[1], _MAX_CHUNKS) / block, 2.0)
    error = means.std() * np.sqrt(blocks / (blocks - 1))
    # The stationary bootstrap's variance is as noisy as a sample variance of half as many blocks.
    freedom = min(blocks / 2, _freedom_of_variance(differences.mean(axis=0)))
    margin = stats.t.isf(tail, freedom) * error
    low, high = np.quantile(means, [tail, 1 - tail])
    return Interval(
        estimate, float(min(low, estimate - margin)), float(max(high, estimate + margin))
    )


def figure_intervals(
    logs: np.ndarray, per_year: float, confidence: float
) -> dict[str, list[float]]:
    """Intervals for the return and ratios of log returns (seeds, bars).

    The return's is as cautious as the verdict's, and the ratios' are percentile intervals.
    """
    growth = mean_interval(logs, confidence)
    sums, weights, _ = _resample(moments(logs))
    figures = ratios(sums, per_year)
    tails = [(1 - confidence) / 2, (1 + confidence) / 2]

    def bounds(name: str) -> np.ndarray:
        return np.quantile((figures[name] * weights).sum(axis=1), tails)

    with np.errstate(over="ignore"):
        return {
            "return": np.expm1(np.array([growth.low, growth.high]) * logs.shape[1]).tolist(),
            "sharpe": bounds("sharpe").tolist(),
            "sortino": bounds("sortino").tolist(),
        }


def _resample(terms: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Resample ``terms`` (seeds, bars, k), whose term 1 sets the block length.

    All seeds traded the same bars, so a replicate gives them the same blocks (Politis and
    Romano's stationary bootstrap): ten seeds are not ten times the history.

    Returns:
        Sums over time (replicates, seeds, k), each seed's weight in each replicate
        (replicates, seeds), and the mean block length in chunks.
    """
    seeds, bars, _ = terms.shape
    size = min(bars, _MAX_CHUNKS)
    chunks = np.add.reduceat(terms, np.arange(size) * bars // size, axis=1)
    block = _block_length(chunks[..., 1].mean(axis=0))
    generator = np.random.default_rng(0)
    bootstrap = StationaryBootstrap(round(block), np.arange(size), seed=generator)
    counts = np.stack(
        [np.bincount(bootstrap.update_indices(), minlength=size) for _ in range(_REPLICATES)]
    )
    weights = generator.multinomial(seeds, np.full(seeds, 1 / seeds), _REPLICATES) / seeds
    return np.tensordot(counts.astype(float), chunks, axes=(1, 1)), weights, block


def _freedom_of_variance(series: np.ndarray) -> float:
    """Satterthwaite's degrees of freedom: few when a few bars hold most of the variance."""
    squares = (series - series.mean()) ** 2
    spread = squares.var()
    return float(2 * len(series) * squares.mean() ** 2 / spread) if spread > 0 else np.inf


def _block_length(series: np.ndarray) -> float:
    """Twice Politis and White's estimate, and at least the cube root of the length.

    Theirs minimises the error of the variance, which leaves intervals too narrow, and it misses
    a drift that is small beside the noise.
    """
    floor = len(series) ** (1 / 3)
    if len(series) < 20 or np.ptp(series) == 0:
        return floor
    with np.errstate(all="ignore"):
        estimate = optimal_block_length(series)["stationary"].iloc[0]
    return float(np.fmax(2 * estimate, floor))
