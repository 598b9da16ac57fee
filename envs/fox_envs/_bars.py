"""Bars as the ledger reads them: the prices, and what can be filled on each."""

import numpy as np
import pandas as pd

SECONDS_PER_YEAR = 365.25 * 24 * 3600
# An opening stretch without volume is unreported, and not idle, if it is this long.
UNREPORTED_BARS = 100
# Real bars seldom lack both wicks. Where this share of the latest moving bars does, their highs
# and lows were made from the opens and closes.
WICKLESS_SHARE, WICKS_COUNTED, FEWEST_COUNTED = 0.25, 100, 30


def ledger_bars(frame: pd.DataFrame, rows: slice = slice(None)) -> np.ndarray:
    """A row for each of the frame's `rows`, with the fields that `_ledger` names."""
    part = frame.iloc[rows]
    opening, high, low, close = (part[n].to_numpy() for n in ("open", "high", "low", "close"))
    top, bottom = np.maximum(opening, close), np.minimum(opening, close)
    # The range is widened to hold the open and the close, so that no stop is missed.
    high, low = np.maximum(np.maximum(high, low), top), np.minimum(np.minimum(high, low), bottom)
    times = part.index.as_unit("us").asi8
    years = np.diff(times, prepend=times[0]) / 1e6 / SECONDS_PER_YEAR
    traded = _traded(frame["volume"].to_numpy())[rows]
    ranged = _ranged((high == top) & (low == bottom), high > low)
    return np.stack([opening, high, low, close, years, traded, ranged], axis=1)


def _traded(volume: np.ndarray) -> np.ndarray:
    traded = volume > 0
    first = int(traded.argmax()) if traded.any() else len(traded)
    if first >= min(UNREPORTED_BARS, len(traded)):
        traded[:first] = True
    return traded


def _ranged(wickless: np.ndarray, moving: np.ndarray) -> np.ndarray:
    ranged, bare = np.ones(len(moving), bool), wickless[moving]
    if len(bare) >= FEWEST_COUNTED and bare.any():
        share = pd.Series(bare).rolling(min(WICKS_COUNTED, len(bare))).mean().bfill().to_numpy()
        ranged[moving] = ~bare | (share <= WICKLESS_SHARE)
    return ranged
