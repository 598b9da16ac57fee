"""What an agent predicted for the actions that it took, beside the rewards that followed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import signal

from fox_agent.evaluation.backtest import settle
from fox_agent.evaluation.calibration import quantile_of
from fox_agent.evaluation.decisions import BATCH, Segment, span
from fox_agent.evaluation.market import Market
from fox_envs import Ledger

# A distribution costs several times an action, and this many bars pin both figures down.
BARS_SCORED = 20_000
# A bar is not scored if more than this share of its return lies beyond the end of the test.
_UNSEEN = 0.01
_KEYS = ("equity", "position", "trade_return", "log_return", "closed_return")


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
    record = settle(market, name, span(segments), market.orders(actions), _KEYS)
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
