"""Bars as the ledger reads them: the prices, and what can be filled on each."""

import datetime as dt
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fox_envs._errors import InvalidInputError, InvalidTypeError
from fox_envs._ledger import holding
from fox_envs._prices.bar_ends import check_stamps
from fox_envs._prices.funding import funding_rates
from fox_envs._prices.options import as_zone
from fox_envs._prices.times.timeline import Timeline, bar_closes, microseconds

SECONDS_PER_YEAR = 365.25 * 24 * 3600
# An opening stretch without volume is unreported, and not idle, if it is this long.
UNREPORTED_BARS = 100
# Real bars seldom lack both wicks. Where this share of the latest moving bars does, their highs
# and lows were made from the opens and closes.
WICKLESS_SHARE, WICKS_COUNTED, FEWEST_COUNTED = 0.25, 100, 30

_KEYS = ("open", "close", "timezone", "flat")
_DAY = 86_400_000_000  # microseconds
_EXAMPLE = '{"open": "09:30", "close": "16:00", "timezone": "America/New_York", "flat": True}'


def ledger_bars(
    frame: pd.DataFrame, rows: slice = slice(None), session: Any = None, funding: str | None = None
) -> np.ndarray:
    """A row for each of the frame's `rows`, with the fields that `_holding` names."""
    part = frame.iloc[rows]
    opening, high, low, close = (part[n].to_numpy() for n in ("open", "high", "low", "close"))
    top, bottom = np.maximum(opening, close), np.minimum(opening, close)
    # The range is widened to hold the open and the close, so that no stop is missed.
    high, low = np.maximum(np.maximum(high, low), top), np.minimum(np.minimum(high, low), bottom)
    traded = _traded(frame["volume"].to_numpy())[rows]
    ranged = _ranged((high == top) & (low == bottom), high > low)
    bars = np.zeros((len(part), holding.BAR_FIELDS))
    np.stack([opening, high, low, close], axis=1, out=bars[:, : holding.CLOSE + 1])
    bars[:, holding.TRADED], bars[:, holding.RANGED] = traded, ranged
    bars[:, holding.VOLUME] = part["volume"]
    if funding is not None:
        bars[:, holding.FUNDING] = funding_rates(frame, funding)[rows]
    durations = (bar_closes(frame.index) - microseconds(frame.index))[rows]
    if session is not None:
        inside, closing, left = (each[rows] for each in session_bars(frame.index, session))
        bars[:, holding.TRADED], bars[:, holding.CLOSING] = traded & inside, closing
        durations = np.where(closing, np.minimum(durations, left), durations)
    set_times(bars, part.index, durations)
    return bars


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
            own[0, holding.TRADED] = 0

        bars, starts = self._laid_out(timeline.closes), microseconds(timeline.times)
        # Orders that are sized together must not see each other's opens, if any of those is late.
        is_deferred, ends = np.zeros(len(bars), bool), starts.copy()
        for opens, closes in zip(timeline.opens, timeline.closes, strict=True):
            is_deferred[opens[opens != closes]] = True
        for place, (name, own) in enumerate(zip(assets, self._own, strict=True)):
            opens, closes, column = timeline.opens[place], timeline.closes[place], bars[:, place]
            column[opens, holding.OPENING] = own[:, holding.TRADED]
            column[opens, holding.DEFERRED] = column[closes, holding.DEFERRED] = is_deferred[opens]
            edges = np.bincount(opens, minlength=len(bars)) - np.bincount(
                closes, minlength=len(bars)
            )
            column[:, holding.STALE] = edges.cumsum()
            if timeline.delisted[place]:
                column[closes[-1] + 1 :][:1, holding.DELISTED] = 1
            if name in self.stamped_at_close:
                column[:, : holding.CLOSE] = column[:, [holding.CLOSE]]
            durations = np.rint(own[:, holding.DURATION] * SECONDS_PER_YEAR * 1e6).astype(np.int64)
            ends[closes] = np.maximum(ends[closes], starts[opens] + durations)
        self.bars = bars[timeline.first :]
        set_times(self.bars, self.times, (ends - starts)[timeline.first :])
        self.bars[0, :, holding.DURATION] = 0.0  # An account opens at the first row's end.

    def as_saved(self) -> np.ndarray:
        """The bars as the checksum in an env's state covers them: each in the row of its start."""
        bars = self._laid_out(self.timeline.opens)[self.timeline.first :, :, : holding.BREAK]
        bars.T[holding.SPACING] = spacings(self.times)
        return np.ascontiguousarray(bars)

    def _laid_out(self, rows: Sequence[np.ndarray]) -> np.ndarray:
        every = np.arange(len(self.timeline.times))
        bars = np.zeros((len(every), len(rows), holding.SHARED_BAR_FIELDS))
        for place, (own, at) in enumerate(zip(self._own, rows, strict=True)):
            latest = np.r_[0, own[:, holding.CLOSE]][at.searchsorted(every, side="right")]
            bars[:, place, : holding.CLOSE + 1] = latest[:, None]
            bars[at, place, : holding.BAR_FIELDS] = own
        return bars


