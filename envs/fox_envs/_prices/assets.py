"""`load_assets`: several instruments, from one source each or from one combined table."""

import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fox_envs._errors import (
    BarsError,
    BarsWarning,
    EnvTypeError,
    NoPricesError,
    Note,
    SeveralSymbolsError,
)
from fox_envs._prices.columns.numbers import choose_decimal, read_numbers
from fox_envs._prices.columns.roles import stated_roles
from fox_envs._prices.columns.symbols import tables_of
from fox_envs._prices.formats.source import read_source
from fox_envs._prices.load import check_source, checked_loading, load, options_of
from fox_envs._prices.notes import Notes, counted, listed
from fox_envs._prices.options import Options
from fox_envs._prices.pipeline import table_to_bars, with_time_columns
from fox_envs._prices.table import Table
from fox_envs._prices.times.detection import as_text, find_time_columns
from fox_envs._prices.times.parsing import shared_dayfirst
from fox_envs._prices.times.zones import to_common_zone
from fox_envs._prices.vocabulary import OHLCV, PRICES, SIDES, has_role, meaning

MAX_ASSETS = 5_000
Assets = dict[str, pd.DataFrame]

_ROW_NUMBERS = r"(?i)|unnamed: \d+|index|level_0|#|no\.|row"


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
    """`load_assets` for an env, keeping `columns`."""
    if source is None:
        raise EnvTypeError(
            "bars is required: a dict or list of DataFrames or files, a long panel, or a wide "
            "table of closes"
        )
    options = options_of(**checked_loading(loading), extra=columns)
    return _load(source, replace(options, feature_columns=columns), None)


def _load(source: Any, options: Options, on_note: Callable[[Note], object] | None) -> Assets:
    notes: list[Note] = []
    if isinstance(source, Mapping | list | tuple) and len(source) == 1:
        (source,) = source.values() if isinstance(source, Mapping) else source
    if isinstance(source, Mapping | list | tuple):
        assets = dict(_load_separately(source, options, notes))
    else:
        check_source(source)
        shared = Notes(str(source) if isinstance(source, str | os.PathLike) else None, notes)
        try:
            assets = _load_combined(source, options, shared)
        except BarsError as error:
            parts = error.parts + shared.suffix
            raise BarsError(*parts, source=error.source or shared.source) from None
    assets, zone_notes = to_common_zone(assets, portfolio=True)
    notes += [Note((text,)) for text in zone_notes]
    for note in notes:
        if on_note is not None:
            on_note(note)
        elif note.is_warning:
            warnings.warn(BarsWarning(*note.parts, source=note.source), stacklevel=3)
    return assets


