"""Row cleaning: drop what is not a bar, reject invalid values, sort, and remove duplicates."""

import itertools
from collections.abc import Callable

import numpy as np
import pandas as pd

from fox_envs._errors import BarsError, NoPricesError, Option, Part
from fox_envs._prices.columns.numbers import read_numbers
from fox_envs._prices.columns.values import NO_VOLUME
from fox_envs._prices.notes import Notes, columns_option, counted, quoted
from fox_envs._prices.options import Options
from fox_envs._prices.resampling import RESAMPLE, are_irregular
from fox_envs._prices.table import Table
from fox_envs._prices.vocabulary import OHLCV, PRICES

_IF_A_CONTRACT = (". For a future or a spread, set ", Option("negative_prices", "True"))
# A close of exactly 0 after a jump of this many median moves is probably a missing value.
_STRAY_ZERO = 20

_HOUR = pd.Timedelta(1, "h")


def drop_untimed_rows(
    table: Table,
    times: pd.DatetimeIndex,
    time_columns: list[int],
    roles: dict[str, int],
    funding: str | None,
    notes: Notes,
) -> tuple[Table, pd.DatetimeIndex]:
    """Drop blank rows, comments, repeated headers and totals.

    A bar or a funding payment with a bad time is refused.
    """
    keep = ~times.isna()
    if not keep.all():
        untimed = table.rows(~keep)
        priced = np.zeros(len(untimed), bool)
        paid = [table.find(funding, Option("funding"))] if funding else []
        for column, decimal in itertools.product([roles["close"], *paid], ".,"):
            priced |= ~np.isnan(read_numbers(untimed.columns[column], decimal)[0])
        cells = untimed.columns[time_columns[0]].to_pylist()
        has_digits = np.array([any(map(str.isdigit, str(cell or ""))) for cell in cells])
        if (priced & has_digits).any():
            raise bad_time(untimed, time_columns, int((priced & has_digits).argmax()))
        filled = np.logical_or.reduce([column.is_valid().to_numpy() for column in untimed.columns])
        if filled.any():
            count = counted(int(filled.sum()), "row")
            notes.warn(f"dropped {count} without a time ({untimed.where(filled)})")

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


def bad_time(table: Table, columns: list[int], row: int) -> BarsError:
    cell = " ".join(str(table.columns[column][row].as_py() or "") for column in columns)
    return BarsError(
        f"cannot read {quoted(cell)} on {table.place(row)}, {table.label(columns[0])}, as a date "
        "or time like those of a price series. Correct it, or check ",
        Option("dayfirst"),
        " and ",
        Option("columns", '{"time": ...}'),
        ".",
    )


def clean(
    table: Table,
    times: pd.DatetimeIndex,
    values: dict[str, np.ndarray],
    roles: dict[str, int],
    refuse_symbols: Callable[[], None] | None,
    options: Options,
    notes: Notes,
) -> pd.DataFrame:
    """Build the bars: drop incomplete rows, validate, sort and deduplicate. Nothing is imputed.

    `table` only locates rows for messages. `refuse_symbols` is as in `_drop_duplicates`, or None to
    keep rows that share a time, as trades do.
    """
    complete = ~np.logical_or.reduce([np.isnan(values[name]) for name in PRICES])
    empty = np.logical_and.reduce([np.isnan(values[name]) for name in PRICES])
    if not complete.any():
        raise (NoPricesError if empty.all() else BarsError)("no row has a time and all four prices")
    partly = ~complete
    if options.is_portfolio_asset:
        partly &= ~empty
    elif options.funding:
        partly &= ~empty | np.isnan(values[options.funding])
    if partly.any():
        notes.warn(
            f"dropped {counted(int(partly.sum()), 'row')} with a missing price "
            f"({table.where(partly)})"
        )
    for name in OHLCV:
        signed = options.negative_prices and name != "volume"
        too_low = values[name] < 0 if name == "volume" else (values[name] <= 0) & (not signed)
        if (bad := (too_low | np.isinf(values[name])) & complete).any():
            row = int(bad.argmax())
            rule = "zero or more" if name == "volume" else "above zero"
            raise BarsError(
                f"the {name} on {table.place(row)} ({times[row]}) is {values[name][row]:g}, but "
                f"it must be finite{'' if signed else ' and ' + rule}: ",
                *_remedy(table, name, bad, roles, bad.sum() > complete.sum() / 2),
                *(_IF_A_CONTRACT if name != "volume" and -np.inf < values[name][row] < 0 else ()),
            )
    if (unknown := np.isnan(values["volume"]) & complete).any():
        notes.warn(f"set the missing volume to 0 on {table.where(unknown)}")
        values = values | {"volume": np.where(unknown, 0.0, values["volume"])}

    rows = _sorted_rows(np.flatnonzero(complete), times.asi8, notes)
    if refuse_symbols is not None:
        rows = _drop_duplicates(rows, table, times, values, refuse_symbols, notes)
    if len(rows) < len(times) or (np.diff(rows) < 0).any():
        times, values = times[rows], {name: column[rows] for name, column in values.items()}
    bars = pd.DataFrame(values, index=pd.DatetimeIndex(times, freq=None, name="time"))
    if (bars["high"] < bars["low"]).mean() > 0.5:
        raise BarsError(
            "the high is below the low on most rows: swap them with ",
            columns_option({"high": roles["low"], "low": roles["high"]}),
        )
    return bars


