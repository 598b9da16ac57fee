"""Ready-made columns, with the mistakes that leak and the honest work that must pass."""

import numpy as np
import pandas as pd
import pytest
from scipy import signal

from fox_envs import suspected_leak


def hourly(seed, momentum=0.0, count=9000, weekdays=False):
    """Heavy tails and clustered volatility, with `hint`, a real signal from outside the prices."""
    rng = np.random.default_rng(seed)
    hint, mood = signal.lfilter([0.3], [1, -0.95], rng.normal(size=(2, count)))
    shocks = rng.standard_t(4, count) / 2**0.5 * np.exp(0.4 * mood) + 0.15 * np.r_[0, hint[:-1]]
    close = 100 * np.exp(0.005 * signal.lfilter([1], [1, -momentum], shocks).cumsum())
    index = pd.date_range("2021-01-04", periods=2 * count, freq="h", tz="America/New_York")
    index = index[index.day_of_week < 5] if weekdays else index
    columns = {"open": np.r_[100, close[:-1]], "close": close, "hint": hint}
    return pd.DataFrame(columns, index[:count])


def spread(series, close):
    return series.reindex(close.index, method="ffill")


def last(close, rule="D"):
    return close.resample(rule, label="left", closed="left").last()


def centred(close, window):
    return close.rolling(window, center=True).mean()


def rsi(close):
    moves = close.diff()
    return moves.clip(lower=0).ewm(alpha=1 / 14).mean() / moves.abs().ewm(alpha=1 / 14).mean()


# Each is a column by period, which leaks when filled forward and is honest a period later.
BY_PERIOD = {
    "daily return": lambda c: last(c).dropna().pct_change(),
    "two days' return": lambda c: last(c).dropna().pct_change(2),
    "twenty days' return": lambda c: last(c).dropna().pct_change(20),
    "daily direction": lambda c: np.sign(last(c).dropna().diff()),
    "daily close": lambda c: last(c).dropna(),
    "daily high": lambda c: c.resample("D").max().dropna(),
    "daily mean": lambda c: c.resample("D").mean().dropna().pct_change(),
    "daily average": lambda c: last(c).dropna().rolling(10).mean(),
    "daily rsi": lambda c: rsi(last(c).dropna()),
    "day in UTC": lambda c: last(c.tz_convert("UTC")).dropna().pct_change(),
    "four hours": lambda c: last(c, "4h").dropna().pct_change(3),
    "weekly": lambda c: last(c, "W-MON").pct_change(),
    "monthly": lambda c: last(c, "MS").pct_change(),
}
LEAKS = {
    "close in a day": lambda c: c.shift(-24),
    "return over the next 100": lambda c: c.shift(-100) / c,
    "centred average": lambda c: centred(c, 51),
    "gap to a centred average": lambda c: c / centred(c, 21),
    "side of a centred average": lambda c: np.sign(centred(c, 21) - c),
    "slope of a centred average": lambda c: np.sign(centred(c, 21).diff()),
    "two-way filter": lambda c: np.sign(
        pd.Series(signal.filtfilt(*signal.butter(2, 0.05), c), c.index).diff()
    ),
    "rare foresight": lambda c: (c.pct_change().shift(-1) > 0.015) * 1.0,
    "over the day's close": lambda c: c / c.groupby(c.index.date).transform("last"),
    "interpolated days": lambda c: c.where(c.index.hour == 0).interpolate(),
    "filled backward": lambda c: c.where(c.index.hour == 0).bfill(),
}
HONEST = {
    "close": lambda c: c,
    "return": lambda c: c.pct_change(),
    "direction": lambda c: np.sign(c.diff()),
    "shock": lambda c: (c.pct_change() > 0.015) * 1.0,
    "stretch": lambda c: c / c.rolling(200).mean(),
    "cross": lambda c: np.sign(c.rolling(20).mean() - c.rolling(100).mean()),
    "rsi": rsi,
    "volatility": lambda c: c.pct_change().rolling(24).std(),
    "drawdown": lambda c: c / c.cummax(),
    "hour": lambda c: c.index.hour,
    "weekday": lambda c: c.index.day_of_week,
    "constant": lambda c: 1.0,
    "empty": lambda c: np.nan,
}
MARKETS = [hourly(0), hourly(1, weekdays=True), hourly(2, momentum=0.6), hourly(3, momentum=-0.6)]


def finding(bars, values):
    return suspected_leak(bars.assign(mine=values), "mine")


@pytest.mark.parametrize("name", BY_PERIOD)
def test_a_resampled_column_leaks_until_it_is_shifted_by_its_period(name):
    for bars in MARKETS[:2]:
        close = bars["close"]
        by_period = BY_PERIOD[name](close)
        assert "'mine' seems to know the future" in finding(bars, spread(by_period, close))
        assert finding(bars, spread(by_period.shift(), close)) is None


@pytest.mark.parametrize("name", LEAKS)
def test_a_column_made_from_later_prices_is_named(name):
    for bars in MARKETS[:2]:
        assert "'mine' seems to know the future" in finding(bars, LEAKS[name](bars["close"]))


@pytest.mark.parametrize("name", HONEST)
def test_a_column_made_from_the_past_passes_even_where_it_predicts_well(name):
    for bars in MARKETS:
        assert finding(bars, HONEST[name](bars["close"])) is None


def test_a_real_signal_from_outside_the_prices_passes():
    for bars in MARKETS:
        assert finding(bars, bars["hint"]) is None
        assert finding(bars, np.sign(bars["hint"])) is None
