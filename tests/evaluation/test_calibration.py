import numpy as np
import pytest
from scipy import stats

from fox_agent.evaluation.calibration import calibrate, discounted_forecasts, quantile_of
from fox_agent.evaluation.decisions import Segment, decide
from fox_agent.evaluation.market import Market
from fox_agent.evaluation.splits import Period
from fox_envs import Features, run_actions
from tests.evaluation.prices import make_bars

MEANS, NOISE = np.random.default_rng(0).normal(size=(2, 20_000)) * [[0.3], [1.0]]
TAIL = stats.norm.ppf(0.05)


@pytest.fixture(autouse=True)
def few_replicates(monkeypatch):
    monkeypatch.setattr("fox_agent.evaluation.bootstrap._REPLICATES", 200)


@pytest.mark.parametrize(("boast", "width", "breached"), [(1, 1, 0.05), (4, 0.5, 0.205)])
def test_the_slope_and_breaches_are_those_of_the_forecaster(boast, width, breached):
    found = calibrate(boast * MEANS, MEANS + width * TAIL, MEANS + NOISE, horizon="return")
    assert found["slope"] == pytest.approx(1 / boast, rel=0.06)
    assert found["breached"] == pytest.approx(breached, rel=0.06)
    low, high = found["slope_interval"]
    assert high - low == pytest.approx(2 * 1.96 / (0.3 * boast * 20_000**0.5), rel=0.3)


def test_repeating_a_seed_does_not_narrow_the_intervals():
    columns = (MEANS, MEANS + TAIL, MEANS + NOISE)
    one, five = (
        calibrate(*(np.tile(each[:, None], seeds) for each in columns), horizon="return")
        for seeds in (1, 5)
    )
    for name in ("slope_interval", "breached_interval"):
        assert five[name] == pytest.approx(one[name])


def test_what_cannot_be_estimated_is_withheld():
    constant = calibrate(0 * MEANS, 0 * MEANS + TAIL, NOISE, horizon="return")
    assert constant["slope"] is None
    assert constant["breached"] == pytest.approx(0.05, rel=0.06)
    few = calibrate(MEANS[:30], MEANS[:30], NOISE[:30], horizon="return")
    assert (few["slope"], few["breached"]) == (None, None)


def test_a_quantile_between_atoms_is_that_of_the_smooth_distribution():
    atoms = np.linspace(-5, 5, 51)
    masses = stats.norm.pdf(atoms) / stats.norm.pdf(atoms).sum()
    assert quantile_of(atoms, masses) == pytest.approx(TAIL, abs=0.01)


@pytest.mark.parametrize("reward", ["log_return", "shaped"])
def test_each_prediction_meets_the_discounted_rewards_that_the_env_then_pays(reward):
    bars, features = make_bars(300), Features()
    costs = {"fee": 1e-3, "spread": 0.0, "slippage": 0.0, "borrow_rate": 0.0}
    market = Market({"a": bars}, costs, 1000.0, {"positions": (-1.0, 0.0, 1.0)}, reward)
    period = Period(bars.index[100], bars.index[-1])
    segments = [Segment(period, features, lambda seen: 2 * (seen[:, 0] > 0))]

    def certain_of_the_actions_number(seen):
        return np.arange(3.0), np.tile(np.eye(3), (len(seen), 1, 1))

    actions = decide(market, "a", segments)
    found = discounted_forecasts(
        market, "a", segments, [certain_of_the_actions_number], actions, gamma=0.5
    )
    (env := market.env("a", period, features)).set_shaping_gamma(0.5)
    rewards = run_actions(env, actions)["reward"].to_numpy()
    returns = [rewards[bar : bar + 50] @ 0.5 ** np.arange(50) for bar in range(140)]
    np.testing.assert_allclose(found["realised"].iloc[:140], returns, atol=1e-12)
    assert found["mean"].tolist() == actions[: len(found)].tolist()
    assert len(found) == 194  # The last bars' returns lie beyond the test.
