"""Parsing the OHLCV and extra columns, and reporting a missing volume."""

import difflib
import re

import numpy as np

from fox_envs._errors import BarsError, Option, Part
from fox_envs._prices.columns.numbers import choose_decimal, read_numbers
from fox_envs._prices.notes import Notes, columns_option, listed, quoted
from fox_envs._prices.options import Options
from fox_envs._prices.table import SAMPLE_ROWS, Table
from fox_envs._prices.vocabulary import (
    OHLCV,
    PRICES,
    action_of,
    fold,
    has_role,
    is_derived,
    meaning,
)

NO_VOLUME = Option("columns", '{"volume": None}')
_SHOWN = 5


def read_values(
    table: Table, roles: dict[str, int], time_columns: list[int], options: Options, notes: Notes
) -> tuple[dict[str, np.ndarray], str]:
    """OHLCV and the extra columns as numbers, and the decimal mark."""
    wanted = {role: roles[role] for role in OHLCV if role in roles}
    sources = {"time": time_columns} | {role: [column] for role, column in (wanted | roles).items()}
    used = (
        f"{role}=" + "+".join(repr(table.names[c] or c) for c in columns)
        for role, columns in sources.items()
    )
    notes.info(f"columns: {', '.join(used)}")
    for name in options.extra:
        if name in OHLCV:
            raise BarsError(f"{name!r} is always loaded, and cannot be an extra column")
        is_funding = name == options.funding
        option: list[Part] = (
            [Option("funding")] if is_funding else [Option("extra"), " (or a feature)"]
        )
        wanted[name] = table.find(name, *option)

    prices = [roles[role] for role in PRICES]
    rest = [c for c in range(len(table.names)) if c not in (*wanted.values(), *time_columns)]
    others = [c for c in rest if not has_role(table.names[c], "time", "symbol")]
    tiers = [prices, [c for c in wanted.values() if c not in prices], others]
    decimal = options.decimal or choose_decimal(table, tiers, notes)

    read = {name: read_numbers(table.columns[column], decimal) for name, column in wanted.items()}
    # A row with no close is dropped, whatever else it holds, such as "0.24 Dividend".
    has_close = ~np.isnan(read["close"][0]) | read["close"][1]
    values = {}
    for name, column in wanted.items():
        values[name], unreadable = read[name]
        unreadable = unreadable if name == options.funding else unreadable & has_close
        if unreadable.any():
            raise _unreadable(table, name, column, int(unreadable.argmax()), decimal)

    kept = [wanted[name] for name in options.extra]
    for column in others if options.all_extra else ():
        name = table.names[column] or str(column)
        found = meaning(name)
        # An adjusted price leaks later dividends and splits.
        looks_ahead = (found and "adj" in found.qualifier) or action_of(name) == "adj_factor"
        if name not in (*values, "volume") and not looks_ahead:
            numbers, unreadable = read_numbers(table.columns[column], decimal)
            if not (unreadable.any() or np.isnan(numbers).all()):
                values[name] = numbers
                kept.append(column)

    volume = values.get("volume", np.zeros(len(table)))
    if are_trades(roles, options) and len(np.unique(volume[volume < 0])) + (volume > 0).any() > 1:
        notes.info("took a negative size to be a sale")
        volume = np.abs(volume)
    volume = _zero_sentinels(volume, table, notes)
    unused = [column for column in others if column not in (*kept, *roles.values())]
    if not ((volume > 0).any() or options.rules_out("volume")):
        warned = _warn_of_missed_volume(table, unused, kept, values, decimal, notes)
        if not warned and "volume" not in values:
            notes.info("there is no volume, so it is 0")
    if names := [
        table.names[c] or str(c) for c in unused if table.columns[c].null_count < len(table)
    ]:
        notes.info(f"unused columns: {listed(names)}")
    extras = {name: column for name, column in values.items() if name not in OHLCV}
    return {name: values[name] for name in PRICES} | {"volume": volume} | extras, decimal


def read_adjusted_close(
    table: Table, column: int, has_close: np.ndarray, decimal: str
) -> np.ndarray:
    values, unreadable = read_numbers(table.columns[column], decimal)
    if (unreadable := unreadable & has_close).any():
        raise _unreadable(table, "adj_close", column, int(unreadable.argmax()), decimal)
    return values


def are_trades(roles: dict[str, int], options: Options) -> bool:
    return options.resample is not None and len({roles[role] for role in PRICES}) == 1


