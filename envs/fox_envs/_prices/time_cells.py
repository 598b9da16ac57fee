"""What the cells of a time column look like, before they are read."""

import contextlib
import re
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from fox_envs._prices.calendar import (
    GROUPED,
)

UNIT = "datetime64[us]"
PLAIN_NUMBER = r"^-?\d+([.,]\d*)?([eE]\+?\d+)?$"
DAY_FRACTION = r"0(?:[.,]\d+)?"
MIDNIGHT = r"[ T]00:00:00[.0]*$"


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
