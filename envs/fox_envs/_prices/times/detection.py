"""Finding the columns that hold the time, and joining one that is split over several."""

import contextlib
import re
from collections.abc import Iterable
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from fox_envs._errors import BarsError, Option
from fox_envs._prices.table import Table
from fox_envs._prices.times.dates import GROUPED, looks_like_time, parse_date
from fox_envs._prices.vocabulary import VAGUE_TIME, fold, meaning, names_end, names_start

_DATE_PARTS = (
    ("year", "yr", "yyyy", "jahr", "annee", "ano", "anno", "年"),
    ("month", "mon", "mm", "monat", "mois", "mes", "mese", "月"),
    ("day", "dd", "tag", "jour", "dia", "giorno", "日"),
)

UNIT = "datetime64[us]"
PLAIN_NUMBER = r"^-?\d+([.,]\d*)?([eE]\+?\d+)?$"
DAY_FRACTION = r"0(?:[.,]\d+)?"
MIDNIGHT = r"[ T]00:00:00[.0]*$"
_NUMERIC_CLOCK = rf"\d{{1,6}}|\d\d?\.\d\d(?:\.\d\d)?|{DAY_FRACTION}"


def assemble_time_columns(table: Table, taken: set[int], trades: bool) -> tuple[Table, list[int]]:
    """Find the time columns, and append joined ones for split parts (year, month, day)."""
    names = [fold(name) for name in table.names]
    date = [next((c for c, name in enumerate(names) if name in part), -1) for part in _DATE_PARTS]
    if min(date) >= 0 and not _has_dates(table):
        table = _joined(table, date, "-", "Date")
    columns = find_time_columns(table, taken, trades)

    clock = columns[-1]
    if len(columns) == 2 and _all_match(table, clock, r"\d\d?"):
        parts = [clock]
        for column, unit in enumerate(("min", "sec"), clock + 1):
            if column >= len(names) or not names[column].startswith(unit):
                break
            if _all_match(table, column, r"[0-5]?\d"):
                parts.append(column)
        if len(parts) > 1:
            table = _joined(table, parts, ":", "Time")
            columns[-1] = len(table.names) - 1

    am_pm = next((c for c in range(len(names)) if _is_am_pm(table, c)), None)
    if am_pm is not None and _all_match(table, columns[-1], r"(.*[ T])?(0?[1-9]|1[0-2])(:\d\d)+"):
        table = _joined(table, [columns[-1], am_pm], " ", "Time")
        table.names[am_pm] = table.names[am_pm] or "AM/PM"  # unnamed, it would pass for tickers
        columns[-1] = len(table.names) - 1
    return table, columns


def _has_dates(table: Table) -> bool:
    """Whether some column holds whole dates. A volume is a number that could pass for one."""
    for name, column in zip(table.names, table.columns, strict=True):
        cells = [cell for cell in as_text(column[:20]).to_pylist() if cell]
        named = any(word in fold(name) for word in ("date", "time", "unix"))
        if any(looks_like_time(c) and (named or not c.replace(".", "").isdecimal()) for c in cells):
            return True
    return False


def _is_am_pm(table: Table, column: int) -> bool:
    """Whether a column is AM/PM. Both are tickers, so it needs both values or that name."""
    name = table.names[column]
    if meaning(name) or not _all_match(table, column, r"(?i:[ap]\.?m\.?)"):
        return False
    return "pm" in fold(name) or len(pc.unique(table.columns[column].drop_null())) > 1


def _all_match(table: Table, column: int, pattern: str) -> bool:
    cells = table.columns[column]
    return not pa.types.is_timestamp(cells.type) and all(
        pc.all(pc.match_substring_regex(as_text(part), f"^({pattern})$")).as_py()
        for part in (cells[:20], cells)  # most columns fail at once
    )


def _joined(table: Table, columns: list[int], mark: str, name: str) -> Table:
    parts = [pc.utf8_lpad(as_text(table.columns[column]), 2, "0") for column in columns]
    whole = pc.binary_join_element_wise(*parts, mark)
    return replace(table, names=[*table.names, name], columns=[*table.columns, whole])


