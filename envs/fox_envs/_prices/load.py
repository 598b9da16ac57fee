"""`load_bars` and the envs' entry points to the loader, and the reporting of its notes."""

import datetime as dt
import logging
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import IO, Any, TypeAlias

import pandas as pd

from fox_envs._errors import (
    BarsError,
    BarsWarning,
    EnvTypeError,
    EnvValueError,
    Note,
    Option,
    Part,
)
from fox_envs._prices.formats.source import read_source
from fox_envs._prices.notes import Notes
from fox_envs._prices.options import MAX_BYTES, Options, as_options
from fox_envs._prices.pipeline import table_to_bars

Source: TypeAlias = str | os.PathLike[str] | IO[Any] | pd.DataFrame

_WHERE_OPTIONS_GO = (
    " (give such options to fox_envs.load_bars and pass on the bars that it returns, "
    "or to an env in loading=dict(...))"
)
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
    resample: str | dt.timedelta | None = None,
    sheet: str | None = None,
    adjust: bool | None = None,
    splits: Mapping[Any, float] | str | None = None,
    extra: Sequence[str] | bool = (),
    max_bytes: int = MAX_BYTES,
    on_note: Callable[[Note], object] | None = None,
    negative_prices: bool = False,
    funding: str | None = None,
) -> pd.DataFrame:
    """Read price bars from a DataFrame, or from CSV, TSV, JSON, Excel, Parquet or Feather.

    Returns float64 open, high, low, close and volume on a sorted DatetimeIndex of bar starts.
    `bars.attrs["notes"]` lists what was inferred or dropped, and anything suspect is also a
    `BarsWarning`. Ambiguous or invalid input raises a `BarsError` that names the option to set.

    Args:
        source: A path, an open file or a DataFrame.
        columns: Names or positions (from 0) by role: time, date, open, high, low, close, volume,
            symbol, adj_close, adj_factor, total_return, dividend, capital_gain and split. None
            for the volume or a later role says that there is none. Or a list that names the
            columns in order.
        dayfirst: Whether 01/02/2024 is in February.
        decimal: The decimal mark, "." or ",".
        symbol: The instrument to keep, where there are several.
        encoding: The text's encoding.
        timezone: The zone of the bars' clock, such as "America/New_York". Times with no offset
            are read in it, and others are shown in it.
        resample: Aggregate trades or bars into bars of this length, such as "1min", "4h" or "1D".
        sheet: The sheet to read, where a workbook has prices on several.
        adjust: None adjusts for dividends and splits, by whatever the source records. True
            demands an adjusted close, and False gives the prices as written.
        splits: Splits that the source does not record, as new shares per old share by date:
            {"2020-08-31": 4}. 1 marks a real move. "auto" adjusts for each gap that matches one.
        extra: Further numeric columns to keep, or True for all of them.
        max_bytes: The largest size accepted, after decompression.
        on_note: Called with each `Note`, in order, once the bars are read. It replaces warnings.
        negative_prices: Accept prices at or below zero, as futures and spreads can have.
        funding: The column of funding rates. It is kept like an extra column, but a payment on a
            row that is dropped or resampled moves to the next bar.
    """
    if not (on_note is None or callable(on_note)):
        raise EnvTypeError(f"on_note must be a function, such as a list's append, got {on_note!r}")
    options = options_of(
        columns=columns,
        dayfirst=dayfirst,
        decimal=decimal,
        symbol=symbol,
        encoding=encoding,
        timezone=timezone,
        resample=resample,
        sheet=sheet,
        adjust=adjust,
        splits=splits,
        extra=extra,
        max_bytes=max_bytes,
        negative_prices=negative_prices,
        funding=funding,
    )
    return load(source, options, on_note)


def demo_bars() -> pd.DataFrame:
    """The NASDAQ Composite's 5,031 daily bars from 1999 to 2018, from the `arch` package."""
    from arch.data import nasdaq

    return load_bars(nasdaq.load())


def as_bars(
    source: Source, columns: Sequence[str], loading: Mapping[str, Any] | None = None
) -> pd.DataFrame:
    """Load bars for an env, keeping `columns`. A DataFrame skips the data-quality warnings."""
    is_frame = isinstance(source, pd.DataFrame)
    options = as_options(
        **checked_loading(loading), extra=columns, all_extra=is_frame, check_quality=not is_frame
    )
    return load(source, replace(options, feature_columns=columns), for_env=True)


def as_series(
    sources: Any, columns: Sequence[str], loading: Mapping[str, Any] | None = None
) -> list[pd.DataFrame]:
    """`as_bars` for one source or a list of them."""
    if sources is None or (isinstance(sources, list | tuple) and not sources):
        raise EnvTypeError(
            "bars is required: a DataFrame, a price file, or a list of them "
            "(fox_envs.demo_bars() gives real ones to try)"
        )
    sources = sources if isinstance(sources, list | tuple) else [sources]
    return [as_bars(source, columns, loading) for source in sources]


def load(
    source: Source,
    options: Options,
    on_note: Callable[[Note], object] | None = None,
    for_env: bool = False,
) -> pd.DataFrame:
    """Run the pipeline on one source, and report its notes. `for_env` rewords advice for an env."""
    check_source(source)
    notes = Notes(str(source) if isinstance(source, str | os.PathLike) else None)

    def with_advice(parts: tuple[Part, ...]) -> tuple[Part, ...]:
        names_option = for_env and any(isinstance(part, Option) for part in parts)
        return (*parts, _WHERE_OPTIONS_GO) if names_option else parts

    try:
        bars = table_to_bars(read_source(source, options, notes), options, notes)
    except BarsError as error:
        raise BarsError(
            *with_advice(error.parts + notes.suffix), source=notes.source
        ) from error.__cause__
    for note in notes.entries:
        _log.info("%s", note)
    for note in notes.entries:
        if on_note is not None:
            on_note(note)
        elif note.is_warning:
            warnings.warn(BarsWarning(*with_advice(note.parts), source=note.source), stacklevel=3)
    bars.attrs["notes"] = [note.render("") for note in notes.entries]
    return bars


def options_of(*, extra: Sequence[str] | bool = (), **others: Any) -> Options:
    """`Options` from the keyword arguments of `load_bars`."""
    names = () if isinstance(extra, bool) else [extra] if isinstance(extra, str) else list(extra)
    return as_options(**checked_loading(others), extra=names, all_extra=extra is True)


def checked_loading(loading: Mapping[str, Any] | None) -> Mapping[str, Any]:
    """Validate an env's `loading` dict against the options of `load_bars`."""
    known = [name for name in load_bars.__kwdefaults__ or () if name not in ("extra", "on_note")]
    if not isinstance(loading, Mapping | None) or not set(loading or ()) <= set(known):
        raise EnvValueError(
            f"loading must be a dict with any of {', '.join(known)}, got {loading!r}"
        )
    return loading or {}


def check_source(source: Any) -> None:
    if not (isinstance(source, str | os.PathLike | pd.DataFrame) or hasattr(source, "read")):
        raise EnvTypeError(
            f"bars come from a path, a file or a DataFrame, not {type(source).__name__}"
        )
