import numpy as np
import pytest

from fox_agent.evaluation.checks.lookahead import LookAheadError, checked_values
from tests.evaluation.prices import make_bars

BARS = make_bars(6000, freq="h").assign(news=lambda b: b["close"].where(b.index.hour % 12 == 0))


def daily(bars, rule="D"):
    return bars["close"].resample(rule, label="left", closed="left").last().pct_change()


def filled(series, bars):
    return series.reindex(bars.index, method="ffill")


LEAKS = {
    "shift": lambda b: b["close"].shift(-1),
    "dropped": lambda b: b["close"].shift(-3).dropna(),
    "rare signal": lambda b: b["close"].pct_change().shift(-1) > 0.03,
    "centred": lambda b: b["close"] > b["close"].rolling(9, center=True, min_periods=1).mean(),
    "z-score": lambda b: (b["close"] - b["close"].mean()) / b["close"].std(),
    "above the median": lambda b: b["close"] > b["close"].median(),
    "rank": lambda b: b["volume"].rank(pct=True).to_numpy(),
    "bfill": lambda b: b["news"].bfill(),
    "bfill of the warm-up": lambda b: b["close"].rolling(20).mean().bfill(),
    "interpolate": lambda b: b["news"].interpolate(),
    "daily": lambda b: filled(daily(b), b),
    "monthly sign": lambda b: np.sign(filled(daily(b, "MS"), b)),
    "the day's high": lambda b: b["high"].groupby(b.index.date).transform("max"),
    "one column of two": lambda b: b[["close"]].assign(x=filled(daily(b, "W"), b)),
}
HONEST = {
    "cross": lambda b: b["close"].rolling(10).mean() > b["close"].rolling(50).mean(),
    "ewm": lambda b: b[["close", "volume"]].ewm(span=20).std(),
    "expanding": lambda b: b["close"] / b["close"].expanding().mean(),
    "shifted daily": lambda b: filled(daily(b).shift(), b),
    "ffill": lambda b: b["news"].ffill().dropna(),
    "needs history": lambda b: b["close"] / b["close"].iloc[100] * (np.arange(len(b)) > 100),
    "constant": lambda b: np.ones(len(b)),
    "changes its input": lambda b: b.pop("close"),
}


@pytest.mark.parametrize("name", LEAKS)
def test_a_function_that_looks_ahead_is_refused_by_name(name):
    with pytest.raises(LookAheadError, match=r"^my rule looks ahead: its value at 20"):
        checked_values(LEAKS[name], BARS, "my rule")


@pytest.mark.parametrize("name", HONEST)
def test_a_function_of_the_past_passes(name):
    assert len(checked_values(HONEST[name], BARS, name)) == len(BARS)


def test_a_long_history_costs_only_a_few_whole_calls():
    bars, seen = make_bars(100_000, freq="min"), []
    values = checked_values(lambda b: seen.append(len(b)) or b["close"], bars, "close")
    assert values[:, 0].tolist() == bars["close"].tolist()
    assert sum(seen) < 3 * len(bars)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda b: np.random.default_rng().random(len(b)), "different values each time"),
        (lambda b: b["close"] * BARS["close"].to_numpy(), "fails when later bars are removed"),
        (lambda b: 1.0, "a number for each bar"),
        (lambda b: b["close"].shift(freq="1min"), "none of its times"),
    ],
)
def test_a_function_that_cannot_be_checked_is_refused(function, message):
    with pytest.raises(ValueError, match=message):
        checked_values(function, BARS, "my rule")
