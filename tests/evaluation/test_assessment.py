import dataclasses

import numpy as np
import pandas as pd
import pytest

from fox_agent.evaluation.assessment import assess
from fox_agent.evaluation.decisions import Segment, decide
from fox_agent.evaluation.market import Market
from fox_agent.evaluation.splits import Period
from fox_envs import Features
from tests.evaluation.prices import make_bars

BARS = make_bars(400, momentum=0.5)
COSTS = {"fee": 1e-3, "spread": 0.0, "slippage": 0.0, "borrow_rate": 0.0}
MARKET = Market({"a": BARS}, COSTS, 1000.0, {"positions": (-1.0, 0.0, 1.0)})
BRACKETS = {"sizes": (1.0,), "stop_losses": (0.005,), "take_profits": (0.01,)}


@pytest.fixture(autouse=True)
def few_replicates(monkeypatch):
    monkeypatch.setattr("fox_agent.evaluation.bootstrap._REPLICATES", 200)


def segment(policy, first=100, last=399):
    return Segment(Period(BARS.index[first], BARS.index[last]), Features(), policy)


def always(action):
    return lambda observations: np.full(observations.shape[:-1], action)


def follow(observations):
    """Go with the last return if it is large, and otherwise keep the position."""
    signal, held = observations[..., 0], observations[..., -1]
    return (np.where(np.abs(signal) > 0.5, np.sign(signal), held) + 1).astype(int)


def judged(segments, market=MARKET):
    return assess(market, {0: segments}, confidence=0.95)


def test_buy_and_hold_buys_at_the_first_open_and_pays_for_it():
    metrics = judged([segment(always(2))]).metrics
    gross = BARS["close"].iloc[399] / BARS["open"].iloc[100]
    assert metrics["buy_and_hold"]["return"] == pytest.approx(gross / 1.001 - 1)
    assert metrics["zero_costs"]["agent"]["return"] == pytest.approx(gross - 1)
    assert metrics["double_costs"]["agent"]["return"] == pytest.approx(gross / 1.002 - 1)
    assert metrics["agent"]["return"] == metrics["buy_and_hold"]["return"]
    assert (metrics["agent"]["trades"], metrics["test"]["bars"]) == (1, 300)
    assert not metrics["verdict"]["edge"]


def test_following_planted_momentum_is_an_edge_and_its_fills_add_up():
    found = judged([segment(follow)])
    trades, agent = found.trades, found.metrics["agent"]
    assert found.metrics["verdict"]["edge"]
    assert (len(trades), trades["cost"].sum()) == pytest.approx((agent["trades"], agent["costs"]))
    assert trades["price"].tolist() == BARS["open"][trades["time"]].tolist()
    signed = trades["units"] * np.where(trades["side"] == "buy", 1, -1)
    worth = 1000 - (signed * trades["price"] + trades["cost"]).sum()
    assert worth + signed.sum() * BARS["close"].iloc[-1] == pytest.approx(
        1000 * (1 + agent["return"])
    )


def test_folds_share_one_account_and_pay_for_the_handover():
    metrics = judged([segment(always(2), 100, 249), segment(always(0), 250, 399)]).metrics
    assert metrics["agent"]["trades"] == 2
    growth = np.prod([1 + fold["agent_return"] for fold in metrics["folds"]])
    assert growth == pytest.approx(1 + metrics["agent"]["return"])


def test_later_bars_change_no_earlier_decision():
    changed = BARS.copy()
    changed.iloc[300:] = make_bars(400, seed=1).iloc[300:]
    other = dataclasses.replace(MARKET, series={"a": changed})
    before, after = (decide(market, "a", [segment(follow)]).tolist() for market in (MARKET, other))
    assert before[:201] == after[:201]
    assert before[201:] != after[201:]


def test_training_sees_no_bar_outside_its_period():
    _, keywords = MARKET.training_env(segment(None, 50, 199).period, Features(), 32)
    pd.testing.assert_frame_equal(keywords["bars"][0], BARS.iloc[50:200])


def test_churn_is_flagged_and_holding_is_not():
    def flip(observations):
        return np.where(observations[..., -1] > 0, 0, 2)

    assert "100% of bars" in judged([segment(flip)]).metrics["flags"]["churn"]
    assert "churn" not in judged([segment(always(2))]).metrics["flags"]
    assert "never_traded" in judged([segment(always(1))]).metrics["flags"]


def test_rarer_trades_are_churn_too_if_their_costs_are_heavy():
    def on_shocks(observations):
        signal, held = observations[..., 0], observations[..., -1]
        return (np.where(np.abs(signal) > 1.2, np.sign(signal), held) + 1).astype(int)

    cheap, dear = (judged([segment(on_shocks)], MARKET.at_costs(x)).metrics for x in (0.1, 5))
    assert dear["agent"]["share_of_bars_traded"] < 0.25
    assert "churn" in dear["flags"]
    assert "churn" not in cheap["flags"]


