"""`load_assets`: several instruments, from a source for each or from one that holds them all."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from fox_envs._errors import (
    BarsError,
    BarsWarning,
    InvalidTypeError,
    NoPricesError,
    Note,
    SeveralSymbolsError,
)
from fox_envs._prices.closes import names_fields, split_closes, with_two_headers
from fox_envs._prices.formats import read_source
from fox_envs._prices.interpret import interpret, with_time_columns
from fox_envs._prices.load import check_source, checked_loading, load, options_of
from fox_envs._prices.notes import PRICES, Notes, counted, listed
from fox_envs._prices.numbers import choose_decimal
from fox_envs._prices.options import Options
from fox_envs._prices.symbols import tables_of
from fox_envs._prices.table import Table
from fox_envs._prices.times import shared_dayfirst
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
    return _load(source, options_of(**options), on_note)


def as_assets(source: Any, columns: Sequence[str], loading: Mapping[str, Any] | None) -> Assets:
    """`load_assets`, for an env."""
    if source is None:
        raise InvalidTypeError(
            "bars is required: a dict or list of DataFrames or files, a long panel, or a wide "
            "table of closes"
        )
    options = options_of(**checked_loading(loading), extra=columns)
    return _load(source, replace(options, spent=columns), None)


def _load(source: Any, options: Options, on_note: Callable[[Note], object] | None) -> Assets:
    notes: list[Note] = []
    if isinstance(source, Mapping | list | tuple) and len(source) == 1:
        (source,) = source.values() if isinstance(source, Mapping) else source
    if isinstance(source, Mapping | list | tuple):
        assets = dict(_one_by_one(source, options, notes))
    else:
        check_source(source)
        shared = Notes(str(source) if isinstance(source, str | os.PathLike) else None, notes)
        try:
            assets = _split(source, options, shared)
        except BarsError as error:
            raise BarsError(*error.parts, source=error.source or shared.source) from None
    assets, said = in_one_zone(assets, portfolio=True)
    notes += [Note((text,)) for text in said]
    for note in notes:
        if on_note is not None:
            on_note(note)
        elif note.is_warning:
            warnings.warn(BarsWarning(*note.parts, source=note.source), stacklevel=3)
    return assets


def _one_by_one(
    sources: Any, options: Options, notes: list[Note]
) -> Iterator[tuple[str, pd.DataFrame]]:
    _check_count(len(sources))
    if not sources:
        raise BarsError("a portfolio needs at least 2 assets, and there are 0")
    if isinstance(sources, Mapping):
        names, sources = list(map(str, sources)), sources.values()
    else:
        names = [Path(each).name if isinstance(each, str | os.PathLike) else "" for each in sources]
        if len(set(names)) < len(names) or not all(names):
            names = [f"{name or 'bars'}-{place}" for place, name in enumerate(names)]
    for name, source in zip(names, sources, strict=True):
        own: list[Note] = []
        try:
            bars = load(source, options, own.append)
        except BarsError as error:
            raise BarsError(*error.parts, source=name) from error.__cause__
        notes += [replace(note, source=name) for note in own]
        yield name, bars


def _split(source: Any, options: Options, notes: Notes) -> Assets:
    table, problem = read_source(source, options, notes), None
    try:
        bars = interpret(replace(table), replace(options, one_of_many=True), Notes())
    except SeveralSymbolsError as error:
        return _each(_by_symbol(table, error.symbols, options, notes), notes)
    except BarsError as error:
        problem = error
    if not options.symbol and (stacked := with_two_headers(table)) is not None:
        symbols = [ticker for ticker in dict.fromkeys(stacked.levels[0]) if ticker]
        return _each(_by_symbol(stacked, symbols, options, notes), notes)
    is_one = names_fields(table) or (problem is None and _are_ranges(table, bars))
    if is_one or _is_panel(table, options) or options.symbol or len(table.names) < 3:
        raise problem or BarsError(
            "these are the bars of one instrument. For a portfolio give several sources, a "
            "column of symbols, or a column of closes for each asset"
        )
    return _each(split_closes(table, options, notes), notes)


def _are_ranges(table: Table, bars: pd.DataFrame) -> bool:
    """O, H, L and C are tickers, unless the high and the low bound the other two."""
    named = all(any(has_role(name, role) for name in table.names) for role in PRICES)
    prices = bars[list(PRICES)]
    bounded = (prices.max(axis=1) == bars["high"]) & (prices.min(axis=1) == bars["low"])
    return named and bounded.mean() > 0.9


def _is_panel(table: Table, options: Options) -> bool:
    """Whether a column named for symbols, and no ticker such as COIN, repeats its cells."""
    named = (c for c, name in enumerate(table.names) if has_role(name, "symbol"))
    if not any(len(table.columns[c].unique()) <= len(table) / 2 for c in named):
        return False
    table, _, time = with_time_columns(table, options)
    return len(time) == 1 and len(table.columns[time[0]].unique()) < len(table)


def _by_symbol(
    table: Table, symbols: list[str], options: Options, notes: Notes
) -> dict[str, tuple[Table, Options]]:
    """One asset's own cells may show neither the decimal mark nor the date order."""
    prices = [c for c, name in enumerate(table.names) if has_role(name, *PRICES)]
    if prices and not options.decimal:
        rest = [c for c in range(len(table.names)) if c not in prices]
        options = replace(options, decimal=choose_decimal(table, [prices, rest], notes))
    tables = tables_of(table, symbols)
    if options.dayfirst is None and len(next(iter(tables.values()))) < len(table):
        whole, _, time = with_time_columns(table, options)
        options = replace(options, dayfirst=shared_dayfirst(whole, time))
    return {name: (own, replace(options, symbol=name)) for name, own in tables.items()}


def _each(parts: Mapping[str, tuple[Table, Options]], notes: Notes) -> Assets:
    """Side by side, an asset has empty cells wherever it has no bar."""
    _check_count(len(parts))
    assets, empty = {}, []
    for name, (table, options) in parts.items():
        own = Notes(name)
        try:
            assets[name] = interpret(replace(table), replace(options, one_of_many=True), own)
        except NoPricesError:
            empty.append(name)
        except BarsError as error:
            raise BarsError(*error.parts, source=name) from error.__cause__
        notes.taken.extend(note for note in own.taken if note.is_warning)
    if len(assets) < 2:
        cause = f": {listed(empty)} came with no prices" if empty else ""
        raise BarsError(f"a portfolio needs at least 2 assets, and there are {len(assets)}{cause}")
    if empty:
        notes.warn(f"left out {listed(empty)}, with no prices")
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
