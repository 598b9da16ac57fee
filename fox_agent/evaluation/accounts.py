"""Backtest orders over a period, in one account per series or in one account for a portfolio.

`accounts_of` returns either kind behind the one interface, `Accounts`.

*Orders* are an array with a row per bar, in one of three layouts:

    (bars,)      target position
    (bars, 2)    target position, and the number of rebalances so far
    (bars, 3)    target position, stop-loss distance and take-profit distance

A *record* is the ledger's output for one series: a row for the opening balance, then one per bar.
In a portfolio every asset's record has the rows of the shared timeline, the shared account's
"equity", and a "time" column with the start of the asset's own bar that closes in that row.

An *account* is the summary of a record that `metrics` defines.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fox_agent.evaluation.decisions import Segment, decide_all
from fox_agent.evaluation.fills import exits
from fox_agent.evaluation.market import Market
from fox_agent.evaluation.metrics import (
    FLOWS,
    RUIN_SHARE,
    ReturnPeriods,
    combine,
    log_growth,
    log_returns,
)
from fox_agent.evaluation.splits import Period
from fox_envs import Ledger

# Both by the name of the series.
Orders = Mapping[str, np.ndarray]
Records = dict[str, pd.DataFrame]

RECORDED = (
    *("equity", "position", "units", "price", "fill_price", "filled", "exit_price", "exit_reason"),
    "cost",
)
"""The ledger columns that `account_of` needs."""


def accounts_of(market: Market, period: Period) -> Accounts:
    return (SharedAccount if market.portfolio else SeparateAccounts)(market, period)


@dataclass(frozen=True)
class Accounts(ABC):
    """The accounts in which all the series of ``market`` are traded during ``period``."""

    market: Market
    period: Period

    @abstractmethod
    def backtest(
        self, orders: Orders, keys: Sequence[str] = RECORDED, exits_at_close: Container[str] = ()
    ) -> Records:
        """Run ``orders`` through the ledger, and record the columns in ``keys``.

        In the series named by ``exits_at_close``, stops and take-profits fill at the bar's close.
        """

    @abstractmethod
    def total(self, records: Records) -> pd.DataFrame:
        """The account of all the series together."""

    @abstractmethod
    def final_equity(self, orders: Orders) -> float:
        """The total equity that ``orders`` end with."""

    @abstractmethod
    def carry(self, records: Records) -> float:
        """Funding and interest received, less funding paid, in money."""

    @abstractmethod
    def fixed_exposure(
        self, clock: ReturnPeriods, agent: Records, benchmark: Records, cash: Records | None
    ) -> np.ndarray:
        """Excess log returns (periods,) of holding the ``agent``'s mean exposure in each series.

        The position pays and receives funding, and has no other cost. ``benchmark`` and ``cash``
        are the results of `buy_and_hold` and `cash`.
        """

    @abstractmethod
    def by_series(
        self, seeds: Sequence[Records], benchmark: Records, cash: Records | None
    ) -> dict[str, dict[str, Any]]:
        """Each series' metrics for the "agent", averaged over seeds, and for "buy_and_hold"."""

    @abstractmethod
    def _buy_and_hold_orders(self) -> Orders: ...

    def buy_and_hold(self) -> Records:
        """The benchmark. It pays the same costs and carry, and has no session, margin or limit."""
        unconstrained = type(self)(self.market.unconstrained(), self.period)
        return unconstrained.backtest(self._buy_and_hold_orders())

    def cash(self) -> Records | None:
        """The result of staying flat, or None if cash earns no interest."""
        if not self.market.terms.get("cash_rate"):
            return None
        return self.backtest({n: np.zeros(len(times) - 1) for n, times in self._times().items()})

    def _times(self) -> dict[str, pd.DatetimeIndex]:
        return {name: self.market.test_bars(name, self.period).index for name in self.market.series}