def _remedy(
    table: Table, name: str, bad: np.ndarray, roles: dict[str, int], mostly: bool
) -> tuple[Part, ...]:
    """The advice for invalid values: remove the rows, or change the column if most are invalid."""
    if not mostly or len(table) == 1:
        return (f"correct or remove {table.where(bad)}",)
    problem = f"most of {table.label(roles[name])} is like that, so "
    if name == "volume":
        return problem + "leave it out with ", NO_VOLUME
    if name == "close":
        return problem + "correct it, or name another with ", columns_option({name: "..."})
    return problem + "use the close in its place with ", columns_option({name: roles["close"]})


def _sorted_rows(rows: np.ndarray, times: np.ndarray, notes: Notes) -> np.ndarray:
    steps = np.diff(times[rows])
    if (steps >= 0).all():
        return rows
    if (steps <= 0).all():
        notes.info("the newest bar came first, so the order was reversed")
        return rows[::-1]
    notes.warn("the rows were out of order, and have been sorted by time")
    return rows[np.argsort(times[rows], kind="stable")]


def _drop_duplicates(
    rows: np.ndarray,
    table: Table,
    times: pd.DatetimeIndex,
    values: dict[str, np.ndarray],
    refuse_symbols: Callable[[], None],
    notes: Notes,
) -> np.ndarray:
    """Drop exact duplicates from the time-sorted `rows`, and raise on conflicting ones.

    `refuse_symbols` raises a more specific error if a column of symbols explains the conflict.
    """
    repeats = np.flatnonzero(np.diff(times.asi8[rows]) == 0) + 1
    if not len(repeats):
        return rows
    earlier, later = rows[repeats - 1], rows[repeats]
    for name in OHLCV:
        if (differs := values[name][earlier] != values[name][later]).any():
            one, other = sorted((earlier[differs][0], later[differs][0]))
            conflict = (
                f"{table.place(one)} and {table.place(other)} are both at {times[one]}, with "
                f"{name} {values[name][one]} and {values[name][other]}"
            )
            one_price = all((values[p][rows] == values["close"][rows]).all() for p in PRICES)
            if one_price and are_irregular(times):
                raise BarsError(f"these seem to be trades, not bars ({conflict}): ", *RESAMPLE)
            refuse_symbols()
            raise BarsError(
                f"conflicting duplicates: {conflict}. Remove one",
                *_duplicate_advice(times[later], times, one_price),
            )
    notes.warn(f"dropped {counted(len(repeats), 'duplicate row')} ({table.where(later)})")
    return np.delete(rows, repeats)


def _duplicate_advice(
    repeated: pd.DatetimeIndex, times: pd.DatetimeIndex, one_price: bool
) -> tuple[Part, ...]:
    """Further advice on conflicting duplicates, by their likely cause."""
    if (times == times.normalize()).all():
        trades = (". If these are trades, set ", Option("resample", '"1D"')) if one_price else ()
        return (
            ", or if the time of day is in another column, set ",
            Option("columns", '{"date": ..., "time": ...}'),
            *trades,
        )
    # Clocks go back once a year, by an hour.
    gaps = repeated[1:] - repeated[:-1]
    if times.tz is None and ((gaps < _HOUR) | (gaps > 4000 * _HOUR)).all():
        return (
            ", or if the clocks went back then, name their zone, as in ",
            Option("timezone", '"America/New_York"'),
        )
    return (", or if they are different instruments, give each a file of its own",)


def warn_of_suspect_prices(bars: pd.DataFrame, signed: bool, notes: Notes) -> None:
    """Warn of an open or close outside the bar's range, and of a stray zero close."""
    opening, high, low, close = (bars[name].to_numpy() for name in PRICES)
    outside = np.maximum(opening, close) > high + 1e-6 * np.abs(high)
    outside |= np.minimum(opening, close) < low - 1e-6 * np.abs(low)
    if outside.any():
        count = counted(int(outside.sum()), "bar")
        notes.warn(
            f"the open or close lies outside the low and high on {count} of {len(bars):,}, "
            f"first at {bars.index[outside.argmax()]}"
        )

    if signed:
        steps = np.abs(np.diff(close))
        if (
            len(steps)
            and (stray := (close[1:] == 0) & (steps > _STRAY_ZERO * np.median(steps))).any()
        ):
            notes.warn(
                f"the close leaps to exactly 0 on {counted(int(stray.sum()), 'bar')}, first at "
                f"{bars.index[1 + stray.argmax()]}: if that stands for no price, remove those rows"
            )


def with_positive_prices(bars: pd.DataFrame) -> pd.DataFrame:
    """Shift all prices by a constant if any is at or below zero, so that log returns exist."""
    names = [name for name in PRICES if name in bars]
    if (lowest := min(bars[name].min() for name in names)) > 0:
        return bars
    shift = (bars["close"].max() - lowest or 1.0) - lowest
    return bars.assign(**{name: bars[name] + shift for name in names})