def _unreadable(table: Table, name: str, column: int, row: int, decimal: str) -> BarsError:
    cell, other = table.columns[column][row : row + 1], "," if decimal == "." else "."
    advice: tuple[Part, ...]
    if not read_numbers(cell, other)[1][0]:
        advice = "set ", Option("decimal", f'"{other}"'), " if all numbers have that mark"
    elif name == "volume":
        advice = "leave the column out with ", NO_VOLUME
    elif name == "adj_close":
        advice = "take the prices as written with ", Option("adjust", "False")
    elif name in PRICES:
        advice = "name another column with ", columns_option({name: "..."})
    else:
        advice = "leave the column out of ", Option("extra")
    return BarsError(
        f"cannot read {quoted(cell[0].as_py())} on {table.place(row)}, {table.label(column)}, "
        f"as a number with the decimal mark {decimal!r}: correct it, or ",
        *advice,
    )


def _zero_sentinels(volume: np.ndarray, table: Table, notes: Notes) -> np.ndarray:
    """Zero a negative sentinel volume, such as Interactive Brokers' -1, but no stray value."""
    negative = volume < 0
    if (
        not negative.any()
        or len(sentinels := np.unique(volume[negative])) > 1
        or np.isinf(sentinels[0])
    ):
        return volume
    if not (volume > 0).any():
        notes.warn(
            f"the volume is given as {sentinels[0]:g}, which means that there is none, so it is 0"
        )
    elif sentinels[0] == -1 and negative.sum() > 1:
        notes.warn(f"took a volume of -1 to mean none, and set it to 0 on {table.where(negative)}")
    else:
        return volume
    return np.where(negative, 0.0, volume)


def _warn_of_missed_volume(
    table: Table,
    unused: list[int],
    kept: list[int],
    values: dict[str, np.ndarray],
    decimal: str,
    notes: Notes,
) -> bool:
    """Warn of each column that could be the volume, and return whether there is one.

    A column that is `kept` as a feature is in use, so only its name can make it a suspect.
    """
    head = table.rows(np.arange(min(len(table), 2 * SAMPLE_ROWS)))
    named = [c for c in (*unused, *kept) if _is_named_like_volume(table.names[c])]
    suspects = [c for c in named if _has_amounts(table.sample(), c)] or [
        c for c in unused if _could_be_volume(head, c, values, decimal)
    ]
    if suspects:
        labels = ", ".join(map(table.label, suspects[:_SHOWN]))
        more = f" and {len(suspects) - _SHOWN:,} more" if len(suspects) > _SHOWN else ""
        notes.warn(
            f"no volume was recognised, so it is 0; it may be in {labels}{more}: say so with ",
            Option("columns", f'{{"volume": {suspects[0]}}}'),
            ", or that there is none with ",
            NO_VOLUME,
        )
    return bool(suspects)


def is_a_price(values: np.ndarray, high: np.ndarray, low: np.ndarray, close: np.ndarray) -> bool:
    """Whether a column is another price: inside the bar as a VWAP is, or tracking the close."""
    if ((low <= values) & (values <= high)).mean() > 0.9:
        return True
    if len(values) < 3 or not (values > 0).all():
        return False
    return bool(np.diff(np.log(values / close)).std() < 0.5 * np.diff(np.log(close)).std())


def _is_named_like_volume(name: str) -> bool:
    name = fold(name[:80])
    if is_derived(name) or "volat" in name:
        return False
    return "vol" in name or bool(difflib.get_close_matches(name, ["volume", "quantity"], 1, 0.7))


def _has_amounts(table: Table, column: int) -> bool:
    return any(re.match(r"[^-]*[1-9]", str(cell)) for cell in table.columns[column].to_pylist())


def _could_be_volume(head: Table, column: int, values: dict[str, np.ndarray], decimal: str) -> bool:
    name = head.names[column]
    if is_derived(name) or (meaning(name) and not has_role(name, "volume")):
        return False
    numbers = read_numbers(head.columns[column], decimal)[0]
    high, low, close = (values[role][: len(head)] for role in ("high", "low", "close"))
    known = np.isfinite(numbers) & (close > 0) & np.isfinite(close)
    numbers = numbers[known]
    if not (numbers > 0).any() or ((numbers < 0) & (numbers != -1)).any():
        return False
    numbers_rows = len(numbers) > 1 and (np.abs(np.diff(numbers)) == 1).all()
    follows_close = np.isclose(numbers, close[known], rtol=0.1).all()
    return not (
        numbers_rows or follows_close or is_a_price(numbers, high[known], low[known], close[known])
    )
