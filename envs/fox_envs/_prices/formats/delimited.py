"""The reader of delimited text (CSV, TSV), including ragged lines."""

from collections import Counter
from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from fox_envs._errors import BarsError
from fox_envs._prices.formats.limits import MAX_BLANK_CELLS, MAX_RAGGED_LINES, check_lines
from fox_envs._prices.formats.sniffing import (
    align_header,
    find_separator,
    first_lines,
    is_data,
    is_number,
    locate_header,
    pad_row,
    split_line,
    too_many_fields,
)
from fox_envs._prices.notes import Notes, counted, quoted
from fox_envs._prices.table import Table


def read_table(data: bytes, wanted: Collection[str], notes: Notes) -> Table:
    """Parse UTF-8 `data`. `wanted` holds names that `columns=` says are in the header."""
    if not data or data.isspace():
        raise BarsError("the file is empty")
    check_lines(data)
    data, separator = find_separator(data, notes)
    rows = [split_line(line, separator) for line in first_lines(data)]
    header, start = locate_header(rows, wanted)
    if skipped := sum(any(row) for line, row in enumerate(rows[:start]) if line != header):
        notes.info(f"skipped {counted(skipped, 'line')} of titles above the data")
    body = [row for row in rows[start:] if is_data(row)] or [r for r in rows[start:] if any(r)]
    if not body:
        raise BarsError("the file has a header but no rows")

    width = Counter(map(len, body)).most_common(1)[0][0]
    names, levels = [""] * width, []
    if header is None:
        notes.info("there is no header")
    else:
        names = align_header(rows[header], [row for row in body if len(row) == width], start + 1)
        header_rows = rows[max(header - 1, 0) : header] + rows[header + 1 : start]
        # A ticker row from merged cells may be short, ending at its last ticker.
        header_rows = [
            r for r in header_rows if len(r) >= width - 1 or 1 < sum(map(bool, r)) < len(r)
        ]
        levels = [pad_row(row, len(names)) for row in header_rows]

    _check_blanks(data, len(names))
    table = _read_body(data, separator, start, width, len(names), notes)
    table.names, table.levels = names, levels
    unquoted_commas = separator == "," and '"' not in "".join(first_lines(data)[start:][:20])
    table.machine_written = (
        unquoted_commas or names[0].startswith("<") or (header is None and separator != ";")
    )
    return table


def _check_blanks(data: bytes, width: int) -> None:
    # Several times as fast as `data.count`.
    blocks = np.array_split(np.frombuffer(data, np.uint8), len(data) // 2**18 + 1)
    lines = sum(np.count_nonzero(block == ord("\n")) for block in blocks)
    if lines * width - len(data) > MAX_BLANK_CELLS:
        raise BarsError(
            f"most lines are blank or short, past the limit of {MAX_BLANK_CELLS:,} missing cells: "
            "remove them"
        )


def _read_body(
    data: bytes, separator: str, start: int, width: int, full_width: int, notes: Notes
) -> Table:
    """Lines from `start` on. Most have `width` fields, and the header has `full_width`."""
    offset = 0
    for _ in range(start):
        offset = data.index(b"\n", offset) + 1
    ragged: dict[int, str] = {}

    def set_aside(row: arrow_csv.InvalidRow) -> str:
        ragged[row.number - 1] = row.text
        return "skip" if len(ragged) <= MAX_RAGGED_LINES else "error"

    keys = [str(position) for position in range(width)]
    try:
        columns = arrow_csv.read_csv(
            pa.BufferReader(pa.py_buffer(data)[offset:]),
            arrow_csv.ReadOptions(column_names=keys, use_threads=False, block_size=1 << 24),
            arrow_csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=b'"' in data,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            arrow_csv.ConvertOptions(
                column_types=dict.fromkeys(keys, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
                check_utf8=False,
            ),
        ).columns
    except pa.ArrowException as error:
        if len(ragged) > MAX_RAGGED_LINES:
            raise BarsError(
                f"more lines than the limit of {MAX_RAGGED_LINES:,} do not have {width} fields, "
                f"such as line {start + 1 + min(ragged)}: give all lines the same fields"
            ) from error
        raise BarsError(
            f"the text cannot be split into rows: is a quote open? ({error})"
        ) from error

    count = len(columns[0])
    records = np.delete(np.arange(count + len(ragged)), list(ragged))
    lines = np.arange(count + len(ragged)) + start + 1
    if b'"' in data and len(lines) < data.count(b"\n", offset) + (not data.endswith(b"\n")):
        _count_quoted_lines(columns, records, ragged, lines, separator)
    columns += [pa.chunked_array([pa.nulls(count, pa.string())])] * (full_width - width)
    table = Table([], columns, lines[records])
    if width < full_width:
        table.short_lines[start + 1] = width
    _merge_ragged(
        table, {int(lines[at]): split_line(text, separator) for at, text in ragged.items()}, notes
    )
    return table


def _count_quoted_lines(
    columns: list[pa.ChunkedArray],
    records: np.ndarray,
    ragged: dict[int, str],
    lines: np.ndarray,
    separator: str,
) -> None:
    """Correct `lines` for line breaks inside quotes, and refuse if those swallowed rows."""
    broken = [(record, text) for record, text in ragged.items() if "\n" in text]
    for column in columns:
        rows = pc.indices_nonzero(pc.match_substring(column, "\n"))
        broken += zip(records[rows.to_numpy()], column.take(rows).to_pylist(), strict=True)
    added = np.zeros(len(lines) + 1, int)
    for record, text in sorted(broken):
        if any(is_data(split_line(line, separator)) for line in text.split("\n")[1:]):
            raise BarsError(f"line {lines[record] + added.sum()} opens a quote and leaves it open")
        added[record + 1] += text.count("\n")
    lines += added.cumsum()[:-1]


def _merge_ragged(table: Table, ragged: dict[int, list[str]], notes: Notes) -> None:
    """Pad the ragged lines into the table, drop those that are not bars, and raise on long ones."""
    width, kept, dropped = len(table.columns), {}, []
    for line, row in ragged.items():
        if sum(map(is_number, row)) < 4 and not (is_data(row) and len(row) > width):
            dropped += [line] * any(row)
        elif any(row[width:]):
            raise BarsError(too_many_fields(line, len(row), width))
        else:
            kept[line] = pad_row(row, width)
            if len(row) < width:
                table.short_lines[line] = len(row)
    if dropped:
        notes.warn(
            f"dropped {counted(len(dropped), 'line')} without a whole bar, such as line "
            f"{dropped[0]}: {quoted(' '.join(ragged[dropped[0]]))}"
        )
    if kept:
        places = np.concatenate([table.places, list(kept)])
        order = np.argsort(places)
        for position, cells in enumerate(zip(*kept.values(), strict=True)):
            added = pa.array([cell or None for cell in cells], pa.string())
            joined = pa.chunked_array([*table.columns[position].chunks, added])
            table.columns[position] = joined.take(order)
        table.places = places[order]
