"""Each desk against its textbook."""

import gymnasium as gym
import numpy as np
import pytest
from scipy import stats

from fox_envs._desks.execution import PACES
from tests.envs.desks.playing import (
    EXECUTION,
    HEDGING,
    MARKET_MAKING,
    bars_with_volume,
    model_of,
    play,
)


def test_the_avellaneda_stoikov_rule_has_the_papers_mean_and_deviation():
    totals = play(MARKET_MAKING, "avellaneda_stoikov", penalty=0)[0]
    assert (totals.mean(), totals.std()) == pytest.approx((65.0, 6.6), rel=0.03)


def test_with_no_costs_the_delta_hedgers_error_falls_as_the_root_of_the_steps():
    steps = np.array([16, 64, 256])
    errors = [play(HEDGING, "delta", 5_000, fee=0, steps=int(n))[1].std() for n in steps]
    assert np.polyfit(np.log(steps), np.log(errors), 1)[0] == pytest.approx(-0.5, abs=0.03)
    vega = 100 * (21 / 252) ** 0.5 * stats.norm.pdf(0)  # Derman and Kamal (1999)
    assert errors[-1] == pytest.approx((np.pi / 4 / 256) ** 0.5 * vega * 0.2, rel=0.06)


@pytest.mark.parametrize(("option", "sign"), [("call", 1), ("put", -1)])
def test_an_unhedged_option_earns_its_premium_less_its_payoff(option, sign):
    bars = bars_with_volume()
    returns = np.log(bars["close"]).diff().fillna(0)
    deviation = (returns**2).ewm(alpha=0.06, adjust=False).mean().to_numpy()[
        64:-21
    ] ** 0.5 * 21**0.5
    last = (bars["close"].shift(-21) / bars["close"]).to_numpy()[64:-21]
    d1 = -np.log(1.02) / deviation + deviation / 2
    premium = sign * (stats.norm.cdf(sign * d1) - 1.02 * stats.norm.cdf(sign * (d1 - deviation)))
    payoff = (sign * (last - 1.02)).clip(0)
    expected = (
        100 * (premium - payoff - 0.01 * last * (payoff > 0)) / (deviation * stats.norm.pdf(0))
    )
    terms = {"bars": bars, "option": option, "strike": 1.02, "fee": 0.01}
    profits = play(HEDGING, "no_hedge", len(last), {"window": np.arange(len(last))}, **terms)[1]
    np.testing.assert_allclose(profits, expected, atol=0.01)


def test_the_band_is_whalley_and_wilmotts():
    env, deviation = gym.make(HEDGING, fee=0.01).unwrapped, 0.2 * (21 / 252) ** 0.5
    gamma = stats.norm.pdf(deviation / 2) / (100 * deviation)
    edge = stats.norm.cdf(deviation / 2) - (1.5 * 0.01 * 100 * gamma**2 / 0.5) ** (1 / 3)
    obs, _ = env.reset(seed=0)
    obs = env.step(env.model.rules["whalley_wilmott"].policy(0.5)(obs))[0]
    assert obs[2] - obs[3] == pytest.approx(edge, abs=0.026)  # half of one action's step


@pytest.mark.parametrize("terms", [{}, {"paths": "stochastic"}])
def test_simulated_prices_have_no_drift_to_trade_on(terms):
    envs = gym.make_vec(HEDGING, 50_000, **terms)
    envs.reset(seed=0)
    last = np.array(envs._state["prices"][:, -1])
    assert abs(last.mean() - 100) < 4 * stats.sem(last) + 0.02
    is_skewed = stats.skew(np.log(last)) < -0.1
    assert is_skewed == bool(terms)