def find_time_columns(table: Table, taken: set[int], trades: bool) -> list[int]:
    """One datetime column, or a date and a time-of-day column. `taken` are excluded.

    With no header, `trades` may begin with an id or a price that could pass for a time.
    """
    sample = table.sample()
    cells = {
        column: [cell for cell in as_text(sample.columns[column][:40]).to_pylist() if cell]
        for column in range(len(table.names))
        if column not in taken
    }
    ranks: dict[int, float] = {
        c: m.rank for c in cells if (m := meaning(table.names[c])) and m.role == "time"
    }
    # Prefer a bar's start, after a DataFrame's index. A constant start is a contract's.
    starts = [c for c in ranks if names_start(table.names[c])]
    starts = [c for c in starts if len(sample.columns[c].unique()) > 1 or len(table) == 1]
    ranks |= {c: 0.5 + ranks[c] / (4 * VAGUE_TIME) for c in starts}
    dated = [c for c in cells if mostly(map(looks_like_time, cells[c]))]
    # Any large number could be a time, so a numeric column needs a time-like name or an early
    # position. One that could be a row number needs an explicit name, or a file with no header.
    textual = [c for c in dated if not mostly(re.match(PLAIN_NUMBER, cell) for cell in cells[c])]
    if any(table.names):
        unnamed = [c for c in dated if c not in ranks or table.names[c].casefold() == "index"]
        dated = [
            c
            for c in dated
            if c not in unnamed or not re.match(r"\d{1,7}([.,]|$)", cells[c][0]) or c in textual
        ]
    leading = [c for c in dated if (c <= 2 or not table.names[c]) and not meaning(table.names[c])]
    candidates = sorted(set(ranks) & set(dated), key=ranks.__getitem__) or textual or leading
    if intact := [c for c in candidates if not rounded_by_spreadsheet(cells[c])]:
        candidates = intact
    if not candidates:
        if ranks:
            return [min(ranks, key=ranks.__getitem__)]
        raise BarsError(
            f"no column holds dates or times. {table.describe_columns()} Name it with ",
            Option("columns", '{"time": ...}'),
            ", or give a DataFrame a DatetimeIndex.",
        )

    best = candidates[0]
    if trades and not ranks and best not in textual and not _are_bar_times(cells[best]):
        best = next((c for c in candidates if _are_fine_epochs(cells[c])), best)
    if best in ranks and best not in textual:
        # Equal names, such as "t" and "T", are the bar's start and end. Take the start.
        equals = [c for c in candidates if ranks[c] == ranks[best] and c not in textual]
        best = min(equals, key=lambda column: cells[column][0])
    if not _are_bare_dates(cells[best]):
        # A generic time column that equals the end column holds ends, so use the one named so.
        ends = [c for c in candidates if names_end(table.names[c]) and cells[c] == cells[best]]
        return [best if best in starts or not ends else ends[0]]
    for other in sorted(ranks.keys() - {best}, key=ranks.__getitem__):
        counts_time = not re.search("(?i)day|month|period|index|dat[eau]", table.names[other])
        # Beside daily bars, a "Close Time" is when the last trade was.
        repeats = len(set(cells[best])) < len(cells[best])
        is_own = ranks[other] <= VAGUE_TIME or (repeats and names_end(table.names[other]))
        if is_own and _are_clocks(cells[other], _NUMERIC_CLOCK if counts_time else ""):
            return [best, other]
        needed = ranks[other] < VAGUE_TIME or repeats
        if other in candidates and needed and not _are_bare_dates(cells[other]):
            return [other]
    following = cells.get(best + 1, [])
    if _are_clocks(following, "") or (not ranks and _are_round_clocks(following)):
        return [best, best + 1]
    if _are_clocks(cells.get(best - 1, []), ""):
        return [best, best - 1]
    return [best]


def _are_bare_dates(cells: list[str]) -> bool:
    return mostly(parse_date(re.sub(MIDNIGHT, "", cell)) for cell in cells)


def _are_bar_times(cells: list[str]) -> bool:
    whole_minutes = all(re.fullmatch(r"\d{9,19}", c) and int(c) % 60 == 0 for c in cells)
    return whole_minutes or all(re.fullmatch(r"(19|20)\d\d[01]\d[0-3]\d", c) for c in cells)


def _are_fine_epochs(cells: list[str]) -> bool:
    """Whether the cells are sorted epochs in milliseconds or finer: too long for ids."""
    in_order = cells in (sorted(cells), sorted(cells, reverse=True))
    return in_order and all(re.fullmatch(r"[12]\d{9}(\d{3}){1,3}", cell) for cell in cells)


def _are_clocks(cells: list[str], other_form: str) -> bool:
    return mostly(re.fullmatch(rf"\d\d?:\d\d.*|{other_form}", cell) for cell in cells)


def _are_round_clocks(cells: list[str]) -> bool:
    """Whether the cells are all HHMM or HHMM00, as prices hardly ever are."""
    if not cells or not all(re.fullmatch(r"([01]\d|2[0-3])[0-5]\d(00)?", cell) for cell in cells):
        return False
    return any(cell[0] == "0" for cell in cells)


def as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_floating(column.type):
        with contextlib.suppress(pa.ArrowInvalid):
            column = column.cast(pa.int64())
    text = pc.utf8_trim_whitespace(column.cast(pa.string()))
    if mostly(re.fullmatch(GROUPED, cell) for cell in text[:20].to_pylist() if cell):
        text = pc.replace_substring_regex(text, r"[^\pL\d]", "")
    return text


def mostly(answers: Iterable[object]) -> bool:
    flags = [bool(answer) for answer in answers]
    return 2 * sum(flags) > len(flags)


def rounded_by_spreadsheet(cells: list[str]) -> bool:
    return mostly(re.fullmatch(r"\d[.,]\d{1,6}E\+\d\d", cell) for cell in cells)
