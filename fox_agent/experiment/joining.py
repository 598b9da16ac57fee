"""Put a run's own bars in front of newer ones of the same instrument."""

from __future__ import annotations

import numpy as np
import pandas as pd

# Shares of the price: between two copies of one feed, and from a close to the next bar's open.
_SAME_PRICES, _LARGEST_JUMP = 1e-3, 0.1
# A rescaled copy's ratio to the original varies by less than this share of what its prices do.
_ROUNDING = 0.1
_PRICES = ["open", "high", "low", "close"]


def spacing_of(index: pd.DatetimeIndex) -> pd.Timedelta:
    return (index[1:] - index[:-1]).median()


def apart(prices: pd.Series, others: pd.Series) -> pd.Series:
    """How far they differ, as a share of the others, wherever both are known."""
    return ((prices - others) / others).abs().dropna()


def joined(own: pd.DataFrame, bars: pd.DataFrame) -> pd.DataFrame | None:
    """``bars`` after the earlier ones of ``own``, or None if they do not go on from those.

    A dividend or a split rescales the whole of an adjusted history, and ``own`` then follows suit.
    """
    if own.index.tz is not None:
        own = own.tz_convert(bars.index.tz)
    own = _rescaled(own, bars)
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


def _rescaled(own: pd.DataFrame, bars: pd.DataFrame) -> pd.DataFrame:
    """``own`` at the scale of ``bars``, if the bars that they share differ by one factor."""
    shared = own.index.intersection(bars.index)
    ours, theirs = (each.loc[shared, _PRICES].to_numpy() for each in (own, bars))
    if not len(shared) or (ours <= 0).any() or (theirs <= 0).any():
        return own
    factor = np.median(theirs / ours)
    noise = np.quantile(np.abs(np.log(theirs / ours / factor)), 0.75)
    if noise >= _ROUNDING * min(np.log(ours).std(), abs(np.log(factor))) or noise > _SAME_PRICES:
        return own
    volumes = (bars.loc[shared, "volume"] / own.loc[shared, "volume"]).dropna()
    shares = volumes.median() if len(volumes) and 0 < volumes.median() < np.inf else 1.0
    return own.assign(**own[_PRICES] * factor, volume=own["volume"] * shares)
