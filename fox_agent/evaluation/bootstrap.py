"""Block-bootstrap confidence intervals that resample both the bars and the seeds."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
from arch.bootstrap import StationaryBootstrap, optimal_block_length
from scipy import stats

from fox_agent.evaluation.metrics import is_ruined, moments, ratios

# On fewer bars, the intervals fall short of their nominal coverage.
MIN_BARS = 60

_REPLICATES = 2_000
# Longer series are first summed over chunks of consecutive bars. That bounds the time taken, and
# preserves more of the serial dependence.
_MAX_CHUNKS = 2_000


class Interval(NamedTuple):
    estimate: float
    low: float
    high: float


def mean_interval(differences: np.ndarray, confidence: float, overlap: float = 1.0) -> Interval:
    """An interval for the mean of ``differences`` (seeds, bars).

    Each may be of a window, which shares its data with ``overlap`` consecutive ones.
    """
    starts = _chunk_starts(differences.shape[1])
    sums = np.add.reduceat(differences, starts, axis=1)
    counts = np.broadcast_to(np.diff(starts, append=differences.shape[1]), sums.shape)
    resamples = _Resamples(np.stack([counts, sums], -1), differences, overlap)
    means = resamples.sums[..., 1] / resamples.sums[..., 0]
    return resamples.interval(float(differences.mean()), means, confidence)


def metric_intervals(
    log_returns: np.ndarray, per_year: float, confidence: float, risk_free: np.ndarray | float = 0.0
) -> dict[str, list[float]]:
    """Intervals for the total return, Sharpe and Sortino of log returns (seeds, bars).

    The two ratios are left out below `MIN_BARS` and after ruin. After ruin, the return's interval
    is its range over seeds.
    """
    if is_ruined(log_returns):
        returns = np.expm1(log_returns.sum(axis=1))
        return {"return": [float(returns.min()), float(returns.max())]}
    log_returns = log_returns - risk_free
    chunks = moments(log_returns, _chunk_starts(log_returns.shape[1]))
    resamples = _Resamples(chunks, log_returns)
    observed, drawn = ratios(chunks.sum(axis=1), per_year), ratios(resamples.sums, per_year)

    def bounds(name: str) -> np.ndarray:
        return np.array(
            resamples.interval(float(observed[name].mean()), drawn[name], confidence)[1:]
        )

    with np.errstate(over="ignore"):
        intervals = {
            "return": np.expm1(
                (bounds("growth") + np.mean(risk_free)) * log_returns.shape[1]
            ).tolist()
        }
    if log_returns.shape[1] >= MIN_BARS:
        # A ratio is NaN in a resample that gains with no risk, as one with few trades may.
        spans = {name: bounds(name) for name in ("sharpe", "sortino")}
        intervals |= {
            name: span.tolist() for name, span in spans.items() if np.isfinite(span).all()
        }
    return intervals


class _Resamples:
    """Bootstrap replicates of ``chunks`` (seeds, chunks, k).

    ``chunks[..., 1]`` must be the chunk sums of ``series`` (seeds, bars). All seeds traded the same
    bars, so a replicate gives them the same blocks (Politis and Romano's stationary bootstrap): ten
    seeds are not ten times the history.

    Attributes:
        sums: Each replicate's sums over time, (replicates, seeds, k).
    """

    def __init__(self, chunks: np.ndarray, series: np.ndarray, overlap: float = 1.0) -> None:
        seeds, size, _ = chunks.shape
        block = max(
            _block_length(chunks[..., 1].mean(axis=0)), 2 * (overlap - 1) * size / series.shape[1]
        )
        self.sums = np.tensordot(_counts(size, round(block), _REPLICATES), chunks, axes=(1, 1))
        drawn = np.random.default_rng(1).multinomial(seeds, np.full(seeds, 1 / seeds), _REPLICATES)
        self._weights = drawn / seeds
        self._blocks = max(size / block, 2.0)
        # The stationary bootstrap's variance is as noisy as that of half as many blocks.
        self._dof = min(self._blocks / 2, _variance_dof(series.mean(axis=0), round(overlap)))

    def interval(self, estimate: float, drawn: np.ndarray, confidence: float) -> Interval:
        """The interval around ``estimate``, from the statistic's values (replicates, seeds).

        It is the union of the percentile interval, which follows skew, and Student's t interval on
        the bootstrap standard error. The first alone is too narrow on few bars, and for an agent
        that made a few trades and happened to win them all.
        """
        means, tail = (drawn * self._weights).sum(axis=1), (1 - confidence) / 2
        standard_error = means.std() * np.sqrt(self._blocks / (self._blocks - 1))
        margin = stats.t.isf(tail, self._dof) * standard_error
        low, high = np.quantile(means, [tail, 1 - tail])
        return Interval(
            estimate, float(min(low, estimate - margin)), float(max(high, estimate + margin))
        )


def _chunk_starts(bars: int) -> np.ndarray:
    size = min(bars, _MAX_CHUNKS)
    return np.arange(size) * bars // size


@functools.lru_cache(maxsize=2)
def _counts(size: int, block: int, replicates: int) -> np.ndarray:
    """How often each replicate draws each chunk."""
    bootstrap = StationaryBootstrap(block, np.arange(size), seed=np.random.default_rng(0))
    resamples = (bootstrap.update_indices() for _ in range(replicates))
    return np.array([np.bincount(each, minlength=size) for each in resamples], float)


def _variance_dof(series: np.ndarray, overlap: int) -> float:
    """Satterthwaite's degrees of freedom: few when a few bars hold most of the variance."""
    if overlap > 1:
        series = series[: len(series) // overlap * overlap].reshape(-1, overlap).mean(axis=1)
    squares = (series - series.mean()) ** 2
    spread = squares.var()
    return float(2 * len(series) * squares.mean() ** 2 / spread) if spread > 0 else np.inf


def _block_length(series: np.ndarray) -> float:
    """Twice Politis and White's optimal block length, and at least the cube root of the length.

    Theirs minimises the mean squared error of the variance, which leaves intervals too narrow, and
    it misses a drift that is small beside the noise.
    """
    floor = len(series) ** (1 / 3)
    if len(series) < 20 or np.ptp(series) == 0:
        return floor
    with np.errstate(all="ignore"):
        estimate = optimal_block_length(series)["stationary"].iloc[0]
    return float(np.fmax(2 * estimate, floor))
