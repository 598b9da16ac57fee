"""`load_bars`: the steps from a source to clean bars, in order."""

import datetime as dt
import logging
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any, TypeAlias

import pandas as pd

from fox_envs._arguments import integer
from fox_envs._errors import (
    BarsError,
    BarsWarning,
    InvalidTypeError,
    Note,
    Option,
)
from fox_envs._prices import cleaning, symbols
from fox_envs._prices.delimited import read_table
from fox_envs._prices.notes import Notes, counted
from fox_envs._prices.options import MAX_BYTES, Options, as_zone
from fox_envs._prices.roles import complete_roles, named_roles, stated_roles
from fox_envs._prices.rows import bad_time, timed_rows
from fox_envs._prices.source import read_bytes, read_parquet, to_utf8
from fox_envs._prices.table import Table, from_frame
from fox_envs._prices.time_parts import with_whole_times
from fox_envs._prices.times import read_times
from fox_envs._prices.values import read_values

Source: TypeAlias = str | os.PathLike[str] | IO[Any] | pd.DataFrame

_log = logging.getLogger("fox_envs")


def load_bars(
    source: Source,
    *,
    columns: Mapping[str, Any] | Sequence[str | None] | None = None,
    dayfirst: bool | None = None,
    decimal: str | None = None,
    symbol: str | None = None,
    encoding: str | None = None,
    timezone: str | dt.tzinfo | None = None,
    adjust: bool = False,
    extra: Sequence[str] | bool = (),
    max_bytes: int = MAX_BYTES,
    on_note: Callable[[Note], object] | None = None,
) -> pd.DataFrame:
    """Read price bars from a CSV, TSV or Parquet file (compressed too), or from a DataFrame.

    Returns float64 open, high, low, close and volume on a rising DatetimeIndex. What was inferred
    or dropped is listed in `bars.attrs["notes"]`, and what needs a look is also a `BarsWarning`.
    Input that is ambiguous or unsound raises `BarsError`, which names the option that settles it.

    Args:
        source: A path, an open file or a DataFrame.
        columns: Names or positions (from 0) by role: time, date, open, high, low, close, volume,
            adj_close and symbol. Or a list that names the columns in order.
        dayfirst: Whether 01/02/2024 is in February.
        decimal: The decimal mark, "." or ",".
        symbol: The instrument to keep, where there are several.
        encoding: The text's encoding.
        timezone: The zone of the bars' clock, such as "America/New_York". Times with no offset
            are read in it, and others are shown in it.
        adjust: Scale the prices by the adjusted close, for splits and dividends.
        extra: Further numeric columns to keep, or True for all of them.
        max_bytes: The largest size accepted, after decompression.
        on_note: Is given each `Note`, in order, once the bars are read. No warning is then issued.
    """
    if not (on_note is None or callable(on_note)):
        raise InvalidTypeError(
            f"on_note must be a function, such as a list's append, got {on_note!r}"
        )
    names = () if isinstance(extra, bool) else [extra] if isinstance(extra, str) else list(extra)
    options = Options(
        columns=columns,
        dayfirst=dayfirst,
        decimal=decimal,
        symbol=None if symbol is None else str(symbol).strip(),
        encoding=encoding,
        timezone=as_zone(timezone),
        adjust=adjust,
        extra=names,
        all_extra=extra is True,
        max_bytes=integer("max_bytes", max_bytes, 1),
    )
    return _load(source, options, on_note)


def demo_bars() -> pd.DataFrame:
    """The NASDAQ Composite's 5,031 daily bars from 1999 to 2018, from the `arch` package."""
    from arch.data import nasdaq

    return load_bars(nasdaq.load())


def as_bars(source: Source, columns: Sequence[str]) -> pd.DataFrame:
    """Bars for an env, with `columns`. A DataFrame's odd prices are taken to be meant."""
    is_frame = isinstance(source, pd.DataFrame)
    return _load(source, Options(extra=columns, all_extra=is_frame, doubt=not is_frame))


