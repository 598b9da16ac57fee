"""From delimited text to a table: the separator, the header, and lines that are not rows."""

import csv
import re
from collections import Counter
from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from fox_envs._errors import BarsError
from fox_envs._prices.calendar import looks_like_time
from fox_envs._prices.notes import Notes, counted, quoted
from fox_envs._prices.table import Table
from fox_envs._prices.vocabulary import known_names, meaning

HEAD_BYTES, HEAD_LINES = 1 << 20, 300
# A comma comes late because it is also a decimal mark.
SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces"}
_NUMBER = re.compile(r"\D{0,4}\d[\d.,'\u2019\s]*([eE][+-]?\d+)?\D{0,4}")


def read_table(data: bytes, wanted: Collection[str], notes: Notes) -> Table:
    """`data` is UTF-8. `wanted` holds names that the user says are in the header."""
    if not data or data.isspace():
        raise BarsError("the file is empty")
    data, separator = _find_separator(data, notes)
    rows = [_split(line, separator) for line in _head(data)]
    header, start = _locate(rows, wanted)
    if skipped := sum(any(row) for line, row in enumerate(rows[:start]) if line != header):
        notes.say(f"skipped {counted(skipped, 'line')} of titles above the data")
    body = [row for row in rows[start:] if _is_data(row)] or [r for r in rows[start:] if any(r)]
    if not body:
        raise BarsError("the file has a header but no rows")

    width = Counter(map(len, body)).most_common(1)[0][0]
    names, levels = [""] * width, []
    if header is None:
        notes.say("there is no header")
    else:
        names = _align(rows[header], [row for row in body if len(row) == width], start + 1)
        beside = rows[max(header - 1, 0) : header] + rows[header + 1 : start]
        levels = [_fit(row, len(names)) for row in beside if len(row) >= width - 1]

    table = _read_body(data, separator, start, width, len(names), notes)
    table.names, table.levels = names, levels
    unquoted_commas = separator == "," and '"' not in "".join(_head(data)[start:][:20])
    table.machine_written = (
        unquoted_commas or names[0].startswith("<") or (header is None and separator != ";")
    )
    return table


def _head(data: bytes) -> list[str]:
    lines = data[:HEAD_BYTES].decode(errors="replace").split("\n", HEAD_LINES)
    return lines[:-1] if len(lines) > HEAD_LINES or len(data) > HEAD_BYTES else lines


