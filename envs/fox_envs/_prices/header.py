"""Where the header of delimited text is, and where its rows start."""

import re
from collections.abc import Collection

from fox_envs._errors import BarsError
from fox_envs._prices.calendar import looks_like_time
from fox_envs._prices.lines import fit, is_data, is_number, too_many_fields
from fox_envs._prices.notes import quoted
from fox_envs._prices.vocabulary import has_role, known_names, meaning


def locate(rows: list[list[str]], wanted: Collection[str]) -> tuple[int | None, int]:
    """The header's line, if there is one, and the line where the rows start. Counted from 0."""
    data = [line for line, row in enumerate(rows) if is_data(row) and not _heads_assets(row)]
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


def _heads_assets(row: list[str]) -> bool:
    """ "Date", and then tickers, which may look like numbers: 7203 or S1."""
    is_named = len(row) > 2 and has_role(row[0], "time") and len(set(row)) == len(row)
    return is_named and not any(re.search(r"\d[-/:]\d|\d[.,]\d+$", cell) for cell in row)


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
        distinct = len({cell for cell in row if cell and not is_number(cell)})
        distinct = len(row) if _heads_assets(row) else distinct
        fits = len(row) >= len(first) - 1 and distinct > max(len(first) / 2, 1) and bool(first)
        return known if known >= 2 else 0, fits, line

    best = max(range(len(above)), key=score, default=None)
    if best is None:
        return None
    known, fits, _ = score(best)
    # "Symbol,Date" alone above a wide headerless table is a title.
    return best if fits or known > 2 or (known and len(first) <= len(above[best]) + 1) else None


def align(header: list[str], body: list[list[str]], line: int) -> list[str]:
    """One name for each field, where the header and the rows differ in length."""
    width = len(body[0])
    while len(header) > width and not header[-1]:
        header = header[:-1]
    if not any(any(row[len(header) :]) for row in body):
        return fit(header, max(width, len(header)))
    if width == len(header) + 1:
        roles = [found.role if found else "" for found in map(meaning, header)]
        time = roles.index("time") + 1 if "time" in roles else 0
        if looks_like_time(body[0][time]) and not (time and looks_like_time(body[0][time - 1])):
            return ["", *header]  # the header leaves out the index
        if not roles[-1]:
            return [*header, ""]
    raise BarsError(too_many_fields(line, width, len(header)))
