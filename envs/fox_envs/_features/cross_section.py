"""Cross-sectional features: each asset's returns relative to the other assets', at each close."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from fox_envs._errors import BarsError
from fox_envs._prices.times.timeline import Timeline

_HORIZONS = ("return", "short", "medium", "long")


def cross_sectional_names(columns: Sequence[str] = ()) -> list[str]:
    """The columns that `with_standing` adds."""
    kinds = [f"{kind}_{horizon}" for kind in ("standing", "rank") for horizon in _HORIZONS]
    return [*kinds, "market_return", "market_short", *(f"rank_of_{name}" for name in columns)]


def with_standing(
    assets: Mapping[str, pd.DataFrame], columns: Sequence[str] = (), lookback: int = 64
) -> dict[str, pd.DataFrame]:
    """Each asset's bars, with cross-sectional features added as columns.

    An asset is compared with those whose bars close at the same time. Returns are taken over 1 bar,
    and over a sixteenth, a quarter and all of `lookback`. "standing_*" is a return's z-score across
    assets, and "rank_*" its rank, scaled to [-1, 1]. "market_*" is the assets' mean return over its
    rolling volatility. Each of `columns` is ranked too. An undefined value is 0.
    """
    names = cross_sectional_names(columns)
    if len(set(names)) < len(names) or set(names) & set(columns):
        raise BarsError(
            f"a column's name is taken by a cross-sectional feature, which are {', '.join(names)}"
        )

    known_at = close_keys(assets)

    def table(values: Mapping[str, pd.Series]) -> pd.DataFrame:
        by_close = {name: each.set_axis(known_at[name]) for name, each in values.items()}
        return pd.concat(by_close, axis=1, sort=True)

    logs = {name: np.log(bars["close"]) for name, bars in assets.items()}
    spans = (1, max(lookback // 16, 2), lookback // 4, lookback)
    returns = [table({name: each.diff(span) for name, each in logs.items()}) for span in spans]
    own = [table({name: bars[column] for name, bars in assets.items()}) for column in columns]
    market = [each.mean(axis=1).fillna(0.0) for each in returns[:2]]
    squares = np.pad(market[0].to_numpy() ** 2, (lookback - 1, 0))
    volatility = np.sqrt(np.lib.stride_tricks.sliding_window_view(squares, lookback).mean(axis=1))
    shared = [each / (volatility * span**0.5) for each, span in zip(market, spans, strict=False)]
    z_scores = [
        each.sub(each.mean(axis=1), axis=0).div(each.std(axis=1), axis=0) for each in returns
    ]
    tables = [*z_scores, *map(_ranks, returns), *shared, *map(_ranks, own)]

    def columns_of(name: str) -> dict[str, np.ndarray]:
        rows = returns[0].index.get_indexer(known_at[name])
        values = ((each if each.ndim == 1 else each[name]).to_numpy()[rows] for each in tables)
        return {n: np.nan_to_num(v, posinf=0, neginf=0) for n, v in zip(names, values, strict=True)}

    return {name: bars.assign(**columns_of(name)) for name, bars in assets.items()}


def close_keys(assets: Mapping[str, pd.DataFrame]) -> dict[str, pd.Index]:
    """Rising labels for each asset's bars, which are equal for bars that close together."""
    timeline = Timeline([bars.index for bars in assets.values()])
    closes = timeline.closes if timeline.synchronous else timeline.close_times
    return dict(zip(assets, map(pd.Index, closes), strict=True))


def _ranks(values: pd.DataFrame) -> pd.DataFrame:
    others = values.count(axis=1) - 1
    return (2 * values.rank(axis=1) - 2).div(others.where(others > 0), axis=0) - 1
