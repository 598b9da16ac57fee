"""From the columns that have a role to numbers."""

import numpy as np

from fox_envs._errors import BarsError, Option, Part
from fox_envs._prices.notes import OHLCV, PRICES, Notes, columns_option, listed, quoted
from fox_envs._prices.numbers import choose_decimal, read_numbers
from fox_envs._prices.options import Options
from fox_envs._prices.table import Table
from fox_envs._prices.vocabulary import action_of, has_role, meaning
from fox_envs._prices.volume import NO_VOLUME, report_no_volume, without_marks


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
    notes.say(f"columns: {', '.join(used)}")
    for name in options.extra:
        if name in OHLCV:
            raise BarsError(f"{name!r} is always loaded, and cannot be an extra column")
        is_funding = name == options.funding
        asker: list[Part] = (
            [Option("funding")] if is_funding else [Option("extra"), " (or a feature)"]
        )
        wanted[name] = table.find(name, *asker)

    prices = [roles[role] for role in PRICES]
    rest = [c for c in range(len(table.names)) if c not in (*wanted.values(), *time_columns)]
    witnesses = [c for c in rest if not has_role(table.names[c], "time", "symbol")]
    tiers = [prices, [c for c in wanted.values() if c not in prices], witnesses]
    decimal = options.decimal or choose_decimal(table, tiers, notes)

    read = {name: read_numbers(table.columns[column], decimal) for name, column in wanted.items()}
    # A row with no close is dropped, whatever else it holds, such as "0.24 Dividend".
    closed = ~np.isnan(read["close"][0]) | read["close"][1]
    values = {}
    for name, column in wanted.items():
        values[name], unreadable = read[name]
        unreadable = unreadable if name == options.funding else unreadable & closed
        if unreadable.any():
            raise _unreadable(table, name, column, int(unreadable.argmax()), decimal)

    kept = [wanted[name] for name in options.extra]
    for column in witnesses if options.all_extra else ():
        name = table.names[column] or str(column)
        found = meaning(name)
        # An adjusted price has later dividends and splits in it.
        looks_ahead = (found and "adj" in found.qualifier) or action_of(name) == "adj_factor"
        if name not in (*values, "volume") and not looks_ahead:
            numbers, unreadable = read_numbers(table.columns[column], decimal)
            if not (unreadable.any() or np.isnan(numbers).all()):
                values[name] = numbers
                kept.append(column)

    volume = values.get("volume", np.zeros(len(table)))
    if are_trades(roles, options) and len(np.unique(volume[volume < 0])) + (volume > 0).any() > 1:
        notes.say("took a negative size to be a sale")
        volume = np.abs(volume)
    volume = without_marks(volume, table, notes)
    unused = [column for column in witnesses if column not in (*kept, *roles.values())]
    if not ((volume > 0).any() or options.rules_out("volume")):
        warned = report_no_volume(table, unused, kept, values, decimal, notes)
        if not warned and "volume" not in values:
            notes.say("there is no volume, so it is 0")
    if names := [
        table.names[c] or str(c) for c in unused if table.columns[c].null_count < len(table)
    ]:
        notes.say(f"unused columns: {listed(names)}")
    extras = {name: column for name, column in values.items() if name not in OHLCV}
    return {name: values[name] for name in PRICES} | {"volume": volume} | extras, decimal


def read_adjusted_close(table: Table, column: int, closed: np.ndarray, decimal: str) -> np.ndarray:
    values, unreadable = read_numbers(table.columns[column], decimal)
    if (unreadable := unreadable & closed).any():
        raise _unreadable(table, "adj_close", column, int(unreadable.argmax()), decimal)
    return values


def are_trades(roles: dict[str, int], options: Options) -> bool:
    return options.resample is not None and len({roles[role] for role in PRICES}) == 1


def _unreadable(table: Table, name: str, column: int, row: int, decimal: str) -> BarsError:
    cell, other = table.columns[column][row : row + 1], "," if decimal == "." else "."
    way: tuple[Part, ...]
    if not read_numbers(cell, other)[1][0]:
        way = "set ", Option("decimal", f'"{other}"'), " if all numbers have that mark"
    elif name == "volume":
        way = "leave the column out with ", NO_VOLUME
    elif name == "adj_close":
        way = "take the prices as written with ", Option("adjust", "False")
    elif name in PRICES:
        way = "name another column with ", columns_option({name: "..."})
    else:
        way = "leave the column out of ", Option("extra")
    return BarsError(
        f"cannot read {quoted(cell[0].as_py())} on {table.place(row)}, {table.label(column)}, "
        f"as a number with the decimal mark {decimal!r}: correct it, or ",
        *way,
    )
