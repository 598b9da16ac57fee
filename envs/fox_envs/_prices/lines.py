"""Single lines of delimited text, and whether one is a row of data."""

import csv
import re

from fox_envs._prices.calendar import looks_like_time
from fox_envs._prices.limits import MAX_LINE_BYTES, check_columns

HEAD_BYTES, HEAD_LINES = 1 << 20, 300
_NUMBER = re.compile(r"\D{0,4}\d[\d.,'\u2019\s]*([eE][+-]?\d+)?\D{0,4}")


def first_lines(data: bytes) -> list[str]:
    """Whole lines from the start. They include a header and a row, however long those are."""
    size = HEAD_BYTES if data.count(b"\n", 0, HEAD_BYTES) > 3 else 4 * (MAX_LINE_BYTES + 1)
    lines = data[:size].decode(errors="replace").split("\n", HEAD_LINES)
    return lines[:-1] if len(lines) > HEAD_LINES or len(data) > size else lines


def split(line: str, separator: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        cells = [line]
    check_columns(len(cells))
    return [cell.strip() for cell in cells]


def fit(row: list[str], width: int) -> list[str]:
    return (row + [""] * width)[:width]


def is_number(cell: str) -> bool:
    return len(cell) < 60 and bool(_NUMBER.fullmatch(cell))


def is_data(row: list[str]) -> bool:
    """A time, and a number in another cell. Titles such as "Exported,2024-01-31" have no more."""
    time = next((position for position, cell in enumerate(row) if looks_like_time(cell)), None)
    return time is not None and any(map(is_number, row[:time] + row[time + 1 :]))


def too_many_fields(line: int, found: int, expected: int) -> str:
    return (
        f"line {line} has {found} fields where {expected} are expected: "
        "a number or text that contains the separator must be in quotes"
    )
