"""A bar's time is its start: finding that from a column that gives its end."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from fox_envs._errors import BarsError
from fox_envs._prices.cleaning import above_zero
from fox_envs._prices.notes import Notes
from fox_envs._prices.resampling import are_irregular
from fox_envs._prices.table import Table
from fox_envs._prices.times.detection import as_text
from fox_envs._prices.times.timeline import DAY, Timeline
from fox_envs._prices.vocabulary import names_end, words

_SECOND, _MINUTE, _DAY = 10**6, 60 * 10**6, 86_400 * 10**6
# The lengths in days of calendar periods, give or take a weekend or a holiday.
_PERIODS = {"W": (5, 9), "M": (27, 35), "Q": (87, 95), "Y": (361, 369)}

# Series share a clock if each has this share of its bars close in the row in which they open.
_IN_STEP = 0.9
_FIRST_DAYS = 4  # of a month, on one of which its first session falls
# Correlations of a bar's move with another series' before it opened: one that raises a doubt, and
# one that no real lead explains. Either must have this t-statistic.
_DOUBTFUL, _IMPOSSIBLE, _T_STATISTIC = 0.1, 0.5, 5
_FEWEST_BARS, _MOST_COMPARED = 10, 8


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


def check_stamps(series: Mapping[str, pd.DataFrame]) -> list[str]:
    """Refuse a series that is stamped at its closes, and return those that only may be."""
    timeline = Timeline([bars.index for bars in series.values()])
    pairs = zip(timeline.opens, timeline.closes, strict=True)
    in_step = np.array([(opens == closes).mean() >= _IN_STEP for opens, closes in pairs])
    if in_step.all():
        return []
    names, logs = list(series), [np.log(above_zero(b)[["open", "close"]]) for b in series.values()]
    longest_first = np.argsort([-len(each) for each in logs], kind="stable")
    groups = (longest_first[in_step[longest_first] == kind] for kind in (True, False))
    known = {}  # The log price of some series on each clock, as each row starts.
    for place in np.concatenate([_spread(group) for group in groups]):
        closed = timeline.closes[place].searchsorted(np.arange(len(timeline.times)))
        known[place] = logs[place]["close"].to_numpy()[(closed - 1).clip(0)]

    doubtful = []
    for place, (name, bars) in enumerate(series.items()):
        if _off_calendar(bars.index, timeline.lengths[place]):
            raise _refusal(name, "its weeks or months are not stamped with their first day")
        opens, closes = logs[place].to_numpy().T
        # Where there are only closes, nothing can be filled early, but the value can be late.
        moves = closes - opens if (closes != opens).any() else np.diff(closes, prepend=closes[0])
        leads = {
            names[other]: _lead(path[timeline.opens[place]], moves)
            for other, path in known.items()
            if other != place
        }
        leader = max(leads, key=leads.__getitem__)
        if leads[leader] > _IMPOSSIBLE:
            raise _refusal(
                name,
                f"each bar's move shows in {leader} before it (correlation {leads[leader]:.2f})",
            )
        if leads[leader] > _DOUBTFUL and (closes != opens).any():
            doubtful.append(name)
    return doubtful


def _refusal(name: str, sign: str) -> BarsError:
    return BarsError(
        f"the times of {name} seem to be its bars' closes: {sign}. Beside bars of another length "
        "or zone, that would leak later prices. Stamp each bar with its start in the right zone, "
        "or name the time column close_time, and the loader will"
    )


def _spread(places: np.ndarray) -> np.ndarray:
    return places[:: max(-(-len(places) // _MOST_COMPARED), 1)]


def _off_calendar(index: pd.DatetimeIndex, length: int) -> bool:
    """Whether weeks or months are stamped with another day than their first, in any zone."""
    if length < 7 * DAY:
        return False
    # Midnight in the east is the afternoon before in UTC, and no market closes on a Sunday's.
    dates = index + pd.Timedelta(hours=14 if index.tz else 0)
    if length < 28 * DAY:
        is_first = (index.day_of_week == 0) | (dates.day_of_week == 0)
        return bool(is_first.mean() < 0.5)
    # A month's last session is seldom on its very last day.
    return bool(max((each.day <= _FIRST_DAYS).mean() for each in (index, dates)) < 0.8)


def _lead(known: np.ndarray, moves: np.ndarray) -> float:
    """The rank correlation of each move with the change in `known` up to its start.

    It is partial, given the move before, and 0 if it is not significant.
    """
    news = np.diff(known)
    table = np.stack([moves[1:], news, moves[:-1]])[:, news != 0]
    if (count := table.shape[1]) < _FEWEST_BARS:
        return 0.0
    ranks = pd.DataFrame(table.T).rank().corr().fillna(0.0).to_numpy()
    unexplained = (1 - ranks[0, 2] ** 2) * (1 - ranks[1, 2] ** 2)
    if unexplained < 1e-9:
        return 0.0
    partial = float(abs(ranks[0, 1] - ranks[0, 2] * ranks[1, 2]) / np.sqrt(unexplained))
    return partial if partial > _T_STATISTIC / np.sqrt(_T_STATISTIC**2 + count - 3) else 0.0
