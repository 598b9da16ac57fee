"""What `backtest` makes of a user's positions and functions."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fox_agent.errors import Refusal
from fox_agent.evaluation.report import charts
from fox_agent.experiment import backtest
from fox_envs import BarsWarning
from tests.evaluation.prices import make_bars

EXAMPLES = Path(__file__).parents[3] / "examples"
BARS = make_bars(1200, momentum=0.4)
SIDES = np.sign(BARS["close"].diff()).fillna(0.0)


@pytest.fixture(autouse=True)
def no_charts(monkeypatch):
    monkeypatch.setattr(charts, "svg", lambda *arguments: "<svg/>")


def judged(positions, bars=BARS, **settings):
    return backtest(bars, positions, progress=False, **settings)


def test_a_target_is_filled_at_the_next_open_and_holds_until_the_next_target():
    run = judged(pd.Series([0.5, 0.0, 0.0], BARS.index[[10, 20, 30]]), fee=0, initial_capital=100)
    assert run.equity.index.tolist() == BARS.index[10:31].tolist()
    assert run.trades["time"].tolist() == BARS.index[[11, 21]].tolist()
    gain = 50 * (BARS["open"].iloc[21] / BARS["open"].iloc[11] - 1)
    assert run.equity["agent"].iloc[-1] == pytest.approx(100 + gain)
    assert run.round_trips["profit"].tolist() == pytest.approx([gain])


def test_a_function_is_fitted_on_earlier_bars_alone():
    def fit(training_bars):
        ends.append(training_bars.index[-1])
        size = len(ends) / 4
        return lambda bars: pd.Series(size, bars.index)

    ends = []
    run = judged(fit, folds=3)
    starts = [pd.Timestamp(fold["test"]["first"]) for fold in run.metrics["folds"]]
    assert [end + pd.Timedelta(days=1) for end in ends] == starts
    assert run.positions["agent"][starts].tolist() == [0.25, 0.5, 0.75]


@pytest.mark.parametrize(
    "rule",
    [
        lambda bars: np.sign(bars["close"].diff().shift(-1)),
        lambda bars: np.sign(bars["close"].mean() - bars["close"]),
        lambda bars: np.sign(bars["close"].rolling(9, center=True).mean().diff()),
    ],
)
def test_a_rule_that_looks_ahead_is_refused(rule):
    with pytest.raises(Refusal, match="looks ahead"):
        judged(rule)
    assert not list(Path().iterdir())


def test_a_model_that_was_fitted_on_the_test_bars_by_its_policy_is_refused():
    def policy(bars):
        moves = bars["close"].pct_change().fillna(0.0)
        return moves * 100 * moves.autocorr()

    with pytest.raises(Refusal, match="looks ahead"):
        judged(lambda training_bars: policy)


def test_ready_made_positions_a_bar_early_are_no_fair_test_and_on_time_are_an_edge():
    early = judged(SIDES.shift(-1).fillna(0.0)).metrics
    assert early["verdict"]["headline"].startswith("Not a fair test")
    assert "next bar's return" in early["flags"]["leak"]
    assert judged(SIDES).metrics["verdict"]["edge"]


@pytest.mark.parametrize("days", [1, 2])
def test_a_daily_return_filled_forward_is_named_until_it_is_shifted(days):
    def rule(bars):
        return np.sign(bars["daily"]).fillna(0.0)

    def verdict(daily):
        bars = hours.assign(daily=daily.reindex(hours.index, method="ffill"))
        return judged(rule, bars, extra=["daily"], folds=1).metrics["verdict"]

    hours = make_bars(4000, freq="h")
    daily = hours["close"].resample("D").last().pct_change(days)
    with pytest.warns(BarsWarning, match="'daily' seems to know the future"):
        leaking = verdict(daily)
    assert not leaking["edge"]
    assert leaking["headline"].startswith("Not a fair test")
    assert verdict(daily.shift())["headline"].startswith("No edge")


@pytest.mark.parametrize(
    ("positions", "message"),
    [
        (SIDES.to_numpy(), "Series whose index is the bars' times"),
        (SIDES.mask(np.arange(1200) == 50), "at 2015-02-20 00:00:00 is missing"),
        (SIDES.tz_localize("UTC"), "give both the same"),
        (SIDES.shift(freq="12h"), "not those of bars"),
        (pd.concat([SIDES, SIDES[-1:]]), "two targets at"),
        (SIDES.map({1: "buy", -1: "sell", 0: "wait"}), "must be numbers"),
        (SIDES * 500, "share of equity"),
        (SIDES[:1], "at least 2 bars"),
        (SIDES[:0], "at least 2 bars"),
        (SIDES * np.nan, "missing"),
        (lambda bars: 1.0, "must return a policy"),
    ],
)
def test_positions_that_cannot_be_traded_are_refused_with_the_cause(positions, message):
    with pytest.raises(Refusal, match=message):
        judged(positions)


def test_the_example_cross_trades_when_its_averages_cross():
    run = runpy.run_path(str(EXAMPLES / "moving_average_cross.py"))["main"](BARS)
    above = BARS["close"].rolling(50).mean() > BARS["close"].rolling(200).mean()
    held = run.positions["agent"].iloc[1:]
    assert held.tolist() == (2.0 * above - 1).shift()[held.index].tolist()


def test_the_example_model_finds_planted_momentum():
    run = runpy.run_path(str(EXAMPLES / "scikit_learn_model.py"))["main"](BARS)
    assert len(run.metrics["folds"]) == 4
    assert run.metrics["verdict"]["edge"]


def above(close, span):
    return np.sign(close - close.rolling(span).mean()).fillna(0.0)


@pytest.mark.parametrize(
    ("signal", "lead"),
    [
        (lambda close: above(close, 20), 1),
        (lambda close: np.sign(close.rolling(2).mean() - close.rolling(10).mean()), 1),
        (lambda close: above(close.resample("4h").last(), 10).reindex(close.index).ffill(), 0),
    ],
)
def test_a_slow_signal_that_changes_early_is_no_fair_test(signal, lead):
    hours = make_bars(4000, freq="h")
    early = signal(hours["close"]).shift(-lead).fillna(0.0)
    assert judged(early, hours).metrics["verdict"]["headline"].startswith("Not a fair test")
    assert "leak" not in judged(early.shift(lead or 3), hours).metrics["flags"]


def test_a_function_that_hands_back_a_table_from_outside_is_refused():
    with pytest.raises(Refusal, match="bars that it was not given"):
        judged(lambda bars: SIDES)


def test_an_edge_of_ready_made_positions_says_that_they_were_not_checked():
    assert "unchecked" in judged(SIDES).metrics["flags"]
    assert "unchecked" not in judged(lambda bars: np.sign(bars["close"].diff())).metrics["flags"]


@pytest.mark.parametrize("rule", [lambda b: b["Close"], lambda b: b.Close, lambda b: b["rsi"]])
def test_a_column_that_was_renamed_or_left_out_is_explained(rule):
    with pytest.raises(Refusal, match=r"open, high, low, close, volume\. Name any other in"):
        judged(rule, BARS.rename(columns=str.title).assign(rsi=1.0))
