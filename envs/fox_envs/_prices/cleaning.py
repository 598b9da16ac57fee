"""From parsed rows to bars that can be traded on: what is dropped, refused and doubted."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from fox_envs._errors import BarsError, NoPricesError, Option, Part
from fox_envs._prices.notes import OHLCV, PRICES, Notes, columns_option, counted
from fox_envs._prices.options import Options
from fox_envs._prices.repeats import without_repeats
from fox_envs._prices.table import Table
from fox_envs._prices.volume import NO_VOLUME

_IF_A_CONTRACT = (". For a future or a spread, set ", Option("negative_prices", "True"))
# A close of exactly 0 that is this many usual moves from the one before stands for a missing one.
_STRAY_ZERO = 20


def clean(
    table: Table,
    times: pd.DatetimeIndex,
    values: dict[str, np.ndarray],
    roles: dict[str, int],
    refuse_symbols: Callable[[], None] | None,
    options: Options,
    notes: Notes,
) -> pd.DataFrame:
    """`table` only says where each row came from. No value is ever taken from another row.

    `refuse_symbols` is as in `without_repeats`. None keeps rows that share a time, as trades do.
    """
    whole = ~np.logical_or.reduce([np.isnan(values[name]) for name in PRICES])
    empty = np.logical_and.reduce([np.isnan(values[name]) for name in PRICES])
    if not whole.any():
        raise (NoPricesError if empty.all() else BarsError)("no row has a time and all four prices")
    partly = ~whole
    if options.one_of_many:
        partly &= ~empty
    elif options.funding:
        partly &= ~empty | np.isnan(values[options.funding])
    if partly.any():
        notes.warn(
            f"dropped {counted(int(partly.sum()), 'row')} with a missing price "
            f"({table.where(partly)})"
        )
    for name in OHLCV:
        signed = options.negative_prices and name != "volume"
        too_low = values[name] < 0 if name == "volume" else (values[name] <= 0) & (not signed)
        if (bad := (too_low | np.isinf(values[name])) & whole).any():
            row = int(bad.argmax())
            rule = "zero or more" if name == "volume" else "above zero"
            raise BarsError(
                f"the {name} on {table.place(row)} ({times[row]}) is {values[name][row]:g}, but "
                f"it must be finite{'' if signed else ' and ' + rule}: ",
                *_remedy(table, name, bad, roles, bad.sum() > whole.sum() / 2),
                *(_IF_A_CONTRACT if name != "volume" and -np.inf < values[name][row] < 0 else ()),
            )
    if (unknown := np.isnan(values["volume"]) & whole).any():
        notes.warn(f"set the missing volume to 0 on {table.where(unknown)}")
        values = values | {"volume": np.where(unknown, 0.0, values["volume"])}

    rows = _in_order(np.flatnonzero(whole), times.asi8, notes)
    if refuse_symbols is not None:
        rows = without_repeats(rows, table, times, values, refuse_symbols, notes)
    if len(rows) < len(times) or (np.diff(rows) < 0).any():
        times, values = times[rows], {name: column[rows] for name, column in values.items()}
    bars = pd.DataFrame(values, index=pd.DatetimeIndex(times, freq=None, name="time"))
    if (bars["high"] < bars["low"]).mean() > 0.5:
        raise BarsError(
            "the high is below the low on most rows: swap them with ",
            columns_option({"high": roles["low"], "low": roles["high"]}),
        )
    return bars


def _remedy(
    table: Table, name: str, bad: np.ndarray, roles: dict[str, int], mostly: bool
) -> tuple[Part, ...]:
    """Removing rows is no remedy where most of them are at fault."""
    if not mostly or len(table) == 1:
        return (f"correct or remove {table.where(bad)}",)
    problem = f"most of {table.label(roles[name])} is like that, so "
    if name == "volume":
        return problem + "leave it out with ", NO_VOLUME
    if name == "close":
        return problem + "correct it, or name another with ", columns_option({name: "..."})
    return problem + "use the close in its place with ", columns_option({name: roles["close"]})


def _in_order(rows: np.ndarray, times: np.ndarray, notes: Notes) -> np.ndarray:
    steps = np.diff(times[rows])
    if (steps >= 0).all():
        return rows
    if (steps <= 0).all():
        notes.say("the newest bar came first, so the order was reversed")
        return rows[::-1]
    notes.warn("the rows were out of order, and have been sorted by time")
    return rows[np.argsort(times[rows], kind="stable")]


def doubt(bars: pd.DataFrame, signed: bool, notes: Notes) -> None:
    """Warn of what is legal, but probably wrong."""
    opening, high, low, close = (bars[name].to_numpy() for name in PRICES)
    outside = np.maximum(opening, close) > high + 1e-6 * np.abs(high)
    outside |= np.minimum(opening, close) < low - 1e-6 * np.abs(low)
    if outside.any():
        count = counted(int(outside.sum()), "bar")
        notes.warn(
            f"the open or close lies outside the low and high on {count} of {len(bars):,}, "
            f"first at {bars.index[outside.argmax()]}"
        )

    if signed:
        steps = np.abs(np.diff(close))
        if (
            len(steps)
            and (stray := (close[1:] == 0) & (steps > _STRAY_ZERO * np.median(steps))).any()
        ):
            notes.warn(
                f"the close leaps to exactly 0 on {counted(int(stray.sum()), 'bar')}, first at "
                f"{bars.index[1 + stray.argmax()]}: if that stands for no price, remove those rows"
            )
