"""A bar's time is its start: finding that from a column that gives its end."""

import numpy as np
import pandas as pd

from fox_envs._prices.notes import Notes
from fox_envs._prices.table import Table
from fox_envs._prices.time_cells import as_text
from fox_envs._prices.trades import are_irregular
from fox_envs._prices.vocabulary import names_end, words

_SECOND, _MINUTE, _DAY = 10**6, 60 * 10**6, 86_400 * 10**6
# The lengths in days of calendar periods, give or take a weekend or a holiday.
_PERIODS = {"W": (5, 9), "M": (27, 35), "Q": (87, 95), "Y": (361, 369)}


def as_starts(
    times: pd.DatetimeIndex, is_bar: np.ndarray, table: Table, columns: list[int], notes: Notes
) -> pd.DatetimeIndex:
    """`times`, with those of the rows that are bars moved to their starts if they are ends."""
    column = columns[-1]
    if not names_end(table.names[column]):
        return times
    ends, rows = np.unique(times.asi8[is_bar], return_inverse=True)
    if len(ends) < 2 or are_irregular(times[is_bar].unique()):
        return times
    are_dates = len(columns) == 1 and _are_dates(times[is_bar], table, column)
    # An end may be the bar's last instant: 10:00:59.999, or 10:00:59.
    ends = -(-ends // _SECOND) * _SECOND if np.diff(ends).min() >= _SECOND else ends
    if (ends % _MINUTE == _MINUTE - _SECOND).all():
        ends = ends + _SECOND
    steps = np.diff(ends)
    length = int(np.quantile(steps, 0.5, method="lower"))
    if are_dates and length < 2 * _DAY:
        return times  # A daily bar ends on the date on which it starts.
    # Months, days on which the clocks change and a session's last bar differ in length.
    follows = np.r_[False, steps < 1.2 * length]
    starts = np.where(follows, np.roll(ends, 1), ends - length)
    notes.say(f"{table.label(column)} gives each bar's end, so its time is now its start")
    shifts = np.zeros(len(times), "timedelta64[us]")
    if (calendar := _period_starts(times[is_bar], length, are_dates)) is not None:
        shifts[is_bar] = calendar - times.asi8[is_bar]
        return times + shifts
    shifts[is_bar] = starts[rows] - times.asi8[is_bar]
    # A period that ends on a date takes in that day, so the next one starts a day later.
    return times + shifts + pd.DateOffset(days=1) if are_dates else times + shifts


def _period_starts(ends: pd.DatetimeIndex, length: int, are_dates: bool) -> np.ndarray | None:
    """The starts of the calendar's weeks, months, quarters or years, if the bars end with them."""
    units = [unit for unit, (low, high) in _PERIODS.items() if low <= round(length / _DAY) <= high]
    if not units:
        return None
    local = ends.tz_localize(None)
    periods = local.to_period(units[0])
    if not are_dates and (periods.start_time == local).all():  # The midnight after the last day.
        periods -= 1
    days_left = (periods.end_time - local).median() / pd.Timedelta(1, "D")
    if periods.nunique() < local.nunique() or days_left > 3:
        return None
    starts = periods.start_time.as_unit("us")
    first = np.ones(len(starts), bool)
    return np.asarray(starts.tz_localize(ends.tz, first, "shift_forward").asi8)


def _are_dates(times: pd.DatetimeIndex, table: Table, column: int) -> bool:
    if not (times == times.normalize()).all():
        return False
    cell = as_text(table.columns[column][:1])[0].as_py() or ""
    is_instant = ":" in cell or (cell.isdecimal() and len(cell) > 8)
    return not is_instant or not {"time", "timestamp", "datetime", "ts"} & set(
        words(table.names[column])
    )