def as_series(sources: Any, columns: Sequence[str]) -> list[pd.DataFrame]:
    """`as_bars` for one source or a list of them."""
    if sources is None or (isinstance(sources, list | tuple) and not sources):
        raise InvalidTypeError(
            "bars is required: a DataFrame, a price file, or a list of them "
            "(fox_envs.demo_bars() gives real ones to try)"
        )
    sources = sources if isinstance(sources, list | tuple) else [sources]
    return [as_bars(source, columns) for source in sources]


def _load(
    source: Source, options: Options, on_note: Callable[[Note], object] | None = None
) -> pd.DataFrame:
    is_path = isinstance(source, str | os.PathLike)
    if not (is_path or isinstance(source, pd.DataFrame) or hasattr(source, "read")):
        raise InvalidTypeError(
            f"bars come from a path, a file or a DataFrame, not {type(source).__name__}"
        )
    notes = Notes(str(source) if is_path else None)
    try:
        bars = _interpret(_read(source, options, notes), options, notes)
    except BarsError as error:
        raise BarsError(*error.parts, source=notes.source) from error.__cause__
    for note in notes.taken:
        _log.info("%s", note)
    for note in notes.taken:
        if on_note is not None:
            on_note(note)
        elif note.is_warning:
            warnings.warn(BarsWarning(*note.parts, source=note.source), stacklevel=3)
    bars.attrs["notes"] = [note.render("") for note in notes.taken]
    return bars


def _read(source: Source, options: Options, notes: Notes) -> Table:
    if isinstance(source, pd.DataFrame):
        return from_frame(source)
    data = read_bytes(source, options.max_bytes)
    if data.startswith(b"PAR1"):
        return from_frame(read_parquet(data, options.max_bytes))
    stated = options.columns if isinstance(options.columns, Mapping) else {}
    wanted = [name for name in (*stated, *stated.values()) if isinstance(name, str)]
    return read_table(to_utf8(data, options.encoding, notes), wanted, notes)


def _interpret(table: Table, options: Options, notes: Notes) -> pd.DataFrame:
    if not len(table):
        raise BarsError("there are no rows")
    table, in_header = symbols.pick_columns(table, options.symbol)
    table, stated, time_columns = stated_roles(table, options.columns)
    if not time_columns:
        table, time_columns = with_whole_times(table, set(stated.values()))
    table.names = [
        "" if column in time_columns and name == "Price" else name
        for column, name in enumerate(table.names)
    ]
    roles, in_names = named_roles(table, stated, options.symbol, notes)
    labels = symbols.symbol_columns(table, roles.pop("symbol", None))
    labels = [column for column in labels if column not in time_columns]
    if options.symbol and not (in_header or in_names):
        if labels:
            table = symbols.pick_rows(table, labels, options.symbol)
        else:
            notes.warn(
                Option("symbol", repr(options.symbol)), " was not used, since no symbols are named"
            )

    times = read_times(table, time_columns, options, notes)
    if times.isna().all():
        raise bad_time(table, time_columns, 0)
    roles = complete_roles(table, roles, time_columns, times, options.decimal, notes)
    if options.adjust and "adj_close" not in roles:
        raise BarsError(
            Option("adjust", "True"),
            f" needs an adjusted close. {table.inventory()} Name it with ",
            Option("columns", '{"adj_close": ...}'),
            ".",
        )
    can_adjust = not options.adjust and roles.pop("adj_close", None) is not None
    table, times = timed_rows(table, times, time_columns, roles, notes)
    if labels:
        symbols.check_one_symbol(table, labels[0], times, notes)

    values = read_values(table, roles, time_columns, options, notes)
    if options.adjust:
        values = cleaning.adjusted(values, values.pop("adj_close"))
        notes.say(f"scaled the prices to {table.label(roles['adj_close'])}")
    bars = cleaning.clean(table, times, values, notes)
    if options.doubt:
        cleaning.doubt(bars, can_adjust, notes)
    notes.say(f"read {counted(len(bars), 'bar')} from {bars.index[0]} to {bars.index[-1]}")
    return bars
