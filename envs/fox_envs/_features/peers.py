"""Pair features: each asset's distance from the one that it has lately moved with most closely."""

import math
from collections.abc import Mapping

import numpy as np
import pandas as pd

from fox_envs._compile import compiled
from fox_envs._errors import BarsError
from fox_envs._features.cross_section import close_keys

PEER_NAMES = ("peer_distance", "peer_distance_short", "peer_correlation")
WINDOW, _SHORT_WINDOW, _MIN_RETURNS = 256, 64, 32
# A variance below this is the rounding that running sums leave behind on a price that has stopped.
_STILL = 1e-14


def with_peers(assets: Mapping[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
    """Each asset's bars, with `PEER_NAMES` added as columns.

    An asset's peer is the one, among those whose bars close at the same time, whose returns have
    had the highest correlation with its own over 256 closes. The spread is its log price less the
    peer's times a hedge ratio: the geometric mean of the ratio of their prices' deviations, that of
    their returns', and 1. "peer_distance" is the spread's z-score over those closes, and
    "peer_distance_short" over the last 64. An undefined value is 0.
    """
    keys = close_keys(assets)
    logs = {name: np.log(bars["close"]).set_axis(keys[name]) for name, bars in assets.items()}
    if taken := [name for bars in assets.values() for name in PEER_NAMES if name in bars]:
        raise BarsError(f"the name of the column {taken[0]!r} is taken by a pair feature")
    table = pd.concat(logs, axis=1, sort=True)
    filled, has_bar = (np.array(each.T, order="C") for each in (table.ffill(), table.notna()))
    found = _peer_features(filled, has_bar)
    return {
        name: bars.assign(**dict(zip(PEER_NAMES, own[:, rows], strict=True)))
        for (name, bars), own in zip(assets.items(), found, strict=True)
        for rows in [table.index.get_indexer(keys[name])]
    }


@compiled
def _peer_features(logs: np.ndarray, has_bar: np.ndarray) -> np.ndarray:
    """(assets, closes) log prices, NaN before each lists -> (assets, len(PEER_NAMES), closes)."""
    assets, closes = logs.shape
    out, products = np.zeros((assets, 3, closes)), np.zeros((assets, assets))
    ages, scales = np.zeros(assets, np.int64), np.zeros(assets)
    for t in range(1, closes):
        new, old = _returns(logs, t), _returns(logs, t - WINDOW)
        for i in range(assets):
            ages[i] += not math.isnan(logs[i, t - 1])
            for j in range(assets):
                products[i, j] += new[i] * new[j] - old[i] * old[j]
            is_usable = has_bar[i, t] and ages[i] >= _MIN_RETURNS and products[i, i] > _STILL
            scales[i] = products[i, i] ** -0.5 if is_usable else 0.0
        for i in range(assets):
            peer, correlation = i, 0.0
            for j in range(assets):
                each = products[i, j] * scales[i] * scales[j]
                if each > correlation and j != i:
                    peer, correlation = j, each
            if peer != i:
                first = t + 1 - min(ages[i], ages[peer], WINDOW)
                own, other = logs[i, first : t + 1], logs[peer, first : t + 1]
                ratios = own.std() / other.std() * scales[peer] / scales[i]
                spread = own - ratios ** (1 / 3) * other
                out[i, 0, t], out[i, 1, t] = _z_score(spread), _z_score(spread[-_SHORT_WINDOW:])
                out[i, 2, t] = correlation
    return out


@compiled
def _returns(logs: np.ndarray, t: int) -> np.ndarray:
    return np.nan_to_num(logs[:, t] - logs[:, t - 1]) if t > 0 else np.zeros(len(logs))


@compiled
def _z_score(values: np.ndarray) -> float:
    deviation = values.std()
    return (values[-1] - values.mean()) / deviation if deviation > 1e-12 else 0.0
