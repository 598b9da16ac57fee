"""`resample=`: aggregating trades, or short bars, into longer bars."""

import datetime as dt
import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from fox_envs._errors import EnvValueError, Option, Part
from fox_envs._prices.notes import Notes, counted
from fox_envs._prices.table import SAMPLE_ROWS

# As on exchanges, "m" is a minute and "M" a month.
_MONTH = r"M[SE]?|(?i:mo|months?)"
_MICROSECONDS = {
    r"ms": 10**3,
    r"(?i:s|secs?|seconds?)": 10**6,
    r"m|T|(?i:mins?|minutes?)": 60 * 10**6,
    r"(?i:h|hrs?|hours?)": 3600 * 10**6,
    r"(?i:d|days?)": 86_400 * 10**6,
    r"(?i:w|wk|weeks?)": 7 * 86_400 * 10**6,
}
_HOUR, _WEEK = np.timedelta64(1, "h"), np.timedelta64(1, "W")
_MONDAY = np.datetime64("1970-01-05", "us")
_AGGREGATIONS = {"open": "first", "high": "max", "low": "min", "close": "last", "volume": "sum"}

RESAMPLE: tuple[Part, ...] = ("join them into bars with ", Option("resample", '"1min"'))


class BarLength(NamedTuple):
    text: str
    months: int = 0
    microseconds: int = 0


def as_length(resample: object) -> BarLength | None:
    if resample is None:
        return None
    text = str(resample).strip()
    if isinstance(resample, dt.timedelta) and resample >= pd.Timedelta(1, "ms"):
        return BarLength(text, microseconds=resample // pd.Timedelta(1, "us"))
    if match := re.fullmatch(r"([1-9]\d{0,3})?\s*([a-zA-Z]+)", text):
        count = int(match[1] or 1)
        if re.fullmatch(_MONTH, match[2]):
            return BarLength(text, months=count)
        for unit, microseconds in _MICROSECONDS.items():
            if re.fullmatch(unit, match[2]):
                return BarLength(text, microseconds=count * microseconds)
    raise EnvValueError(
        'resample must be a count from 1 to 9,999 and a unit, such as "30s", "5min", "4h", "1D", '
        f'"1W" or "1M", got {resample!r}'
    )


def resampled(
    rows: pd.DataFrame, length: BarLength, are_trades: bool, notes: Notes
) -> pd.DataFrame:
    """Aggregate time-sorted rows. An empty interval gets no bar. Extra columns keep the last."""
    aggregations = dict.fromkeys(rows.columns, "last") | _AGGREGATIONS
    bars = rows.groupby(_starts(rows.index, length).rename("time")).agg(aggregations)
    bars.index = pd.DatetimeIndex(bars.index, freq=None)
    bars.attrs = rows.attrs
    kind = "trade" if are_trades else "bar"
    notes.info(f"joined {counted(len(rows), kind)} into bars of {length.text}")
    if not are_trades and length.microseconds and len(rows) > 1:
        spacing = int(np.diff(rows.index.asi8).min())
        # DST makes daily spacing uneven, so divisibility is checked only for intraday bars.
        if length.microseconds < spacing or (spacing < 8e10 and length.microseconds % spacing):
            notes.warn(
                f"the bars are {pd.Timedelta(spacing, 'us').to_pytimedelta()} apart, so they do "
                f"not fit into bars of {length.text}: set ",
                Option("resample"),
                " to a multiple of that",
            )
    return bars


def _starts(times: pd.DatetimeIndex, length: BarLength) -> pd.DatetimeIndex:
    """The start of each row's bar, aligned to the local calendar and not to the first row."""
    clock = times.tz_localize(None).to_numpy()
    if length.months:
        months = clock.astype("datetime64[M]")
        starts = (months - months.astype(np.int64) % length.months).astype(clock.dtype)
    else:
        step = np.timedelta64(length.microseconds, "us")
        past = (clock - (np.datetime64(0, "us") if step % _WEEK else _MONDAY)) % step
        if not _HOUR % step:
            return times - past  # an hour that repeats gives bars of its own
        starts = clock - past
    first_pass = np.ones(len(times), bool)
    return pd.DatetimeIndex(starts).tz_localize(times.tz, first_pass, "shift_forward")


def are_irregular(times: pd.DatetimeIndex) -> bool:
    """Whether intraday times repeat or are unevenly spaced, as those of trades are."""
    known = times[: 2 * SAMPLE_ROWS].dropna()
    if len(known) < 2 or (known == known.normalize()).all():
        return False
    steps = np.diff(np.sort(known.asi8))
    if not steps.any():
        return True
    return bool((steps % (60 * 10**6)).any() and (steps != np.median(steps)).mean() > 0.3) or bool(
        (steps == 0).mean() > 0.2
    )
