"""`load_assets`: several instruments, from a source for each or from one that holds them all."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fox_envs._errors import BarsError, BarsWarning, InvalidTypeError, Note, SeveralSymbolsError
from fox_envs._prices.formats import read_source
from fox_envs._prices.interpret import interpret
from fox_envs._prices.load import check_source, checked_loading, load_bars, options_of
from fox_envs._prices.notes import PRICES, Notes, counted, listed
from fox_envs._prices.numbers import choose_decimal, read_numbers
from fox_envs._prices.options import Options
from fox_envs._prices.symbols import tables_of
from fox_envs._prices.table import Table
from fox_envs._prices.vocabulary import has_role
from fox_envs._prices.zones import in_one_zone

MAX_ASSETS = 5_000
Assets = dict[str, pd.DataFrame]


def load_assets(
    source: Any, *, on_note: Callable[[Note], object] | None = None, **options: Any
) -> Assets:
    """The bars of each of several assets by name, each on its own calendar.

    Args:
        source: A dict or list of what `load_bars` takes. Or one table: a long panel with a column
            of symbols, prices under two rows of headers, or a column of closes for each asset.
        on_note: As for `load_bars`. A note's `source` is then its asset, if it is about one.
        options: Those of `load_bars`.
    """
    notes: list[Note] = []
    if isinstance(source, Mapping | list | tuple) and len(source) == 1:
        (source,) = source.values() if isinstance(source, Mapping) else source
    if isinstance(source, Mapping | list | tuple):
        assets = dict(_one_by_one(source, options, notes))
    else:
        check_source(source)
        shared = Notes(str(source) if isinstance(source, str | os.PathLike) else None, notes)
        try:
            assets = _split(source, options_of(**options), shared)
        except BarsError as error:
            raise BarsError(*error.parts, source=error.source or shared.source) from None
    if len(assets) < 2:
        raise BarsError(f"a portfolio needs at least 2 assets, and there are {len(assets)}")
    assets, said = in_one_zone(assets, portfolio=True)
    notes += [Note((text,)) for text in said]
    for note in notes:
        if on_note is not None:
            on_note(note)
        elif note.is_warning:
            warnings.warn(BarsWarning(*note.parts, source=note.source), stacklevel=2)
    return assets


def as_assets(source: Any, columns: Sequence[str], loading: Mapping[str, Any] | None) -> Assets:
    """`load_assets`, for an env."""
    if source is None:
        raise InvalidTypeError(
            "bars is required: a dict or list of DataFrames or files, a long panel, or a wide "
            "table of closes"
        )
    return load_assets(source, **checked_loading(loading), extra=list(dict.fromkeys(columns)))


def _one_by_one(
    sources: Any, options: dict[str, Any], notes: list[Note]
) -> Iterator[tuple[str, pd.DataFrame]]:
    _check_count(len(sources))
    if isinstance(sources, Mapping):
        names, sources = list(map(str, sources)), sources.values()
    else:
        names = [Path(each).name if isinstance(each, str | os.PathLike) else "" for each in sources]
        if len(set(names)) < len(names) or not all(names):
            names = [f"{name or 'bars'}-{place}" for place, name in enumerate(names)]
    for name, source in zip(names, sources, strict=True):
        own: list[Note] = []
        try:
            bars = load_bars(source, **options, on_note=own.append)
        except BarsError as error:
            raise BarsError(*error.parts, source=name) from error.__cause__
        notes += [replace(note, source=name) for note in own]
        yield name, bars


def _split(source: Any, options: Options, notes: Notes) -> Assets:
    table, problem = read_source(source, options, notes), None
    try:
        interpret(replace(table), options, Notes())
    except SeveralSymbolsError as error:
        prices = [c for c, name in enumerate(table.names) if has_role(name, *PRICES)]
        if prices and not options.decimal:  # One asset's prices may not show it.
            rest = [c for c in range(len(table.names)) if c not in prices]
            options = replace(options, decimal=choose_decimal(table, [prices, rest], notes))
        tables = tables_of(table, error.symbols)
        parts = {name: (own, replace(options, symbol=name)) for name, own in tables.items()}
        return _each(parts, notes)
    except BarsError as error:
        problem = error
    is_one = any(has_role(name, "close") and len(name) > 4 for name in table.names)
    if is_one or options.symbol or len(table.names) < 3:
        raise problem or BarsError(
            "these are the bars of one instrument. For a portfolio give several sources, a "
            "column of symbols, or a column of closes for each asset"
        )
    return _closes(table, options, notes)


def _closes(table: Table, options: Options, notes: Notes) -> Assets:
    """Tickers such as C, V and LOW must not be read as roles, so each column is given its own."""
    stated = options.columns if isinstance(options.columns, Mapping) else {}
    named = [c for c, name in enumerate(table.names) if has_role(name, "time") and len(name) > 3]
    stamps = [c for c, cells in enumerate(table.columns) if pa.types.is_timestamp(cells.type)]
    given = stated.get("time", stated.get("date"))
    time = table.find(given, "columns") if given is not None else [*stamps, *named, 0][0]
    others = [column for column in range(len(table.names)) if column != time]
    decimal = options.decimal or choose_decimal(table, [others, []], notes)
    roles = replace(options, decimal=decimal, columns={"time": 0, "close": 1, "volume": None})
    parts = {}
    for column in others:
        name, cells = table.names[column], table.columns[column]
        values, unreadable = read_numbers(cells, decimal)
        if np.isnan(values).all():
            if unreadable.any():
                notes.warn(f"left out {table.label(column)}, which holds no number")
            continue
        if not name or name in parts:
            raise BarsError(f"each column of closes needs its own name. {table.inventory()}")
        pair = replace(table, names=["time", "close"], columns=[table.columns[time], cells])
        parts[name] = replace(pair, levels=[], short_lines={}), roles
    notes.warn(
        f"took each of {listed(list(parts))} for an asset's closes, which also serve as open, high "
        "and low: orders fill at the next close, and an empty cell is a time with no bar"
    )
    return _each(parts, notes)


def _each(parts: Mapping[str, tuple[Table, Options]], notes: Notes) -> Assets:
    """Side by side, an asset has empty cells wherever it has no bar."""
    _check_count(len(parts))
    assets = {}
    for name, (table, options) in parts.items():
        own = Notes(name)
        try:
            assets[name] = interpret(replace(table), replace(options, one_of_many=True), own)
        except BarsError as error:
            raise BarsError(*error.parts, source=name) from error.__cause__
        notes.taken.extend(note for note in own.taken if note.is_warning)
    first, last = (
        pick(bars.index[at] for bars in assets.values()) for pick, at in ((min, 0), (max, -1))
    )
    notes.say(
        f"read {counted(len(assets), 'asset')} ({listed(list(assets))}) from {first} to {last}"
    )
    return assets


def _check_count(count: int) -> None:
    if count > MAX_ASSETS:
        raise BarsError(f"there are {count:,} assets, and the limit is {MAX_ASSETS:,}")
