"""Bars as the ledger reads them: the prices, and what can be filled on each."""

from typing import Any

import numpy as np
import pandas as pd

from fox_envs import _holding
from fox_envs._prices.funding import funding_rates
from fox_envs._prices.notes import PRICES
from fox_envs._sessions import session_bars
from fox_envs._timeline import bar_closes, microseconds

SECONDS_PER_YEAR = 365.25 * 24 * 3600
# An opening stretch without volume is unreported, and not idle, if it is this long.
UNREPORTED_BARS = 100
# Real bars seldom lack both wicks. Where this share of the latest moving bars does, their highs
# and lows were made from the opens and closes.
WICKLESS_SHARE, WICKS_COUNTED, FEWEST_COUNTED = 0.25, 100, 30


def ledger_bars(
    frame: pd.DataFrame, rows: slice = slice(None), session: Any = None, funding: str | None = None
) -> np.ndarray:
    """A row for each of the frame's `rows`, with the fields that `_holding` names."""
    part = frame.iloc[rows]
    opening, high, low, close = (part[n].to_numpy() for n in ("open", "high", "low", "close"))
    top, bottom = np.maximum(opening, close), np.minimum(opening, close)
    # The range is widened to hold the open and the close, so that no stop is missed.
    high, low = np.maximum(np.maximum(high, low), top), np.minimum(np.minimum(high, low), bottom)
    traded = _traded(frame["volume"].to_numpy())[rows]
    ranged = _ranged((high == top) & (low == bottom), high > low)
    bars = np.zeros((len(part), _holding.BAR_FIELDS))
    np.stack([opening, high, low, close], axis=1, out=bars[:, : _holding.CLOSE + 1])
    bars[:, _holding.TRADED], bars[:, _holding.RANGED] = traded, ranged
    bars[:, _holding.VOLUME] = part["volume"]
    if funding is not None:
        bars[:, _holding.FUNDING] = funding_rates(frame, funding)[rows]
    durations = (bar_closes(frame.index) - microseconds(frame.index))[rows]
    if session is not None:
        inside, closing, left = (each[rows] for each in session_bars(frame.index, session))
        bars[:, _holding.TRADED], bars[:, _holding.CLOSING] = traded & inside, closing
        durations = np.where(closing, np.minimum(durations, left), durations)
    set_times(bars, part.index, durations)
    return bars


def set_times(bars: np.ndarray, index: pd.DatetimeIndex, durations: np.ndarray) -> None:
    """Fill in the last axis' times, from each row's start and its duration in microseconds."""
    breaks = np.r_[0, np.diff(microseconds(index)) - durations[:-1]]
    bars.T[_holding.SPACING] = spacings(index)
    bars.T[_holding.BREAK] = breaks / 1e6 / SECONDS_PER_YEAR
    bars.T[_holding.DURATION] = durations / 1e6 / SECONDS_PER_YEAR


def payments(bars: np.ndarray) -> np.ndarray:
    """The funding that a unit pays on each bar."""
    return bars[..., _holding.FUNDING] * np.abs(bars[..., _holding.OPEN])


def above_zero(bars: pd.DataFrame) -> pd.DataFrame:
    """`bars`, with all prices raised alike if some are at or below zero, for screens of returns."""
    names = [name for name in PRICES if name in bars]
    if (lowest := min(bars[name].min() for name in names)) > 0:
        return bars
    lift = (bars["close"].max() - lowest or 1.0) - lowest
    return bars.assign(**{name: bars[name] + lift for name in names})


def spacings(index: pd.DatetimeIndex) -> np.ndarray:
    """The years since each previous time."""
    times = microseconds(index)
    return np.diff(times, prepend=times[0]) / 1e6 / SECONDS_PER_YEAR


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
