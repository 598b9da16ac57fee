"""Wide tables under one row of headers: a column of closes for each asset."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa

from fox_envs._errors import BarsError
from fox_envs._prices.notes import OHLCV, Notes, listed
from fox_envs._prices.numbers import choose_decimal, read_numbers
from fox_envs._prices.options import Options
from fox_envs._prices.roles import stated_roles
from fox_envs._prices.table import Table
from fox_envs._prices.time_cells import as_text
from fox_envs._prices.time_columns import find_time_columns
from fox_envs._prices.vocabulary import SIDES, has_role, meaning

_ROW_NUMBERS = r"(?i)|unnamed: \d+|index|level_0|#|no\.|row"


def names_fields(table: Table) -> bool:
    """Whether the header names one instrument's fields. C, V, LOW and OPEN are tickers too."""
    fields = {
        name: found.role
        for name in table.names
        if (found := meaning(name)) and found.role in OHLCV and found.qualifier in ("", *SIDES)
        if len(name) > 2 or not name.isascii()
    }
    spelt_out = any(len(name) > 4 or not name.isascii() for name in fields)
    return spelt_out or len(set(fields.values())) > 2 or {"close", "volume"} <= {*fields.values()}


def with_two_headers(table: Table) -> Table | None:
    """ "AAA Close" and "Close_BBB" as a field under a ticker, if several assets are so named."""
    pairs = [_field_and_ticker(name) for name in table.names]
    if (
        table.levels
        or len({ticker for field, ticker in pairs if has_role(field, "close")} - {""}) < 2
    ):
        return None
    fields, tickers = map(list, zip(*pairs, strict=True))
    return replace(table, names=fields, levels=[tickers])


def split_closes(table: Table, options: Options, notes: Notes) -> dict[str, tuple[Table, Options]]:
    """Each asset's table. Its column is given its role, since a ticker may look like another."""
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
        elif re.fullmatch(_ROW_NUMBERS, name) and _count_rows(values):
            notes.say(f"left out {table.label(column)}, which numbers the rows")
        elif not name or name in parts:
            raise BarsError(f"each column of closes needs its own name. {table.inventory()}")
        else:
            names = [*(table.names[c] for c in time), "close"]
            cells = [table.columns[c] for c in (*time, column)]
            parts[name] = replace(table, names=names, columns=cells, levels=[], short_lines={}), own
    if len(parts) < 2:
        raise BarsError(
            "a portfolio needs at least 2 assets, and the columns that hold closes are "
            f"{listed(list(parts)) or 'none'}. {table.inventory()}"
        )
    notes.warn(
        f"took each of {listed(list(parts))} for an asset's closes, which also serve as open, high "
        "and low: orders fill at the next close, and an empty cell is a time with no bar"
    )
    return parts


def _names_time(name: str) -> bool:
    return has_role(name, "time") and len(name) > 3 and name.casefold() != "index"


def _time_columns(table: Table) -> list[int]:
    """Prices under a ticker such as T or DAY must not pass for a time of day."""
    tickers = {
        column
        for column, (name, cells) in enumerate(zip(table.names, table.columns, strict=True))
        if column and name and not (_names_time(name) or pa.types.is_timestamp(cells.type))
        if not any(re.search(r"\d[-/:]\w", cell or "") for cell in as_text(cells[:5]).to_pylist())
    }
    return find_time_columns(table, tickers, trades=False)


def _count_rows(values: np.ndarray) -> bool:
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
