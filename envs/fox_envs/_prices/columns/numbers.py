# ruff: noqa: RUF001
"""Locale-aware number parsing: decimal commas, thousands marks, currency signs and "1.2M"."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fox_envs._errors import BarsError, Option
from fox_envs._prices.notes import Notes, quoted
from fox_envs._prices.table import Table, normalize_unicode

_MISSING = r"(?i)^(|nan?|n[/.]?[ad]\.?|<na>|nat|null|none|nil|\\N|[.?]|\p{Pd}+|#[a-z/0 ]+[!?]?)$"
_CURRENCY = (
    r"(?:[A-Z]{0,2}\p{Sc}|[A-Z]{3}|USDT|GBp|zł|Kč|kr\.?|Rs\.?|Rp|Fr\.?|TL|Ft|руб\.?|[円元원])"
)
_REPLACEMENTS = (
    (r"^=?\"(.*)\"$|^'", r"\1"),
    (r"[\x{2212}\x{2013}]", "-"),
    (r"^\((.*)\)$", r"-\1"),
    (rf"^([+-]?)\s*{_CURRENCY}\s*|\s*{_CURRENCY}$", r"\1"),
    (r"[\s'\x{2019}](\d{3})", r"_\1"),
    (r"^\+|\s+(\D)", r"\1"),
)
_SUFFIXES = {
    r"[kK]|Tsd\.?|千": 3,
    r"万|萬|만": 4,
    r"MM|[mM]n?|Mio\.?": 6,
    r"亿|億|억": 8,
    r"[bB]n?|Mrd\.?": 9,
    r"T": 12,
    r"%": -2,
}


def _grammar(decimal: str) -> str:
    point, group = (r"\.", "[,_]") if decimal == "." else (",", "[._]")
    # Groups of two are Indian lakhs.
    whole = rf"(\d+|[1-9]\d{{0,2}}({group}\d{{3}})+|[1-9]\d?({group}\d\d)+{group}\d{{3}})"
    return rf"^-?({whole}({point}\d*)?|{point}\d+)([eE][+-]?\d{{1,3}})?$"


def choose_decimal(table: Table, tiers: Sequence[Sequence[int]], notes: Notes) -> str:
    """Infer the decimal mark by a vote of the cells that parse with only one mark.

    `tiers` are groups of columns, tried in order. The last holds unused ones, as evidence only.
    """
    _refuse_fractions(table.sample(), tiers[0])
    ambiguous = None
    for part in (table.sample(), table):
        for columns in tiers:
            points = commas = 0
            for column in columns:
                if not pa.types.is_string(part.columns[column].type):
                    continue
                if not _matches(part.columns[column], r"[.,]|[^[:ascii:]]").any():
                    continue
                text = _normalize(part.columns[column])
                as_point, as_comma = (_matches(text, _grammar(mark)) for mark in ".,")
                points += int((as_point & ~as_comma).sum())
                commas += int((as_comma & ~as_point).sum())
                either = as_point & as_comma & _matches(text, "[.,]")
                if ambiguous is None and either.any() and columns is not tiers[-1]:
                    ambiguous = part, column, int(either.argmax())
            if points or commas:
                if commas > points:
                    notes.info("numbers have a decimal comma")
                return "," if commas > points else "."
        cell = ambiguous[0].columns[ambiguous[1]][ambiguous[2]].as_py() if ambiguous else ""
        if "." in cell and table.machine_written:
            return "."
    if ambiguous is None:
        return "."

    part, column, row = ambiguous
    example = f"{quoted(cell)} on {part.place(row)}, {part.label(column)},"
    texts = [table.columns[c] for tier in tiers[:-1] for c in tier]
    if "." in cell and any(_matches(text.cast(pa.string()), r"^\d{4,}$").any() for text in texts):
        notes.warn(
            f"took the point in {example} as a decimal point, since other numbers have no "
            "thousands marks; else set ",
            Option("decimal", '","'),
        )
        return "."
    raise BarsError(
        f"the numbers are ambiguous: the mark in {example} could be a decimal mark or a "
        "thousands mark. Set ",
        Option("decimal", '"."'),
        " or ",
        Option("decimal", '","'),
        ".",
    )


def _refuse_fractions(table: Table, prices: Sequence[int]) -> None:
    """Raise on prices in 32nds. 110'165 is 110 + 16.5/32 for a bond, or Swiss 110,165."""
    columns = [table.columns[c] for c in prices if pa.types.is_string(table.columns[c].type)]
    marked = [column.filter(_matches(column, r"\d")) for column in columns]
    pattern = r"^\s*\d{2,3}'([0-2]\d|3[01])\d\s*$"
    if marked and all(len(cells) and _matches(cells, pattern).all() for cells in marked):
        raise BarsError(
            f"prices such as {quoted(marked[0][0].as_py())} in {table.label(prices[0])} seem to be "
            "in 32nds: export them as decimals, or set ",
            Option("decimal", '"."'),
            " if that is a thousands mark",
        )


def read_numbers(column: pa.ChunkedArray, decimal: str) -> tuple[np.ndarray, np.ndarray]:
    """The values, with NaN where there is none, and a mask of the unparseable cells."""
    unreadable = np.zeros(len(column), bool)
    if pa.types.is_timestamp(column.type):
        return np.full(len(column), np.nan), ~unreadable
    if decimal == "." or not pa.types.is_string(column.type):
        try:
            column[:10].cast(pa.float64(), safe=False)  # failing on all rows is slow
            return column.cast(pa.float64(), safe=False).to_numpy(), unreadable
        except pa.ArrowInvalid:
            pass

    # Most cells are usually plain numbers, so the slow normalisation runs only on the rest.
    plain = _matches(column, r"^-?\d+(\.\d+)?$" if decimal == "." else r"^-?\d+(,\d+)?$")
    values = np.full(len(column), np.nan)
    values[plain] = _cast(column.filter(plain), decimal)
    rest = np.flatnonzero(~plain)
    text = _normalize(column.take(rest))
    valid = _matches(text, _grammar(decimal))
    marks = "[,_]" if decimal == "." else "[._]"
    values[rest[valid]] = _cast(pc.replace_substring_regex(text.filter(valid), marks, ""), decimal)
    unreadable[rest] = ~valid & ~_matches(text, "^$")
    return values, unreadable


def _cast(text: pa.ChunkedArray, decimal: str) -> np.ndarray:
    if decimal == ",":
        text = pc.replace_substring(text, ",", ".")
    return text.cast(pa.float64()).to_numpy()


def _matches(text: pa.ChunkedArray, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(text, pattern).fill_null(False).to_numpy().astype(bool)


def _normalize(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Keep digits, marks and an exponent. Missing becomes "", and a grouping space "_"."""
    text = text.fill_null("")
    if not _matches(text, r"[^\d.,]|^\.$").any():
        return text
    text = pc.utf8_trim_whitespace(normalize_unicode(text))
    text = pc.replace_substring_regex(text, _MISSING, "")
    # A cell of a currency sign alone is missing, but "INF" or "ERR" must stay unreadable.
    digits = pc.match_substring_regex(text, r"\d|\p{Sc}")
    normalized = text
    for pattern, replacement in _REPLACEMENTS:
        normalized = pc.replace_substring_regex(normalized, pattern, replacement)
    normalized = pc.replace_substring_regex(normalized, "^_|^-$", "")
    for suffix, power in _SUFFIXES.items():
        normalized = pc.replace_substring_regex(normalized, rf"(\d)(?:{suffix})$", rf"\1e{power}")
    return pc.if_else(digits, normalized, text)
