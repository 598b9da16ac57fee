"""From a table to each row's time: which columns hold it, and how they spell it."""

import contextlib
import re
from collections.abc import Iterable

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fox_envs._errors import BarsError, Option
from fox_envs._prices.calendar import (
    COMPACT,
    DATE_AND_CLOCK,
    GROUPED,
    REORDERINGS,
    Date,
    looks_like_time,
    parse_clock,
    parse_date,
)
from fox_envs._prices.notes import Notes, quoted
from fox_envs._prices.table import Table, plain_forms
from fox_envs._prices.vocabulary import VAGUE_TIME, meaning, words

UNIT = "datetime64[us]"
_PLAIN_NUMBER = r"^-?\d+([.,]\d*)?([eE]\+?\d+)?$"
_DAY_FRACTION = r"0(?:[.,]\d+)?"
_NUMERIC_CLOCK = rf"\d{{1,6}}|\d\d?\.\d\d(?:\.\d\d)?|{_DAY_FRACTION}"
_TICKS_PER_SECOND, _SECONDS_BEFORE_1970 = 10**7, 62_135_596_800
_MIDNIGHT = r"[ T]00:00:00[.0]*$"
# Each is applied to a column if it matches near either end.
_RESPELLINGS = (
    (r"^(\d{6,})\.0*$", r"\1"),
    (r"^(\d{8})(\d\d)$", r"\1 \2:00"),
    (COMPACT, r"\1 \2:\3:\4.\5"),
    (r"(:\d\d):?\.(\D|$)", r"\1\2"),  # what is left where that had no seconds or fraction
    *REORDERINGS,
)
_EPOCH_UNITS = ("seconds", "milliseconds", "microseconds", "nanoseconds")
_ORDER_NAMES = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}


def find_time_columns(table: Table, taken: set[int]) -> list[int]:
    """One column, or a date and a time of day. `taken` are known to hold something else."""
    sample = table.sample()
    cells = {
        column: [cell for cell in as_text(sample.columns[column][:40]).to_pylist() if cell]
        for column in range(len(table.names))
        if column not in taken
    }
    ranks = {c: m.rank for c in cells if (m := meaning(table.names[c])) and m.role == "time"}
    dated = [c for c in cells if _mostly(map(looks_like_time, cells[c]))]
    # Any large number could be a time, so a number needs a telling name or a leading place. One
    # that could also be a row's number needs more: a name that is clear, or no names at all.
    worded = [c for c in dated if not _mostly(re.match(_PLAIN_NUMBER, cell) for cell in cells[c])]
    if any(table.names):
        vague = [c for c in dated if c not in ranks or table.names[c].casefold() == "index"]
        dated = [
            c
            for c in dated
            if c not in vague or not re.match(r"\d{1,7}([.,]|$)", cells[c][0]) or c in worded
        ]
    leading = [c for c in dated if (c <= 2 or not table.names[c]) and not meaning(table.names[c])]
    candidates = sorted(set(ranks) & set(dated), key=ranks.__getitem__) or worded or leading
    if intact := [c for c in candidates if not _rounded_by_spreadsheet(cells[c])]:
        candidates = intact
    if not candidates:
        if ranks:
            return [min(ranks, key=ranks.__getitem__)]
        raise BarsError(
            f"no column holds dates or times. {table.inventory()} Name it with ",
            Option("columns", '{"time": ...}'),
            ", or give a DataFrame a DatetimeIndex.",
        )

    best = candidates[0]
    if best in ranks and best not in worded:
        # Equal names, such as "t" and "T", are the bar's two ends. A bar goes by its start.
        twins = [c for c in candidates if ranks[c] == ranks[best] and c not in worded]
        best = min(twins, key=lambda column: cells[column][0])
    if not _are_bare_dates(cells[best]):
        return [best]
    for other in sorted(ranks.keys() - {best}, key=ranks.__getitem__):
        counts_time = not re.search("(?i)day|month|period|index|dat[eau]", table.names[other])
        if ranks[other] <= VAGUE_TIME and _are_clocks(
            cells[other], _NUMERIC_CLOCK if counts_time else ""
        ):
            return [best, other]
        needed = ranks[other] < VAGUE_TIME or len(set(cells[best])) < len(cells[best])
        if other in candidates and needed and not _are_bare_dates(cells[other]):
            return [other]
    following = cells.get(best + 1, [])
    if _are_clocks(following, "") or (not ranks and _are_round_clocks(following)):
        return [best, best + 1]
    if _are_clocks(cells.get(best - 1, []), ""):
        return [best, best - 1]
    return [best]


