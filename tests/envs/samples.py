"""Bars for tests: written by hand, or a seeded random walk."""

import numpy as np
import pandas as pd

OHLCV = ["open", "high", "low", "close", "volume"]


def bars_from(*rows, freq="D"):
    """Each row is (open, high, low, close), (open, close), or one price for all four."""
    full = []
    for row in rows:
        row = row if isinstance(row, tuple) else (row, row)
        full.append(row if len(row) == 4 else (row[0], max(row), min(row), row[1]))
    index = pd.date_range("2024-01-01", periods=len(rows), freq=freq)
    return pd.DataFrame(full, index, OHLCV[:4], float).assign(volume=1000.0)


def random_walk(count=300, seed=0, freq="D", start="2023-11-20", price=1500.0):
    """Prices in whole cents and volumes in whole hundreds, so that any spelling is exact."""
    rng = np.random.default_rng(seed)
    path = price * np.exp(np.cumsum(rng.normal(0, [0.002, 0.01], (count, 2)))).reshape(count, 2)
    high = path.max(axis=1) * (1 + rng.uniform(0.001, 0.01, count))
    low = path.min(axis=1) * (1 - rng.uniform(0.001, 0.01, count))
    volume = 100 * rng.integers(5_000, 30_000, count)
    values = np.column_stack([path[:, 0], high, low, path[:, 1], volume]).round(2)
    times = pd.date_range(start, periods=count, freq=freq).as_unit("us")
    return pd.DataFrame(values, pd.DatetimeIndex(times, freq=None, name="time"), OHLCV)
