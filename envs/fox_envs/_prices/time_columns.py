"""Which columns hold the time."""

import re

from fox_envs._errors import BarsError, Option
from fox_envs._prices.calendar import looks_like_time, parse_date
from fox_envs._prices.table import Table
from fox_envs._prices.time_cells import (
    DAY_FRACTION,
    MIDNIGHT,
    PLAIN_NUMBER,
    as_text,
    mostly,
    rounded_by_spreadsheet,
)
from fox_envs._prices.vocabulary import VAGUE_TIME, meaning, names_end, names_start

_NUMERIC_CLOCK = rf"\d{{1,6}}|\d\d?\.\d\d(?:\.\d\d)?|{DAY_FRACTION}"


def find_time_columns(table: Table, taken: set[int], trades: bool) -> list[int]:
    """One column, or a date and a time of day. `taken` are known to hold something else.

    With no header, `trades` may begin with an id or a price that could pass for a time.
    """
    sample = table.sample()
    cells = {
        column: [cell for cell in as_text(sample.columns[column][:40]).to_pylist() if cell]
        for column in range(len(table.names))
        if column not in taken
    }
    ranks: dict[int, float] = {
        c: m.rank for c in cells if (m := meaning(table.names[c])) and m.role == "time"
    }
    # A bar goes by its start, though a DataFrame's index comes first. A contract's start is fixed.
    starts = [c for c in ranks if names_start(table.names[c])]
    starts = [c for c in starts if len(sample.columns[c].unique()) > 1 or len(table) == 1]
    ranks |= {c: 0.5 + ranks[c] / (4 * VAGUE_TIME) for c in starts}
    dated = [c for c in cells if mostly(map(looks_like_time, cells[c]))]
    # Any large number could be a time, so a number needs a telling name or a leading place. One
    # that could also be a row's number needs more: a name that is clear, or no names at all.
    worded = [c for c in dated if not mostly(re.match(PLAIN_NUMBER, cell) for cell in cells[c])]
    if any(table.names):
        vague = [c for c in dated if c not in ranks or table.names[c].casefold() == "index"]
        dated = [
            c
            for c in dated
            if c not in vague or not re.match(r"\d{1,7}([.,]|$)", cells[c][0]) or c in worded
        ]
    leading = [c for c in dated if (c <= 2 or not table.names[c]) and not meaning(table.names[c])]
    candidates = sorted(set(ranks) & set(dated), key=ranks.__getitem__) or worded or leading
    if intact := [c for c in candidates if not rounded_by_spreadsheet(cells[c])]:
        candidates = intact
    if not candidates:
        if ranks:
            return [min(ranks, key=ranks.__getitem__)]
        raise BarsError(
            f"no column holds dates or times. {table.inventory()} Name it with ",
            Option("columns", '{"time": ...}'),
            ", or give a DataFrame a DatetimeIndex.",
        )

    best = candidates[0]
    if trades and not ranks and best not in worded and not _are_bar_times(cells[best]):
        best = next((c for c in candidates if _are_fine_epochs(cells[c])), best)
    if best in ranks and best not in worded:
        # Equal names, such as "t" and "T", are the bar's two ends. A bar goes by its start.
        twins = [c for c in candidates if ranks[c] == ranks[best] and c not in worded]
        best = min(twins, key=lambda column: cells[column][0])
    if not _are_bare_dates(cells[best]):
        # A "timestamp" that equals the end is read as one.
        ends = [c for c in candidates if names_end(table.names[c]) and cells[c] == cells[best]]
        return [best if best in starts or not ends else ends[0]]
    for other in sorted(ranks.keys() - {best}, key=ranks.__getitem__):
        counts_time = not re.search("(?i)day|month|period|index|dat[eau]", table.names[other])
        # Beside daily bars, a "Close Time" is when the last trade was.
        repeats = len(set(cells[best])) < len(cells[best])
        is_own = ranks[other] <= VAGUE_TIME or (repeats and names_end(table.names[other]))
        if is_own and _are_clocks(cells[other], _NUMERIC_CLOCK if counts_time else ""):
            return [best, other]
        needed = ranks[other] < VAGUE_TIME or repeats
        if other in candidates and needed and not _are_bare_dates(cells[other]):
            return [other]
    following = cells.get(best + 1, [])
    if _are_clocks(following, "") or (not ranks and _are_round_clocks(following)):
        return [best, best + 1]
    if _are_clocks(cells.get(best - 1, []), ""):
        return [best, best - 1]
    return [best]


def _are_bare_dates(cells: list[str]) -> bool:
    return mostly(parse_date(re.sub(MIDNIGHT, "", cell)) for cell in cells)


def _are_bar_times(cells: list[str]) -> bool:
    whole_minutes = all(re.fullmatch(r"\d{9,19}", c) and int(c) % 60 == 0 for c in cells)
    return whole_minutes or all(re.fullmatch(r"(19|20)\d\d[01]\d[0-3]\d", c) for c in cells)


def _are_fine_epochs(cells: list[str]) -> bool:
    """Milliseconds or finer, in order. No id has that many digits."""
    in_order = cells in (sorted(cells), sorted(cells, reverse=True))
    return in_order and all(re.fullmatch(r"[12]\d{9}(\d{3}){1,3}", cell) for cell in cells)


def _are_clocks(cells: list[str], other_form: str) -> bool:
    return mostly(re.fullmatch(rf"\d\d?:\d\d.*|{other_form}", cell) for cell in cells)


def _are_round_clocks(cells: list[str]) -> bool:
    """Digits that are all whole minutes of a day, as a column of prices hardly ever is."""
    if not cells or not all(re.fullmatch(r"([01]\d|2[0-3])[0-5]\d(00)?", cell) for cell in cells):
        return False
    return any(cell[0] == "0" for cell in cells)
