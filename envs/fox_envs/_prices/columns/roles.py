"""Which column is which: from the user's word, and then from names."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fox_envs._errors import BarsError, Option, SeveralSymbolsError
from fox_envs._prices.columns.numbers import choose_decimal, read_numbers
from fox_envs._prices.columns.values import is_a_price
from fox_envs._prices.notes import Notes, columns_option, listed
from fox_envs._prices.options import Options, is_none
from fox_envs._prices.resampling import RESAMPLE, are_irregular, named_size, price_and_size
from fox_envs._prices.table import SAMPLE_ROWS, Table
from fox_envs._prices.vocabulary import (
    ACTIONS,
    OHLCV,
    PRICES,
    Meaning,
    action_of,
    has_role,
    meaning,
    words,
)

ROLES = ("time", "date", *OHLCV, *ACTIONS, "symbol")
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
    others = [role for role in others if not is_none(role, columns[role])]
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
        problem = f"there are prices for {listed(whole)}: choose one with "
        raise SeveralSymbolsError(problem, Option("symbol"), symbols=whole)
    if family:
        notes.say(f"used the {family!r} prices")

    roles = {role: c for role, c in families.get(family, {}).items() if role in PRICES} | stated
    _refuse_twins(table, meanings, {r: c for r, c in roles.items() if r not in stated})
    adjusted = [family + "adj", "adj" + family, family if family == "adj" else None]
    own = [name for name in families if name.endswith("adj") and "close" in families[name]]
    if len(own) == 1 and not roles.keys() & set(PRICES):  # "HYG.Adjusted", with no whole bars
        adjusted += own
    for name in adjusted:
        if name in families and "close" in families[name]:
            roles.setdefault("adj_close", families[name]["close"])
    if "adj_close" in roles and not roles.keys() & set(PRICES):
        roles["close"] = roles["adj_close"]
    # Only beside CRSP's price is "RET" known to be a total return.
    is_crsp = "close" in roles and table.names[roles["close"]].lower().endswith("prc")
    for column, name in enumerate(table.names):
        action = action_of(name)
        if action and column not in stated.values() and (is_crsp or action != "total_return"):
            roles.setdefault(action, column)
    if "volume" not in roles and (volume := _volume(table, meanings, family, whole)) is not None:
        roles["volume"] = volume
    return roles, bool(asked) and family == asked


def _refuse_twins(table: Table, meanings: dict[int, Meaning], roles: dict[str, int]) -> None:
    """Columns named "Close (USD)" and "Close (EUR)" are as ambiguous as two named Close."""
    open_ones = {}
    for role, column in roles.items():
        twins = [c for c in meanings if meanings[c] == meanings[column]]
        if any(not table.columns[c].equals(table.columns[twins[0]]) for c in twins):
            open_ones[role] = twins
    for role, twins in open_ones.items():
        raise BarsError(
            f"columns {twins[:12]} ({listed([table.names[c] for c in twins])}) could each be the "
            f"{role}: choose one by its position, as in ",
            columns_option({role: twins[0] for role, twins in open_ones.items()}),
        )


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
    options: Options,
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
        if column not in (*time_columns, *map(roles.get, ACTIONS[1:]))
        and (meaning(name) is None or column in [roles.get(role) for role in PRICES])
    ]
    try:
        decimal = options.decimal or choose_decimal(sample, [free, []], Notes())
    except BarsError:
        decimal = "."  # Either reading keeps the order of prices. The refusal comes later.
    numbers = {column: read_numbers(sample.columns[column], decimal)[0] for column in free}
    numbers = {c: values for c, values in numbers.items() if np.isfinite(values).mean() > 0.5}

    if (found := _by_behaviour(numbers, roles)) is not None:
        report = notes.warn if any(table.names[c] for c in found.values()) else notes.say
        report("told the columns apart by their values, not by name; if wrongly, set ", _COLUMNS)
        return found | roles

    if (lone := _lone_price(table, roles, numbers, times, options, notes)) is not None:
        return lone
    for role in ("open", "close"):
        # A column that `columns=` lends to another price keeps the role that its name gives it.
        lent = [c for r, c in roles.items() if r in PRICES and has_role(table.names[c], role)]
        roles = roles if role in roles or not lent else roles | {role: lent[0]}
    if not (missing := [role for role in PRICES if role not in roles]):
        return roles
    priced = len(missing) < len(PRICES)
    raise BarsError(
        f"cannot tell which column is the {' or the '.join(missing)}. {table.inventory()} "
        "Say which by name or position, as in ",
        columns_option(dict.fromkeys(missing if priced or len(numbers) > 3 else ["close"], "...")),
        *((". One column can take several roles.",) if priced else ()),
        *(() if priced or options.resample else (". If these are trades, ", *RESAMPLE)),
    )


def _lone_price(
    table: Table,
    roles: dict[str, int],
    numbers: dict[int, np.ndarray],
    times: pd.DatetimeIndex,
    options: Options,
    notes: Notes,
) -> dict[str, int] | None:
    """The roles where there is one price to a row: a series of closes, or single trades."""
    joined, irregular = options.resample is not None, are_irregular(times)
    if joined and irregular:
        # Beside trades, a letter such as "l" or "c" stands for something else.
        letters = [r for r in PRICES if r in roles and len(table.names[roles[r]]) == 1]
        stated = options.columns if isinstance(options.columns, Mapping) else ()
        roles = {r: c for r, c in roles.items() if r not in letters or r in stated}
    if joined and "volume" not in roles:
        size = named_size(table, set(roles.values()))
        roles = roles if size is None else roles | {"volume": size}
    if not roles.keys() & set(PRICES):
        free = {c: values for c, values in numbers.items() if c not in roles.values()}
        if len(numbers) == 1:
            roles = roles | {"close": next(iter(numbers))}
        elif (joined or irregular) and (found := price_and_size(free)):
            if not joined:
                raise BarsError("these seem to be trades, not bars: ", *RESAMPLE)
            roles = found | roles
            report = notes.say if len(numbers) == 2 else notes.warn
            report("told the trades' columns apart by their values; if wrongly, set ", _COLUMNS)
    if roles.keys() & set(PRICES) != {"close"}:
        return None
    close = numbers.get(roles["close"], np.zeros(1))
    if sum(np.isclose(values, close, rtol=0.1).mean() > 0.5 for values in numbers.values()) >= 4:
        return None
    if not (joined or options.one_of_many):
        notes.warn(
            f"{table.label(roles['close'])} is the only price, so it also serves as open, "
            "high and low: orders fill at the next close",
            *((". If these are trades, ", *RESAMPLE) if irregular else ()),
        )
    return dict.fromkeys(PRICES, roles["close"]) | roles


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
            if not is_a_price(numbers[column][usable], high, low, close):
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
