"""Picking one instrument from a table that holds several, side by side or stacked."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fox_envs._errors import BarsError, Option, Part
from fox_envs._prices.notes import Notes, listed
from fox_envs._prices.table import Table
from fox_envs._prices.vocabulary import known_names, meaning


def pick_columns(table: Table, symbol: str | None) -> tuple[Table, bool]:
    """Reduce several header rows to one. Also returns whether they named `symbol`."""
    if not table.levels:
        return table, False
    rows = [table.names, *table.levels]
    names = list(max(rows, key=known_names))
    others = [row for row in rows if row != names]
    for row in others:
        # yfinance heads its dates "Price", and puts "Date" alone on a later row.
        if not any(row[1:]) and (found := meaning(row[0])) and found.role == "time":
            names[0] = row[0]
    roles = [found.role if found else "" for found in map(meaning, names)]
    closes = [c for c in range(len(names)) if roles[c] == "close" and (c or names[c] != "Price")]
    closes = [c for c in closes if names[c] == names[closes[-1]]]

    for row in others:
        if len(closes) > 1:
            row = pd.Series([cell or None for cell in row]).ffill().fillna("").tolist()
        symbols = list(dict.fromkeys(row[column] for column in closes))
        chosen = [each for each in symbols if symbol and each.casefold() == symbol.casefold()]
        if chosen:
            keep = [c for c, own in enumerate(row) if own not in set(symbols) - set(chosen)]
            keep = sorted({*keep, *(c for c, role in enumerate(roles) if role == "time")})
            columns = [table.columns[column] for column in keep]
            return replace(table, names=[names[c] for c in keep], columns=columns, levels=[]), True
        if len(symbols) > 1 or (symbol and row[0].casefold() in ("ticker", "symbol")):
            raise BarsError(*_choose(symbols, symbol))
    return replace(table, names=names, levels=[]), False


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


def pick_rows(table: Table, columns: list[int], symbol: str) -> Table:
    for column in columns:
        own = pc.equal(pc.utf8_lower(_labels(table, column)), symbol.lower()).to_numpy()
        if own.any():
            return table.rows(own)
    raise BarsError(*_choose(pc.unique(_labels(table, columns[0])).to_pylist(), symbol))


def check_one_symbol(table: Table, column: int, times: pd.DatetimeIndex, notes: Notes) -> None:
    """Several symbols pass only if each follows the last, as after a change of name."""
    labels = _labels(table, column)
    symbols = [each for each in pc.unique(labels).to_pylist() if each]
    if len(symbols) < 2:
        return
    spans = pd.Series(times.asi8).groupby(labels.to_numpy()).agg(["min", "max"]).loc[symbols]
    spans = spans.sort_values("min")
    if np.any(spans["min"].to_numpy()[1:] <= spans["max"].to_numpy()[:-1]):
        raise BarsError(f"in {table.label(column)}, ", *_choose(symbols, None))
    notes.warn(
        f"joined the rows of {listed(list(spans.index))}, which follow one another in "
        f"{table.label(column)}; to keep one, set ",
        Option("symbol"),
    )


def _labels(table: Table, column: int) -> pa.ChunkedArray:
    return pc.utf8_trim(table.columns[column].cast(pa.string()).fill_null(""), " \t'")


def _choose(symbols: list[str], asked: str | None) -> tuple[Part, ...]:
    if asked:
        return Option("symbol", repr(asked)), f" is not there; the symbols are {listed(symbols)}"
    return f"there are {len(symbols)} symbols ({listed(symbols)}): choose one with ", Option(
        "symbol"
    )
