"""Bars as the ledger's arrays: prices, tradability, session hours and elapsed time."""

import datetime as dt
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fox_envs._errors import EnvTypeError, EnvValueError
from fox_envs._ledger import holding
from fox_envs._prices.bar_ends import check_close_stamps
from fox_envs._prices.funding import funding_rates
from fox_envs._prices.options import as_zone
from fox_envs._prices.times.timeline import Timeline, bar_closes, microseconds

SECONDS_PER_YEAR = 365.25 * 24 * 3600
# If at least this many leading bars have no volume, it is unreported, and they are tradable.
UNREPORTED_BARS = 100
# Real bars seldom lack both wicks. If over WICKLESS_SHARE of the last WICK_WINDOW moving bars do,
# their highs and lows were synthesised from the opens and closes.
WICKLESS_SHARE, WICK_WINDOW, MIN_WICK_WINDOW = 0.25, 100, 30

_KEYS = ("open", "close", "timezone", "flat")
_DAY = 86_400_000_000  # microseconds
_EXAMPLE = '{"open": "09:30", "close": "16:00", "timezone": "America/New_York", "flat": True}'


def ledger_bars(
    frame: pd.DataFrame, rows: slice = slice(None), session: Any = None, funding: str | None = None
) -> np.ndarray:
    """The frame's `rows` as a (bars, holding.BAR_FIELDS) array."""
    part = frame.iloc[rows]
    opening, high, low, close = (part[n].to_numpy() for n in ("open", "high", "low", "close"))
    top, bottom = np.maximum(opening, close), np.minimum(opening, close)
    # The range is widened to hold the open and the close, so that no stop is missed.
    high, low = np.maximum(np.maximum(high, low), top), np.minimum(np.minimum(high, low), bottom)
    traded = _tradable(frame["volume"].to_numpy())[rows]
    ranged = _has_real_range((high == top) & (low == bottom), high > low)
    bars = np.zeros((len(part), holding.BAR_FIELDS))
    np.stack([opening, high, low, close], axis=1, out=bars[:, : holding.CLOSE + 1])
    bars[:, holding.TRADABLE], bars[:, holding.HAS_RANGE] = traded, ranged
    bars[:, holding.VOLUME] = part["volume"]
    if funding is not None:
        bars[:, holding.FUNDING] = funding_rates(frame, funding)[rows]
    durations = (bar_closes(frame.index) - microseconds(frame.index))[rows]
    if session is not None:
        inside, closing, left = (each[rows] for each in session_bars(frame.index, session))
        bars[:, holding.TRADABLE], bars[:, holding.FLATTEN] = traded & inside, closing
        durations = np.where(closing, np.minimum(durations, left), durations)
    set_times(bars, part.index, durations)
    return bars


class AlignedBars:
    """Several assets' bars, aligned on one `Timeline`.

    Each bar is in the row in which it closes. In other rows, an asset's prices are its last close.

    Attributes:
        timeline: The `Timeline` of the assets' `rows`.
        times: Its times, from the last before any asset can trade.
        bars: (times, assets, holding.SHARED_BAR_FIELDS).
        stamped_at_close: The assets whose timestamps may be bar closes. They fill at the close.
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
        self.stamped_at_close = check_close_stamps(assets)
        self._own = [
            ledger_bars(*each, session, funding) for each in zip(frames, rows, strict=True)
        ]
        for own in self._own:
            own[0, holding.TRADABLE] = 0

        bars, starts = self._aligned(timeline.closes), microseconds(timeline.times)
        # If a bar outlasts its row, all orders of that row are sized without seeing the opens.
        is_deferred, ends = np.zeros(len(bars), bool), starts.copy()
        for opens, closes in zip(timeline.opens, timeline.closes, strict=True):
            is_deferred[opens[opens != closes]] = True
        for asset, (name, own) in enumerate(zip(assets, self._own, strict=True)):
            opens, closes, column = timeline.opens[asset], timeline.closes[asset], bars[:, asset]
            column[opens, holding.OPENING] = own[:, holding.TRADABLE]
            column[opens, holding.DEFERRED] = column[closes, holding.DEFERRED] = is_deferred[opens]
            edges = np.bincount(opens, minlength=len(bars)) - np.bincount(
                closes, minlength=len(bars)
            )
            column[:, holding.STALE] = edges.cumsum()
            if timeline.delisted[asset]:
                column[closes[-1] + 1 :][:1, holding.DELISTED] = 1
            if name in self.stamped_at_close:
                column[:, : holding.CLOSE] = column[:, [holding.CLOSE]]
            durations = np.rint(own[:, holding.DURATION] * SECONDS_PER_YEAR * 1e6).astype(np.int64)
            ends[closes] = np.maximum(ends[closes], starts[opens] + durations)
        self.bars = bars[timeline.first :]
        set_times(self.bars, self.times, (ends - starts)[timeline.first :])
        self.bars[0, :, holding.DURATION] = 0.0  # An account opens at the first row's end.

    def as_saved(self) -> np.ndarray:
        """The bars for a saved state's checksum, which has each in the row of its start."""
        bars = self._aligned(self.timeline.opens)[self.timeline.first :, :, : holding.BREAK]
        bars.T[holding.SPACING] = spacings(self.times)
        return np.ascontiguousarray(bars)

    def _aligned(self, rows: Sequence[np.ndarray]) -> np.ndarray:
        all_rows = np.arange(len(self.timeline.times))
        bars = np.zeros((len(all_rows), len(rows), holding.ALIGNED_BAR_FIELDS))
        for asset, (own, at) in enumerate(zip(self._own, rows, strict=True)):
            latest = np.r_[0, own[:, holding.CLOSE]][at.searchsorted(all_rows, side="right")]
            bars[:, asset, : holding.CLOSE + 1] = latest[:, None]
            bars[at, asset, : holding.BAR_FIELDS] = own
        return bars


