"""Calibration of the predicted return distributions: of their means, and of their lower tail."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import signal, stats

from fox_agent.evaluation.accounts import backtest_series
from fox_agent.evaluation.bootstrap import MIN_BARS, mean_interval
from fox_agent.evaluation.decisions import BATCH, Segment, span
from fox_agent.evaluation.market import Market
from fox_envs import Ledger

TAIL = 0.05
_BINS, _GRID, _MIN_EPISODES = 10, 60, 10
_LEVELS = (0.5, 0.8, 0.9)
# Predictions that vary by less than this share of the outcomes' spread are constant.
_CONSTANT = 1e-5

# A distribution costs several times as much as an action, and this many bars are enough.
BARS_SCORED = 20_000
# A bar is not scored if more than this share of its discount weight lies beyond the test.
_MAX_TRUNCATION = 0.01
_RUINED = -0.99  # keeps the log finite where leverage would lose everything
_KEYS = ("equity", "position", "trade_return", "log_return", "closed_return")


def quantile_of(atoms: np.ndarray, probabilities: np.ndarray, level: float = TAIL) -> np.ndarray:
    """The ``level`` quantile of categorical distributions: (..., atoms) -> (...).

    Each atom's mass is spread evenly, halfway to each of its neighbours.
    """
    edges = _edges(np.broadcast_to(atoms, probabilities.shape))
    below = probabilities.cumsum(axis=-1)
    at = (below >= level).argmax(axis=-1)[..., None]
    low, high, mass, cumulative = (
        np.take_along_axis(values, place, axis=-1)[..., 0]
        for values, place in ((edges, at), (edges, at + 1), (probabilities, at), (below, at))
    )
    return high - (high - low) * (cumulative - level) / mass


def _edges(atoms: np.ndarray) -> np.ndarray:
    middles = (atoms[..., 1:] + atoms[..., :-1]) / 2
    return np.concatenate([atoms[..., :1], middles, atoms[..., -1:]], axis=-1)


def _cdf(edges: np.ndarray, probabilities: np.ndarray, values: Any) -> np.ndarray:
    """The inverse of `quantile_of`: (rows, atoms) distributions, at one value or one for each."""
    shares = (np.reshape(values, (-1, 1)) - edges[:, :-1]) / np.diff(edges).clip(1e-300)
    return (shares.clip(0, 1) * probabilities).sum(-1)


def calibrate_returns(
    parts: Sequence[Any], confidence: float = 0.95, *, intervals: bool = True
) -> dict[str, Any] | None:
    """How well whole distributions were predicted, given the `predicted_returns` of some agents.

    It has the coverage of central intervals, a histogram of the probability integral transform, and
    the predicted and realised CDF over all steps. None if no step could be scored.
    """
    firsts = np.cumsum([0, *(part.episode.max(initial=0) + 1 for part in parts)])
    episodes = np.concatenate(
        [part.episode + first for part, first in zip(parts, firsts, strict=False)]
    )
    if not len(episodes):
        return None
    rows = np.random.default_rng(0).permutation(len(episodes))[:BARS_SCORED]
    _, atoms, probabilities, realised = (
        np.concatenate(each)[rows] for each in zip(*parts, strict=True)
    )
    edges, episodes = _edges(atoms), np.unique(episodes[rows], return_inverse=True)[1]
    transformed, counts = _cdf(edges, probabilities, realised), np.bincount(episodes)
    coverage = []
    for level in _LEVELS:
        inside = np.bincount(episodes, np.abs(transformed - 0.5) <= level / 2)
        low = high = None
        if intervals and len(counts) >= _MIN_EPISODES:  # An episode's steps share their future.
            low, high = map(
                float,
                stats.bootstrap(
                    (inside, counts),
                    lambda inside, counts, axis: inside.sum(axis) / counts.sum(axis),
                    paired=True,
                    n_resamples=2_000,
                    batch=100,
                    confidence_level=confidence,
                    method="percentile",
                    rng=np.random.default_rng(0),
                ).confidence_interval,
            )
        coverage.append(
            {"level": level, "covered": inside.sum() / len(rows), "low": low, "high": high}
        )
    ends = [quantile_of(atoms, probabilities, level) for level in (0.01, 0.99)]
    first, last = np.quantile(np.concatenate([*ends, realised]), [0.002, 0.998])
    grid = np.linspace(first, last, _GRID)
    return {
        "episodes": len(counts),
        "steps": len(rows),
        "confidence": confidence,
        "coverage": coverage,
        "histogram": (np.histogram(transformed.clip(0, 1), _BINS, (0, 1))[0] / len(rows)).tolist(),
        "returns": grid.tolist(),
        "predicted": [float(_cdf(edges, probabilities, value).mean()) for value in grid],
        "realised": (realised <= grid[:, None]).mean(1).tolist(),
    }


def calibrate(
    means: np.ndarray,
    quantiles: np.ndarray,
    realised: np.ndarray,
    *,
    horizon: str,
    confidence: float = 0.95,
) -> dict[str, Any]:
    """The slope of realised on predicted return, and how often the `TAIL` quantile was breached.

    The arrays are (bars,) or (bars, predictions), in order of time, with NaN where nothing is
    scored. Predictions for one bar, such as those of several seeds, are resampled together. A
    figure that cannot be estimated is None.

    Args:
        means: Predicted mean returns.
        quantiles: Predicted `TAIL` quantiles.
        realised: The returns that followed.
        horizon: Describes what was predicted. The report puts it after "Predicted and realised".
        confidence: Of the intervals.
    """
    table = np.stack([np.c_[np.asarray(each, float)] for each in (means, quantiles, realised)])
    scored = np.isfinite(table).all(axis=0)
    bars = scored.any(axis=1)
    scored = scored[bars]
    result: dict[str, Any] = {"horizon": horizon, "bars": len(scored), "quantile": TAIL, "bins": []}
    result |= dict.fromkeys(["slope", "slope_interval", "breached", "breached_interval"])
    if len(scored) < MIN_BARS:
        return result
    predicted, tails, outcomes = table[:, bars][:, scored]
    bar_of = np.nonzero(scored)[0]

    def interval_of(estimate: float, influence: np.ndarray) -> list[float]:
        """A bootstrap interval for ``estimate``, from each prediction's influence function."""
        interval = mean_interval(np.bincount(bar_of, influence)[None] * len(scored), confidence)
        return [estimate + interval.low, estimate + interval.high]

    breaches = outcomes < tails
    result["breached"] = share = float(breaches.mean())
    if 0 < share < 1:
        bounds = interval_of(share, (breaches - share) / len(breaches))
        result["breached_interval"] = np.clip(bounds, 0, 1).tolist()
    if predicted.std() > _CONSTANT * outcomes.std() > 0:
        x, y = predicted - predicted.mean(), outcomes - outcomes.mean()
        result["slope"] = slope = float(x @ y / (x @ x))
        result["slope_interval"] = interval_of(slope, x * (y - slope * x) / (x @ x))
        edges = np.quantile(predicted, np.arange(1, _BINS) / _BINS)
        bins = np.searchsorted(edges, predicted)
        result["bins"] = [
            {"predicted": float(predicted[rows].mean()), "realised": float(outcomes[rows].mean())}
            for rows in (bins == each for each in np.unique(bins))
        ]
    return result


