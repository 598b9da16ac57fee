"""Trading hours: on which bars orders are filled, and with which a session ends."""

import datetime as dt
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from fox_envs._errors import InvalidInputError, InvalidTypeError
from fox_envs._prices.options import as_zone

_KEYS = ("open", "close", "timezone", "flat")
_DAY = 86_400_000_000  # microseconds
_EXAMPLE = '{"open": "09:30", "close": "16:00", "timezone": "America/New_York", "flat": True}'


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