def read_times(
    table: Table, columns: list[int], dayfirst: bool | None, notes: Notes
) -> pd.DatetimeIndex:
    """Each row's time, NaT where it cannot be read."""
    first = table.columns[columns[0]]
    if pa.types.is_timestamp(first.type) and len(columns) == 1:
        return pd.DatetimeIndex(first.to_pandas()).as_unit("us")
    text = as_text(first)
    if len(columns) == 2:
        dates = pc.replace_substring_regex(text, _MIDNIGHT, "")
        text = pc.binary_join_element_wise(dates, _clocks(as_text(table.columns[columns[1]])), " ")

    if _are_months(text):
        notes.say("dates are a year and a month")
        text = pc.replace_substring_regex(text, r"^(\d{4})(\d\d)$", r"\1-\2-01")

    ends = [cell for cell in text[:20].to_pylist() + text[-20:].to_pylist() if cell]
    if _mostly(re.match(_PLAIN_NUMBER, cell) for cell in ends) and not _are_digit_dates(ends):
        if _rounded_by_spreadsheet(ends):
            raise BarsError(
                f"{table.label(columns[0])} has times such as {quoted(ends[0])}, which a "
                "spreadsheet has rounded: export the file again"
            )
        times = _from_ticks(text, notes) if _are_ticks(ends) else _from_numbers(text, notes)
    elif (times := _from_iso(text)) is None:
        times = _from_words(text, ends, table, dayfirst, notes)

    name = table.names[columns[-1]]
    if times.tz is None and {"utc", "gmt"} & set(words(name)) and not re.search(r"\d", name):
        times = times.tz_localize("UTC")
    if times.tz is not None:
        notes.say("times are in UTC")
    return times


def as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_floating(column.type):
        with contextlib.suppress(pa.ArrowInvalid):
            column = column.cast(pa.int64())
    text = pc.utf8_trim_whitespace(column.cast(pa.string()))
    if _mostly(re.fullmatch(GROUPED, cell) for cell in text[:20].to_pylist() if cell):
        text = pc.replace_substring_regex(text, r"[^\pL\d]", "")
    return text


def _mostly(answers: Iterable[object]) -> bool:
    flags = [bool(answer) for answer in answers]
    return 2 * sum(flags) > len(flags)


def _rounded_by_spreadsheet(cells: list[str]) -> bool:
    return _mostly(re.fullmatch(r"\d[.,]\d{1,6}E\+\d\d", cell) for cell in cells)


def _are_bare_dates(cells: list[str]) -> bool:
    return _mostly(parse_date(re.sub(_MIDNIGHT, "", cell)) for cell in cells)


def _are_clocks(cells: list[str], other_form: str) -> bool:
    return _mostly(re.fullmatch(rf"\d\d?:\d\d.*|{other_form}", cell) for cell in cells)


def _are_round_clocks(cells: list[str]) -> bool:
    """Digits that are all whole minutes of a day, as a column of prices hardly ever is."""
    if not cells or not all(re.fullmatch(r"([01]\d|2[0-3])[0-5]\d(00)?", cell) for cell in cells):
        return False
    return any(cell[0] == "0" for cell in cells)


