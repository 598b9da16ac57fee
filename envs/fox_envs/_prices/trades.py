"""Files of single trades: telling them from bars, and finding the price and the size."""

import numpy as np
import pandas as pd

from fox_envs._errors import Option, Part
from fox_envs._prices.table import SAMPLE_ROWS, Table
from fox_envs._prices.vocabulary import words

RESAMPLE: tuple[Part, ...] = ("join them into bars with ", Option("resample", '"1min"'))
# Beside bars, "amount" is often the turnover, so these names count only beside trades.
_SIZES = {"size", "amount", "sz", "q", "s", "lots", "units", "contracts"}


def are_irregular(times: pd.DatetimeIndex) -> bool:
    """Whether times within a day repeat or come at no steady pace, as those of trades do."""
    known = times[: 2 * SAMPLE_ROWS].dropna()
    if len(known) < 2 or (known == known.normalize()).all():
        return False
    steps = np.diff(np.sort(known.asi8))
    if not steps.any():
        return True
    return bool((steps % (60 * 10**6)).any() and (steps != np.median(steps)).mean() > 0.3) or bool(
        (steps == 0).mean() > 0.2
    )


def named_size(table: Table, taken: set[int]) -> int | None:
    for column, name in enumerate(table.names):
        own = [word for word in words(name) if word not in ("trade", "last", "base")]
        if column not in taken and len(own) == 1 and own[0] in _SIZES:
            cells = table.columns[column][:20].to_pylist()
            if any(str(cell)[-1:].isdecimal() and not str(cell)[0].isalpha() for cell in cells):
                return column
    return None


def price_and_size(numbers: dict[int, np.ndarray]) -> dict[str, int]:
    """The first column that moves as a price does, and the nearest one that could be a size."""
    known = {column: values[np.isfinite(values)] for column, values in numbers.items()}
    columns = [column for column, values in known.items() if not _are_ids(values)] or list(known)
    steady = [column for column in columns if _is_steady(known[column])]
    if not steady:
        return {}
    price = max(steady, key=lambda column: bool(np.ptp(known[column])))
    sizes = [c for c in columns if c != price and not _is_beside(numbers[c], numbers[price])]
    size = min(sizes, key=lambda column: (abs(column - price), column < price), default=None)
    return {"close": price} | ({} if size is None else {"volume": size})


def _are_ids(values: np.ndarray) -> bool:
    whole = len(values) > 2 and not (values % 1).any()
    return bool(
        whole and len(np.unique(values)) == len(values) and (np.diff(values) > 0).mean() > 0.9
    )


def _is_steady(values: np.ndarray) -> bool:
    values = values[values != 0]
    if not len(values) or (values < 0).any():
        return False
    return len(values) == 1 or bool(np.abs(np.diff(np.log(values))).mean() < 0.05)


def _is_beside(values: np.ndarray, price: np.ndarray) -> bool:
    """As an ask is beside a bid."""
    return bool(np.isclose(values, price, rtol=0.02).mean() > 0.9)
