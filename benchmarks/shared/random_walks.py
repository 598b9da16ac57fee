"""Prices that nothing predicts, with opens, highs and lows that lie on the walk's own path."""

import numpy as np
import pandas as pd

TICKS = 8


def random_walk(
    count: int, seed: int | list[int], volatility: float = 0.01, spacing: str = "D"
) -> pd.DataFrame:
    """Each bar is `TICKS` heavy-tailed moves whose mean is 0. Its open follows the first."""
    rng = np.random.default_rng(seed)
    moves = rng.standard_t(5, count * TICKS) * volatility * (0.6 / TICKS) ** 0.5
    path = 100 * np.cumprod(1 + moves).reshape(count, TICKS)
    columns = {
        "open": path[:, 0],
        "high": path.max(axis=1),
        "low": path.min(axis=1),
        "close": path[:, -1],
        "volume": rng.lognormal(10, 0.3, count).round(),
    }
    index = pd.date_range("2010-01-01", periods=count, freq=spacing, name="time")
    return pd.DataFrame(columns, index)
