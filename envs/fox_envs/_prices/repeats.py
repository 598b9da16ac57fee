"""Rows that share a time: dropped if they are equal, and else refused with the likely cause."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from fox_envs._errors import BarsError, Option, Part
from fox_envs._prices.notes import OHLCV, PRICES, Notes, counted
from fox_envs._prices.table import Table
from fox_envs._prices.trades import RESAMPLE, are_irregular

_HOUR = pd.Timedelta(1, "h")


def without_repeats(
    rows: np.ndarray,
    table: Table,
    times: pd.DatetimeIndex,
    values: dict[str, np.ndarray],
    refuse_symbols: Callable[[], None],
    notes: Notes,
) -> np.ndarray:
    """`rows` are in order of time. `refuse_symbols` raises if a column explains a conflict."""
    repeats = np.flatnonzero(np.diff(times.asi8[rows]) == 0) + 1
    if not len(repeats):
        return rows
    earlier, later = rows[repeats - 1], rows[repeats]
    for name in OHLCV:
        if (differs := values[name][earlier] != values[name][later]).any():
            one, other = sorted((earlier[differs][0], later[differs][0]))
            conflict = (
                f"{table.place(one)} and {table.place(other)} are both at {times[one]}, with "
                f"{name} {values[name][one]} and {values[name][other]}"
            )
            one_price = all((values[p][rows] == values["close"][rows]).all() for p in PRICES)
            if one_price and are_irregular(times):
                raise BarsError(f"these seem to be trades, not bars ({conflict}): ", *RESAMPLE)
            refuse_symbols()
            raise BarsError(
                f"conflicting duplicates: {conflict}. Remove one",
                *_other_ways(times[later], times, one_price),
            )
    notes.warn(f"dropped {counted(len(repeats), 'duplicate row')} ({table.where(later)})")
    return np.delete(rows, repeats)


def _other_ways(
    repeated: pd.DatetimeIndex, times: pd.DatetimeIndex, one_price: bool
) -> tuple[Part, ...]:
    if (times == times.normalize()).all():
        trades = (". If these are trades, set ", Option("resample", '"1D"')) if one_price else ()
        return (
            ", or if the time of day is in another column, set ",
            Option("columns", '{"date": ..., "time": ...}'),
            *trades,
        )
    # Clocks go back once a year, by an hour.
    gaps = repeated[1:] - repeated[:-1]
    if times.tz is None and ((gaps < _HOUR) | (gaps > 4000 * _HOUR)).all():
        return (
            ", or if the clocks went back then, name their zone, as in ",
            Option("timezone", '"America/New_York"'),
        )
    return (", or if they are different instruments, give each a file of its own",)
