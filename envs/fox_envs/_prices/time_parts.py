"""Times in more columns than a date and a clock: Year, Month, Day, Hour, Minute, AM/PM."""

from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from fox_envs._prices.calendar import looks_like_time
from fox_envs._prices.table import Table
from fox_envs._prices.time_cells import as_text
from fox_envs._prices.time_columns import find_time_columns
from fox_envs._prices.vocabulary import fold, meaning

_DATE_PARTS = (
    ("year", "yr", "yyyy", "jahr", "annee", "ano", "anno", "年"),
    ("month", "mon", "mm", "monat", "mois", "mes", "mese", "月"),
    ("day", "dd", "tag", "jour", "dia", "giorno", "日"),
)


def with_whole_times(table: Table, taken: set[int], trades: bool) -> tuple[Table, list[int]]:
    """`find_time_columns`, with any parts joined in new columns at the table's end."""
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

    half = next((c for c in range(len(names)) if _is_half_of_day(table, c)), None)
    if half is not None and _all_match(table, columns[-1], r"(.*[ T])?(0?[1-9]|1[0-2])(:\d\d)+"):
        table = _joined(table, [columns[-1], half], " ", "Time")
        table.names[half] = table.names[half] or "AM/PM"  # unnamed, it would pass for tickers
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


def _is_half_of_day(table: Table, column: int) -> bool:
    """AM and PM are tickers too, so a column needs both of them, or a name that says so."""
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
