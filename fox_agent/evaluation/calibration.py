"""Whether predicted returns can be believed: their means, and their lower tail."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import signal

from fox_agent.evaluation.accounts import settle
from fox_agent.evaluation.bootstrap import MIN_BARS, mean_interval
from fox_agent.evaluation.decisions import BATCH, Segment, span
from fox_agent.evaluation.market import Market
from fox_envs import Ledger

TAIL = 0.05
_BINS = 10
# Predictions that vary by less than this share of the outcomes' spread are constant.
_CONSTANT = 1e-5

# A distribution costs several times an action, and this many bars pin both figures down.
BARS_SCORED = 20_000
# A bar is not scored if more than this share of its return lies beyond the end of the test.
_UNSEEN = 0.01
_RUINED = -0.99  # keeps the log finite where leverage would lose everything
_KEYS = ("equity", "position", "trade_return", "log_return", "closed_return")


def quantile_of(atoms: np.ndarray, probabilities: np.ndarray, level: float = TAIL) -> np.ndarray:
    """(..., atoms) -> (...). Each atom's mass is spread halfway to each of its neighbours."""
    atoms = np.broadcast_to(atoms, probabilities.shape)
    middles = (atoms[..., 1:] + atoms[..., :-1]) / 2
    edges = np.concatenate([atoms[..., :1], middles, atoms[..., -1:]], axis=-1)
    below = probabilities.cumsum(axis=-1)
    at = (below >= level).argmax(axis=-1)[..., None]
    low, high, mass, through = (
        np.take_along_axis(values, place, axis=-1)[..., 0]
        for values, place in ((edges, at), (edges, at + 1), (probabilities, at), (below, at))
    )
    return high - (high - low) * (through - level) / mass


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
        horizon: What was predicted, to follow "Predicted and realised".
        confidence: Of the intervals.
    """
    table = np.stack([np.c_[np.asarray(each, float)] for each in (means, quantiles, realised)])
    scored = np.isfinite(table).all(axis=0)
    bars = scored.any(axis=1)
    scored = scored[bars]
    found: dict[str, Any] = {"horizon": horizon, "bars": len(scored), "quantile": TAIL, "bins": []}
    found |= dict.fromkeys(["slope", "slope_interval", "breached", "breached_interval"])
    if len(scored) < MIN_BARS:
        return found
    predicted, tails, outcomes = table[:, bars][:, scored]
    bar_of = np.nonzero(scored)[0]

    def around(estimate: float, influence: np.ndarray) -> list[float]:
        """The interval of an estimate whose error is the sum of each prediction's influence."""
        interval = mean_interval(np.bincount(bar_of, influence)[None] * len(scored), confidence)
        return [estimate + interval.low, estimate + interval.high]

    breaches = outcomes < tails
    found["breached"] = share = float(breaches.mean())
    if 0 < share < 1:
        bounds = around(share, (breaches - share) / len(breaches))
        found["breached_interval"] = np.clip(bounds, 0, 1).tolist()
    if predicted.std() > _CONSTANT * outcomes.std() > 0:
        x, y = predicted - predicted.mean(), outcomes - outcomes.mean()
        found["slope"] = slope = float(x @ y / (x @ x))
        found["slope_interval"] = around(slope, x * (y - slope * x) / (x @ x))
        edges = np.quantile(predicted, np.arange(1, _BINS) / _BINS)
        bins = np.searchsorted(edges, predicted)
        found["bins"] = [
            {"predicted": float(predicted[rows].mean()), "realised": float(outcomes[rows].mean())}
            for rows in (bins == each for each in np.unique(bins))
        ]
    return found


def discounted_forecasts(
    market: Market,
    name: str,
    segments: Sequence[Segment],
    distributions: Sequence[Callable[[np.ndarray], Any]],
    actions: np.ndarray,
    gamma: float,
) -> pd.DataFrame:
    """The predicted "mean" and "quantile" and the "realised" discounted reward, by bar.

    ``distributions`` has each segment's `return_distribution`. With bracket orders, the prediction
    is that of the direction taken.
    """
    record = settle(market, name, span(segments), market.own_orders(actions), _KEYS)
    rewards = Ledger.rewards(record, market.reward)[1:]
    realised = signal.lfilter([1.0], [1.0, -gamma], rewards[::-1])[::-1]
    bars = np.arange(0, len(actions), -(-len(actions) // BARS_SCORED))
    solvent = record["equity"].to_numpy() > 0
    bars = bars[solvent[bars] & ((gamma ** (len(actions) - bars) <= _UNSEEN) | ~solvent[-1])]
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
    forecasts: Sequence[Callable[[np.ndarray], Any]],
    action: int,
) -> pd.DataFrame:
    """The same columns for one position's return from each fill to the next, taken or not.

    ``forecasts`` has each segment's `forecast`.
    """
    period = span(segments)
    bars, position = market.test_bars(name, period)[1:], market.menu["positions"][action]
    fills, gains = market.ledger(name, period).gains(position, market.share, **market.rates)
    # The opening bar is not the test's, and the last fill has no next one.
    fills, gains = fills[fills > 0][:-1] - 1, gains[fills > 0][:-1]
    step = max(-(-len(fills) // BARS_SCORED), 1)
    scored, gains = fills[::step], gains[::step]
    predicted, first = [np.zeros((0, 2))], 0
    for segment, forecast in zip(segments, forecasts, strict=True):
        rows = market.feature_rows(name, segment.period, segment.features)
        own = scored[(scored >= first) & (scored < first + len(rows))] - first
        for at in range(0, len(own), BATCH):
            seen = np.pad(rows[own[at : at + BATCH]], [(0, 0), (0, 1)])
            atoms, masses = (each[:, action] for each in forecast(seen))
            predicted.append(np.c_[(atoms * masses).sum(axis=1), quantile_of(atoms, masses)])
        first += len(rows)
    table = np.c_[np.concatenate(predicted), np.log1p(gains.clip(_RUINED))]
    return pd.DataFrame(table, bars.index[scored], ["mean", "quantile", "realised"])