@pytest.mark.parametrize("reward", ["log_return", "shaped"])
def test_ruin_ends_the_account_for_all_later_folds(reward):
    market = dataclasses.replace(MARKET, choices={"positions": (0.0, 90.0)}, reward=reward)
    metrics = judged([segment(always(1), 100, 249), segment(always(1), 250, 399)], market).metrics
    assert "ruin" in metrics["flags"]
    assert metrics["agent"]["return"] == pytest.approx(-1, abs=1e-5)
    assert metrics["folds"][1]["agent_return"] == 0
    assert not metrics["verdict"]["edge"]


def test_stops_and_targets_are_counted_as_fills():
    market = dataclasses.replace(MARKET, choices=BRACKETS)
    found = judged([segment(lambda seen: np.tile([2, 0, 0, 0], (len(seen), 1)))], market)
    trades, agent = found.trades, found.metrics["agent"]
    assert {"signal", "stop or target"} <= set(trades["reason"])
    assert trades["side"].tolist() == (["buy", "sell"] * 300)[: len(trades)]
    assert (len(trades), trades["cost"].sum()) == pytest.approx((agent["trades"], agent["costs"]))
    assert agent["exposure"] > 0.9


def test_several_series_share_the_capital_equally():
    market = dataclasses.replace(MARKET, series={"a": BARS, "b": make_bars(400, seed=3)[::2]})
    metrics = judged([segment(always(2), 150)], market).metrics
    each = [series["agent"]["return"] for series in metrics["series"].values()]
    assert metrics["agent"]["return"] == pytest.approx(np.mean(each))
    assert metrics["agent"]["costs"] == pytest.approx(1000 * 1e-3 / 1.001)


@pytest.mark.parametrize("choices", [{"positions": (-1.0, 0.5, 1.0)}, BRACKETS])
def test_round_trips_and_months_add_up_to_the_result(choices):
    def policy(seen):
        sides = np.where(np.abs(seen[:, 0]) > 0.5, np.sign(seen[:, 0]), 0).astype(int) + 1
        return sides if "positions" in choices else np.c_[sides, np.zeros((len(seen), 3), int)]

    market = dataclasses.replace(MARKET, choices=choices, costs=COSTS | {"borrow_rate": 0.1})
    found = judged([segment(policy)], market)
    gain = found.metrics["agent"]["return"]
    assert found.round_trips["profit"].sum() == pytest.approx(1000 * gain)
    assert (1 + found.round_trips["return"]).prod() == pytest.approx(1 + gain)
    months = pd.DataFrame(found.metrics["months"])
    assert (1 + months["agent"]).prod() == pytest.approx(1 + gain)
    assert months["month"].iloc[[0, -1]].tolist() == ["2015-04", "2016-02"]


def test_a_round_trip_has_its_prices_and_holding_time():
    found = judged([segment(always(0), 100, 109), segment(always(1), 110, 399)])
    (trip,) = found.round_trips.itertuples()
    assert (trip.side, trip.bars, trip.days, trip.reason) == ("short", 10, 10, "signal")
    assert [trip.entry_price, trip.exit_price] == BARS["open"].iloc[[100, 110]].tolist()


def test_beta_is_the_share_of_the_market_that_is_held():
    market = dataclasses.replace(MARKET, choices={"positions": (0.0, -0.5)})
    metrics = judged([segment(always(1), 100, 130)], market).metrics
    assert metrics["agent"]["beta"] == pytest.approx(-0.5, abs=0.06)
    assert metrics["buy_and_hold"]["beta"] == pytest.approx(1)


@pytest.mark.parametrize("hole", [50, 100])
def test_a_hole_before_the_test_changes_no_yearly_figure(hole):
    earlier = BARS.index - pd.to_timedelta(3000 * (np.arange(400) < hole), unit="D")
    market = dataclasses.replace(MARKET, series={"a": BARS.set_axis(earlier)})
    holed, whole = (judged([segment(follow)], each).metrics for each in (market, MARKET))
    assert holed["test"]["bars_per_year"] == pytest.approx(365.25)
    for name in ("annual_return", "sharpe", "turnover"):
        assert holed["agent"][name] == pytest.approx(whole["agent"][name])


def test_each_series_is_annualised_by_its_own_bars():
    market = dataclasses.replace(MARKET, series={"a": BARS, "b": BARS[1::2]})
    held = judged([segment(always(2), 200)], market).metrics["series"]["b"]["buy_and_hold"]
    assert held["annual_return"] == pytest.approx((1 + held["return"]) ** (365.25 / 200) - 1)
