"""Parsing the time columns into timestamps: ISO 8601, epochs, serial days and locale formats."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fox_envs._errors import BarsError
from fox_envs._prices.notes import Notes, quoted
from fox_envs._prices.options import Options
from fox_envs._prices.table import Table, normalize_unicode
from fox_envs._prices.times.dates import (
    COMPACT,
    DATE_AND_CLOCK,
    REORDERINGS,
    choose_order,
    parse_clock,
    parse_date,
)
from fox_envs._prices.times.detection import (
    DAY_FRACTION,
    MIDNIGHT,
    PLAIN_NUMBER,
    UNIT,
    as_text,
    mostly,
    rounded_by_spreadsheet,
)
from fox_envs._prices.times.zones import in_stated_zone, localize_by_offsets
from fox_envs._prices.vocabulary import words

# Each is applied to a column if it matches near either end.
_REWRITES = (
    (r"^(\d{6,})\.0*$", r"\1"),
    (r"^(\d{8})(\d\d)$", r"\1 \2:00"),
    (COMPACT, r"\1 \2:\3:\4.\5"),
    (r"(:\d\d):?\.(\D|$)", r"\1\2"),  # what is left where that had no seconds or fraction
    *REORDERINGS,
)

_TICKS_PER_SECOND, _SECONDS_BEFORE_1970 = 10**7, 62_135_596_800
_EPOCH_UNITS = ("seconds", "milliseconds", "microseconds", "nanoseconds")


class _Times(NamedTuple):
    times: pd.DatetimeIndex
    offsets: np.ndarray | None = None  # from UTC, if they were written
    order: str | None = None  # of day, month and year, if it was not ISO 8601's


def read_times(
    table: Table, columns: list[int], options: Options, notes: Notes
) -> pd.DatetimeIndex:
    """Each row's time in the source's own zone or `timezone=`. NaT where it cannot be parsed."""
    first = table.columns[columns[0]]
    if pa.types.is_timestamp(first.type) and len(columns) == 1:
        times = pd.DatetimeIndex(first.to_pandas()).as_unit("us")
    else:
        times, offsets, _ = _from_text(table, columns, options.dayfirst, notes)
        name = table.names[columns[-1]]
        if times.tz is None and {"utc", "gmt"} & set(words(name)) and not re.search(r"\d", name):
            times = times.tz_localize("UTC")
        if options.timezone is None and offsets is not None:
            return localize_by_offsets(times.tz_convert(None).to_numpy(), offsets, notes)
        if options.timezone is None and times.tz is not None:
            notes.info("times are in UTC")
    if options.timezone is None or times.isna().all():
        return times
    return in_stated_zone(times, options.timezone, table, notes)


def shared_dayfirst(table: Table, columns: list[int]) -> bool | None:
    """`dayfirst` as inferred from all instruments' rows, or None if it is uncertain."""
    dates = pc.unique(table.columns[columns[0]])
    if pa.types.is_timestamp(dates.type):
        return None
    distinct, notes = Table([""], [pa.chunked_array([dates])], np.arange(len(dates))), Notes()
    try:
        times, _, order = _from_text(distinct, [0], None, notes)
    except BarsError:
        return None
    has_digits = pc.match_substring_regex(as_text(distinct.columns[0]), r"\d").fill_null(False)
    is_sure = not any(note.is_warning for note in notes.entries)
    fits = not (times.isna() & has_digits.to_numpy()).any()
    return order == "dmy" if order and is_sure and fits else None


def _from_text(table: Table, columns: list[int], dayfirst: bool | None, notes: Notes) -> _Times:
    text = as_text(table.columns[columns[0]])
    if len(columns) == 2:
        dates = pc.replace_substring_regex(text, MIDNIGHT, "")
        text = pc.binary_join_element_wise(dates, _clocks(as_text(table.columns[columns[1]])), " ")

    if _are_months(text):
        notes.info("dates are a year and a month")
        text = pc.replace_substring_regex(text, r"^(\d{4})(\d\d)$", r"\1-\2-01")

    ends = [cell for cell in text[:20].to_pylist() + text[-20:].to_pylist() if cell]
    if mostly(re.match(PLAIN_NUMBER, cell) for cell in ends) and not _are_digit_dates(ends):
        if rounded_by_spreadsheet(ends):
            raise BarsError(
                f"{table.label(columns[0])} has times such as {quoted(ends[0])}, which a "
                "spreadsheet has rounded: export the file again"
            )
        return _Times((from_ticks if are_ticks(ends) else from_numbers)(text, notes))
    return _from_iso(text) or _from_locale(text, ends, table, dayfirst, notes)


