"""Which column is which: from the user's word, then from names, then from the values."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fox_envs._errors import BarsError, Option
from fox_envs._prices.notes import OHLCV, PRICES, Notes, listed
from fox_envs._prices.numbers import choose_decimal, read_numbers
from fox_envs._prices.table import SAMPLE_ROWS, Table
from fox_envs._prices.vocabulary import Meaning, meaning, words

ROLES = ("time", "date", *OHLCV, "adj_close", "symbol")
_COLUMNS = Option("columns")
# A volume counted in one of these is turnover, or only a part of the volume.
_OTHER_VOLUMES = ("quote", "usd", "eur", "currency", "buy", "sell", "taker", "deliver", "to")


def stated_roles(table: Table, columns: Any) -> tuple[Table, dict[str, int], list[int]]:
    """Apply `columns=`. Returns the table, the columns by role, and those that hold the time."""
    if columns is None:
        return table, {}, []
    if not isinstance(columns, Mapping):
        if len(columns) > len(table.names):
            raise BarsError(_COLUMNS, f" lists {len(columns)} names. {table.inventory()}")
        names = [str(name or "") for name in columns]
        return replace(table, names=names + [""] * (len(table.names) - len(names))), {}, []

    if not set(columns) <= set(ROLES) and all(role in ROLES for role in columns.values()):
        columns = {role: name for name, role in columns.items()}  # as DataFrame.rename has it
    if unknown := [str(role) for role in columns if role not in ROLES]:
        raise BarsError(_COLUMNS, f" has {listed(unknown)}, but the roles are {', '.join(ROLES)}")
    time: list[int] = []
    for names in (columns[role] for role in ("date", "time") if role in columns):
        parts = names if isinstance(names, list | tuple) else [names]
        time += [table.find(name, _COLUMNS) for name in parts]
    if len(time) > 2:
        raise BarsError(_COLUMNS, " can name one column for the time, or a date and a time of day")
    others = [role for role in columns if role not in ("date", "time")]
    return table, {role: table.find(columns[role], _COLUMNS) for role in others}, time


def named_roles(
    table: Table, stated: dict[str, int], symbol: str | None, notes: Notes
) -> tuple[dict[str, int], bool]:
    """The roles that names reveal, and whether `symbol` chose among several sets of prices."""
    meanings = {
        column: found
        for column, found in enumerate(map(meaning, table.names))
        if found and found.role in OHLCV and column not in stated.values()
    }
    families: dict[str, dict[str, int]] = {}
    for column, found in sorted(meanings.items(), key=lambda item: item[1].rank):
        families.setdefault(found.qualifier, {}).setdefault(found.role, column)
    whole = [name for name, roles in families.items() if set(PRICES) <= set(roles | stated)]

    asked = "".join(words(symbol or ""))
    preferred = [name for name in (asked, "", "mid", "bid", "adj") if name in whole]
    if set(PRICES) <= set(stated) or not whole:
        family = ""
    elif preferred or (len(whole) == 1 and not asked):
        family = (preferred or whole)[0]
    else:
        raise BarsError(f"there are prices for {listed(whole)}: choose one with ", Option("symbol"))
    if family:
        notes.say(f"used the {family!r} prices")

    roles = {role: c for role, c in families.get(family, {}).items() if role in PRICES} | stated
    for role in set(roles) - set(stated):
        twins = [c for c in meanings if meanings[c] == meanings[roles[role]]]
        if any(not table.columns[c].equals(table.columns[twins[0]]) for c in twins):
            names = [table.names[column] for column in twins]
            # "Close (USD)" and "Close (EUR)" are as ambiguous as two columns named Close.
            raise BarsError(
                f"columns {twins} ({listed(names)}) could each be the {role}: choose one by its "
                "position, as in ",
                Option("columns", f'{{"{role}": {twins[0]}}}'),
            )
    for name in (family + "adj", "adj" + family, family if family == "adj" else None):
        if name in families and "close" in families[name]:
            roles.setdefault("adj_close", families[name]["close"])
    if "volume" not in roles and (volume := _volume(table, meanings, family, whole)) is not None:
        roles["volume"] = volume
    return roles, bool(asked) and family == asked


def _volume(
    table: Table, meanings: dict[int, Meaning], family: str, whole: list[str]
) -> int | None:
    def preference(column: int) -> tuple[bool, bool, bool, bool, int]:
        _, rank, qualifier = meanings[column]
        other = any(word.startswith(_OTHER_VOLUMES) for word in words(table.names[column])[1:])
        text = table.sample().columns[column].cast(pa.string())
        empty = has_ticks and not pc.any(pc.match_substring_regex(text, "[1-9]")).as_py()
        return empty, qualifier != family, other, bool(qualifier), rank

    # Where the real volume is not known it is 0, and a count of ticks stands in for it.
    has_ticks = any("tick" in table.names[column].lower() for column in meanings)
    candidates = [
        column
        for column, found in meanings.items()
        if found.role == "volume" and found.qualifier not in set(whole) - {family, ""}
    ]
    return min(candidates, key=preference, default=None)


def complete_roles(
    table: Table,
    roles: dict[str, int],
    time_columns: Sequence[int],
    times: pd.DatetimeIndex,
    decimal: str | None,
    notes: Notes,
) -> dict[str, int]:
    """Find the prices that names did not reveal from how they behave, or refuse."""
    missing = [role for role in PRICES if role not in roles]
    if not missing:
        return roles
    rows = np.flatnonzero(~times.isna())[: 2 * SAMPLE_ROWS]
    sample = table.rows(rows[np.argsort(times.asi8[rows], kind="stable")])
    free = [
        column
        for column, name in enumerate(table.names)
        if column not in time_columns
        and (meaning(name) is None or column in [roles.get(role) for role in PRICES])
    ]
    try:
        decimal = decimal or choose_decimal(sample, [free, []], Notes())
    except BarsError:
        decimal = "."  # Either reading keeps the order of prices. The refusal comes later.
    numbers = {column: read_numbers(sample.columns[column], decimal)[0] for column in free}
    numbers = {c: values for c, values in numbers.items() if np.isfinite(values).mean() > 0.5}

    if (found := _by_behaviour(numbers, roles)) is not None:
        report = notes.warn if any(table.names[c] for c in found.values()) else notes.say
        report("told the columns apart by their values, not by name; if wrongly, set ", _COLUMNS)
        return found | roles

    if not roles.keys() & set(PRICES) and len(numbers) == 1:
        roles = roles | {"close": next(iter(numbers))}
    if roles.keys() & set(PRICES) == {"close"}:
        close = numbers.get(roles["close"], np.zeros(1))
        alike = [c for c in numbers if np.isclose(numbers[c], close, rtol=0.1).mean() > 0.5]
        if len(alike) < 4:
            notes.warn(
                f"{table.label(roles['close'])} is the only price, so it also serves as open, "
                "high and low: orders fill at the next close"
            )
            return dict.fromkeys(PRICES, roles["close"]) | roles
    raise BarsError(
        f"cannot tell which column is the {' or the '.join(missing)}. {table.inventory()} "
        "Say which with ",
        _COLUMNS,
        ", as in ",
        Option("columns", f'{{"{missing[0]}": <name or position>}}'),
        ".",
    )


def _by_behaviour(numbers: dict[int, np.ndarray], known: dict[str, int]) -> dict[str, int] | None:
    """Four neighbours of which one is always highest and one lowest, and the volume after them."""
    columns = list(numbers)
    for at in range(len(columns) - 3):
        four = columns[at : at + 4]
        values = np.column_stack([numbers[column] for column in four])
        usable = (values > 0).all(axis=1)
        if not usable.any() or (found := _arrange(values[usable])) is None:
            continue
        roles = {role: four[position] for role, position in zip(PRICES, found, strict=True)}
        if any(known.get(role, column) != column for role, column in roles.items()):
            continue
        _, high, low, close = values[usable][:, found].T
        after = columns[at + 4 :][:2]
        if len(after) == 2 and _is_running_total(numbers[after[0]], numbers[after[1]]):
            after = after[1:]
        for column in after:
            if not _is_a_price(numbers[column][usable], high, low, close):
                if not (numbers[column] < 0).any():
                    roles["volume"] = column
                break
        return roles
    return None


def _arrange(values: np.ndarray) -> list[int] | None:
    """The positions of open, high, low and close among four columns of rows in time order."""
    top, bottom = values.max(axis=1, keepdims=True), values.min(axis=1, keepdims=True)
    highest, lowest = (values == top).mean(axis=0), (values == bottom).mean(axis=0)
    high = max((1, 0, 2, 3), key=lambda position: highest[position])
    low = max((p for p in (2, 0, 1, 3) if p != high), key=lambda position: lowest[position])
    if min(highest[high], lowest[low]) < 0.9 or np.median(top / bottom) > 2:
        return None
    # An open is nearer to the close before it than a close is to the open before it.
    first, second = (position for position in range(4) if position not in (high, low))
    forward = np.abs(values[1:, first] - values[:-1, second]).sum()
    backward = np.abs(values[1:, second] - values[:-1, first]).sum()
    enough = len(values) >= 5
    if enough and backward < 0.7 * forward:
        return [second, high, low, first]
    if (high, low) == (1, 2) or (enough and forward < 0.7 * backward):
        return [first, high, low, second]
    return None


def _is_running_total(total: np.ndarray, part: np.ndarray) -> bool:
    adds_up = (np.diff(total) == part[1:]) & (part[1:] > 0)
    return len(np.unique(part[1:][adds_up])) > 2 and bool(adds_up.mean() > 0.5)


def _is_a_price(values: np.ndarray, high: np.ndarray, low: np.ndarray, close: np.ndarray) -> bool:
    """An average price stays inside the bar, and an adjusted close moves with the close."""
    if ((low <= values) & (values <= high)).mean() > 0.9:
        return True
    if len(values) < 3 or not (values > 0).all():
        return False
    return bool(np.diff(np.log(values / close)).std() < 0.5 * np.diff(np.log(close)).std())
