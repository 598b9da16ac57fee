"""Size limits on a source. Each is checked before the memory is allocated."""

from fox_envs._errors import BarsError, Option

MAX_LINE_BYTES = 2**20
MAX_COLUMNS = 50_000
# Lines with another number of fields are handled one at a time.
MAX_RAGGED_LINES = 1_000_000
# A blank line takes as much memory as a full one, so cells beyond the file's bytes are limited.
MAX_BLANK_CELLS = 10_000_000
# Divisors of `max_bytes`: these formats become Python objects, far larger than their text.
JSON_SHARE, WORKBOOK_SHARE = 8, 4
# A spreadsheet's reader holds this much for every cell of a sheet's range, used or not.
SHEET_CELL_BYTES = 64


def check_size(size: float, max_bytes: int, what: str = "the data", share: int = 1) -> None:
    if size > max_bytes // share:
        part = f", which is 1/{share} of {max_bytes:,}" if share > 1 else ""
        raise BarsError(
            f"{what} is larger than the size limit of {max_bytes // share:,} bytes{part}: "
            "split the file, or raise ",
            Option("max_bytes"),
            " if there is memory for five times as much",
        )


def check_shape(rows: int, columns: int, max_bytes: int) -> None:
    check_columns(columns)
    check_size(8 * rows * columns, max_bytes, f"a table of {rows:,} by {columns:,} cells")


def check_columns(count: int) -> None:
    if count > MAX_COLUMNS:
        raise BarsError(
            f"there are {count:,} columns, and the limit is {MAX_COLUMNS:,}: give each bar a row "
            "of its own, or keep fewer instruments in one file"
        )


def check_lines(data: bytes) -> None:
    start = 0
    while len(data) - start > MAX_LINE_BYTES:
        end = data.rfind(b"\n", start, start + MAX_LINE_BYTES + 1)
        if end < 0:
            line = data.count(b"\n", 0, start) + 1
            raise BarsError(
                f"line {line} is longer than the limit of {MAX_LINE_BYTES:,} bytes: "
                "give each bar a line of its own, or remove that line"
            )
        start = end + 1