def _are_digit_dates(cells: list[str]) -> bool:
    """Numbers such as 20240131, 240131 and 202401310930, which are no count of seconds or days."""
    cells = [re.sub(r"\.0*$", "", cell) for cell in cells]
    if mostly(len(cell) in (10, 12, 14, 17) and re.match(COMPACT, cell + "00") for cell in cells):
        return all(re.match(COMPACT, cell + "00") for cell in cells if cell.isdecimal())
    return any(len(cell) in (6, 7, 8) and cell.isdecimal() for cell in cells) and all(
        len(cell) <= 8 and cell[0] != "-" for cell in cells if cell.lstrip("-").isdecimal()
    )


def _are_months(text: pa.ChunkedArray) -> bool:
    """Whether six-digit dates are YYYYMM: as YYMMDD, some days would be above 12."""
    if not any(re.fullmatch(r"\d{6}", cell or "") for cell in text[:20].to_pylist()):
        return False
    cells = [cell for cell in pc.unique(text).to_pylist() if cell and cell.isdecimal()]
    return len(cells) > 12 and all(re.fullmatch(r"(1[89]|20)\d\d(0\d|1[0-2])", c) for c in cells)


def _clocks(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Rewrite 930, 0930, 93000 and a spreadsheet's 0.39583 as 09:30, by the whole column's form."""
    fractions = pc.match_substring_regex(text, f"^{DAY_FRACTION}$")
    if pc.all(pc.or_(fractions, pc.invert(pc.match_substring_regex(text, r"\d")))).as_py():
        days = pc.replace_substring(pc.if_else(fractions, text, None), ",", ".").cast(pa.float64())
        seconds = pc.round(pc.multiply(days, 86_400)).cast(pa.int64())
        return pc.utf8_slice_codeunits(seconds.cast(pa.timestamp("s")).cast(pa.string()), 11)
    digits = pc.match_substring_regex(text, r"^\d{1,6}$")
    if not pc.any(digits).as_py():
        return text
    longest = pc.max(pc.utf8_length(text.filter(digits))).as_py()
    if longest == 2 and pc.max(text.filter(digits).cast(pa.int64())).as_py() > 24:
        longest = 4  # minutes after midnight
    padded = pc.utf8_rpad(pc.utf8_lpad(text, longest + longest % 2, "0"), 6, "0")
    return pc.if_else(digits, pc.replace_substring_regex(padded, "(..)(..)(..)", r"\1:\2:\3"), text)


def _from_iso(text: pa.ChunkedArray) -> _Times | None:
    """The fast path: every cell is ISO 8601, and all or none have an offset."""
    for zone in (None, "UTC"):
        for unit in ("us", "ns"):
            try:
                text[:10].cast(pa.timestamp(unit, zone))  # failing on all rows is slow
                values = text.cast(pa.timestamp(unit, zone)).to_numpy().astype(UNIT, copy=False)
            except pa.ArrowInvalid:
                continue
            values = np.where(_plausible(values), values, np.datetime64("NaT", "us"))
            times = pd.DatetimeIndex(values).tz_localize(zone)
            return _Times(times, _iso_offsets(text) if zone else None)
    return None


def _iso_offsets(text: pa.ChunkedArray) -> np.ndarray | None:
    if pc.all(pc.ends_with(text, "Z"), min_count=0).as_py():
        return None
    ends = pc.binary_slice(text.fill_null("Z").cast(pa.binary()), -len("+00:00"), 2**31 - 1)
    ends = ends.combine_chunks().dictionary_encode()
    found = [
        re.search(r"([+-])(\d\d):?(\d\d)?$", end.decode()) for end in ends.dictionary.to_pylist()
    ]
    minutes = np.array(
        [int(f"{at[1]}1") * (60 * int(at[2]) + int(at[3] or 0)) if at else 0 for at in found],
        "timedelta64[m]",
    )
    return minutes[ends.indices.to_numpy()]


def _plausible(times: np.ndarray) -> np.ndarray:
    return (times >= np.datetime64("1700", "us")) & (times < np.datetime64("2201", "us"))


def _from_locale(
    text: pa.ChunkedArray, ends: list[str], table: Table, dayfirst: bool | None, notes: Notes
) -> _Times:
    """The general path: split cells into date and time, and parse each distinct value once."""
    text = text.fill_null("")
    if not all(cell.isascii() for cell in ends):
        text = normalize_unicode(text)
    for pattern, replacement in _REWRITES:
        if any(re.search(pattern, cell) for cell in text[:20].to_pylist() + text[-20:].to_pylist()):
            text = pc.replace_substring_regex(text, pattern, replacement)
    parts = pc.extract_regex(text, "(?s)" + DATE_AND_CLOCK).combine_chunks()
    days, clocks = (parts.field(name).dictionary_encode() for name in ("date", "clock"))
    day_of_row, clock_of_row = days.indices.to_numpy(), clocks.indices.to_numpy()

    spellings = days.dictionary.to_pylist()
    dates = [parse_date(spelling) for spelling in spellings]
    order = choose_order(dates, spellings, day_of_row, table, dayfirst, notes)
    midnights = np.array([date and date.read(order) for date in dates], "datetime64[D]")
    read = [parse_clock(spelling) for spelling in clocks.dictionary.to_pylist()]
    since = np.array([clock and clock.microseconds for clock in read], "timedelta64[us]")
    times = midnights.astype(UNIT)[day_of_row] + since[clock_of_row]

    if zones := sorted({clock.zone for clock in read if clock and clock.zone}):
        notes.info(f"times are left as written, in {' and '.join(zones[:3])}")
        return _Times(pd.DatetimeIndex(times), None, order)
    offsets = np.array([clock and clock.offset for clock in read], "timedelta64[m]")[clock_of_row]
    if np.isnat(offsets).all():
        return _Times(pd.DatetimeIndex(times), None, order)
    if (bare := np.isnat(offsets) & ~np.isnat(times)).any():
        raise BarsError(
            f"{table.place(int(bare.argmax()))} has no UTC offset, but "
            f"{table.place(int(np.isnat(offsets).argmin()))} has one: give all times one, or none"
        )
    return _Times(pd.DatetimeIndex(times - offsets).tz_localize("UTC"), offsets, order)


def are_ticks(cells: list[str]) -> bool:
    """Whether the cells are .NET ticks (100 ns since year 1), not epoch nanoseconds in 1990."""
    return mostly(re.fullmatch(r"6[1-4]\d{9}0{7}", cell) for cell in cells) and not all(
        cell.endswith("0" * 10) for cell in cells if cell.isdecimal()
    )


def from_ticks(text: pa.ChunkedArray, notes: Notes) -> pd.DatetimeIndex:
    notes.info("times are .NET ticks")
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
        notes.info("times are a spreadsheet's serial day numbers")
        seconds = np.round((np.where(values >= 1e4, values, np.nan) - 25_569) * 86_400)
        return _from_microseconds(seconds * 1e6)

    # Vendors have changed unit in mid-file. Near 1970, though, size does not tell the unit.
    powers = np.searchsorted([1e11, 1e14, 1e17], np.abs(np.nan_to_num(values, nan=typical)))
    seconds = values / 1000.0**powers
    if not 6e8 < np.nanmin(seconds) <= np.nanmax(seconds) < 4e9:
        powers = np.full_like(powers, np.median(powers))
    units = [_EPOCH_UNITS[power] for power in np.flatnonzero(np.bincount(powers))]
    notes.info(f"times are {' and '.join(units)} since 1970")
    microseconds = np.where(powers == 3, values / 1000, values * 1000.0 ** (2 - powers))
    return _from_microseconds(microseconds).tz_localize("UTC")


def _from_microseconds(values: np.ndarray) -> pd.DatetimeIndex:
    known = np.abs(values) < 7e15
    times = np.round(np.where(known, values, 0)).astype(np.int64).view(UNIT)
    return pd.DatetimeIndex(np.where(known, times, np.datetime64("NaT", "us")))
