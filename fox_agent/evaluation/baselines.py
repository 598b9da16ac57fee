"""What a strategy is compared with: holding, staying flat, and a fixed position of its own size."""

from __future__ import annotations

import numpy as np
import pandas as pd

from fox_agent.evaluation.backtest import Records, account_of, settle_all
from fox_agent.evaluation.market import Market
from fox_agent.evaluation.metrics import RUIN_SHARE, Clock, combine, log_returns
from fox_agent.evaluation.splits import Period


def holding(market: Market, period: Period) -> Records:
    """Buy-and-hold, of one contract if it is contracts. It pays the same costs and carry.

    A portfolio's is equal weights, set again only when another asset lists.
    """
    market, times = (
        market.unlimited(),
        {n: market.test_bars(n, period).index for n in market.series},
    )
    orders = {name: np.ones(len(index) - 1) for name, index in times.items()}
    if market.portfolio:
        listings = pd.DatetimeIndex([index[0] for index in times.values()]).sort_values()
        orders = {name: 1 / listings.searchsorted(index[1:]) for name, index in times.items()}
    return settle_all(market, period, orders)


def cash(market: Market, period: Period) -> Records | None:
    """Staying flat, or None if that earns nothing."""
    if not market.terms.get("cash_rate"):
        return None
    orders = {name: np.zeros(len(market.test_bars(name, period)) - 1) for name in market.series}
    return settle_all(market, period, orders)


def fixed_exposure(
    market: Market, period: Period, clock: Clock, own: Records, held: Records, flat: Records | None
) -> np.ndarray:
    """The log returns, beyond cash's, of keeping in each series the average exposure of ``own``.

    It pays and receives funding as a real position would.
    """
    if market.portfolio:
        gains, timeline = 0.0, market.timeline(period)
        paid = np.diff(market.shared_ledger(period).payments.cumsum(axis=0)[clock.rows].T)
        for record, funding, closes in zip(own.values(), paid, timeline.closes, strict=True):
            # The rows, and the periods, in which the asset is listed.
            first, last = closes[[1, -1]] - timeline.first
            listed = (clock.rows[1:] >= first) & (clock.rows[:-1] < last)
            exposure = account_of(record)["exposure"].iloc[first : last + 1].mean()
            moves = _moves(record["price"].to_numpy()[clock.rows], funding)
            gains = gains + exposure * (moves - np.expm1(clock.riskless)) * listed
        return np.log(np.maximum(1 + np.asarray(gains), RUIN_SHARE))
    accounts = []
    for name, record in held.items():
        if market.contract:
            moves = np.diff(record["price"].to_numpy()) - market.ledger(name, period).payments[1:]
            equity = market.share + np.r_[0, own[name]["units"].iloc[1:].mean() * moves.cumsum()]
            equity *= np.minimum.accumulate(equity) > 0
        else:
            exposure = account_of(own[name])["exposure"].iloc[1:].mean()
            riskless = 0.0 if flat is None else np.expm1(log_returns(flat[name]))
            moves = _moves(record["equity"].to_numpy()) - riskless
            equity = np.r_[market.share, np.maximum(1 + exposure * moves, 0)].cumprod()
        accounts.append(account_of(record).assign(equity=equity))
    return clock.logs([combine(accounts, market.timeline(period))])[0]


def _moves(values: np.ndarray, paid: np.ndarray | float = 0.0) -> np.ndarray:
    before = values[:-1]
    return np.divide(np.diff(values) - paid, before, out=np.zeros(len(before)), where=before > 0)
