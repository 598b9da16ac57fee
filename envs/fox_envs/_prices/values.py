"""From the columns that have a role to numbers."""

import numpy as np

from fox_envs._errors import (
    BarsError,
    Option,
)
from fox_envs._prices.notes import OHLCV, PRICES, Notes, quoted
from fox_envs._prices.numbers import choose_decimal, read_numbers
from fox_envs._prices.options import Options
from fox_envs._prices.table import Table
from fox_envs._prices.vocabulary import meaning


def read_values(
    table: Table, roles: dict[str, int], time_columns: list[int], options: Options, notes: Notes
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
