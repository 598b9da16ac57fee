"""Which rows of a table are bars, and which are blanks, comments or totals."""

import itertools

import numpy as np
import pandas as pd

from fox_envs._errors import BarsError, Option
from fox_envs._prices.notes import Notes, counted, quoted
from fox_envs._prices.numbers import read_numbers
from fox_envs._prices.table import Table


def timed_rows(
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
        odd = table.rows(~keep)
        priced = np.zeros(len(odd), bool)
        paid = [table.find(funding, Option("funding"))] if funding else []
        for column, decimal in itertools.product([roles["close"], *paid], ".,"):
            priced |= ~np.isnan(read_numbers(odd.columns[column], decimal)[0])
        cells = odd.columns[time_columns[0]].to_pylist()
        has_digits = np.array([any(map(str.isdigit, str(cell or ""))) for cell in cells])
        if (priced & has_digits).any():
            raise bad_time(odd, time_columns, int((priced & has_digits).argmax()))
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
