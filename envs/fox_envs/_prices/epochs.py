"""Times written as a count: since 1970, in .NET ticks, or in a spreadsheet's days."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fox_envs._prices.notes import Notes
from fox_envs._prices.time_cells import PLAIN_NUMBER, UNIT, mostly

_TICKS_PER_SECOND, _SECONDS_BEFORE_1970 = 10**7, 62_135_596_800
_EPOCH_UNITS = ("seconds", "milliseconds", "microseconds", "nanoseconds")


def are_ticks(cells: list[str]) -> bool:
    """.NET counts 100 ns from the year 1. As nanoseconds, those would be odd instants in 1990."""
    return mostly(re.fullmatch(r"6[1-4]\d{9}0{7}", cell) for cell in cells) and not all(
        cell.endswith("0" * 10) for cell in cells if cell.isdecimal()
    )


def from_ticks(text: pa.ChunkedArray, notes: Notes) -> pd.DatetimeIndex:
    notes.say("times are .NET ticks")
    valid = pc.if_else(pc.match_substring_regex(text, r"^\d{18}$"), text, None).cast(pa.int64())
    since = pc.subtract(valid, _SECONDS_BEFORE_1970 * _TICKS_PER_SECOND)
    return _from_microseconds(pc.divide(since, 10).to_numpy())


def from_numbers(text: pa.ChunkedArray, notes: Notes) -> pd.DatetimeIndex:
    try:
        numbers = text.cast(pa.float64())
    except pa.ArrowInvalid:
        valid = pc.if_else(pc.match_substring_regex(text, PLAIN_NUMBER), text, None)
        numbers = pc.replace_substring(valid, ",", ".").cast(pa.float64())
    values = numbers.to_numpy()
    typical = np.nanmedian(np.abs(values))
    if typical < 1e5:
        notes.say("times are a spreadsheet's serial day numbers")
        seconds = np.round((np.where(values >= 1e4, values, np.nan) - 25_569) * 86_400)
        return _from_microseconds(seconds * 1e6)

    # Vendors have changed unit in mid-file. Near 1970, though, size does not tell the unit.
    powers = np.searchsorted([1e11, 1e14, 1e17], np.abs(np.nan_to_num(values, nan=typical)))
    seconds = values / 1000.0**powers
    if not 6e8 < np.nanmin(seconds) <= np.nanmax(seconds) < 4e9:
        powers = np.full_like(powers, np.median(powers))
    units = [_EPOCH_UNITS[power] for power in np.flatnonzero(np.bincount(powers))]
    notes.say(f"times are {' and '.join(units)} since 1970")
    microseconds = np.where(powers == 3, values / 1000, values * 1000.0 ** (2 - powers))
    return _from_microseconds(microseconds).tz_localize("UTC")


def _from_microseconds(values: np.ndarray) -> pd.DatetimeIndex:
    known = np.abs(values) < 7e15
    times = np.round(np.where(known, values, 0)).astype(np.int64).view(UNIT)
    return pd.DatetimeIndex(np.where(known, times, np.datetime64("NaT", "us")))