class SeparateAccounts(Accounts):
    """One account per series, each with an equal share of the capital."""

    def backtest(
        self, orders: Orders, keys: Sequence[str] = RECORDED, exits_at_close: Container[str] = ()
    ) -> Records:
        market, period = self.market, self.period
        return {
            name: backtest_series(
                market, name, period, each, keys, exits_at_close=name in exits_at_close
            )
            for name, each in orders.items()
        }

    def total(self, records: Records) -> pd.DataFrame:
        return combine([*map(account_of, records.values())], self.market.timeline(self.period))

    def final_equity(self, orders: Orders) -> float:
        records = self.backtest(orders, ["equity"])
        return sum(float(record["equity"].iloc[-1]) for record in records.values())

    def carry(self, records: Records) -> float:
        return float(sum(record["carry"].sum() for record in records.values()))

    def fixed_exposure(
        self, clock: ReturnPeriods, agent: Records, benchmark: Records, cash: Records | None
    ) -> np.ndarray:
        market, accounts = self.market, []
        for name, record in benchmark.items():
            if market.contract:
                funding = market.ledger(name, self.period).payments[1:]
                points = (np.diff(record["price"].to_numpy()) - funding).cumsum()
                equity = (
                    market.account_capital + np.r_[0, agent[name]["units"].iloc[1:].mean() * points]
                )
                equity *= np.minimum.accumulate(equity) > 0
            else:
                exposure = account_of(agent[name])["exposure"].iloc[1:].mean()
                risk_free = 0.0 if cash is None else np.expm1(log_returns(cash[name]))
                excess = _simple_returns(record["equity"].to_numpy()) - risk_free
                equity = np.r_[
                    market.account_capital, np.maximum(1 + exposure * excess, 0)
                ].cumprod()
            accounts.append(account_of(record).assign(equity=equity))
        return clock.log_returns([combine(accounts, market.timeline(self.period))])[0]

    def by_series(
        self, seeds: Sequence[Records], benchmark: Records, cash: Records | None
    ) -> dict[str, dict[str, Any]]:
        metrics = {}
        for name, record in benchmark.items():
            timeline = self.market.only(name).timeline(self.period)
            clock = ReturnPeriods.of(timeline, record, None if cash is None else cash[name])
            metrics[name] = {
                "agent": clock.measure([account_of(records[name]) for records in seeds]),
                "buy_and_hold": clock.measure([account_of(record)]),
            }
        return metrics

    def _buy_and_hold_orders(self) -> Orders:
        """A position of 1: all of equity, or one contract."""
        return {name: np.ones(len(times) - 1) for name, times in self._times().items()}


class SharedAccount(Accounts):
    """One account for a whole portfolio, which has no stops and no contracts."""

    def backtest(
        self, orders: Orders, keys: Sequence[str] = RECORDED, exits_at_close: Container[str] = ()
    ) -> Records:
        market = self.market
        ledger, timeline = market.portfolio_ledger(self.period), market.timeline(self.period)
        targets = np.zeros((len(ledger.timeline), len(market.series)))
        rebalance = np.zeros(targets.shape, bool)
        for asset, name in enumerate(market.series):
            rows = timeline.opens[asset][1:] - timeline.first
            targets[rows, asset], rebalance[rows, asset] = _split_orders(orders[name])
        keys = [*keys, "profit", "pending"]
        record = ledger.settle(
            market.capital,
            targets,
            keys=keys,
            rebalance=rebalance,
            **market.portfolio_ledger_keywords,
        )
        # Column 0 of each array is the account's, and the assets' follow.
        shared = {f"shared_{key}": record[key][:, 0] for key in ("cost", "carry") if key in record}
        records = {}
        for asset, name in enumerate(market.series):
            columns = {key: values[:, asset + 1] for key, values in record.items()}
            bar_start, closes = np.arange(len(timeline.times)), timeline.closes[asset]
            bar_start[closes] = timeline.opens[asset]
            if timeline.delisted[asset]:  # It is sold at its last close.
                bar_start[closes[-1] :] = bar_start[closes[-1]]
            columns["time"] = timeline.times[bar_start[timeline.first :]]
            records[name] = pd.DataFrame(columns | shared, ledger.timeline, copy=False)
        return records

    def total(self, records: Records) -> pd.DataFrame:
        assets = [account_of(record) for record in records.values()]
        sums = {key: sum(each[key].to_numpy() for each in assets) for key in ("exposure", *FLOWS)}
        sums["costs"] = _shared_column(records, "shared_cost")
        gross = sum(each["exposure"].abs().to_numpy() for each in assets)
        return assets[0].assign(**sums, gross=gross)

    def final_equity(self, orders: Orders) -> float:
        return float(_shared_column(self.backtest(orders, ["equity"]), "equity").iloc[-1])

    def carry(self, records: Records) -> float:
        return float(_shared_column(records, "shared_carry").sum())

    def fixed_exposure(
        self, clock: ReturnPeriods, agent: Records, benchmark: Records, cash: Records | None
    ) -> np.ndarray:
        excess, timeline = 0.0, self.market.timeline(self.period)
        payments = self.market.portfolio_ledger(self.period).payments
        paid = np.diff(payments.cumsum(axis=0)[clock.rows].T)
        for record, funding, closes in zip(agent.values(), paid, timeline.closes, strict=True):
            # The rows, and the periods, in which the asset is listed.
            first, last = closes[[1, -1]] - timeline.first
            listed = (clock.rows[1:] >= first) & (clock.rows[:-1] < last)
            exposure = account_of(record)["exposure"].iloc[first : last + 1].mean()
            returns = _simple_returns(record["price"].to_numpy()[clock.rows], funding)
            excess = excess + exposure * (returns - np.expm1(clock.risk_free)) * listed
        return np.log(np.maximum(1 + np.asarray(excess), RUIN_SHARE))

    def by_series(
        self, seeds: Sequence[Records], benchmark: Records, cash: Records | None
    ) -> dict[str, dict[str, Any]]:
        return {
            name: {
                "agent": self._attribution([records[name] for records in seeds]),
                "buy_and_hold": self._attribution([record]),
            }
            for name, record in benchmark.items()
        }

    def _attribution(self, records: Sequence[pd.DataFrame]) -> dict[str, float]:
        """One asset's contribution to the result, as the mean over its record for each seed."""
        rows = []
        for record in records:
            account, profit = account_of(record).iloc[1:], record["profit"].iloc[-1]
            rows.append(
                {
                    "profit": profit,
                    "contribution": profit / self.market.capital,
                    "exposure": account["exposure"].abs().mean(),
                    "net_exposure": account["exposure"].mean(),
                    "trades": account["trades"].sum(),
                    "costs": account["costs"].sum(),
                }
            )
        return pd.DataFrame(rows).mean().to_dict()

    def _buy_and_hold_orders(self) -> Orders:
        """Equal weights, rebalanced only when another asset lists."""
        times = self._times()
        listings = pd.DatetimeIndex([index[0] for index in times.values()]).sort_values()
        return {name: 1 / listings.searchsorted(index[1:]) for name, index in times.items()}


