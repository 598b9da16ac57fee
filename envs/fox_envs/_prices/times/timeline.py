"""Bar close times, and one timeline for series with different bar lengths, zones and calendars.

A bar's time is its start. Times are held as microseconds.
"""

import functools
from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

DAY = 86_400_000_000
# A bar lasts until the next one if that starts within this many lengths. Months differ in length,
# and so do days when the clocks change.
_CONTIGUOUS = 1.5
# A bar's length is the mode of the _HISTORY spacings before it, if that occurs _RECURRENCES times.
# Tick and volume bars have no such mode, and each lasts until the next.
_HISTORY, _RECURRENCES = 16, 3
# Bars are also irregular if over this share of spacings are neither the mode nor a scheduled break.
_IRREGULAR_SHARE = 0.2
# This many consecutive long spacings mean a longer bar length, not breaks in trading.
_STRETCH = 8
# A series is delisted once its last bar is older than its longest break, within these bounds.
_LATE_BARS, _DELISTED_DAYS = 3, 7
_MAX_ANCHORS = 8


def microseconds(index: pd.DatetimeIndex) -> np.ndarray:
    return index.as_unit("us").asi8


def bar_closes(index: pd.DatetimeIndex) -> np.ndarray:
    """Each bar's latest possible close in microseconds, inferred from the nearby spacings."""
    starts = microseconds(index)
    spacings = np.diff(starts)
    if not len(spacings):
        return starts + 1
    width = min(_HISTORY, len(spacings))
    history = sliding_window_view(spacings, width)
    is_long = spacings >= _CONTIGUOUS * spacings.min()
    long_rows = np.append(np.flatnonzero(is_long[:-1]), len(spacings) - 1)
    firsts = (long_rows - width).clip(0)
    values = np.sort(history[firsts], axis=1)  # so that a tie goes to the shorter
    counts = np.stack([(values == each[:, None]).sum(axis=1) for each in values.T])
    mode = values[np.arange(len(long_rows)), counts.argmax(axis=0)]
    following = sliding_window_view(np.pad(spacings, (0, _STRETCH)), _STRETCH)[long_rows].min(
        axis=1
    )
    has_mode = counts.max(axis=0) >= min(_RECURRENCES, len(spacings) // 2)
    cycle = np.where(mode < DAY / _CONTIGUOUS, DAY, 7 * DAY)[:, None]
    in_phase = (starts[long_rows, None] - sliding_window_view(starts, width)[firsts]) % cycle == 0
    is_break = history[firsts] >= _CONTIGUOUS * mode[:, None]
    is_scheduled = (in_phase & is_break).sum(axis=1) >= _RECURRENCES - 1
    is_irregular = ~is_scheduled & (np.abs(spacings[long_rows] / mode - 1) > 0.15)
    has_mode &= is_scheduled | (
        is_irregular.cumsum() <= _IRREGULAR_SHARE * long_rows + _RECURRENCES
    )
    has_mode &= following < _CONTIGUOUS * mode
    lengths = spacings.copy()
    lengths[long_rows[has_mode]] = mode[has_mode]
    durations = np.where(spacings < _CONTIGUOUS * lengths, spacings, lengths)
    return starts + np.append(durations, lengths[-1])


class Timeline:
    """A row for each time at which a bar of some series starts.

    A bar opens in the row of its start, and closes in the last row that starts before it ends.
    So a row holds only what is known when the next one starts.

    Args:
        indexes: Each series' times.
        rows: Each series' bars to use. By default, all.

    Attributes:
        times: The start of each row.
        opens: For each series, the row in which each of its bars opens.
        closes: Likewise, the row in which each closes.
        close_times: Likewise, the time at which each closes.
        lengths: Each series' usual bar length.
        delisted: For each series, whether its bars end for good while others go on.
        synchronous: Whether every bar closes in the row in which it opens.
    """

    def __init__(
        self, indexes: Sequence[pd.DatetimeIndex], rows: Sequence[slice] | None = None
    ) -> None:
        rows = rows or [slice(None)] * len(indexes)
        used = [index[own] for index, own in zip(indexes, rows, strict=True)]
        self.times: pd.DatetimeIndex = functools.reduce(pd.DatetimeIndex.union, used)
        starts = microseconds(self.times)
        self.close_times, self.lengths = [], []
        self.delisted = []
        for index, own in zip(indexes, rows, strict=True):
            self.close_times.append((closes := bar_closes(index))[own])
            self.lengths.append(length := int(np.median(closes - microseconds(index))))
            self.delisted.append(bool(starts[-1] - closes[-1] >= _longest_break(index, length)))
        self.opens = [starts.searchsorted(microseconds(index)) for index in used]
        self.closes = [starts.searchsorted(closes) - 1 for closes in self.close_times]
        self.synchronous = all(map(np.array_equal, self.opens, self.closes))

    @property
    def first(self) -> int:
        """The last row before any series can trade. A series' first bar is only observed."""
        return max(int(min(own[min(1, len(own) - 1)] for own in self.opens)) - 1, 0)

    def valuation_rows(self) -> list[np.ndarray]:
        """Candidate sets of rows between which to measure the portfolio's returns.

        Between the closes of the longest bars some price is stale, which would hide correlations.
        There is one set for each time of day at which those bars close, the least stale first. Each
        runs from `first` to the last row.
        """
        last = len(self.times) - 1
        if self.synchronous:
            return [np.arange(self.first, last + 1)]
        order, candidates = self._longest_first(), {}
        for anchor in (n for n in order if _CONTIGUOUS * self.lengths[n] > max(self.lengths)):
            if (time_of_day := np.median(self.close_times[anchor] % DAY)) in candidates:
                continue
            chosen, covered = np.zeros(last + 1, bool), np.zeros(last + 1, bool)
            for series in (anchor, *order):  # The others fill in where the anchor is not listed.
                closes = self.closes[series]
                chosen[closes[~covered[closes]]] = True
                covered[self.opens[series][0] : closes[-1] + 1] = True
            chosen[[self.first, last]] = True
            candidates[time_of_day] = self.first + np.flatnonzero(chosen[self.first :])
            if len(candidates) == _MAX_ANCHORS:
                break
        return list(candidates.values())

    def _longest_first(self) -> list[int]:
        longest = [
            n for n, each in enumerate(self.lengths) if _CONTIGUOUS * each > max(self.lengths)
        ]
        closes = np.unique(np.concatenate([self.close_times[n] for n in longest]))

        def staleness(series: int) -> float:
            """The mean time from a close of any of the longest bars to this series' next."""
            own = self.close_times[series]
            within = closes[(closes >= own[0]) & (closes <= own[-1])]
            return float((own[own.searchsorted(within)] - within).mean())

        shorter = sorted(set(range(len(self.lengths))) - set(longest), key=self.lengths.__getitem__)
        return sorted(longest, key=staleness) + shorter[::-1]


def _longest_break(index: pd.DatetimeIndex, length: int) -> int:
    """A series' longest spacing in microseconds, capped so that a suspension is excluded."""
    longest = int(np.diff(microseconds(index)).max(initial=_LATE_BARS * length))
    return min(longest, max(_DELISTED_DAYS * DAY, 2 * length))
