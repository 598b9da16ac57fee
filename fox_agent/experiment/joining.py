"""Put a run's own bars in front of newer ones of the same instrument."""

from __future__ import annotations

import pandas as pd

# Shares of the price: between two copies of one feed, and from a close to the next bar's open.
_SAME_PRICES, _LARGEST_JUMP = 1e-3, 0.1


def spacing_of(index: pd.DatetimeIndex) -> pd.Timedelta:
    return (index[1:] - index[:-1]).median()


def apart(prices: pd.Series, others: pd.Series) -> pd.Series:
    """How far they differ, as a share of the others, wherever both are known."""
    return ((prices - others) / others).abs().dropna()


def joined(own: pd.DataFrame, bars: pd.DataFrame) -> pd.DataFrame | None:
    """``bars`` after the earlier ones of ``own``, or None if they do not go on from those."""
    if own.index.tz is not None:
        own = own.tz_convert(bars.index.tz)
    differences = apart(bars["close"], own["close"].reindex(bars.index))
    if len(differences):
        follows = differences.median() < _SAME_PRICES
    else:
        gap, last = bars.index[0] - own.index[-1], own["close"].iloc[-1]
        is_next = pd.Timedelta(0) < gap < 1.5 * spacing_of(own.index)
        follows = is_next and abs(bars["open"].iloc[0] - last) <= _LARGEST_JUMP * abs(last)
    if not follows:
        return None
    return pd.concat([own.loc[own.index < bars.index[0], bars.columns], bars])
