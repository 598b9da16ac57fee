"""The built-in features. They are causal, and invariant to the units of price and volume."""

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
_OPEN, _HIGH, _LOW, _CLOSE, _VOLUME = range(5)
# Output columns, in the order of NAMES. The three returns come first.
_SHORT, _MEDIUM, _LONG, _VOLATILITY_CHANGE, _IN_RANGE, _RELATIVE_VOLUME, _VOLATILITY = range(3, 10)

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
# Output columns, in the order of _PRICE_NAMES. _TRENDS and _STRETCHES are the first of several.
_LAG_3, _LAG_4, _TRENDS, _STRETCHES = 0, 1, 2, 6
_IN_CHANNEL, _RANGE, _GAP, _OVERNIGHT_GAP, _TODAY, _FAST, _SLOW, _WIDTH = range(9, 17)


@compiled
def _ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator > 0 else 0.0


@compiled
def indicators(bars: np.ndarray, lookback: int, points: float) -> np.ndarray:
    """(T, 5) open, high, low, close and volume -> (T, len(NAMES)). `points` is 0 for log returns.

    Each row is summed afresh from the last `lookback + 1` bars, or from all if there are fewer.
    Running sums would be faster, but their rounding depends on where the history begins, and a
    live prediction must see exactly what the evaluation saw.
    """
    returns = np.zeros(len(bars))
    for t in range(1, len(bars)):
        now, last = bars[t, _CLOSE], bars[t - 1, _CLOSE]
        returns[t] = (now - last) / points if points else math.log(now / last)
    short, medium = max(lookback // 16, 2), lookback // 4

    out = np.zeros((len(bars), len(NAMES)))
    for t in range(len(bars)):
        count = min(t, lookback)
        total = squares = volume = recent = 0.0
        for age in range(count):
            total += returns[t - age]
            squares += returns[t - age] ** 2
            volume += bars[t - age, _VOLUME]
            if age < 3:
                out[t, age] = returns[t - age]
            if age < short:
                out[t, _SHORT] = total / math.sqrt(short)
            if age < medium:
                out[t, _MEDIUM] = total / math.sqrt(medium)
                recent = squares / (age + 1)
        out[t, _LONG] = total / math.sqrt(lookback)

        volatility = math.sqrt(_ratio(squares, count))
        for column in range(_LONG + 1):
            out[t, column] = _ratio(out[t, column], volatility)
        if volatility > 0:
            out[t, _VOLATILITY_CHANGE] = 3 * (math.sqrt(recent) / volatility - 1)
            out[t, _VOLATILITY] = math.log(volatility / 0.01)
        high, low = max(bars[t, _HIGH], bars[t, _CLOSE]), min(bars[t, _LOW], bars[t, _CLOSE])
        out[t, _IN_RANGE] = _ratio(2 * bars[t, _CLOSE] - high - low, high - low)
        if volume > 0:
            out[t, _RELATIVE_VOLUME] = 3 * math.log((1 + count * bars[t, _VOLUME] / volume) / 2)
    return out


def extended(bars: np.ndarray, index: pd.DatetimeIndex, lookback: int, points: float) -> np.ndarray:
    """(T, 5) open, high, low, close and volume, and their times -> (T, len(EXTENDED_NAMES))."""
    clock = index.tz_localize(None)  # local time, which sessions follow through DST changes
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
    return np.column_stack([_extended_price_features(levels, days.asi8, lookback), *calendar])


@compiled
def _extended_price_features(logs: np.ndarray, days: np.ndarray, lookback: int) -> np.ndarray:
    """Like `indicators`, this recomputes each row, here from `REACH * lookback + 1` bars."""
    close, reach = logs[:, _CLOSE].copy(), REACH * lookback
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

        row[_LAG_3], row[_LAG_4] = returns[max(t - 3, 0)] / unit, returns[max(t - 4, 0)] / unit
        for column, span in enumerate(trends):
            row[_TRENDS + column] = (close[t] - close[max(t - span, 0)]) / (unit * math.sqrt(span))
        above, age = 0.0, 0
        for column, span in enumerate(stretches):
            while age < span:
                age += 1
                above += close[t] - close[max(t - age, 0)]
            row[_STRETCHES + column] = above / span / (unit * math.sqrt(span / 3))
        if highest > lowest:
            row[_IN_CHANNEL] = (2 * close[t] - highest - lowest) / (highest - lowest)
        row[_RANGE] = (logs[t, _HIGH] - logs[t, _LOW]) / unit
        row[_GAP] = (logs[t, _OPEN] - close[t - 1]) / unit
        if opening > 0 and t - opening < reach:
            row[_OVERNIGHT_GAP] = (logs[opening, _OPEN] - close[opening - 1]) / unit
            row[_TODAY] = (close[t] - logs[opening, _OPEN]) / (unit * math.sqrt(t - opening + 1))
        row[_FAST] = math.log(math.sqrt(fast_squares / fast_total) / 0.01)
        row[_SLOW] = math.log(math.sqrt(slow_squares / slow_total) / 0.01)
    return out
