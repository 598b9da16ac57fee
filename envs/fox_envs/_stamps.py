"""Which series of a portfolio may be stamped with their bars' closes, and not their starts.

Such a bar opened before its time says. Beside series on another clock, its open would be filled
with knowledge of what came after. Its close is safe under either reading.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from fox_envs._timeline import DAY, Timeline

# Series share a clock if each has this share of its bars close in the row in which they open.
_IN_STEP = 0.9
_FIRST_DAYS = 4  # of a month, on one of which its first session falls
# Evidence that a bar's move was known before it opened: a correlation, and its t-statistic.
_CORRELATION, _T_STATISTIC = 0.1, 5
_FEWEST_BARS = 10


def stamped_at_close(frames: Sequence[pd.DataFrame]) -> list[bool]:
    """By the calendar for weekly and longer bars, and for any by what the others foretell."""
    timeline = Timeline([frame.index for frame in frames])
    pairs = list(zip(timeline.opens, timeline.closes, strict=True))
    if all((opens == closes).mean() >= _IN_STEP for opens, closes in pairs):
        return [False] * len(frames)

    def path(series: int) -> np.ndarray:
        """Its log price by row, as far as it is known, in units of a row's deviation."""
        moves = np.zeros(len(timeline.times))
        moves[timeline.closes[series][1:]] = np.diff(np.log(frames[series]["close"].to_numpy()))
        return moves.cumsum() / (moves.std() or 1.0)

    total, found = sum(map(path, range(len(frames))), np.zeros(len(timeline.times))), []
    for series, frame in enumerate(frames):
        others = np.r_[0, total - path(series)][timeline.opens[series]]
        found.append(
            bool((frame["open"] != frame["close"]).any())
            and (_off_calendar(frame.index, timeline.lengths[series]) or _foretold(frame, others))
        )
    return found


def _off_calendar(index: pd.DatetimeIndex, length: int) -> bool:
    """Whether weeks or months are stamped with another day than their first."""
    if length < 7 * DAY:
        return False
    is_first = index.day_of_week == 0 if length < 28 * DAY else index.day <= _FIRST_DAYS
    return bool(is_first.mean() < 0.5)


def _foretold(bars: pd.DataFrame, others: np.ndarray) -> bool:
    """Whether the move of ``others`` up to each open explains the bar, beyond its own last move."""
    bodies, news = np.log(bars["close"] / bars["open"]).to_numpy(), np.diff(others).round(9)
    table = pd.DataFrame(np.c_[bodies[1:], news, bodies[:-1]][news != 0])
    if len(table) < _FEWEST_BARS:
        return False
    ranks = table.rank().corr().fillna(0.0).to_numpy()
    unexplained = (1 - ranks[0, 2] ** 2) * (1 - ranks[1, 2] ** 2)
    if unexplained < 1e-9:
        return False
    partial = abs(ranks[0, 1] - ranks[0, 2] * ranks[1, 2]) / np.sqrt(unexplained)
    significant = _T_STATISTIC / np.sqrt(_T_STATISTIC**2 + len(table) - 3)
    return bool(partial > max(_CORRELATION, significant))
