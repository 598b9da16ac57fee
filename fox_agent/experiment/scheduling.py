"""Which of a strategy's targets is the order for each bar: the last one decided before it opens."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pandas as pd

from fox_envs import Timeline

# Bars are of another length, and not just of uneven lengths, from this ratio on.
_LONGER = 1.5


def schedule(
    series: Mapping[str, pd.DataFrame],
    targets: Mapping[str, pd.Series],
    notes: list[str] | None,
    cautious: bool = False,
) -> dict[str, np.ndarray]:
    """For each bar of the series of one account: its target, and the rebalances so far.

    A target is decided at the close of the bar that it is labelled with. Ready-made ones are given
    ``notes``: where they may have come from another series' longer bars, they wait for those.
    With ``cautious``, each waits for every bar that had started by its time.
    """
    timeline = Timeline([bars.index for bars in series.values()])
    labels = [timeline.times.searchsorted(targets[name].index) for name in series]
    restated = [_restated(*each) for each in zip(labels, timeline.opens, strict=True)]
    if all(np.array_equal(each, labels[0]) for each in labels):  # A table's row is one order.
        restated = [np.logical_or.reduce(restated)] * len(series)
    latest = np.zeros(len(timeline.times), int)
    for opens, closes in zip(timeline.opens, timeline.closes, strict=True):
        latest[opens] = np.maximum(latest[opens], closes)

    orders = {}
    for place, name in enumerate(series):
        opens, values = timeline.opens[place], targets[name].to_numpy()
        decided = np.maximum.accumulate(latest)
        if not cautious:
            decided = latest.copy()
            decided[opens] = timeline.closes[place]
        decided = decided[labels[place]]
        if notes is not None and not timeline.synchronous:
            is_order = restated[place] | (np.diff(values, prepend=0) != 0)
            waiting = _after_longer_bars(timeline, place, labels[place], is_order)
            if (waiting > decided).any():
                notes.append(
                    f"targets for {name} that change only as another asset's longer bar starts "
                    "count from that bar's close"
                )
            decided = np.maximum(decided, waiting)
        table = np.column_stack([np.r_[0, values], np.r_[0, restated[place].cumsum()]])
        orders[name] = table[np.maximum.accumulate(decided).searchsorted(opens)]
    return orders


def by_own_bars(targets: pd.Series, timeline: Timeline, place: int) -> pd.Series:
    """Targets that were decided at the end of each row, labelled with the asset's own bars."""
    opens = timeline.opens[place]
    last_rows = timeline.times[np.append(opens[1:] - 1, timeline.closes[place][-1])]
    own = targets.reindex(last_rows).set_axis(timeline.times[opens])
    return own[last_rows.isin(targets.index)]


def _restated(labels: np.ndarray, opens: np.ndarray) -> np.ndarray:
    """Which targets follow a bar that had none."""
    bars = opens.searchsorted(labels, side="right")
    return np.diff(bars, prepend=bars[:1]) > 1


def _after_longer_bars(
    timeline: Timeline, place: int, labels: np.ndarray, is_order: np.ndarray
) -> np.ndarray:
    """The row in which a longer bar closes, for as long as every order has come as one starts."""
    waiting = np.zeros(len(labels), int)
    for other, length in enumerate(timeline.lengths):
        if length >= _LONGER * timeline.lengths[place]:
            bars = timeline.opens[other].searchsorted(labels, side="right")
            is_first = np.diff(bars, prepend=-1) > 0
            follows = is_order & np.logical_and.accumulate(is_first | ~is_order)
            follows[:1] &= np.isin(labels[:1], timeline.opens[other])
            waiting = np.maximum(waiting, follows * np.r_[0, timeline.closes[other]][bars])
    return waiting
