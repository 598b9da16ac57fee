"""`load_bars`: the steps from a source to clean bars, in order."""

import logging
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any, TypeAlias

import numpy as np
import pandas as pd

from fox_envs._arguments import integer
from fox_envs._errors import (
    BarsError,
    BarsWarning,
    InvalidInputError,
    InvalidTypeError,
    Note,
    Option,
)
from fox_envs._prices import cleaning, symbols
from fox_envs._prices.delimited import read_table
from fox_envs._prices.notes import OHLCV, PRICES, Notes, counted, quoted
from fox_envs._prices.numbers import choose_decimal, read_numbers
from fox_envs._prices.roles import complete_roles, named_roles, stated_roles
from fox_envs._prices.source import read_bytes, read_parquet, to_utf8
from fox_envs._prices.table import Table, from_frame
from fox_envs._prices.time_parts import with_whole_times
from fox_envs._prices.times import read_times
from fox_envs._prices.vocabulary import meaning

MAX_BYTES = 2**31
Source: TypeAlias = str | os.PathLike[str] | IO[Any] | pd.DataFrame

_log = logging.getLogger("fox_envs")


@dataclass(frozen=True)
class _Options:
    columns: Any = None
    dayfirst: bool | None = None
    decimal: str | None = None
    symbol: str | None = None
    encoding: str | None = None
    adjust: bool = False
    extra: Sequence[str] = ()
    all_extra: bool = False
    max_bytes: int = MAX_BYTES
    doubt: bool = True


