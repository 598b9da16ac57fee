"""A check for users' columns that know the future."""

import math
import warnings
from collections.abc import Iterable

import numpy as np
import pandas as pd

from fox_envs._errors import LeakWarning
from fox_envs._prices.notes import OHLCV

HORIZONS = (1, 2, 3, 5, 10, 20)
BARS_CHECKED = 5000
# Real signals correlate with later returns at 0.1 or less. The second bound is in standard
# errors, and keeps a short series from raising an alarm by chance.
CORRELATION, STANDARD_ERRORS = 0.5, 5.0


def warn_of_leaks(bars: pd.DataFrame, columns: Iterable[str] | None = None) -> None:
    """Warn of each column (by default, every extra one) that predicts later bars too well."""
    names = [name for name in (bars.columns if columns is None else columns) if name not in OHLCV]
    if not names:
        return
    bars = bars.iloc[-BARS_CHECKED:]
    close = bars["close"]
    futures = {h: close.shift(-h) / close for h in HORIZONS}
    next_body = (close / bars["open"]).shift(-1)
    for name in names:
        column = bars[name]
        # Its change catches a later price or a centred average. Its ratio to the close would too,
        # but any slow level divided by the close tracks later returns in hindsight.
        pairs = [(column, futures[h], h) for h in HORIZONS]
        pairs += [(column, next_body, 1), (column.diff(), futures[1], 1)]
        for values, future, horizon in pairs:
            correlation, count = _rank_correlation(values, future)
            # Overlapping horizons leave fewer independent observations.
            spare = math.sqrt(max(count / horizon - 3, 0))
            surprise = math.atanh(min(abs(correlation), 0.95)) * spare
            if abs(correlation) > CORRELATION and surprise > STANDARD_ERRORS:
                span = "bar's" if horizon == 1 else f"{horizon} bars'"
                text = (
                    f"column {name!r} seems to know the future: its rank correlation with the "
                    f"next {span} return is {correlation:.2f}. As a feature it would give a result "
                    "that cannot be earned. Check how it is shifted."
                )
                warnings.warn(LeakWarning(text, column=name), stacklevel=3)
                break


def _rank_correlation(first: pd.Series, second: pd.Series) -> tuple[float, int]:
    known = np.isfinite(first) & np.isfinite(second)
    first, second = first[known].rank(), second[known].rank()
    if first.nunique() < 2 or second.nunique() < 2:
        return 0.0, 0
    return float(np.corrcoef(first, second)[0, 1]), len(first)
