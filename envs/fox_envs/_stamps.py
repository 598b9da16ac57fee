"""Which of several series may be stamped with their bars' closes, and not their starts.

Such a bar opened before its time says. Beside series on another clock, it would be filled with
knowledge of what came after, and valued a bar late.
"""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from fox_envs._bars import above_zero
from fox_envs._errors import BarsError
from fox_envs._timeline import DAY, Timeline

# Series share a clock if each has this share of its bars close in the row in which they open.
_IN_STEP = 0.9
_FIRST_DAYS = 4  # of a month, on one of which its first session falls
# Correlations of a bar's move with another series' before it opened: one that raises a doubt, and
# one that no real lead explains. Either must have this t-statistic.
_DOUBTFUL, _IMPOSSIBLE, _T_STATISTIC = 0.1, 0.5, 5
_FEWEST_BARS, _MOST_COMPARED = 10, 8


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