def set_times(bars: np.ndarray, index: pd.DatetimeIndex, durations: np.ndarray) -> None:
    """Write SPACING, BREAK and DURATION in years, from starts and durations in microseconds."""
    breaks = np.r_[0, np.diff(microseconds(index)) - durations[:-1]]
    bars.T[holding.SPACING] = spacings(index)
    bars.T[holding.BREAK] = breaks / 1e6 / SECONDS_PER_YEAR
    bars.T[holding.DURATION] = durations / 1e6 / SECONDS_PER_YEAR


def payments(bars: np.ndarray) -> np.ndarray:
    """The funding that a unit pays on each bar."""
    return bars[..., holding.FUNDING] * np.abs(bars[..., holding.OPEN])


def spacings(index: pd.DatetimeIndex) -> np.ndarray:
    """The time in years from each previous bar's start."""
    times = microseconds(index)
    return np.diff(times, prepend=times[0]) / 1e6 / SECONDS_PER_YEAR


def _tradable(volume: np.ndarray) -> np.ndarray:
    traded = volume > 0
    first = int(traded.argmax()) if traded.any() else len(traded)
    if first >= min(UNREPORTED_BARS, len(traded)):
        traded[:first] = True
    return traded


def _has_real_range(wickless: np.ndarray, moving: np.ndarray) -> np.ndarray:
    ranged, bare = np.ones(len(moving), bool), wickless[moving]
    if len(bare) >= MIN_WICK_WINDOW and bare.any():
        share = pd.Series(bare).rolling(min(WICK_WINDOW, len(bare))).mean().bfill().to_numpy()
        ranged[moving] = ~bare | (share <= WICKLESS_SHARE)
    return ranged


def session_bars(index: pd.DatetimeIndex, session: Any) -> tuple[np.ndarray, ...]:
    """Per bar: whether it is in the session, whether it closes flat, and microseconds left.

    With `flat`, positions are closed on a session's last bar. On a short day that bar is found from
    the next one's start. This is no look-ahead: a trader knows the exchange's calendar.
    """
    if not isinstance(session, Mapping):
        raise EnvTypeError(f"session must be a dict like {_EXAMPLE}, got {session!r}")
    if not {"open", "close"} <= session.keys() <= set(_KEYS):
        raise EnvValueError(
            f"session needs open and close, and may have timezone and flat: it has {list(session)}"
        )
    if not isinstance(flat := session.get("flat", False), bool):
        raise EnvValueError(f"the session's flat must be true or false, got {flat!r}")
    if (zone := as_zone(session.get("timezone"))) is not None:
        if index.tz is None:
            raise EnvValueError(
                f"the session is in {zone}, and the bars' times have no zone. Say which they are "
                "in with the loading option timezone, such as UTC"
            )
        index = index.tz_convert(zone)
    opening, closing = (_time_of_day(key, session[key]) for key in _KEYS[:2])
    length, clock = (closing - opening) % _DAY or _DAY, index.tz_localize(None).as_unit("us").asi8
    day, since = np.divmod(clock - opening, _DAY)
    inside = since < length
    if not inside.any():
        raise EnvValueError(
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
        raise EnvValueError(
            f'the session\'s {key} must be a time of day such as "09:30", in quotes, got {value!r}'
        ) from None
    return ((time.hour * 60 + time.minute) * 60 + time.second) * 1_000_000


def _padded(text: str) -> str:
    hours, minutes = text.strip().split(":", 1)
    return f"{'0' if hours == '24' else hours:0>2}:{minutes}"
