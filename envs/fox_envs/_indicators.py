"""The built-in features: causal, and unchanged by the units of price and volume."""

import math

import numpy as np

from fox_envs._compile import compiled

NAMES = (
    "return",
    "return_lag_1",
    "return_lag_2",
    "trend_short",
    "trend_medium",
    "trend_long",
    "volatility_change",
    "close_in_range",
    "relative_volume",
    "volatility",
)
SHORTEST_LOOKBACK = 16


@compiled
def _ratio(top: float, bottom: float) -> float:
    return top / bottom if bottom > 0 else 0.0


@compiled
def indicators(bars: np.ndarray, lookback: int, points: float) -> np.ndarray:
    """(T, 5) open, high, low, close and volume -> (T, len(NAMES)). `points` is 0 for log returns.

    Each row is summed afresh from the last `lookback + 1` bars, or from all if there are fewer.
    Running sums would be faster, but their rounding depends on where the history begins, and a
    live prediction must see exactly what the evaluation saw.
    """
    returns = np.zeros(len(bars))
    for t in range(1, len(bars)):
        now, last = bars[t, 3], bars[t - 1, 3]
        returns[t] = (now - last) / points if points else math.log(now / last)
    short, medium = max(lookback // 16, 2), lookback // 4

    out = np.zeros((len(bars), len(NAMES)))
    for t in range(len(bars)):
        count = min(t, lookback)
        total = squares = volume = recent = 0.0
        for age in range(count):
            total += returns[t - age]
            squares += returns[t - age] ** 2
            volume += bars[t - age, 4]
            if age < 3:
                out[t, age] = returns[t - age]
            if age < short:
                out[t, 3] = total / math.sqrt(short)
            if age < medium:
                out[t, 4] = total / math.sqrt(medium)
                recent = squares / (age + 1)
        out[t, 5] = total / math.sqrt(lookback)

        volatility = math.sqrt(_ratio(squares, count))
        for column in range(6):
            out[t, column] = _ratio(out[t, column], volatility)
        if volatility > 0:
            out[t, 6] = 3 * (math.sqrt(recent) / volatility - 1)
            out[t, 9] = math.log(volatility / 0.01)
        high, low = max(bars[t, 1], bars[t, 3]), min(bars[t, 2], bars[t, 3])
        out[t, 7] = _ratio(2 * bars[t, 3] - high - low, high - low)
        if volume > 0:
            out[t, 8] = 3 * math.log((1 + count * bars[t, 4] / volume) / 2)
    return out
