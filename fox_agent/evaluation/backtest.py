"""Settle orders on a period's bars, and turn the record into accounts, fills and round trips.

*Orders* are an array with a row per bar: a target position, or that and the distances of a stop
and a take-profit. A *record* is the ledger's, with a row for the opening balance and one per bar.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from fox_agent.evaluation.decisions import Segment, decide
from fox_agent.evaluation.market import Market
from fox_agent.evaluation.metrics import combine, log_growth
from fox_agent.evaluation.splits import Period
from fox_envs import Ledger

RECORDED = ("equity", "position", "units", "price", "fill_price", "filled", "exit_price", "cost")
REASONS = ("signal", "gap through level", "stop or target", "liquidation", "still open")
_SIGNAL, _GAP, _LEVEL, _LIQUIDATION, _OPEN = range(len(REASONS))


def settle(
    market: Market,
    name: str,
    period: Period,
    orders: np.ndarray,
    keys: Sequence[str] = RECORDED,
    *,
    exits_at_close: bool = False,
) -> pd.DataFrame:
    """The record of ``orders``. After ruin it is all zeros."""
    record = market.ledger(name, period).settle(
        Ledger.account(market.share),
        np.concatenate([np.zeros_like(orders[:1]), orders]),
        first=0,
        keys=keys,
        exits_at_close=exits_at_close,
        **market.rates,
    )
    return pd.DataFrame(record, market.test_bars(name, period).index, copy=False)


def settle_all(
    market: Market, period: Period, orders: Mapping[str, np.ndarray]
) -> dict[str, pd.DataFrame]:
    keys = (*RECORDED, *["trade_return"] * market.observes_trade)
    return {name: settle(market, name, period, each, keys) for name, each in orders.items()}


def log_return_of(market: Market, segment: Segment) -> float:
    """One agent's net log return over its period, on all series: its score on validation."""
    orders = {name: market.orders(decide(market, name, [segment])) for name in market.series}
    return log_growth(market.capital, final_equity(market, segment.period, orders))


def final_equity(market: Market, period: Period, orders: Mapping[str, np.ndarray]) -> float:
    records = (settle(market, name, period, each, ["equity"]) for name, each in orders.items())
    return float(sum(record["equity"].iloc[-1] for record in records))


def delayed(orders: np.ndarray) -> np.ndarray:
    """Each order a bar later."""
    return np.concatenate([np.zeros_like(orders[:1]), orders[:-1]])


def total_account(records: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    return combine([account_of(record) for record in records.values()])


def account_of(record: pd.DataFrame) -> pd.DataFrame:
    """The account, as `metrics` defines it, of a record."""
    equity, filled = record["equity"].to_numpy(), record["filled"].to_numpy()
    held = record["units"].to_numpy() * record["price"].to_numpy()
    traded = np.abs(filled) * record["fill_price"].to_numpy()
    trades = (filled != 0).astype(float)
    # A trade that is stopped out within the bar was exposed in it, though it is gone by the close.
    bars, units = _exits(record)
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


def fills_of(record: pd.DataFrame, cost_rate: float) -> pd.DataFrame:
    """One row per order filled in a record, in the order in which they happened."""
    filled, exit_price, equity = (record[k].to_numpy() for k in ("filled", "exit_price", "equity"))
    opened, (closed, closed_units) = np.flatnonzero(filled), _exits(record)
    gapped = (exit_price[opened] > 0) & ~np.isin(opened, closed)
    bars = np.r_[opened, closed]
    order = np.argsort(bars, kind="stable")
    units = np.r_[filled[opened], closed_units][order]
    price = np.r_[record["fill_price"].to_numpy()[opened], exit_price[closed]][order]
    reason = np.r_[
        np.where(gapped, _GAP, _SIGNAL), np.where(equity[closed] > 0, _LEVEL, _LIQUIDATION)
    ][order]
    bars, value = bars[order], np.abs(units) * price
    columns = {
        "time": record.index[bars],
        "side": pd.Categorical.from_codes((units > 0).astype(int), ["sell", "buy"]),
        "units": np.abs(units),
        "price": price,
        "value": value,
        "cost": np.where(reason == _LIQUIDATION, 0.0, value * cost_rate),
        "reason": pd.Categorical.from_codes(reason, REASONS),
        "position_at_close": record["position"].to_numpy()[bars],
        "equity_at_close": equity[bars],
    }
    return pd.DataFrame(columns)


def round_trips_of(record: pd.DataFrame, cost_rate: float) -> pd.DataFrame:
    """One row for each stay on one side of the market, whatever its changes of size.

    One that is still open is marked at the last close, so the profits add up to the account's.
    """
    equity, units, close, opening, filled, exit_price = (
        record[key].to_numpy()
        for key in ("equity", "units", "price", "fill_price", "filled", "exit_price")
    )

    def closed_at_open(bars: np.ndarray) -> np.ndarray:
        """The equity that is left once the last close's holding is sold at these bars' opens."""
        held = units[bars - 1]
        gap = held * (opening[bars] - close[bars - 1])
        return equity[bars - 1] + gap - cost_rate * np.abs(held) * opening[bars]

    fills = np.flatnonzero(filled)
    before, after = np.sign(units[fills - 1]), np.sign(units[fills - 1] + filled[fills])
    entering = (after != before) & (after != 0)
    entries, at_open = fills[entering], fills[(after != before) & (before != 0)]
    within, unfinished = _exits(record)[0], np.flatnonzero(units[-1:]) + len(units) - 1
    exits = np.r_[at_open, within, unfinished]
    order = np.argsort(exits, kind="stable")
    gapped = (exit_price[at_open] > 0) & ~np.isin(at_open, within)
    reason = np.r_[
        np.where(gapped, _GAP, _SIGNAL),
        np.where(equity[within] > 0, _LEVEL, _LIQUIDATION),
        np.full(len(unfinished), _OPEN),
    ][order]
    staked = closed_at_open(entries)
    profit = np.r_[closed_at_open(at_open), equity[within], equity[unfinished]][order] - staked
    exits = exits[order]
    columns = {
        "side": pd.Categorical.from_codes((after[entering] > 0).astype(int), ["short", "long"]),
        "entry_time": record.index[entries],
        "exit_time": record.index[exits],
        "entry_price": opening[entries],
        "exit_price": np.r_[opening[at_open], exit_price[within], close[unfinished]][order],
        "bars": exits - entries + (reason > _GAP),
        "days": (record.index[exits] - record.index[entries]) / pd.Timedelta(days=1),
        "profit": profit,
        "return": profit / staked,
        "reason": pd.Categorical.from_codes(reason, REASONS),
    }
    return pd.DataFrame(columns)


def _exits(record: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """The bars with a stop, a target or a liquidation after the open, and the units traded."""
    ended = (record["exit_price"].to_numpy() > 0) | (record["equity"].to_numpy() <= 0)
    bars = np.flatnonzero(ended)
    units = -record["units"].to_numpy()[bars - 1] - record["filled"].to_numpy()[bars]
    return bars[units != 0], units[units != 0]
