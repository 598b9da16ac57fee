"""Settle orders on a period's bars, and turn the record into accounts.

*Orders* are an array with a row per bar, and one of three widths: a target position; that and a
count of the rebalances so far; or that and the distances of a stop and a take-profit.

A *record* is the ledger's, with a row for the opening balance and one per bar. In a portfolio each
asset's record has the rows of the timeline, the one account's equity, and the "time" of its own
bar that closes in each row.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence

import numpy as np
import pandas as pd

from fox_agent.evaluation.decisions import Segment, decide_all
from fox_agent.evaluation.fills import exits
from fox_agent.evaluation.market import Market
from fox_agent.evaluation.metrics import FLOWS, RUIN_SHARE, Clock, combine, log_growth, log_returns
from fox_agent.evaluation.splits import Period
from fox_envs import Ledger

Records = dict[str, pd.DataFrame]

RECORDED = (
    *("equity", "position", "units", "price", "fill_price", "filled", "exit_price", "exit_reason"),
    "cost",
)


def settle(
    market: Market,
    name: str,
    period: Period,
    orders: np.ndarray,
    keys: Sequence[str] = RECORDED,
    *,
    exits_at_close: bool = False,
) -> pd.DataFrame:
    """The record of ``orders``, in an account of the series' own. After ruin it is all zeros."""
    orders, rebalance = _split_orders(np.concatenate([np.zeros_like(orders[:1]), orders]))
    record = market.ledger(name, period).settle(
        Ledger.account(market.share),
        orders,
        rebalance=rebalance,
        first=0,
        keys=keys,
        exits_at_close=exits_at_close,
        **market.rates,
    )
    return pd.DataFrame(record, market.test_bars(name, period).index, copy=False)


def settle_all(
    market: Market,
    period: Period,
    orders: Mapping[str, np.ndarray],
    keys: Sequence[str] = RECORDED,
    exits_at_close: Container[str] = (),
) -> Records:
    keys = list(dict.fromkeys(keys))
    if not market.portfolio:
        return {
            name: settle(market, name, period, each, keys, exits_at_close=name in exits_at_close)
            for name, each in orders.items()
        }
    ledger, timeline = market.shared_ledger(period), market.timeline(period)
    targets = np.zeros((len(ledger.timeline), len(market.series)))
    rebalance = np.zeros(targets.shape, bool)
    for place, name in enumerate(market.series):
        rows = timeline.opens[place][1:] - timeline.first
        targets[rows, place], rebalance[rows, place] = _split_orders(orders[name])
    keys += ["profit", "pending"]
    record = ledger.settle(
        market.capital, targets, keys=keys, rebalance=rebalance, **market.shared_rates
    )
    records = {}
    for place, name in enumerate(market.series, 1):
        columns = {key: values[:, place] for key, values in record.items()}
        own, closes = np.arange(len(timeline.times)), timeline.closes[place - 1]
        own[closes] = timeline.opens[place - 1]
        if timeline.delisted[place - 1]:  # It is sold at its last close.
            own[closes[-1] :] = own[closes[-1]]
        columns["time"] = timeline.times[own[timeline.first :]]
        columns |= {
            f"shared_{key}": record[key][:, 0] for key in ("cost", "carry") if key in record
        }
        records[name] = pd.DataFrame(columns, ledger.timeline, copy=False)
    return records


def _split_orders(orders: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The orders that the ledger takes, and where they rebalance."""
    if orders.shape[1:] != (2,):
        return orders, np.zeros(len(orders), bool)
    return orders[:, 0], np.diff(orders[:, 1], prepend=0) != 0


def log_return_of(market: Market, segment: Segment) -> float:
    """One agent's net log return over its period, on all series: its score on validation."""
    market = market.closed_by(segment.period.last).within(segment.period)
    orders = {name: market.orders(each) for name, each in decide_all(market, [segment]).items()}
    return log_growth(market.capital, final_equity(market, segment.period, orders))


def final_equity(market: Market, period: Period, orders: Mapping[str, np.ndarray]) -> float:
    records = settle_all(market, period, orders, ["equity"]).values()
    ends = [float(record["equity"].iloc[-1]) for record in records]
    return ends[0] if market.portfolio else sum(ends)


def delayed(orders: np.ndarray) -> np.ndarray:
    """Each order a bar later."""
    return np.concatenate([np.zeros_like(orders[:1]), orders[:-1]])


def total_account(market: Market, period: Period, records: Records) -> pd.DataFrame:
    parts = [account_of(record) for record in records.values()]
    if not market.portfolio:
        return combine(parts, market.timeline(period))
    sums = {name: sum(part[name].to_numpy() for part in parts) for name in ("exposure", *FLOWS)}
    sums["costs"] = next(iter(records.values()))["shared_cost"]
    return parts[0].assign(**sums, gross=sum(part["exposure"].abs().to_numpy() for part in parts))


def carry_of(market: Market, records: Records) -> float:
    """The funding and interest that were received, less the funding paid."""
    if market.portfolio:
        return float(next(iter(records.values()))["shared_carry"].sum())
    return float(sum(record["carry"].sum() for record in records.values()))


def account_of(record: pd.DataFrame) -> pd.DataFrame:
    """The account, as `metrics` defines it, of a record."""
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


def contributions(records: Mapping[int, Records], capital: float) -> dict[str, dict[str, float]]:
    """Each asset's part in a portfolio's result, as the mean over seeds."""

    def part(record: pd.DataFrame) -> dict[str, float]:
        account, profit = account_of(record).iloc[1:], record["profit"].iloc[-1]
        return {
            "profit": profit,
            "contribution": profit / capital,
            "exposure": account["exposure"].abs().mean(),
            "net_exposure": account["exposure"].mean(),
            "trades": account["trades"].sum(),
            "costs": account["costs"].sum(),
        }

    names = next(iter(records.values()))
    return {
        name: pd.DataFrame([part(own[name]) for own in records.values()]).mean().to_dict()
        for name in names
    }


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


def cash_records(market: Market, period: Period) -> Records | None:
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
