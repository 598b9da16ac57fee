"""Bars as the ledger reads them: the prices, and what can be filled on each."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from fox_envs import _holding
from fox_envs._errors import BarsError, InvalidInputError, Option
from fox_envs._prices.notes import OHLCV, PRICES
from fox_envs._sessions import session_bars

SECONDS_PER_YEAR = 365.25 * 24 * 3600
LARGEST_FUNDING = 0.1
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
    bars = np.zeros((len(part), _holding.CLOSING + 1))
    columns = opening, high, low, close, _years(part.index), traded, ranged, part["volume"]
    np.stack(columns, axis=1, out=bars[:, : len(columns)])
    if funding is not None:
        bars[:, _holding.FUNDING] = _funding(part, funding)
    if session is not None:
        inside, closing = (each[rows] for each in session_bars(frame.index, session))
        bars[:, _holding.TRADED], bars[:, _holding.CLOSING] = traded & inside, closing
    return bars


def shared_bars(
    frames: Sequence[pd.DataFrame],
    session: Any = None,
    funding: str | None = None,
    rows: Sequence[slice] | None = None,
) -> tuple[pd.DatetimeIndex, np.ndarray]:
    """Every time at which some asset has a bar, and (times, assets, fields).

    They open with the last time before any can trade, since an asset's first bar only decides.
    Between its bars it stands at its last close, and before the first at 0.
    """
    rows = rows or [slice(None)] * len(frames)
    indexes = [frame.index[own] for frame, own in zip(frames, rows, strict=True)]
    timeline = functools.reduce(pd.DatetimeIndex.union, indexes)
    bars = np.zeros((len(timeline), len(frames), _holding.CLOSING + 1))
    for place, (frame, own, index) in enumerate(zip(frames, rows, indexes, strict=True)):
        plain = ledger_bars(frame, own, session, funding)
        plain[0, _holding.TRADED] = 0
        latest = index.searchsorted(timeline, side="right")
        bars[:, place, : _holding.YEARS] = np.r_[0, plain[:, _holding.CLOSE]][latest, None]
        bars[timeline.get_indexer(index), place] = plain
    first = timeline.searchsorted(min(index[min(1, len(index) - 1)] for index in indexes)) - 1
    timeline, bars = timeline[max(first, 0) :], bars[max(first, 0) :]
    bars[:, :, _holding.YEARS] = _years(timeline)[:, None]
    return timeline, bars


def above_zero(bars: pd.DataFrame) -> pd.DataFrame:
    """`bars`, with all prices raised alike if some are at or below zero, for screens of returns."""
    names = [name for name in PRICES if name in bars]
    if (lowest := min(bars[name].min() for name in names)) > 0:
        return bars
    lift = (bars["close"].max() - lowest or 1.0) - lowest
    return bars.assign(**{name: bars[name] + lift for name in names})


def _years(index: pd.DatetimeIndex) -> np.ndarray:
    times = index.as_unit("us").asi8
    return np.diff(times, prepend=times[0]) / 1e6 / SECONDS_PER_YEAR


def _funding(bars: pd.DataFrame, column: str) -> np.ndarray:
    if column not in bars or column in OHLCV:
        raise BarsError(
            f"funding must name a column of rates, and the bars have {', '.join(bars)}. Load it "
            "with ",
            Option("extra", f"[{column!r}]"),
        )
    rates = bars[column].fillna(0.0).to_numpy()
    if (unfit := np.abs(rates) > LARGEST_FUNDING).any():
        raise InvalidInputError(
            f"the funding rate at {bars.index[unfit.argmax()]} is {rates[unfit][0]:g}, beyond the "
            f"limit of {LARGEST_FUNDING:g}: give each payment as a share, such as 0.0001 for 0.01%"
        )
    return rates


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
