"""Selecting one instrument from a table that holds several, in wide or long form."""

import re
import unicodedata
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fox_envs._errors import BarsError, Option, Part, SeveralSymbolsError
from fox_envs._prices.notes import Notes, columns_option, listed
from fox_envs._prices.table import Table, normalize_unicode
from fox_envs._prices.vocabulary import OHLCV, PRICES, count_roles, has_role, meaning, words

_UNNAMED = r"Unnamed: \d+(_level_\d+)?"  # pandas' name for an empty header cell
_SYMBOL_WORDS = {"symbol", "ticker", "instrument", "security", "isin", "pair", "company"}


def pick_columns(table: Table, symbol: str | None) -> tuple[Table, bool]:
    """Flatten a multi-row header, keeping `symbol`'s columns. Also returns if it was found."""
    if not table.levels:
        return table, False
    rows = [
        ["" if re.fullmatch(_UNNAMED, cell) else cell for cell in row]
        for row in (table.names, *table.levels)
    ]
    names = list(max(rows, key=lambda row: (sum(map(bool, map(meaning, row))), count_roles(row))))
    others = [row for row in rows if row != names]
    for row in others:
        # yfinance heads its dates "Price", and puts "Date" alone on a later row.
        if not any(row[1:]) and (found := meaning(row[0])) and found.role == "time":
            names[0] = row[0]
        for column in range(1, len(names)):  # A field may be named once over its tickers.
            is_next = row[column] not in ("", row[column - 1]) and row.count(row[column]) > 1
            if not names[column] and is_next and has_role(names[column - 1], *OHLCV):
                names[column] = names[column - 1]
    roles = [found.role if found else "" for found in map(meaning, names)]
    closes = [c for c in range(len(names)) if roles[c] == "close" and (c or names[c] != "Price")]
    # Only some tickers may have an "Adj Close" too.
    commonest = Counter(names[column] for column in reversed(closes)).most_common(1)
    closes = [column for column in closes if names[column] == commonest[0][0]]

    asked = _nfkc(symbol or "").casefold()
    for row in others:
        if len(closes) > 1:
            row = _unmerged(row, names)
        symbols = list(dict.fromkeys(row[column] for column in closes))
        chosen = [each for each in symbols if asked and _nfkc(each).casefold() == asked]
        if chosen:
            keep = [c for c, own in enumerate(row) if own not in set(symbols) - set(chosen)]
            times = [column for column, role in enumerate(roles) if role == "time"]
            has_own_times = any(row[column] in chosen for column in times)
            keep = keep if has_own_times else sorted({*keep, *times})
            columns = [table.columns[column] for column in keep]
            return replace(table, names=[names[c] for c in keep], columns=columns, levels=[]), True
        if len(symbols) > 1 or (symbol and row[0].casefold() in ("ticker", "symbol")):
            raise SeveralSymbolsError(*_symbol_advice(symbols, symbol), symbols=symbols)
    return replace(table, names=names, levels=[]), False


def _unmerged(row: list[str], names: list[str]) -> list[str]:
    """Each column's ticker, from a header row whose merged cells name each ticker once."""
    if all(row[1:]):
        return row
    filled = pd.Series([cell or None for cell in row]).ffill().fillna("").tolist()
    filled = [ticker if name else "" for ticker, name in zip(filled, names, strict=True)]
    if all(ticker for ticker, name in zip(filled, names, strict=True) if has_role(name, *PRICES)):
        return filled
    # The next ticker's columns begin where a field comes again.
    tickers, seen, block, spread = [cell for cell in row if cell], set[str](), 0, []
    for name in names:
        if name and name in seen:
            seen, block = set(), block + 1
        seen.add(name)
        spread.append(tickers[block] if name and block < len(tickers) else "")
    return spread if block + 1 == len(tickers) else filled


def symbol_columns(table: Table, stated: int | None) -> list[int]:
    """The columns that may say which instrument a row belongs to, the likeliest first."""
    if stated is not None:
        return [stated]
    ranks = {}
    for column, found in enumerate(map(meaning, table.names)):
        cells = table.columns[column]
        if found and found.role == "symbol" and not pa.types.is_floating(cells.type):
            ranks[column] = found.rank
        elif not table.names[column] and pa.types.is_string(cells.type):
            ticker = pc.match_substring_regex(cells[:20], r"^\s*[\^A-Z][A-Z\d.=/:_-]*\s*$")
            if pc.all(ticker).as_py():
                ranks[column] = 1000
    return sorted(ranks, key=ranks.__getitem__)


def pick_rows(
    table: Table, named: list[int], others: list[int], symbol: str, notes: Notes
) -> Table:
    """The rows of `symbol`, looked up in the `named` symbol columns and then in `others`."""
    for column in (*named, *(c for c in others if _holds_labels(table, c))):
        own = pc.equal(pc.utf8_lower(_labels(table, column)), _nfkc(symbol).lower()).to_numpy()
        if own.any():
            if column not in named:
                notes.info(f"kept the rows with {symbol!r} in {table.label(column)}")
            return table.rows(own)
    if named:
        raise BarsError(*_symbol_advice(_distinct(table, named[0]), symbol))
    notes.warn(Option("symbol", repr(symbol)), " was not used, since no symbols are named")
    return table