def set_times(bars: np.ndarray, index: pd.DatetimeIndex, durations: np.ndarray) -> None:
    """Fill in the last axis' times, from each row's start and its duration in microseconds."""
    breaks = np.r_[0, np.diff(microseconds(index)) - durations[:-1]]
    bars.T[holding.SPACING] = spacings(index)
    bars.T[holding.BREAK] = breaks / 1e6 / SECONDS_PER_YEAR
    bars.T[holding.DURATION] = durations / 1e6 / SECONDS_PER_YEAR


def payments(bars: np.ndarray) -> np.ndarray:
    """The funding that a unit pays on each bar."""
    return bars[..., holding.FUNDING] * np.abs(bars[..., holding.OPEN])


def spacings(index: pd.DatetimeIndex) -> np.ndarray:
    """The years since each previous time."""
    times = microseconds(index)
    return np.diff(times, prepend=times[0]) / 1e6 / SECONDS_PER_YEAR


def _traded(volume: np.ndarray) -> np.ndarray:
    traded = volume > 0
    first = int(traded.argmax()) if traded.any() else len(traded)
    if first >= min(UNREPORTED_BARS, len(traded)):
        traded[:first] = True
    return traded


def _ranged(wickless: np.ndarray, moving: np.ndarray) -> np.ndarray:
    ranged, bare = np.ones(len(moving), bool), wickless[moving]
    if len(bare) >= FEWEST_COUNTED and bare.any():
        share = pd.Series(bare).rolling(min(WICKS_COUNTED, len(bare))).mean().bfill().to_numpy()
        ranged[moving] = ~bare | (share <= WICKLESS_SHARE)
    return ranged


def session_bars(index: pd.DatetimeIndex, session: Any) -> tuple[np.ndarray, ...]:
    """For each bar: if it starts within the hours, if it ends flat, and the microseconds left.

    A session's last bar ends flat. It is known by the clock, or on a short day by when the next
    one starts, which a trader knows from the exchange's calendar.
    """
    if not isinstance(session, Mapping):
        raise InvalidTypeError(f"session must be a dict like {_EXAMPLE}, got {session!r}")
    if not {"open", "close"} <= session.keys() <= set(_KEYS):
        raise InvalidInputError(
            f"session needs open and close, and may have timezone and flat: it has {list(session)}"
        )
    if not isinstance(flat := session.get("flat", False), bool):
        raise InvalidInputError(f"the session's flat must be true or false, got {flat!r}")
    if (zone := as_zone(session.get("timezone"))) is not None:
        if index.tz is None:
            raise InvalidInputError(
                f"the session is in {zone}, and the bars' times have no zone. Say which they are "
                "in with the loading option timezone, such as UTC"
            )
        index = index.tz_convert(zone)
    opening, closing = (_time_of_day(key, session[key]) for key in _KEYS[:2])
    length, clock = (closing - opening) % _DAY or _DAY, index.tz_localize(None).as_unit("us").asi8
    day, since = np.divmod(clock - opening, _DAY)
    inside = since < length
    if not inside.any():
        raise InvalidInputError(
            f"no bar starts between {session['open']} and {session['close']}: the first is at "
            f"{index[0]}. A session needs bars shorter than it, and the right time zone"
        )
    spacing = np.median(np.diff(index.as_unit("us").asi8)) if len(index) > 1 else 0
    is_last = np.append(~inside[1:] | (day[1:] != day[:-1]), since[-1] + spacing >= length)
    return inside, inside & is_last & flat, length - since


def _time_of_day(key: str, value: Any) -> int:
    try:
        time = value if isinstance(value, dt.time) else dt.time.fromisoformat(_padded(value))
    except (TypeError, ValueError, AttributeError):
        raise InvalidInputError(
            f'the session\'s {key} must be a time of day such as "09:30", in quotes, got {value!r}'
        ) from None
    return ((time.hour * 60 + time.minute) * 60 + time.second) * 1_000_000


def _padded(text: str) -> str:
    hours, minutes = text.strip().split(":", 1)
    return f"{'0' if hours == '24' else hours:0>2}:{minutes}"
