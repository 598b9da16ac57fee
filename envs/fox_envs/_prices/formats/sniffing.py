"""Sniffing delimited text from its first lines: the separator, the header and the first row."""

import csv
import re
from collections import Counter
from collections.abc import Collection

from fox_envs._errors import BarsError
from fox_envs._prices.formats.limits import MAX_LINE_BYTES, check_columns
from fox_envs._prices.notes import Notes, quoted
from fox_envs._prices.times.dates import looks_like_time
from fox_envs._prices.vocabulary import count_roles, has_role, meaning

HEAD_BYTES, HEAD_LINES = 1 << 20, 300
_NUMBER = re.compile(r"\D{0,4}\d[\d.,'\u2019\s]*([eE][+-]?\d+)?\D{0,4}")

# A comma comes late because it is also a decimal mark.
SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces"}


def first_lines(data: bytes) -> list[str]:
    """Whole lines from the start. They include a header and a row, however long those are."""
    size = HEAD_BYTES if data.count(b"\n", 0, HEAD_BYTES) > 3 else 4 * (MAX_LINE_BYTES + 1)
    lines = data[:size].decode(errors="replace").split("\n", HEAD_LINES)
    return lines[:-1] if len(lines) > HEAD_LINES or len(data) > size else lines


def split_line(line: str, separator: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        cells = [line]
    check_columns(len(cells))
    return [cell.strip() for cell in cells]


def pad_row(row: list[str], width: int) -> list[str]:
    return (row + [""] * width)[:width]


def is_number(cell: str) -> bool:
    return len(cell) < 60 and bool(_NUMBER.fullmatch(cell))


def is_data(row: list[str]) -> bool:
    """Whether a row has a time and another number, which "Exported,2024-01-31" does not."""
    time = next((position for position, cell in enumerate(row) if looks_like_time(cell)), None)
    return time is not None and any(map(is_number, row[:time] + row[time + 1 :]))


def too_many_fields(line: int, found: int, expected: int) -> str:
    return (
        f"line {line} has {found} fields where {expected} are expected: "
        "a number or text that contains the separator must be in quotes"
    )


def find_separator(data: bytes, notes: Notes) -> tuple[bytes, str]:
    """Detect the separator. Returns it with the data, whose quoting may be normalised."""
    head = first_lines(data)
    wrapped = re.compile(r'"(?=.*[,;\t])(?:[^"]|"")*+"')
    if sum(bool(wrapped.fullmatch(line)) for line in head) > len(head) / 2:
        notes.info("removed the quotes around whole lines")
        data = re.sub(rb'(?m)^"(.*)"$', lambda line: line[1].replace(b'""', b'"'), data)
        head = first_lines(data)
    single = re.compile(r"'[^']*'[,;\t|].*")
    if sum(bool(single.fullmatch(line)) for line in head) > len(head) / 2 and b'"' not in data:
        data = data.replace(b"'", b'"')
        head = first_lines(data)

    def score(separator: str) -> tuple[bool, int]:
        rows = [split_line(line, separator) for line in head[:10] + head[10:][-30:]]
        names = max(map(count_roles, rows), default=0)
        lines = sum(map(is_data, rows))
        # Spaces occur inside times and titles, so they need stronger evidence.
        if separator == " ":
            lines = sum(is_data(row) and sum(map(is_number, row)) >= 4 for row in rows)
            return names >= 3 and lines > 0, lines - 1
        return names >= 2, lines

    scores = {separator: score(separator) for separator in SEPARATORS}
    most = max(lines for _, lines in scores.values())
    if most <= 0:
        marks = Counter(re.findall(r"""[^\w\s"'./+-]""", head[len(head) // 2]))
        for mark, count in marks.most_common(3):
            if count >= 4 and mark not in SEPARATORS and score(mark)[1] > 0:
                notes.info(f"fields are separated by {mark!r}")
                return data.replace(mark.encode(), b"\t"), "\t"
    # Prefer a separator that splits most rows, and then one that splits a known header.
    separator = max(
        scores, key=lambda s: (scores[s][1] > most / 2, scores[s][0], scores[s][1] > 0, s != " ")
    )
    if separator != ",":
        notes.info(f"fields are separated by {SEPARATORS[separator]}")
    if separator == " ":
        data = re.sub(rb"(?m)^ +| +$", b"", re.sub(rb"[ \t]+", b" ", data))
        data = re.sub(rb"(?i)\b(adj) (close)\b", rb"\1_\2", data, count=1)
        header = next((row for row in map(str.split, head) if count_roles(row) >= 3), None)
        if header and sum(m.role == "time" for m in map(meaning, header) if m) < 2:
            data = re.sub(rb"(?<=\d) (?=\d\d?:\d\d)", b"T", data)
    elif re.search(re.escape(separator) + ' +"', "\n".join(head)):
        data = re.sub(re.escape(separator.encode()) + b' +"', separator.encode() + b'"', data)
    return data, separator


def locate_header(rows: list[list[str]], wanted: Collection[str]) -> tuple[int | None, int]:
    """The header's line, if there is one, and the line where the rows start. Counted from 0."""
    data = [line for line, row in enumerate(rows) if is_data(row) and not _is_ticker_header(row)]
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
    return sum(map(is_number, row)) >= 4 and not _names_symbols(row)


def _is_ticker_header(row: list[str]) -> bool:
    """Whether a row is "Date" followed by tickers, which may look like numbers (7203, S1)."""
    is_named = len(row) > 2 and has_role(row[0], "time") and len(set(row)) == len(row)
    return is_named and not any(re.search(r"\d[-/:]\d|\d[.,]\d+$", cell) for cell in row)


def _has_values(row: list[str]) -> bool:
    """Whether a row is data, though perhaps with a bad time or with no prices."""
    numbers_columns = "0,1,2,3" in ",".join(row[:5])
    return not numbers_columns and (_is_bar(row) or any(map(looks_like_time, row)))


def _names_symbols(row: list[str]) -> bool:
    """Whether this is yfinance's row of tickers, which may be numeric."""
    if row and not row[0]:
        return len(row) > 4 and all(re.search("[A-Z]$", cell) for cell in row[1:])
    return bool(row) and row[0].casefold() in ("ticker", "symbol")


def _continues_header(row: list[str]) -> bool:
    """Whether a row below the header holds symbols or units, or is empty."""
    return _names_symbols(row) or not _has_values(row)


def _find_header(above: list[list[str]], first: list[str], wanted: Collection[str]) -> int | None:
    folded = {name.casefold() for name in wanted}

    def score(line: int) -> tuple[int, bool, int]:
        row = above[line]
        known = count_roles(row) + sum(cell.casefold() in folded for cell in row)
        distinct = len({cell for cell in row if cell and not is_number(cell)})
        distinct = len(row) if _is_ticker_header(row) else distinct
        fits = len(row) >= len(first) - 1 and distinct > max(len(first) / 2, 1) and bool(first)
        return known if known >= 2 else 0, fits, line

    best = max(range(len(above)), key=score, default=None)
    if best is None:
        return None
    known, fits, _ = score(best)
    # "Symbol,Date" alone above a wide headerless table is a title.
    return best if fits or known > 2 or (known and len(first) <= len(above[best]) + 1) else None


def align_header(header: list[str], body: list[list[str]], line: int) -> list[str]:
    """One name for each field, where the header and the rows differ in length."""
    width = len(body[0])
    while len(header) > width and not header[-1]:
        header = header[:-1]
    if not any(any(row[len(header) :]) for row in body):
        return pad_row(header, max(width, len(header)))
    if width == len(header) + 1:
        roles = [found.role if found else "" for found in map(meaning, header)]
        time = roles.index("time") + 1 if "time" in roles else 0
        if looks_like_time(body[0][time]) and not (time and looks_like_time(body[0][time - 1])):
            return ["", *header]  # the header leaves out the index
        if not roles[-1]:
            return [*header, ""]
    raise BarsError(too_many_fields(line, width, len(header)))