def tables_of(table: Table, symbols: list[str]) -> dict[str, Table]:
    """Each symbol's table: its own rows of a long panel, or else the whole table."""
    names = {each.lower(): each for each in reversed(symbols)}
    for column in range(len(table.names)):
        if symbols[0] in _distinct(table.sample(), column) and _distinct(table, column) == symbols:
            labels = pc.utf8_lower(_labels(table, column))
            places = pc.index_in(labels, pc.utf8_lower(pa.array(names.values()))).fill_null(-1)
            rows = pd.Series(0, range(len(table))).groupby(places.to_numpy()).indices
            own = {name: table.rows(rows[place]) for place, name in enumerate(names.values())}
            return {name: own[name] for name in symbols if name in own}
    return dict.fromkeys(symbols, table)


def refuse_unnamed_symbols(
    table: Table, columns: list[int], times: pd.DatetimeIndex, asked: str | None
) -> None:
    """Raise if a column's labels explain duplicate times, as symbols would."""
    for column in (c for c in columns if _holds_labels(table, c)):
        labels = _labels(table, column).to_numpy()
        counts = pd.Series(labels).value_counts()
        # A distinct label on every row is an id, or a time of day.
        if len(counts) < 2 or (counts.max() == 1 and any(cell[:1].isdecimal() for cell in labels)):
            continue
        if not pd.MultiIndex.from_arrays([labels, times]).has_duplicates:
            symbols, where = _distinct(table, column), f"in {table.label(column)}, "
            raise SeveralSymbolsError(where, *_symbol_advice(symbols, asked), symbols=symbols)


def warn_of_unnamed_symbols(
    table: Table, columns: list[int], close: np.ndarray, has_named: bool, notes: Notes
) -> None:
    """Warn of a likely symbol column: the price jumps wherever its label changes."""
    for column in columns:
        name = table.names[column]
        by_name = not has_named and bool(_SYMBOL_WORDS & set(words(name[:80])))
        if not _holds_labels(table, column, numbers=by_name):
            continue
        labels = _labels(table, column).combine_chunks().dictionary_encode()
        usable = (close > 0) & np.isfinite(close)
        changes = np.diff(labels.indices.to_numpy()[usable]) != 0
        if not changes.any() or len(labels.dictionary) > max(len(table) / 2, 2):
            continue
        moves = np.abs(np.diff(np.log(close[usable])))
        each = pd.Series(np.log(close[usable])).groupby(labels.indices.to_numpy()[usable])
        within = np.nan_to_num(each.diff().abs().median())
        if by_name or np.median(moves[changes]) > max(10 * within, 0.02):
            notes.warn(
                f"{table.label(column)} may name instruments ({listed(_distinct(table, column))}), "
                "and their rows were joined: keep one with ",
                Option("symbol"),
                ", or say that it does not with ",
                columns_option({"symbol": None}),
            )


def check_one_symbol(
    table: Table, column: int, times: pd.DatetimeIndex, may_join: bool, notes: Notes
) -> None:
    """Raise on several symbols, unless `may_join` and they are consecutive, as if renamed."""
    labels = _labels(table, column)
    symbols = _distinct(table, column)
    if len(symbols) < 2:
        return
    spans = pd.Series(times.asi8).groupby(labels.to_numpy()).agg(["min", "max"]).loc[symbols]
    spans = spans.sort_values("min")
    if not may_join or np.any(spans["min"].to_numpy()[1:] <= spans["max"].to_numpy()[:-1]):
        where = f"in {table.label(column)}, "
        raise SeveralSymbolsError(where, *_symbol_advice(symbols, None), symbols=symbols)
    notes.warn(
        f"joined the rows of {listed(list(spans.index))}, which follow one another in "
        f"{table.label(column)}; to keep one, set ",
        Option("symbol"),
    )


def _holds_labels(table: Table, column: int, numbers: bool = True) -> bool:
    """Whether a column holds words or, if `numbers`, repeated integers."""
    if pa.types.is_timestamp(table.columns[column].type):
        return False
    cells = [cell for cell in _labels(table.sample(), column).to_pylist() if cell]
    if cells and all(re.search(r"[^\W\d]{2}|^\W?[^\W\d]|\.[A-Z]$", cell[:80]) for cell in cells):
        return True
    return (
        numbers
        and all(map(str.isdecimal, cells))
        and (0 < len(pc.unique(table.columns[column])) <= max(len(table) / 2, 2))
    )


def _distinct(table: Table, column: int) -> list[str]:
    return [label for label in pc.unique(_labels(table, column)).to_pylist() if label]


def _labels(table: Table, column: int) -> pa.ChunkedArray:
    cells = table.columns[column].cast(pa.string()).fill_null("")
    # Normalise only the distinct cells, and only if some are not ASCII.
    if not pc.all(pc.string_is_ascii(cells), min_count=0).as_py():
        distinct = pc.unique(cells)
        cells = normalize_unicode(pa.chunked_array([distinct])).take(pc.index_in(cells, distinct))
    return pc.utf8_trim(cells, " \t'")


def _nfkc(symbol: str) -> str:
    return unicodedata.normalize("NFKC", symbol)


def _symbol_advice(symbols: list[str], asked: str | None) -> tuple[Part, ...]:
    if asked:
        return Option(
            "symbol", repr(asked)
        ), f" is not there; the symbols are {listed(symbols) or 'all blank'}"
    return f"there are {len(symbols)} symbols ({listed(symbols)}): choose one with ", Option(
        "symbol"
    )
