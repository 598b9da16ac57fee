"""Synthetic prices for the tests of evaluation and of the command line."""

import numpy as np
import pandas as pd


def make_bars(count, seed=0, momentum=0.0, start="2015-01-01", freq="D"):
    """A random walk in which each return is `momentum` times the last one, plus noise."""
    generator = np.random.default_rng(seed)
    returns = generator.normal(0, 0.01, count)
    for bar in range(1, count):
        returns[bar] += momentum * returns[bar - 1]
    close = 100 * np.exp(returns.cumsum())
    opening = np.r_[100, close[:-1]] * (1 + generator.normal(0, 0.001, count))
    wicks = np.abs(generator.normal(0, 0.003, (2, count)))
    columns = {
        "open": opening,
        "high": np.maximum(opening, close) * (1 + wicks[0]),
        "low": np.minimum(opening, close) * (1 - wicks[1]),
        "close": close,
        "volume": generator.integers(100, 200, count).astype(float),
    }
    return pd.DataFrame(columns, pd.date_range(start, periods=count, freq=freq, name="time"))
