"""Price series laid end to end as arrays, and the choice of where an episode runs."""

import bisect
import itertools
import sys
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from fox_envs._arguments import integer
from fox_envs._bars import ledger_bars
from fox_envs._errors import BarsError, InvalidInputError
from fox_envs._features import Features
from fox_envs._leaks import warn_of_leaks
from fox_envs._prices.load import as_series, checked_loading
from fox_envs._prices.times import UNIT
from fox_envs._prices.zones import first_at

TIMES_PER_BLOCK, BLOCKS_KEPT = 128, 512


class Market:
    """Positions inside a series are called bars, and positions in the joined arrays, rows."""

    def __init__(
        self,
        bars: Any,
        features: Features,
        start: Any,
        episode_length: int | None,
        loading: Mapping[str, Any] | None,
        session: Mapping[str, Any] | None,
        funding: str | None,
    ) -> None:
        loading = {**features._loading, **checked_loading(loading), "funding": funding}
        series = as_series(bars, features.columns, loading)
        for frame in series:
            warn_of_leaks(frame)
        self.indexes = [frame.index for frame in series]
        self._blocks: dict[tuple[int, int], list[pd.Timestamp]] = {}
        self.offsets = [0, *itertools.accumulate(map(len, series))]
        self.bars = np.concatenate(
            [ledger_bars(frame, slice(None), session, funding) for frame in series]
        )
        self.features = np.concatenate([features._rows(frame) for frame in series])
        self.times = np.concatenate([index.asi8 for index in self.indexes]).view(UNIT)
        self.length = len(self.bars)
        if episode_length is not None:
            self.length = integer("episode_length", episode_length, 1, sys.maxsize)

        self.firsts = [locate(index, start) for index in self.indexes]
        counts = [
            max(len(index) - first - self.length, 1)
            for index, first in zip(self.indexes, self.firsts, strict=True)
        ]
        self.starts_before = [0, *itertools.accumulate(counts)]

    def episode(self, rng: np.random.Generator, options: dict[str, Any]) -> tuple[int, int, int]:
        """Draw an episode evenly from all possible ones: its first row, last row and series."""
        low, high = 0, self.starts_before[-1]
        if "series" in options:
            which = integer("series", options["series"], 0)
            if which >= len(self.indexes):
                raise InvalidInputError(f"series must be below {len(self.indexes)}, got {which}")
            low, high = self.starts_before[which : which + 2]
        draw = int(rng.integers(low, high))
        which = bisect.bisect_right(self.starts_before, draw) - 1
        bar = self.firsts[which] + draw - self.starts_before[which]
        if "start" in options:
            bar = locate(self.indexes[which], options["start"])
        first = self.offsets[which] + bar
        return first, min(first + self.length, self.offsets[which + 1] - 1), which

    def time(self, row: int, which: int) -> pd.Timestamp:
        """Timestamps are made a block at a time: one made alone would cost more than a step."""
        block, at = divmod(row - self.offsets[which], TIMES_PER_BLOCK)
        if (which, block) not in self._blocks:
            if len(self._blocks) == BLOCKS_KEPT:
                self._blocks.clear()
            first = block * TIMES_PER_BLOCK
            self._blocks[which, block] = list(self.indexes[which][first : first + TIMES_PER_BLOCK])
        return self._blocks[which, block][at]


def locate(index: pd.DatetimeIndex, start: Any) -> int:
    """The bar that `start` names: a position, or the first bar at or after a time."""
    if len(index) < 2:
        raise BarsError(f"trading needs at least 2 bars, and there is {len(index)}")
    if isinstance(start, Integral | float):
        bar = integer("start", start, 0)
    else:
        try:
            time = pd.Timestamp(start)
        except (TypeError, ValueError) as error:
            raise InvalidInputError(
                f"start must be a bar's position or a time, got {start!r}"
            ) from error
        bar = first_at(index, time)
    if bar > len(index) - 2:
        raise InvalidInputError(
            f"start={start!r} leaves no bar to trade: there are {len(index)} bars, "
            f"and the last is at {index[-1]}"
        )
    return bar
