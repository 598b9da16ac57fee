"""The Excel reader: choose the sheet with prices, and parse it as delimited text."""

import csv
import io
import re
import zipfile
import zlib
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from fox_envs._errors import BarsError, Option
from fox_envs._prices.formats.delimited import read_table
from fox_envs._prices.formats.limits import (
    SHEET_CELL_BYTES,
    WORKBOOK_SHARE,
    check_columns,
    check_size,
)
from fox_envs._prices.formats.sniffing import HEAD_LINES, is_data, is_number
from fox_envs._prices.notes import Notes, listed
from fox_envs._prices.options import Options
from fox_envs._prices.table import Table

_OLD_EXCEL = b"\xd0\xcf\x11\xe0"
# Matches the address of a non-empty cell. A cell with only a style is self-closing.
_CELL = re.compile(rb"""\sr=["']([A-Z]{1,7})(\d{1,10})["'][^<>/]*>""")
_BLOCK = 1 << 22


def is_workbook(data: bytes) -> bool:
    """Whether `data` is .xlsx or .xls. Plain zip archives have already been extracted."""
    return data.startswith((b"PK\x03\x04", _OLD_EXCEL))


def read_workbook(data: bytes, wanted: Collection[str], options: Options, notes: Notes) -> Table:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        if not data.startswith(_OLD_EXCEL):
            _check_package(data, options.max_bytes)
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        name, sheet = _choose_sheet(book, options)
        rows = sheet.to_python(skip_empty_area=False)
    except (CalamineError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise BarsError(
            f"the workbook is damaged, incomplete or has a password ({error}): "
            "save the sheet as CSV"
        ) from error
    notes.info(f"read sheet {name!r}")
    text = io.StringIO()
    cells = ([_cell_text(cell, options.decimal or ".") for cell in row] for row in rows)
    csv.writer(text, lineterminator="\n").writerows(cells)
    table = read_table(text.getvalue().encode(), wanted, notes)
    return replace(table, unit="row", machine_written=True)


def _check_package(data: bytes, max_bytes: int) -> None:
    with zipfile.ZipFile(io.BytesIO(data)) as package:
        if "xl/workbook.xml" not in package.namelist():
            raise BarsError(
                "this is no .xlsx or .xls workbook: save the sheet as CSV or .xlsx, or if it is an "
                "archive, unpack it"
            )
        size = sum(part.file_size for part in package.infolist())
        check_size(size, max_bytes, "the unpacked workbook", WORKBOOK_SHARE)
        for part in package.infolist():
            _check_range(package.read(part), max_bytes)


def _check_range(xml: bytes, max_bytes: int) -> None:
    """Limit a sheet's used range, since calamine allocates every cell up to the farthest."""
    rows = columns = 0
    for start in range(0, len(xml), _BLOCK):
        if cells := _CELL.findall(xml, start, start + _BLOCK + 1000):
            letters, numbers = zip(*cells, strict=True)
            rows = max(rows, *map(int, set(numbers)))
            columns = max(columns, *map(_column_number, set(letters)))
    check_columns(columns)
    if rows * columns * SHEET_CELL_BYTES > max_bytes:
        raise BarsError(
            f"a sheet spans {rows:,} rows and {columns:,} columns, and the limit is "
            f"{max_bytes // SHEET_CELL_BYTES:,} cells: clear any stray cells far from the prices, "
            "save the sheet as CSV, or raise ",
            Option("max_bytes"),
        )


def _column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**at for at, letter in enumerate(reversed(letters)))


def _choose_sheet(book: Any, options: Options) -> tuple[str, Any]:
    """The sheet named by `sheet=`, or else the only one with the best `_sheet_score`."""
    names: list[str] = book.sheet_names
    if options.sheet is not None:
        same = [name for name in names if name.strip().casefold() == options.sheet.casefold()]
        if not same:
            raise BarsError(
                Option("sheet", repr(options.sheet)),
                f" is not there; the sheets are {listed(names)}",
            )
        names = same[:1]
    best: list[str] = []
    most, chosen = -1, None
    for name in names:
        sheet = book.get_sheet_by_name(name, load_merged_cells=False)
        if (score := _sheet_score(sheet)) > most:
            best, most, chosen = [], score, sheet
        best += [name] * (score == most)
    if len(best) != 1:
        problem = "has prices on" if most > 1 else "shows no prices on any of"
        raise BarsError(
            f"the workbook {problem} the sheets {listed(best)}: choose one with ", Option("sheet")
        )
    return best[0], chosen


def _sheet_score(sheet: Any) -> int:
    """3 for bars, 2 for a time and a number, 1 for anything else, and 0 for an empty sheet."""
    rows = [[_cell_text(cell, ".") for cell in row] for row in sheet.to_python(nrows=HEAD_LINES)]
    return max((2 + (sum(map(is_number, r)) >= 4) for r in rows if is_data(r)), default=bool(rows))


def _cell_text(cell: object, decimal: str) -> str:
    if isinstance(cell, float):
        return f"{cell:.0f}" if cell.is_integer() else repr(cell).replace(".", decimal)
    return " ".join(str(cell).splitlines())