@pytest.mark.parametrize("risk_aversion", [0, 1e-3, 1e-2])
def test_almgren_chriss_matches_its_closed_form(risk_aversion):
    terms = {"volume_noise": 0, "seasonality": 0, "risk_aversion": risk_aversion, "lots": 1_000}
    steps, variance, net_impact = 20, 100**2 / 20, 10 * 20 - 5 / 2
    urgency = max(np.arccosh(1 + risk_aversion * variance / (2 * net_impact)), 1e-9)
    left = np.sinh(urgency * np.arange(steps, -1, -1)) / np.sinh(urgency * steps)
    cost, risk = 5 / 2 + net_impact * (np.diff(left) ** 2).sum(), variance * (left[1:] ** 2).sum()
    _, profits, seen = play(EXECUTION, "almgren_chriss", **terms)
    np.testing.assert_allclose(seen[0, :, 1], left, atol=0.015)
    assert profits.std() == pytest.approx(risk**0.5, rel=0.02)
    env = gym.make(EXECUTION, **terms).unwrapped
    for value in (env.expected_profit(env.baselines["almgren_chriss"]), env.optimal_profit()):
        assert -value == pytest.approx(cost + risk_aversion * risk, rel=0.01)


def test_twap_sells_evenly_and_vwap_follows_the_volume_of_earlier_days():
    terms = {"bars": bars_with_volume(2_000), "steps": 24, "lots": 2_000}
    window = {"window": 72 * 24 - 1 - 64}  # It starts at midnight.
    twap, vwap = (
        -np.diff(play(EXECUTION, r, 1, window, **terms)[2][0, :, 1]) for r in ("twap", "vwap")
    )
    np.testing.assert_allclose(twap, 1 / 24, atol=0.002)
    assert vwap.argmax() == 12
    assert vwap[12] == pytest.approx(3 / 26, rel=0.2)


SOLVABLE = [
    (MARKET_MAKING, {"adverse_selection": 0.3, "max_inventory": 3, "steps": 30, "arrivals": 20}),
    (EXECUTION, {"volatility": 10, "risk_aversion": 0.1, "lots": 40}),
]


@pytest.mark.parametrize(("env_id", "terms"), SOLVABLE)
def test_exact_scores_are_the_means_of_episodes_and_none_beats_the_optimum(env_id, terms):
    env = gym.make(env_id, **terms).unwrapped
    best = env.optimal_profit()
    assert env.expected_profit(env.optimal_policy()) == best
    for policy in (*env.baselines.values(), env.optimal_policy()):
        totals = play(env_id, policy, **terms)[0]
        assert env.expected_profit(policy) == pytest.approx(
            totals.mean(), abs=4 * stats.sem(totals)
        )
    assert all(env.expected_profit(rule) < best for rule in env.baselines.values())


@pytest.mark.parametrize(("env_id", "terms"), SOLVABLE)
def test_the_denoised_reward_differs_by_one_constant_for_every_policy(env_id, terms):
    env, gaps = gym.make(env_id, **terms).unwrapped, []
    for policy in (*env.baselines.values(), env.optimal_policy()):
        totals, profits, _ = play(env_id, policy, **terms, reward="denoised")
        np.testing.assert_array_equal(profits, play(env_id, policy, **terms)[1])
        gaps.append(totals.mean() - env.expected_profit(policy))
    assert np.ptp(gaps) < 4 * stats.sem(totals)


def test_the_inventory_stays_within_its_limit_and_the_order_is_sold_whole():
    seen = play(MARKET_MAKING, lambda obs: np.tile([0, 9], (len(obs), 1)), 50, max_inventory=3)[2]
    assert seen[..., 1].max() == 1
    for pace in (0, len(PACES) - 1):
        left = play(EXECUTION, lambda obs, pace=pace: np.full(len(obs), pace), 5)[2][..., 1]
        assert (np.diff(left) <= 0).all()
        assert (left[:, -1] == 0).all()


def test_what_cannot_be_solved_and_a_bad_policy_are_refused():
    for env_id, terms in ((HEDGING, {}), (EXECUTION, {"bars": bars_with_volume()})):
        with pytest.raises(ValueError, match="cannot solve"):
            model_of(env_id, **terms).solve(None)
    with pytest.raises(ValueError, match="must return an action in MultiDiscrete"):
        gym.make(MARKET_MAKING).unwrapped.expected_profit(lambda obs: np.zeros(len(obs), int))