def _split(line: str, separator: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        cells = [line]
    return [cell.strip() for cell in cells]


def _fit(row: list[str], width: int) -> list[str]:
    return (row + [""] * width)[:width]


def _is_number(cell: str) -> bool:
    return len(cell) < 60 and bool(_NUMBER.fullmatch(cell))


def _is_data(row: list[str]) -> bool:
    """A time, and a number in another cell. Titles such as "Exported,2024-01-31" have no more."""
    time = next((position for position, cell in enumerate(row) if looks_like_time(cell)), None)
    return time is not None and any(map(_is_number, row[:time] + row[time + 1 :]))


def _find_separator(data: bytes, notes: Notes) -> tuple[bytes, str]:
    head = _head(data)
    wrapped = re.compile(r'"([^"]|"")*[,;\t]([^"]|"")*"')
    if sum(bool(wrapped.fullmatch(line)) for line in head) > len(head) / 2:
        notes.say("removed the quotes around whole lines")
        data = re.sub(rb'(?m)^"(.*)"$', lambda line: line[1].replace(b'""', b'"'), data)
        head = _head(data)
    single = re.compile(r"'[^']*'[,;\t|].*")
    if sum(bool(single.fullmatch(line)) for line in head) > len(head) / 2 and b'"' not in data:
        data = data.replace(b"'", b'"')
        head = _head(data)

    def score(separator: str) -> tuple[bool, int]:
        rows = [_split(line, separator) for line in head[:10] + head[10:][-30:]]
        names = max(map(known_names, rows), default=0)
        lines = sum(map(_is_data, rows))
        # Spaces occur inside times and titles, so they need stronger evidence.
        if separator == " ":
            lines = sum(_is_data(row) and sum(map(_is_number, row)) >= 4 for row in rows)
            return names >= 3 and lines > 0, lines - 1
        return names >= 2, lines

    scores = {separator: score(separator) for separator in SEPARATORS}
    most = max(lines for _, lines in scores.values())
    if most <= 0:
        marks = Counter(re.findall(r"""[^\w\s"'./+-]""", head[len(head) // 2]))
        for mark, count in marks.most_common(3):
            if count >= 4 and mark not in SEPARATORS and score(mark)[1] > 0:
                notes.say(f"fields are separated by {mark!r}")
                return data.replace(mark.encode(), b"\t"), "\t"
    # A header that splits is decisive, unless only a title does, and no row.
    separator = max(
        scores, key=lambda s: (scores[s][1] > most / 2, scores[s][0], scores[s][1] > 0, s != " ")
    )
    if separator != ",":
        notes.say(f"fields are separated by {SEPARATORS[separator]}")
    if separator == " ":
        data = re.sub(rb"(?m)^ +| +$", b"", re.sub(rb"[ \t]+", b" ", data))
        data = re.sub(rb"(?i)\b(adj) (close)\b", rb"\1_\2", data, count=1)
        header = next((row for row in map(str.split, head) if known_names(row) >= 3), None)
        if header and sum(m.role == "time" for m in map(meaning, header) if m) < 2:
            data = re.sub(rb"(?<=\d) (?=\d\d?:\d\d)", b"T", data)
    elif re.search(re.escape(separator) + ' +"', "\n".join(head)):
        data = re.sub(re.escape(separator.encode()) + b' +"', separator.encode() + b'"', data)
    return data, separator


def _locate(rows: list[list[str]], wanted: Collection[str]) -> tuple[int | None, int]:
    """The header's line, if there is one, and the line where the rows start. Counted from 0."""
    data = [line for line, row in enumerate(rows) if _is_data(row)]
    # A title can hold a date and a number, so go by the first line that holds a whole bar.
    first = next((line for line in data if _is_bar(rows[line])), data[0] if data else None)
    header = _find_header(rows[:first], [] if first is None else rows[first], wanted)
    if header is not None:
        start = header + 1
        while start < len(rows) and _continues_header(rows[start]):
            start += 1
        return header, start
    if first is None:
        raise BarsError(
            "found neither a header nor a line with a time and prices; "
            f"the file begins with {quoted(' '.join(next(filter(any, rows), [])))}"
        )
    start = first
    while start and len(rows[start - 1]) == len(rows[first]) and _has_values(rows[start - 1]):
        start -= 1
    return None, start


def _is_bar(row: list[str]) -> bool:
    return sum(map(_is_number, row)) >= 4 and not _names_symbols(row)


def _has_values(row: list[str]) -> bool:
    """Whether a row is data, though perhaps with a bad time or with no prices."""
    numbers_columns = "0,1,2,3" in ",".join(row[:5])
    return not numbers_columns and (_is_bar(row) or any(map(looks_like_time, row)))


def _names_symbols(row: list[str]) -> bool:
    """The row in which yfinance repeats a ticker, which may well be a number."""
    if row and not row[0]:
        return len(row) > 4 and all(re.search("[A-Z]$", cell) for cell in row[1:])
    return bool(row) and row[0].casefold() in ("ticker", "symbol")


def _continues_header(row: list[str]) -> bool:
    """A row of symbols or units, or an empty one."""
    return _names_symbols(row) or not _has_values(row)


def _find_header(above: list[list[str]], first: list[str], wanted: Collection[str]) -> int | None:
    folded = {name.casefold() for name in wanted}

    def score(line: int) -> tuple[int, bool, int]:
        row = above[line]
        known = known_names(row) + sum(cell.casefold() in folded for cell in row)
        distinct = len({cell for cell in row if cell and not _is_number(cell)})
        fits = len(row) >= len(first) - 1 and distinct > max(len(first) / 2, 1) and bool(first)
        return known if known >= 2 else 0, fits, line

    best = max(range(len(above)), key=score, default=None)
    if best is None:
        return None
    known, fits, _ = score(best)
    # "Symbol,Date" alone above a wide headerless table is a title.
    return best if fits or known > 2 or (known and len(first) <= len(above[best]) + 1) else None


def _align(header: list[str], body: list[list[str]], line: int) -> list[str]:
    """One name for each field, where the header and the rows differ in length."""
    width = len(body[0])
    while len(header) > width and not header[-1]:
        header = header[:-1]
    if not any(any(row[len(header) :]) for row in body):
        return _fit(header, max(width, len(header)))
    if width == len(header) + 1:
        roles = [found.role if found else "" for found in map(meaning, header)]
        time = roles.index("time") + 1 if "time" in roles else 0
        if looks_like_time(body[0][time]) and not (time and looks_like_time(body[0][time - 1])):
            return ["", *header]  # the header leaves out the index
        if not roles[-1]:
            return [*header, ""]
    raise BarsError(_too_many_fields(line, width, len(header)))


def _too_many_fields(line: int, found: int, expected: int) -> str:
    return (
        f"line {line} has {found} fields where {expected} are expected: "
        "a number or text that contains the separator must be in quotes"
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
        return "skip"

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
    _mend(table, {int(lines[at]): _split(text, separator) for at, text in ragged.items()}, notes)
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
        if any(_is_data(_split(line, separator)) for line in text.split("\n")[1:]):
            raise BarsError(f"line {lines[record] + added.sum()} opens a quote and leaves it open")
        added[record + 1] += text.count("\n")
    lines += added.cumsum()[:-1]


def _mend(table: Table, ragged: dict[int, list[str]], notes: Notes) -> None:
    """Add the lines with another number of fields to the table, or drop them, or refuse."""
    width, kept, dropped = len(table.columns), {}, []
    for line, row in ragged.items():
        if sum(map(_is_number, row)) < 4 and not (_is_data(row) and len(row) > width):
            dropped += [line] * any(row)
        elif any(row[width:]):
            raise BarsError(_too_many_fields(line, len(row), width))
        else:
            kept[line] = _fit(row, width)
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