def _are_digit_dates(cells: list[str]) -> bool:
    """Numbers such as 20240131, 240131 and 202401310930, which are no count of seconds or days."""
    cells = [re.sub(r"\.0*$", "", cell) for cell in cells]
    if _mostly(len(cell) in (10, 12, 14, 17) and re.match(COMPACT, cell + "00") for cell in cells):
        return all(re.match(COMPACT, cell + "00") for cell in cells if cell.isdecimal())
    return any(len(cell) in (6, 7, 8) and cell.isdecimal() for cell in cells) and all(
        len(cell) <= 8 and cell[0] != "-" for cell in cells if cell.lstrip("-").isdecimal()
    )


def _are_months(text: pa.ChunkedArray) -> bool:
    """201001 may be 1 October 2020, but in a run of days some come after the 12th."""
    if not any(re.fullmatch(r"\d{6}", cell or "") for cell in text[:20].to_pylist()):
        return False
    cells = [cell for cell in pc.unique(text).to_pylist() if cell and cell.isdecimal()]
    return len(cells) > 12 and all(re.fullmatch(r"(1[89]|20)\d\d(0\d|1[0-2])", c) for c in cells)


def _are_ticks(cells: list[str]) -> bool:
    """.NET counts 100 ns from the year 1. As nanoseconds, those would be odd instants in 1990."""
    return _mostly(re.fullmatch(r"6[1-4]\d{9}0{7}", cell) for cell in cells) and not all(
        cell.endswith("0" * 10) for cell in cells if cell.isdecimal()
    )


def _from_ticks(text: pa.ChunkedArray, notes: Notes) -> pd.DatetimeIndex:
    notes.say("times are .NET ticks")
    valid = pc.if_else(pc.match_substring_regex(text, r"^\d{18}$"), text, None).cast(pa.int64())
    since = pc.subtract(valid, _SECONDS_BEFORE_1970 * _TICKS_PER_SECOND)
    return _from_microseconds(pc.divide(since, 10).to_numpy())


