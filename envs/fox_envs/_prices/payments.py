"""Which bar a payment belongs to, when its own row is no bar."""

import numpy as np
import pandas as pd

from fox_envs._errors import BarsError

# An exchange stamps a payment when it has settled, which may be just after the bar has started.
_LATENESS_US = 30 * 10**6


def distinct_payments(amounts: np.ndarray, times: pd.DatetimeIndex, label: str) -> pd.Series:
    """The known amounts in order of time, with those of duplicate rows counted once."""
    payments = pd.Series(amounts, times).dropna().sort_index(kind="stable")
    if payments.index.is_unique:
        return payments
    paid = payments[payments != 0].groupby(level=0).agg(["min", "max"])
    if len(twice := paid[paid["min"] != paid["max"]]):
        time, one, other = next(twice.itertuples())
        raise BarsError(
            f"{label} has two payments at {time}, {one:g} and {other:g}: remove one, or give "
            "each its own time"
        )
    return paid["min"].reindex(payments.index.unique(), fill_value=0.0)


def on_bars(payments: pd.Series, starts: pd.DatetimeIndex) -> np.ndarray:
    """Sum each payment into the first bar that starts at or after it. NaN where there is none.

    Payments before the first bar are left out, as are those after the last has started.
    """
    times, bars = payments.index.asi8, starts.asi8
    lateness = min(_LATENESS_US, np.diff(bars).min() // 4) if len(bars) > 1 else _LATENESS_US
    rows = np.where(times < bars[0], -1, bars.searchsorted(times - lateness))
    return payments.groupby(rows).sum().reindex(range(len(bars))).to_numpy()
