"""The built-in features: causal, and unchanged by the units of price and volume."""

import math

import numpy as np
import pandas as pd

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

# The longest horizon, in lookbacks.
REACH = 4
_PRICE_NAMES = (
    "return_lag_3",
    "return_lag_4",
    "trend_eighth",
    "trend_half",
    "trend_double",
    "trend_quadruple",
    "stretch_medium",
    "stretch_long",
    "stretch_quadruple",
    "close_in_channel",
    "bar_range",
    "gap",
    "overnight_gap",
    "return_today",
    "volatility_fast",
    "volatility_slow",
)
_CALENDAR_NAMES = ("time_of_day", "time_of_day_sin", "time_of_day_cos", "weekday", "day_of_month")
EXTENDED_NAMES = (*_PRICE_NAMES, *_CALENDAR_NAMES)
_WIDTH = len(_PRICE_NAMES)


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


def extended(bars: np.ndarray, index: pd.DatetimeIndex, lookback: int, points: float) -> np.ndarray:
    """(T, 5) open, high, low, close and volume, and their times -> (T, len(EXTENDED_NAMES))."""
    clock = index.tz_localize(None)  # markets keep to the wall clock when it changes
    days = clock.normalize()
    share = ((clock - days) / pd.Timedelta(days=1)).to_numpy()
    calendar = (
        2 * share - 1,
        np.sin(2 * np.pi * share),
        np.cos(2 * np.pi * share),
        clock.day_of_week / 3 - 1,
        (clock.day - 1) / 15 - 1,
    )
    levels = bars[:, :4] / points if points else np.log(bars[:, :4])
    return np.column_stack([_of_prices(levels, days.asi8, lookback), *calendar])


@compiled
def _of_prices(logs: np.ndarray, days: np.ndarray, lookback: int) -> np.ndarray:
    """As `indicators` does, this sums each row afresh, here from `REACH * lookback + 1` bars."""
    close, reach = logs[:, 3].copy(), REACH * lookback
    returns = np.zeros(len(close))
    returns[1:] = close[1:] - close[:-1]
    trends = (max(lookback // 8, 3), lookback // 2, 2 * lookback, reach)
    stretches = (lookback // 4, lookback, reach)
    fast, slow = 1 - 8 / lookback, 1 - 2 / lookback

    out = np.zeros((len(close), _WIDTH))
    opening = 0  # the day's first bar
    for t in range(1, len(close)):
        if days[t] != days[t - 1]:
            opening = t
        row, count = out[t], min(t, lookback)
        squares = fast_squares = slow_squares = fast_total = slow_total = 0.0
        fast_weight = slow_weight = 1.0
        lowest = highest = close[t]
        for age in range(count):
            square = returns[t - age] ** 2
            squares += square
            fast_squares += fast_weight * square
            slow_squares += slow_weight * square
            fast_total += fast_weight
            slow_total += slow_weight
            fast_weight *= fast
            slow_weight *= slow
            lowest, highest = min(lowest, close[t - age]), max(highest, close[t - age])
        if fast_squares <= 0:
            continue
        unit = math.sqrt(squares / count)

        row[0], row[1] = returns[max(t - 3, 0)] / unit, returns[max(t - 4, 0)] / unit
        for column, span in enumerate(trends):
            row[2 + column] = (close[t] - close[max(t - span, 0)]) / (unit * math.sqrt(span))
        above, age = 0.0, 0
        for column, span in enumerate(stretches):
            while age < span:
                age += 1
                above += close[t] - close[max(t - age, 0)]
            row[6 + column] = above / span / (unit * math.sqrt(span / 3))
        if highest > lowest:
            row[9] = (2 * close[t] - highest - lowest) / (highest - lowest)
        row[10] = (logs[t, 1] - logs[t, 2]) / unit
        row[11] = (logs[t, 0] - close[t - 1]) / unit
        if opening > 0 and t - opening < reach:
            row[12] = (logs[opening, 0] - close[opening - 1]) / unit
            row[13] = (close[t] - logs[opening, 0]) / (unit * math.sqrt(t - opening + 1))
        row[14] = math.log(math.sqrt(fast_squares / fast_total) / 0.01)
        row[15] = math.log(math.sqrt(slow_squares / slow_total) / 0.01)
    return out
