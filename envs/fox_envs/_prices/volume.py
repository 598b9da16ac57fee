"""The volume: vendors' marks for "none", and unused columns that might hold it."""

import difflib
import re

import numpy as np

from fox_envs._errors import Option
from fox_envs._prices.notes import Notes
from fox_envs._prices.numbers import read_numbers
from fox_envs._prices.table import SAMPLE_ROWS, Table
from fox_envs._prices.vocabulary import fold, has_role, is_derived, meaning

NO_VOLUME = Option("columns", '{"volume": None}')
_SHOWN = 5


def without_marks(volume: np.ndarray, table: Table, notes: Notes) -> np.ndarray:
    """Interactive Brokers writes -1 where there is none. A stray negative value is an error."""
    marked = volume < 0
    if not marked.any() or len(marks := np.unique(volume[marked])) > 1 or np.isinf(marks[0]):
        return volume
    if not (volume > 0).any():
        notes.warn(
            f"the volume is given as {marks[0]:g}, which means that there is none, so it is 0"
        )
    elif marks[0] == -1 and marked.sum() > 1:
        notes.warn(f"took a volume of -1 to mean none, and set it to 0 on {table.where(marked)}")
    else:
        return volume
    return np.where(marked, 0.0, volume)


def report_no_volume(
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
    """An average price stays inside the bar, and an adjusted close moves with the close."""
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