def discounted_forecasts(
    market: Market,
    name: str,
    segments: Sequence[Segment],
    distributions: Sequence[Callable[[np.ndarray], Any]],
    actions: np.ndarray,
    gamma: float,
) -> pd.DataFrame:
    """The predicted "mean" and "quantile" of the discounted return, and the "realised", by bar.

    ``distributions`` has the `return_distribution` method of each segment's agent. With bracket
    orders, the prediction is that of the direction taken.
    """
    record = backtest_series(
        market, name, span(segments), market.single_asset_orders(actions), _KEYS
    )
    rewards = Ledger.rewards(record, market.reward, gamma)[1:]
    realised = signal.lfilter([1.0], [1.0, -gamma], rewards[::-1])[::-1]
    bars = np.arange(0, len(actions), -(-len(actions) // BARS_SCORED))
    solvent = record["equity"].to_numpy() > 0
    bars = bars[
        solvent[bars] & ((gamma ** (len(actions) - bars) <= _MAX_TRUNCATION) | ~solvent[-1])
    ]
    accounts = market.account_columns(*(record[key].to_numpy()[bars] for key in _KEYS[1:3]))
    predicted, first = np.zeros((len(bars), 2)), 0
    for segment, distribution in zip(segments, distributions, strict=True):
        rows = market.feature_rows(name, segment.period, segment.features)
        start, stop = np.searchsorted(bars, [first, first + len(rows)])
        for at in range(start, stop, BATCH):
            batch = slice(at, min(at + BATCH, stop))
            atoms, masses = distribution(np.hstack([rows[bars[batch] - first], accounts[batch]]))
            taken = actions[bars[batch]]
            if market.bracket:
                atoms, masses, taken = atoms[0], masses[0], taken[:, 0]
            chosen = np.arange(len(taken)), taken
            atoms, masses = np.broadcast_to(atoms, masses.shape)[chosen], masses[chosen]
            predicted[batch] = np.c_[(atoms * masses).sum(axis=1), quantile_of(atoms, masses)]
        first += len(rows)
    table = np.c_[predicted, realised[bars]]
    return pd.DataFrame(table, record.index[bars], ["mean", "quantile", "realised"])


def one_bar_forecasts(
    market: Market,
    name: str,
    segments: Sequence[Segment],
    forecasts: Sequence[Callable[[np.ndarray, list[int]], Any]],
    action: int,
) -> pd.DataFrame:
    """Like `discounted_forecasts`, for the return of ``action`` from one fill to the next.

    Every bar is scored, whichever action was taken. ``forecasts`` has the `forecast` method of each
    segment's agent.
    """
    period = span(segments)
    bars, position = market.test_bars(name, period)[1:], market.holdings[action]
    fills, gains = market.ledger(name, period).gains(
        position, market.account_capital, **market.ledger_keywords
    )
    # The opening bar is not the test's, and the last fill has no next one.
    fills, gains = fills[fills > 0][:-1] - 1, gains[fills > 0][:-1]
    step = max(-(-len(fills) // BARS_SCORED), 1)
    scored, gains = fills[::step], gains[::step]
    predicted, first = [np.zeros((0, 2))], 0
    for segment, forecast in zip(segments, forecasts, strict=True):
        rows = market.feature_rows(name, segment.period, segment.features)
        in_segment = scored[(scored >= first) & (scored < first + len(rows))] - first
        for at in range(0, len(in_segment), BATCH):
            observations = np.pad(
                rows[in_segment[at : at + BATCH]], [(0, 0), (0, 1 + market.observes_trade)]
            )
            atoms, masses = (each[:, 0] for each in forecast(observations, [action]))
            predicted.append(np.c_[(atoms * masses).sum(axis=1), quantile_of(atoms, masses)])
        first += len(rows)
    table = np.c_[np.concatenate(predicted), np.log1p(gains.clip(_RUINED))]
    return pd.DataFrame(table, bars.index[scored], ["mean", "quantile", "realised"])
