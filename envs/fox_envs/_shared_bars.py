"""Several assets' bars on one timeline, as the portfolio's ledger reads them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fox_envs import _holding
from fox_envs._bars import SECONDS_PER_YEAR, ledger_bars, set_times, spacings
from fox_envs._stamps import check_stamps
from fox_envs._timeline import Timeline, microseconds


class SharedBars:
    """Each bar stands in the row in which it closes. Otherwise an asset is at its last close.

    Attributes:
        timeline: Of the assets' `rows`.
        times: Its rows from the last before any asset can trade.
        bars: (times, assets, fields).
        stamped_at_close: The assets that may be so, whose orders are filled at the close.
    """

    def __init__(
        self,
        assets: Mapping[str, pd.DataFrame],
        session: Any = None,
        funding: str | None = None,
        rows: Sequence[slice] | None = None,
    ) -> None:
        frames = list(assets.values())
        rows = rows or [slice(None)] * len(frames)
        self.timeline = timeline = Timeline([frame.index for frame in frames], rows)
        self.times = timeline.times[timeline.first :]
        self.stamped_at_close = check_stamps(assets)
        self._own = [
            ledger_bars(*each, session, funding) for each in zip(frames, rows, strict=True)
        ]
        for own in self._own:
            own[0, _holding.TRADED] = 0

        bars, starts = self._laid_out(timeline.closes), microseconds(timeline.times)
        # Orders that are sized together must not see each other's opens, if any of those is late.
        is_deferred, ends = np.zeros(len(bars), bool), starts.copy()
        for opens, closes in zip(timeline.opens, timeline.closes, strict=True):
            is_deferred[opens[opens != closes]] = True
        for place, (name, own) in enumerate(zip(assets, self._own, strict=True)):
            opens, closes, column = timeline.opens[place], timeline.closes[place], bars[:, place]
            column[opens, _holding.OPENING] = own[:, _holding.TRADED]
            column[opens, _holding.DEFERRED] = column[closes, _holding.DEFERRED] = is_deferred[
                opens
            ]
            edges = np.bincount(opens, minlength=len(bars)) - np.bincount(
                closes, minlength=len(bars)
            )
            column[:, _holding.STALE] = edges.cumsum()
            if timeline.delisted[place]:
                column[closes[-1] + 1 :][:1, _holding.DELISTED] = 1
            if name in self.stamped_at_close:
                column[:, : _holding.CLOSE] = column[:, [_holding.CLOSE]]
            durations = np.rint(own[:, _holding.DURATION] * SECONDS_PER_YEAR * 1e6).astype(np.int64)
            ends[closes] = np.maximum(ends[closes], starts[opens] + durations)
        self.bars = bars[timeline.first :]
        set_times(self.bars, self.times, (ends - starts)[timeline.first :])
        self.bars[0, :, _holding.DURATION] = 0.0  # An account opens at the first row's end.

    def as_saved(self) -> np.ndarray:
        """The bars as the checksum in an env's state covers them: each in the row of its start."""
        bars = self._laid_out(self.timeline.opens)[self.timeline.first :, :, : _holding.BREAK]
        bars.T[_holding.SPACING] = spacings(self.times)
        return np.ascontiguousarray(bars)

    def _laid_out(self, rows: Sequence[np.ndarray]) -> np.ndarray:
        every = np.arange(len(self.timeline.times))
        bars = np.zeros((len(every), len(rows), _holding.SHARED_BAR_FIELDS))
        for place, (own, at) in enumerate(zip(self._own, rows, strict=True)):
            latest = np.r_[0, own[:, _holding.CLOSE]][at.searchsorted(every, side="right")]
            bars[:, place, : _holding.CLOSE + 1] = latest[:, None]
            bars[at, place, : _holding.BAR_FIELDS] = own
        return bars