def load_bars(
    source: Source,
    *,
    columns: Mapping[str, Any] | Sequence[str | None] | None = None,
    dayfirst: bool | None = None,
    decimal: str | None = None,
    symbol: str | None = None,
    encoding: str | None = None,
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
        adjust: Scale the prices by the adjusted close, for splits and dividends.
        extra: Further numeric columns to keep, or True for all of them.
        max_bytes: The largest size accepted, after decompression.
        on_note: Is given each `Note`, in order, once the bars are read. No warning is then issued.
    """
    if dayfirst not in (None, True, False):
        raise InvalidInputError(f"dayfirst must be True, False or None, got {dayfirst!r}")
    if decimal not in (None, ".", ","):
        raise InvalidInputError(f'decimal must be ".", "," or None, got {decimal!r}')
    if isinstance(columns, str) or not isinstance(columns, Mapping | Sequence | None):
        raise InvalidTypeError(
            f'columns must be a list, or a dict like {{"close": "Last"}}: {columns!r}'
        )
    if not (on_note is None or callable(on_note)):
        raise InvalidTypeError(
            f"on_note must be a function, such as a list's append, got {on_note!r}"
        )
    names = () if isinstance(extra, bool) else [extra] if isinstance(extra, str) else list(extra)
    options = _Options(
        columns=columns,
        dayfirst=dayfirst,
        decimal=decimal,
        symbol=None if symbol is None else str(symbol).strip(),
        encoding=encoding,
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
    return _load(source, _Options(extra=columns, all_extra=is_frame, doubt=not is_frame))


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
    source: Source, options: _Options, on_note: Callable[[Note], object] | None = None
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


def _read(source: Source, options: _Options, notes: Notes) -> Table:
    if isinstance(source, pd.DataFrame):
        return from_frame(source)
    data = read_bytes(source, options.max_bytes)
    if data.startswith(b"PAR1"):
        return from_frame(read_parquet(data, options.max_bytes))
    stated = options.columns if isinstance(options.columns, Mapping) else {}
    wanted = [name for name in (*stated, *stated.values()) if isinstance(name, str)]
    return read_table(to_utf8(data, options.encoding, notes), wanted, notes)


def _interpret(table: Table, options: _Options, notes: Notes) -> pd.DataFrame:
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

    times = read_times(table, time_columns, options.dayfirst, notes)
    if times.isna().all():
        raise _bad_time(table, time_columns, 0)
    roles = complete_roles(table, roles, time_columns, times, options.decimal, notes)
    if options.adjust and "adj_close" not in roles:
        raise BarsError(
            Option("adjust", "True"),
            f" needs an adjusted close. {table.inventory()} Name it with ",
            Option("columns", '{"adj_close": ...}'),
            ".",
        )
    can_adjust = not options.adjust and roles.pop("adj_close", None) is not None
    table, times = _timed_rows(table, times, time_columns, roles, notes)
    if labels:
        symbols.check_one_symbol(table, labels[0], times, notes)

    values = _values(table, roles, time_columns, options, notes)
    if options.adjust:
        values = cleaning.adjusted(values, values.pop("adj_close"))
        notes.say(f"scaled the prices to {table.label(roles['adj_close'])}")
    bars = cleaning.clean(table, times, values, notes)
    if options.doubt:
        cleaning.doubt(bars, can_adjust, notes)
    notes.say(f"read {counted(len(bars), 'bar')} from {bars.index[0]} to {bars.index[-1]}")
    return bars


def _timed_rows(
    table: Table,
    times: pd.DatetimeIndex,
    time_columns: list[int],
    roles: dict[str, int],
    notes: Notes,
) -> tuple[Table, pd.DatetimeIndex]:
    """Drop blank rows, comments, repeated headers and totals. A bar with a bad time is refused."""
    keep = ~times.isna()
    if not keep.all():
        odd = table.rows(~keep)
        priced = np.zeros(len(odd), bool)
        for decimal in ".,":
            priced |= ~np.isnan(read_numbers(odd.columns[roles["close"]], decimal)[0])
        cells = odd.columns[time_columns[0]].to_pylist()
        has_digits = np.array([any(map(str.isdigit, str(cell or ""))) for cell in cells])
        if (priced & has_digits).any():
            raise _bad_time(odd, time_columns, int((priced & has_digits).argmax()))
        filled = np.logical_or.reduce([column.is_valid().to_numpy() for column in odd.columns])
        if filled.any():
            count = counted(int(filled.sum()), "row")
            notes.warn(f"dropped {count} without a time ({odd.where(filled)})")

    needed = max(*time_columns, *roles.values()) + 1
    for line, fields in table.short_lines.items():
        if fields < needed and (here := (table.places == line) & keep).any():
            if line != table.places[keep][-1]:
                raise BarsError(
                    f"line {line} has {fields} fields where {len(table.names)} are expected, so "
                    "its values cannot be placed: complete or remove it"
                )
            notes.warn(f"dropped line {line}, the last, which is cut short")
            keep &= ~here
    return table.rows(keep), times if keep.all() else times[keep]


def _bad_time(table: Table, columns: list[int], row: int) -> BarsError:
    cell = " ".join(str(table.columns[column][row].as_py() or "") for column in columns)
    return BarsError(
        f"cannot read {quoted(cell)} on {table.place(row)}, {table.label(columns[0])}, as a date "
        "or time like those of a price series. Correct it, or check ",
        Option("dayfirst"),
        " and ",
        Option("columns", '{"time": ...}'),
        ".",
    )


def _values(
    table: Table, roles: dict[str, int], time_columns: list[int], options: _Options, notes: Notes
) -> dict[str, np.ndarray]:
    """OHLCV, the adjusted close if it is needed, and the extra columns, as numbers."""
    wanted = {role: roles[role] for role in (*OHLCV, "adj_close") if role in roles}
    sources = {"time": time_columns} | {role: [column] for role, column in wanted.items()}
    used = (
        f"{role}=" + "+".join(repr(table.names[c] or c) for c in columns)
        for role, columns in sources.items()
    )
    notes.say(f"columns: {', '.join(used)}")
    for name in options.extra:
        if name in (*OHLCV, "adj_close" * options.adjust):
            raise BarsError(f"{name!r} is always loaded, and cannot be an extra column")
        wanted[name] = table.find(name, Option("extra"), " (or a feature)")

    prices = [roles[role] for role in PRICES]
    rest = [c for c in range(len(table.names)) if c not in (*wanted.values(), *time_columns)]
    witnesses = [c for c in rest if not _has_role(table.names[c], "time", "symbol")]
    tiers = [prices, [c for c in wanted.values() if c not in prices], witnesses]
    decimal = options.decimal or choose_decimal(table, tiers, notes)

    read = {name: read_numbers(table.columns[column], decimal) for name, column in wanted.items()}
    # A row with no close is dropped, whatever else it holds, such as "0.24 Dividend".
    closed = ~np.isnan(read["close"][0]) | read["close"][1]
    values = {}
    for name, column in wanted.items():
        values[name], unreadable = read[name][0], read[name][1] & closed
        if unreadable.any():
            row = int(unreadable.argmax())
            raise BarsError(
                f"cannot read {quoted(table.columns[column][row].as_py())} on {table.place(row)}, "
                f"{table.label(column)}, as a number with the decimal mark {decimal!r}: "
                "correct it, or set ",
                Option("decimal"),
                " or ",
                Option("columns"),
            )
    if "volume" not in values:
        # Where names did not give the prices, they cannot be trusted to give the volume.
        guessed = not _has_role(table.names[roles["close"]], "close")
        spare = [c for c in witnesses if guessed and _could_be_volume(table, c, decimal)]
        if spare:
            notes.warn(
                f"no volume was recognised, so it is 0; if it is among columns {spare}, "
                "say which, as in ",
                Option("columns", f'{{"volume": {spare[-1]}}}'),
            )
        else:
            notes.say("there is no volume, so it is 0")
        values = {name: values[name] for name in PRICES} | {"volume": np.zeros(len(table))} | values

    for column in witnesses if options.all_extra else ():
        name = table.names[column] or str(column)
        found = meaning(name)
        # An adjusted price has later dividends and splits in it.
        if name not in values and not (found and "adj" in found.qualifier):
            numbers, unreadable = read_numbers(table.columns[column], decimal)
            if not (unreadable.any() or np.isnan(numbers).all()):
                values[name] = numbers
    return values


def _could_be_volume(table: Table, column: int, decimal: str) -> bool:
    numbers = read_numbers(table.sample().columns[column], decimal)[0]
    steps = np.diff(numbers[numbers >= 0])
    return bool((steps > 0).any() and (steps < 0).any() and not (numbers < 0).any())


def _has_role(name: str, *roles: str) -> bool:
    found = meaning(name)
    return found is not None and found.role in roles
