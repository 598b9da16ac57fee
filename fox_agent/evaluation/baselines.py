"""What a strategy is compared with: holding, staying flat, and a fixed position of its own size."""

from __future__ import annotations

import numpy as np
import pandas as pd

from fox_agent.evaluation.backtest import Records, account_of, settle_all, total_account
from fox_agent.evaluation.market import Market
from fox_agent.evaluation.metrics import RUIN_SHARE, combine, log_returns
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


def riskless(
    market: Market, records: Records | None, name: str | None = None
) -> np.ndarray | float:
    """The log returns of `cash`, of all series or of one."""
    if records is None:
        return 0.0
    return log_returns(total_account(market, records) if name is None else records[name])


def fixed_exposure(market: Market, own: Records, held: Records, flat: Records | None) -> np.ndarray:
    """The log returns, beyond cash's, of keeping in each series the average exposure of ``own``."""
    if market.portfolio:
        gains = 0.0
        for record in own.values():
            exposure, price = account_of(record)["exposure"].iloc[1:].mean(), record["price"]
            moves = _moves(price.to_numpy()) - np.expm1(riskless(market, flat))
            gains = gains + exposure * moves * (price.to_numpy()[:-1] > 0)
        return np.log(np.maximum(1 + np.asarray(gains), RUIN_SHARE))
    accounts = []
    for name, record in held.items():
        if market.contract:
            gains = own[name]["units"].iloc[1:].mean() * np.diff(record["price"].to_numpy())
            equity = market.share + np.r_[0, gains.cumsum()]
            equity *= np.minimum.accumulate(equity) > 0
        else:
            exposure = account_of(own[name])["exposure"].iloc[1:].mean()
            moves = _moves(record["equity"].to_numpy()) - np.expm1(riskless(market, flat, name))
            equity = np.r_[market.share, np.maximum(1 + exposure * moves, 0)].cumprod()
        accounts.append(account_of(record).assign(equity=equity))
    return log_returns(combine(accounts))


def _moves(values: np.ndarray) -> np.ndarray:
    before = values[:-1]
    return np.divide(np.diff(values), before, out=np.zeros(len(before)), where=before > 0)