def backtest_series(
    market: Market,
    name: str,
    period: Period,
    orders: np.ndarray,
    keys: Sequence[str] = RECORDED,
    *,
    exits_at_close: bool = False,
) -> pd.DataFrame:
    """Backtest one series in an account of its own. After ruin the record is all zeros."""
    orders, rebalance = _split_orders(np.concatenate([np.zeros_like(orders[:1]), orders]))
    record = market.ledger(name, period).settle(
        Ledger.account(market.account_capital),
        orders,
        rebalance=rebalance,
        first=0,
        keys=keys,
        exits_at_close=exits_at_close,
        **market.ledger_keywords,
    )
    return pd.DataFrame(record, market.test_bars(name, period).index, copy=False)


def account_of(record: pd.DataFrame) -> pd.DataFrame:
    """Summarise a record as an account: equity, exposure, value traded, costs and trades."""
    equity, filled = record["equity"].to_numpy(), record["filled"].to_numpy()
    held = record["units"].to_numpy() * record["price"].to_numpy()
    traded = np.abs(filled * record["fill_price"].to_numpy())
    trades = (filled != 0).astype(float)
    # A trade that is stopped out within the bar was exposed in it, though it is gone by the close.
    bars, units = exits(record)
    stopped = -units * record["exit_price"].to_numpy()[bars]
    held[bars] += stopped
    traded[bars] += np.abs(stopped)
    trades[bars] += 1
    columns = {
        "equity": equity,
        "exposure": np.divide(held, equity, out=np.zeros(len(held)), where=equity > 0),
        "traded": traded,
        "costs": record["cost"].to_numpy(),
        "trades": trades,
    }
    return pd.DataFrame(columns, record.index, copy=False)


def net_log_return(market: Market, segment: Segment) -> float:
    """One agent's log return after costs over its period, on all series: its validation score."""
    market = market.closed_by(segment.period.last).within(segment.period)
    orders = decide_all(market, [segment]).orders
    return log_growth(market.capital, accounts_of(market, segment.period).final_equity(orders))


def delayed(orders: np.ndarray) -> np.ndarray:
    """The same orders, each one bar later."""
    return np.concatenate([np.zeros_like(orders[:1]), orders[:-1]])


def _split_orders(orders: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The orders as the ledger takes them, and a mask of the bars that rebalance."""
    if orders.shape[1:] != (2,):
        return orders, np.zeros(len(orders), bool)
    return orders[:, 0], np.diff(orders[:, 1], prepend=0) != 0


def _shared_column(records: Records, key: str) -> pd.Series:
    """A column of the portfolio's account, which every asset's record repeats."""
    return next(iter(records.values()))[key]


def _simple_returns(values: np.ndarray, paid: np.ndarray | float = 0.0) -> np.ndarray:
    before = values[:-1]
    return np.divide(np.diff(values) - paid, before, out=np.zeros(len(before)), where=before > 0)