def _load_separately(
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


def _load_combined(source: Any, options: Options, notes: Notes) -> Assets:
    """Read one source that holds several assets: a panel, two header rows, or a table of closes."""
    table, problem = read_source(source, options, notes), None
    try:
        bars = table_to_bars(replace(table), replace(options, is_portfolio_asset=True), Notes())
    except SeveralSymbolsError as error:
        return _to_bars(_by_symbol(table, error.symbols, options, notes), notes)
    except BarsError as error:
        problem = error
    if not options.symbol and (stacked := with_two_headers(table)) is not None:
        symbols = [ticker for ticker in dict.fromkeys(stacked.levels[0]) if ticker]
        return _to_bars(_by_symbol(stacked, symbols, options, notes), notes)
    is_one = names_fields(table) or (problem is None and _is_ohlc(table, bars))
    if is_one or _is_panel(table, options) or options.symbol or len(table.names) < 3:
        raise problem or BarsError(
            "these are the bars of one instrument. For a portfolio give several sources, a "
            "column of symbols, or a column of closes for each asset"
        )
    return _to_bars(split_closes(table, options, notes), notes)


def _is_ohlc(table: Table, bars: pd.DataFrame) -> bool:
    """Whether columns named O, H, L and C are prices, not tickers: H and L bound the others."""
    named = all(any(has_role(name, role) for name in table.names) for role in PRICES)
    prices = bars[list(PRICES)]
    bounded = (prices.max(axis=1) == bars["high"]) & (prices.min(axis=1) == bars["low"])
    return named and bounded.mean() > 0.9


def _is_panel(table: Table, options: Options) -> bool:
    """Whether the table is a long panel: a symbol column repeats its values, as do the times."""
    named = (c for c, name in enumerate(table.names) if has_role(name, "symbol"))
    if not any(len(table.columns[c].unique()) <= len(table) / 2 for c in named):
        return False
    table, _, time = with_time_columns(table, options)
    return len(time) == 1 and len(table.columns[time[0]].unique()) < len(table)


def _by_symbol(
    table: Table, symbols: list[str], options: Options, notes: Notes
) -> dict[str, tuple[Table, Options]]:
    """Each symbol's table and options.

    The decimal mark and date order are inferred from all rows, since one asset's may be ambiguous.
    """
    prices = [c for c, name in enumerate(table.names) if has_role(name, *PRICES)]
    if prices and not options.decimal:
        rest = [c for c in range(len(table.names)) if c not in prices]
        options = replace(options, decimal=choose_decimal(table, [prices, rest], notes))
    tables = tables_of(table, symbols)
    if options.dayfirst is None and len(next(iter(tables.values()))) < len(table):
        whole, _, time = with_time_columns(table, options)
        options = replace(options, dayfirst=shared_dayfirst(whole, time))
    return {name: (own, replace(options, symbol=name)) for name, own in tables.items()}


def _to_bars(parts: Mapping[str, tuple[Table, Options]], notes: Notes) -> Assets:
    """Run the pipeline on each asset's table, and leave out those with no prices."""
    _check_count(len(parts))
    assets, empty = {}, []
    for name, (table, options) in parts.items():
        own = Notes(name, suffix=notes.suffix)
        try:
            assets[name] = table_to_bars(
                replace(table), replace(options, is_portfolio_asset=True), own
            )
        except NoPricesError:
            empty.append(name)
        except BarsError as error:
            raise BarsError(*error.parts, source=name) from error.__cause__
        notes.entries.extend(note for note in own.entries if note.is_warning)
    if len(assets) < 2:
        cause = f": {listed(empty)} came with no prices" if empty else ""
        raise BarsError(f"a portfolio needs at least 2 assets, and there are {len(assets)}{cause}")
    if empty:
        notes.warn(f"left out {listed(empty)}, with no prices")
    first, last = (
        pick(bars.index[at] for bars in assets.values()) for pick, at in ((min, 0), (max, -1))
    )
    notes.info(
        f"read {counted(len(assets), 'asset')} ({listed(list(assets))}) from {first} to {last}"
    )
    return assets


def _check_count(count: int) -> None:
    if count > MAX_ASSETS:
        raise BarsError(f"there are {count:,} assets, and the limit is {MAX_ASSETS:,}")


def names_fields(table: Table) -> bool:
    """Whether the header names one instrument's OHLCV. C, V, LOW and OPEN are also tickers."""
    fields = {
        name: found.role
        for name in table.names
        if (found := meaning(name)) and found.role in OHLCV and found.qualifier in ("", *SIDES)
        if len(name) > 2 or not name.isascii()
    }
    if [name.casefold() for name in fields] == ["shares"]:  # A volume, or else an asset class.
        column = table.columns[table.names.index(next(iter(fields)))]
        readings = (read_numbers(column, decimal) for decimal in ".,")
        return any(not (unreadable | (values % 1 > 0)).any() for values, unreadable in readings)
    spelt_out = any(len(name) > 4 or not name.isascii() for name in fields)
    return spelt_out or len(set(fields.values())) > 2 or {"close", "volume"} <= {*fields.values()}


def with_two_headers(table: Table) -> Table | None:
    """Split names like "AAA Close" into a field row and a ticker row, or return None."""
    pairs = [_field_and_ticker(name) for name in table.names]
    if (
        table.levels
        or len({ticker for field, ticker in pairs if has_role(field, "close")} - {""}) < 2
    ):
        return None
    fields, tickers = map(list, zip(*pairs, strict=True))
    return replace(table, names=fields, levels=[tickers])


def split_closes(table: Table, options: Options, notes: Notes) -> dict[str, tuple[Table, Options]]:
    """Split a wide table of closes into one table per asset.

    Each gets explicit roles, since a ticker may look like the name of another field.
    """
    time = stated_roles(table, options.columns)[2] or _time_columns(table)
    others = [c for c, name in enumerate(table.names) if c not in time and not _names_time(name)]
    decimal = options.decimal or choose_decimal(table, [others, []], notes)
    roles = {"time": list(range(len(time))), "close": len(time), "volume": None}
    own = replace(options, decimal=decimal, columns=roles)
    parts = {}
    for column in others:
        name = table.names[column]
        values, unreadable = read_numbers(table.columns[column], decimal)
        if np.isnan(values).all():
            if name or unreadable.any():
                notes.warn(f"left out {table.label(column)}, which holds no number")
        elif re.fullmatch(_ROW_NUMBERS, name) and _are_row_numbers(values):
            notes.info(f"left out {table.label(column)}, which numbers the rows")
        elif not name or name in parts:
            raise BarsError(f"each column of closes needs its own name. {table.describe_columns()}")
        else:
            names = [*(table.names[c] for c in time), "close"]
            cells = [table.columns[c] for c in (*time, column)]
            parts[name] = replace(table, names=names, columns=cells, levels=[], short_lines={}), own
    if len(parts) < 2:
        raise BarsError(
            "a portfolio needs at least 2 assets, and the columns that hold closes are "
            f"{listed(list(parts)) or 'none'}. {table.describe_columns()}"
        )
    notes.warn(
        f"took each of {listed(list(parts))} for an asset's closes, which also serve as open, high "
        "and low: orders fill at the next close, and an empty cell is a time with no bar"
    )
    return parts


def _names_time(name: str) -> bool:
    return has_role(name, "time") and len(name) > 3 and name.casefold() != "index"


def _time_columns(table: Table) -> list[int]:
    """A wide table's time columns. Prices under a ticker such as T or DAY are excluded."""
    tickers = {
        column
        for column, (name, cells) in enumerate(zip(table.names, table.columns, strict=True))
        if column and name and not (_names_time(name) or pa.types.is_timestamp(cells.type))
        if not any(re.search(r"\d[-/:]\w", cell or "") for cell in as_text(cells[:5]).to_pylist())
    }
    return find_time_columns(table, tickers, trades=False)


def _are_row_numbers(values: np.ndarray) -> bool:
    values = values[~np.isnan(values)]
    return not (values % 1).any() and len(np.unique(values)) == len(values)


def _field_and_ticker(name: str) -> tuple[str, str]:
    cuts = [(name[: at.start()], name[at.end() :]) for at in re.finditer(r"[\W_]+", name[:80])]
    # The longest field comes first: "Adj Close" before "Close".
    pairs = sorted([*cuts, *(cut[::-1] for cut in cuts)], key=lambda pair: -len(pair[0]))
    if (whole := meaning(name)) is not None and whole.qualifier not in SIDES:
        for role in ("close", "volume", "open", "high", "low"):
            for field, ticker in pairs:
                found = meaning(field) if len(field) > 2 and "(" not in field else None
                if found and found.role == role and found.qualifier in ("", "adj") and ticker:
                    is_field = has_role(ticker, *OHLCV) and not ticker.isupper()
                    return (name, "") if is_field else (field, ticker.rstrip(")]"))
    return name, ""
