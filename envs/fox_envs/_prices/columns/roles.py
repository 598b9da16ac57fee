"""Column roles from `columns=` and from the header's names."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from fox_envs._errors import BarsError, Option, SeveralSymbolsError
from fox_envs._prices.notes import Notes, columns_option, listed
from fox_envs._prices.options import is_none
from fox_envs._prices.table import Table
from fox_envs._prices.vocabulary import (
    CORPORATE_ACTIONS,
    OHLCV,
    PRICES,
    Meaning,
    action_of,
    meaning,
    words,
)

ROLES = ("time", "date", *OHLCV, *CORPORATE_ACTIONS, "symbol")
_COLUMNS = Option("columns")
# A volume counted in one of these is turnover, or only a part of the volume.
_OTHER_VOLUMES = ("quote", "usd", "eur", "currency", "buy", "sell", "taker", "deliver", "to")


def stated_roles(table: Table, columns: Any) -> tuple[Table, dict[str, int], list[int]]:
    """Apply `columns=`. Returns the table, the columns by role, and those that hold the time."""
    if columns is None:
        return table, {}, []
    if not isinstance(columns, Mapping):
        if len(columns) > len(table.names):
            raise BarsError(_COLUMNS, f" lists {len(columns)} names. {table.describe_columns()}")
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
    """The roles that the names give, and whether `symbol` selected one of several price sets."""
    meanings = {
        column: found
        for column, found in enumerate(map(meaning, table.names))
        if found and found.role in OHLCV and column not in stated.values()
    }
    families: dict[str, dict[str, int]] = {}
    for column, found in sorted(meanings.items(), key=lambda item: item[1].rank):
        families.setdefault(found.qualifier, {}).setdefault(found.role, column)
    complete = [name for name, roles in families.items() if set(PRICES) <= set(roles | stated)]

    asked = "".join(words(symbol or ""))
    preferred = [name for name in (asked, "", "mid", "bid", "adj") if name in complete]
    if set(PRICES) <= set(stated) or not complete:
        family = ""
    elif preferred or (len(complete) == 1 and not asked):
        family = (preferred or complete)[0]
    else:
        problem = f"there are prices for {listed(complete)}: choose one with "
        raise SeveralSymbolsError(problem, Option("symbol"), symbols=complete)
    if family:
        notes.info(f"used the {family!r} prices")

    roles = {role: c for role, c in families.get(family, {}).items() if role in PRICES} | stated
    _refuse_ambiguous(table, meanings, {r: c for r, c in roles.items() if r not in stated})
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
    if "volume" not in roles and (volume := _volume(table, meanings, family, complete)) is not None:
        roles["volume"] = volume
    return roles, bool(asked) and family == asked


def _refuse_ambiguous(table: Table, meanings: dict[int, Meaning], roles: dict[str, int]) -> None:
    """Raise if differing columns, such as "Close (USD)" and "Close (EUR)", share a role."""
    ambiguous = {}
    for role, column in roles.items():
        candidates = [c for c in meanings if meanings[c] == meanings[column]]
        if any(not table.columns[c].equals(table.columns[candidates[0]]) for c in candidates):
            ambiguous[role] = candidates
    for role, candidates in ambiguous.items():
        raise BarsError(
            f"columns {candidates[:12]} ({listed([table.names[c] for c in candidates])}) "
            f"could each be the {role}: choose one by its position, as in ",
            columns_option({role: candidates[0] for role, candidates in ambiguous.items()}),
        )


def _volume(
    table: Table, meanings: dict[int, Meaning], family: str, complete: list[str]
) -> int | None:
    """The best volume column for the chosen set of prices, if there is one."""

    def preference(column: int) -> tuple[bool, bool, bool, bool, int]:
        _, rank, qualifier = meanings[column]
        other = any(word.startswith(_OTHER_VOLUMES) for word in words(table.names[column])[1:])
        text = table.sample().columns[column].cast(pa.string())
        empty = has_ticks and not pc.any(pc.match_substring_regex(text, "[1-9]")).as_py()
        return empty, qualifier != family, other, bool(qualifier), rank

    # Forex exports have a real volume of 0, and then the tick count is used.
    has_ticks = any("tick" in table.names[column].lower() for column in meanings)
    candidates = [
        column
        for column, found in meanings.items()
        if found.role == "volume" and found.qualifier not in set(complete) - {family, ""}
    ]
    return min(candidates, key=preference, default=None)