def _clocks(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Write 930, 0930, 93000 and a spreadsheet's 0.39583 as 09:30. The column tells which."""
    fractions = pc.match_substring_regex(text, f"^{_DAY_FRACTION}$")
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


def _from_iso(text: pa.ChunkedArray) -> pd.DatetimeIndex | None:
    """The fast path: every cell is ISO 8601, and all or none have an offset."""
    for zone in (None, "UTC"):
        for unit in ("us", "ns"):
            try:
                text[:10].cast(pa.timestamp(unit, zone))  # failing on all rows is slow
                values = text.cast(pa.timestamp(unit, zone)).to_numpy().astype(UNIT, copy=False)
            except pa.ArrowInvalid:
                continue
            values = np.where(_plausible(values), values, np.datetime64("NaT", "us"))
            return pd.DatetimeIndex(values).tz_localize(zone)
    return None


def _plausible(times: np.ndarray) -> np.ndarray:
    return (times >= np.datetime64("1700", "us")) & (times < np.datetime64("2201", "us"))


def _from_numbers(text: pa.ChunkedArray, notes: Notes) -> pd.DatetimeIndex:
    try:
        numbers = text.cast(pa.float64())
    except pa.ArrowInvalid:
        valid = pc.if_else(pc.match_substring_regex(text, _PLAIN_NUMBER), text, None)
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


def _from_words(
    text: pa.ChunkedArray, ends: list[str], table: Table, dayfirst: bool | None, notes: Notes
) -> pd.DatetimeIndex:
    """Split each cell in two, and parse only the distinct dates and the distinct times of day."""
    text = text.fill_null("")
    if not all(cell.isascii() for cell in ends):
        text = plain_forms(text)
    for pattern, replacement in _RESPELLINGS:
        if any(re.search(pattern, cell) for cell in text[:20].to_pylist() + text[-20:].to_pylist()):
            text = pc.replace_substring_regex(text, pattern, replacement)
    parts = pc.extract_regex(text, "(?s)" + DATE_AND_CLOCK).combine_chunks()
    days, clocks = (parts.field(name).dictionary_encode() for name in ("date", "clock"))
    day_of_row, clock_of_row = days.indices.to_numpy(), clocks.indices.to_numpy()

    spellings = days.dictionary.to_pylist()
    dates = [parse_date(spelling) for spelling in spellings]
    order = _choose_order(dates, spellings, day_of_row, table, dayfirst, notes)
    midnights = np.array([date and date.read(order) for date in dates], "datetime64[D]")
    read = [parse_clock(spelling) for spelling in clocks.dictionary.to_pylist()]
    since = np.array([clock and clock.microseconds for clock in read], "timedelta64[us]")
    times = midnights.astype(UNIT)[day_of_row] + since[clock_of_row]

    if zones := sorted({clock.zone for clock in read if clock and clock.zone}):
        notes.say(f"times are left as written, in {' and '.join(zones[:3])}")
        return pd.DatetimeIndex(times)
    offsets = np.array([clock and clock.offset for clock in read], "timedelta64[m]")[clock_of_row]
    if np.isnat(offsets).all():
        return pd.DatetimeIndex(times)
    if (bare := np.isnat(offsets) & ~np.isnat(times)).any():
        raise BarsError(
            f"{table.place(int(bare.argmax()))} has no UTC offset, but "
            f"{table.place(int(np.isnat(offsets).argmin()))} has one: give all times one, or none"
        )
    return pd.DatetimeIndex(times - offsets).tz_localize("UTC")


def _choose_order(
    dates: list[Date | None],
    spellings: list[str],
    day_of_row: np.ndarray,
    table: Table,
    dayfirst: bool | None,
    notes: Notes,
) -> str:
    """The one order of day, month and year that fits the whole column."""
    open_ones = {at: date for at, date in enumerate(dates) if date and len(date.orders) > 1}
    if not open_ones:
        return "ymd"
    allowed = {None: ("dmy", "mdy", "ymd"), True: ("dmy",), False: ("mdy", "ymd")}[dayfirst]
    if not any("mdy" in date.orders for date in open_ones.values()):
        allowed = ("dmy", "ymd")  # the month is a word, so dayfirst has nothing to settle
    readings = {order: [date.read(order) for date in open_ones.values()] for order in allowed}
    fewest = min(reading.count(None) for reading in readings.values())
    orders = [order for order in allowed if readings[order].count(None) == fewest]

    if "ymd" in orders and len(orders) > 1:
        # With two-digit years, the wrong reading leaps by years from row to row.
        def travel(order: str) -> int:
            days = [day.toordinal() for day in readings[order] if day]
            return int(np.abs(np.diff(days)).sum())

        other = min(travel(order) for order in orders[:-1])
        if travel("ymd") == other and dayfirst is None:
            notes.warn(f"assumed that the year comes last in {quoted(spellings[min(open_ones)])}")
        orders = ["ymd"] if travel("ymd") < other else orders[:-1]
    if len(orders) > 1 and readings["dmy"] != readings["mdy"]:
        pairs = zip(open_ones, readings["dmy"], readings["mdy"], strict=True)
        at = next(at for at, one, other in pairs if one != other)
        example = f"{quoted(spellings[at])} on {table.place(int((day_of_row == at).argmax()))}"
        if fewest or not re.search(r"\d\.\s?\d+\.", spellings[at]):
            raise BarsError(
                f"the dates are ambiguous: {example} could be day first or month first. Set ",
                Option("dayfirst", "True"),
                " or ",
                Option("dayfirst", "False"),
                ".",
            )
        notes.warn(
            f"assumed day first, as is usual with dots, in {example}; else set ", Option("dayfirst")
        )
    else:
        notes.say(f"dates are {_ORDER_NAMES[orders[0]]}")
    return orders[0]
