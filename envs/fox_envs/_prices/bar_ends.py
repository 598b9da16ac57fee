"""Bars stamped with their close time, where the ledger needs their start.

`to_bar_starts` converts a time column whose name says so. `check_close_stamps` detects an
unlabelled one from its lead-lag correlation with other series.
"""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from fox_envs._errors import BarsError
from fox_envs._prices.cleaning import with_positive_prices
from fox_envs._prices.notes import Notes
from fox_envs._prices.resampling import are_irregular
from fox_envs._prices.table import Table
from fox_envs._prices.times.detection import as_text
from fox_envs._prices.times.timeline import DAY, Timeline
from fox_envs._prices.vocabulary import names_end, words

_SECOND, _MINUTE, _DAY = 10**6, 60 * 10**6, 86_400 * 10**6
# The lengths in days of calendar periods, give or take a weekend or a holiday.
_PERIODS = {"W": (5, 9), "M": (27, 35), "Q": (87, 95), "Y": (361, 369)}

# A series is synchronous if this share of its bars open and close in the same timeline row.
_SYNCHRONOUS_SHARE = 0.9
_FIRST_DAYS = 4  # a month's first session is within this many days
# Thresholds on the correlation of a bar's return with another series' before it opened: one for a
# flag, and one too high for any real lead. Both need this t-statistic.
_SUSPECT, _IMPOSSIBLE, _T_STATISTIC = 0.1, 0.5, 5
_MIN_BARS, _MAX_COMPARED = 10, 8


def to_bar_starts(
    times: pd.DatetimeIndex, is_bar: np.ndarray, table: Table, columns: list[int], notes: Notes
) -> pd.DatetimeIndex:
    """Shift the bars' times to their starts, if the time column's name says they are ends."""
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
    notes.info(f"{table.label(column)} gives each bar's end, so its time is now its start")
    shifts = np.zeros(len(times), "timedelta64[us]")
    if (calendar := _period_starts(times[is_bar], length, are_dates)) is not None:
        shifts[is_bar] = calendar - times.asi8[is_bar]
        return times + shifts
    shifts[is_bar] = starts[rows] - times.asi8[is_bar]
    # A period that ends on a date takes in that day, so the next one starts a day later.
    return times + shifts + pd.DateOffset(days=1) if are_dates else times + shifts


def _period_starts(ends: pd.DatetimeIndex, length: int, are_dates: bool) -> np.ndarray | None:
    """The starts of calendar weeks, months, quarters or years, if the bars end with them."""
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


def check_close_stamps(series: Mapping[str, pd.DataFrame]) -> list[str]:
    """Raise if a series is stamped at its closes, and return the names of suspect ones."""
    timeline = Timeline([bars.index for bars in series.values()])
    pairs = zip(timeline.opens, timeline.closes, strict=True)
    synchronous = np.array(
        [(opens == closes).mean() >= _SYNCHRONOUS_SHARE for opens, closes in pairs]
    )
    if synchronous.all():
        return []
    names, logs = (
        list(series),
        [np.log(with_positive_prices(b)[["open", "close"]]) for b in series.values()],
    )
    longest_first = np.argsort([-len(each) for each in logs], kind="stable")
    groups = (longest_first[synchronous[longest_first] == kind] for kind in (True, False))
    known = {}  # For a sample of series: the last known log close at each row's start.
    for place in np.concatenate([_subsample(group) for group in groups]):
        closed = timeline.closes[place].searchsorted(np.arange(len(timeline.times)))
        known[place] = logs[place]["close"].to_numpy()[(closed - 1).clip(0)]

    suspects = []
    for place, (name, bars) in enumerate(series.items()):
        if _off_calendar(bars.index, timeline.lengths[place]):
            raise _close_stamp_error(
                name, "its weeks or months are not stamped with their first day"
            )
        opens, closes = logs[place].to_numpy().T
        # A close-only series cannot be filled early, but its values can still lag.
        moves = closes - opens if (closes != opens).any() else np.diff(closes, prepend=closes[0])
        leads = {
            names[other]: _lead_correlation(path[timeline.opens[place]], moves)
            for other, path in known.items()
            if other != place
        }
        leader = max(leads, key=leads.__getitem__)
        if leads[leader] > _IMPOSSIBLE:
            raise _close_stamp_error(
                name,
                f"each bar's move shows in {leader} before it (correlation {leads[leader]:.2f})",
            )
        if leads[leader] > _SUSPECT and (closes != opens).any():
            suspects.append(name)
    return suspects


def _close_stamp_error(name: str, cause: str) -> BarsError:
    return BarsError(
        f"the times of {name} seem to be its bars' closes: {cause}. Beside bars of another length "
        "or zone, that would leak later prices. Stamp each bar with its start in the right zone, "
        "or name the time column close_time, and the loader will"
    )


def _subsample(places: np.ndarray) -> np.ndarray:
    """An evenly spaced sample of the series."""
    return places[:: max(-(-len(places) // _MAX_COMPARED), 1)]


def _off_calendar(index: pd.DatetimeIndex, length: int) -> bool:
    """Whether weekly or monthly bars are not stamped with their first day, in any zone."""
    if length < 7 * DAY:
        return False
    # Midnight Monday in the east is Sunday afternoon in UTC, when no market closes.
    dates = index + pd.Timedelta(hours=14 if index.tz else 0)
    if length < 28 * DAY:
        is_first = (index.day_of_week == 0) | (dates.day_of_week == 0)
        return bool(is_first.mean() < 0.5)
    # A month's last session is seldom on its very last day.
    return bool(max((each.day <= _FIRST_DAYS).mean() for each in (index, dates)) < 0.8)


def _lead_correlation(known: np.ndarray, moves: np.ndarray) -> float:
    """The rank correlation of each bar's return with the change in `known` just before it.

    It is partial, controlling for the previous return, and 0 if it is not significant.
    """
    changes = np.diff(known)
    table = np.stack([moves[1:], changes, moves[:-1]])[:, changes != 0]
    if (count := table.shape[1]) < _MIN_BARS:
        return 0.0
    ranks = pd.DataFrame(table.T).rank().corr().fillna(0.0).to_numpy()
    unexplained = (1 - ranks[0, 2] ** 2) * (1 - ranks[1, 2] ** 2)
    if unexplained < 1e-9:
        return 0.0
    partial = float(abs(ranks[0, 1] - ranks[0, 2] * ranks[1, 2]) / np.sqrt(unexplained))
    return partial if partial > _T_STATISTIC / np.sqrt(_T_STATISTIC**2 + count - 3) else 0.0
