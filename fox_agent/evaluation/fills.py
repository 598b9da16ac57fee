"""Extract the fills and the round trips from a ledger's record."""

from __future__ import annotations

import numpy as np
import pandas as pd

from fox_envs import Ledger

DETAILS = ("fill_cost", "exit_cost", "fill_reason", "released")
"""The ledger columns that these tables need besides `accounts.RECORDED`."""
REASONS = (*Ledger.REASONS, "still open")


def fills_of(record: pd.DataFrame, multiplier: float = 1.0) -> pd.DataFrame:
    """One row per order filled, in the order in which they happened. A contract is one unit."""
    opened, (closed, closed_units) = np.flatnonzero(record["filled"].to_numpy()), exits(record)
    order = np.argsort(np.r_[opened, closed], kind="stable")

    def of_both(kind: str) -> np.ndarray:
        at_open, later = (record[f"{when}_{kind}"].to_numpy() for when in ("fill", "exit"))
        return np.r_[at_open[opened], later[closed]][order]

    bars, price = np.r_[opened, closed][order], of_both("price")
    units = np.r_[record["filled"].to_numpy()[opened], closed_units][order]
    columns = {
        "time": _times(record)[bars],
        "side": pd.Categorical.from_codes((units > 0).astype(int), ["sell", "buy"]),
        "units": np.abs(units) / multiplier,
        "price": price,
        "value": np.abs(units) * price,
        "cost": of_both("cost"),
        "reason": pd.Categorical.from_codes(of_both("reason").astype(int), REASONS),
        "position_at_close": record["position"].to_numpy()[bars],
        "equity_at_close": record["equity"].to_numpy()[bars],
    }
    return pd.DataFrame(columns)


def round_trips_of(record: pd.DataFrame) -> pd.DataFrame:
    """One row per round trip: from opening a position to closing or reversing it.

    An open one is marked to the last close, so the profits sum to the account's, apart from
    interest that belongs to no trade. In a portfolio, returns are on the whole account's equity.
    """
    equity, units, close, opening, filled, exit_price, released = (
        record[key].to_numpy()
        for key in ("equity", "units", "price", "fill_price", "filled", "exit_price", "released")
    )
    fills = np.flatnonzero(filled)
    before, after = np.sign(units[fills - 1]), np.sign(units[fills - 1] + filled[fills])
    entering = (after != before) & (after != 0)
    entries, at_open = fills[entering], fills[(after != before) & (before != 0)]
    within, unfinished = exits(record)[0], np.flatnonzero(units[-1:]) + len(units) - 1
    ends = np.r_[at_open, within, unfinished]
    order = np.argsort(ends, kind="stable")
    reason = np.r_[
        record["fill_reason"].to_numpy()[at_open],
        record["exit_reason"].to_numpy()[within],
        np.full(len(unfinished), len(REASONS) - 1),
    ][order]
    is_shared = "profit" in record
    value = record["profit"].to_numpy() if is_shared else equity
    profit = np.r_[released[at_open], value[within], value[unfinished]][order] - released[entries]
    ends, times = ends[order], _times(record)
    columns = {
        "side": pd.Categorical.from_codes((after[entering] > 0).astype(int), ["short", "long"]),
        "entry_time": times[entries],
        "exit_time": times[ends],
        "entry_price": opening[entries],
        "exit_price": np.r_[opening[at_open], exit_price[within], close[unfinished]][order],
        "bars": ends - entries + (order >= len(at_open)),
        "days": (times[ends] - times[entries]) / pd.Timedelta(days=1),
        "profit": profit,
        "return": profit / (equity[entries - 1] if is_shared else released[entries]),
        "reason": pd.Categorical.from_codes(reason.astype(int), REASONS),
    }
    return pd.DataFrame(columns)


def _times(record: pd.DataFrame) -> pd.DatetimeIndex:
    """The start time of the bar that each row records."""
    return pd.DatetimeIndex(record["time"]) if "time" in record else record.index


def exits(record: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """The rows on which a position is closed after the open, as by a stop, and the units traded."""
    bars = np.flatnonzero(record["exit_reason"].to_numpy())
    return bars, -record["units"].to_numpy()[bars - 1] - record["filled"].to_numpy()[bars]
