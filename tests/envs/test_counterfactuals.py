"""The trading env's table of every position's reward, against what stepping pays."""

import numpy as np
import pytest

from fox_envs import (
    BarsWarning,
    BracketTradingEnv,
    Features,
    TradingEnv,
    TradingVectorEnv,
    latest_observation,
    run_actions,
)
from tests.envs.samples import bars_from, random_walk

SETTINGS = {"features": Features(lookback=16), "start": 16, "fee": 1e-3, "spread": 5e-4}


def test_the_table_adds_up_to_what_stepping_pays():
    env = TradingEnv(random_walk(120), positions=(0, 1), **SETTINGS)
    table = env.counterfactuals()
    actions = np.random.default_rng(0).integers(2, size=len(table["rewards"]))
    obs, paid = env.reset(seed=0)[0], 0.0
    for row, action in enumerate(actions):
        np.testing.assert_array_equal(obs[:-1], table["observations"][row])
        obs, reward, _, truncated, _ = env.step(action)
        paid += reward
    assert truncated
    costs = np.abs(np.diff(table["levels"][actions, 0], prepend=0)).sum() * table["costs"][0]
    assert table["rewards"][np.arange(len(actions)), actions].sum() - costs == pytest.approx(
        paid, abs=2e-4
    )


def test_a_gap_counts_for_the_decision_that_held_through_it():
    bars = bars_from(*[100] * 20, 50, 50)
    rewards = TradingEnv(bars, **SETTINGS).counterfactuals()["rewards"]
    np.testing.assert_allclose(rewards[-3:], np.log([[1.5, 1, 0.5], [1, 1, 1], [1, 1, 1]]))


def test_series_end_apart_and_share_their_times():
    series = [random_walk(40, seed) for seed in (0, 1)]
    table = TradingVectorEnv(2, series, **SETTINGS).counterfactuals()
    half = len(table["ends"]) // 2
    assert np.flatnonzero(table["ends"]).tolist() == [half - 1, 2 * half - 1]
    np.testing.assert_array_equal(table["times"][:half], table["times"][half:])


def test_rewards_that_depend_on_the_path_have_no_table():
    class Taxed(TradingEnv):
        def step(self, action):
            obs, reward, *rest = super().step(action)
            return obs, reward - 1, *rest

    bars = random_walk(120)
    assert TradingEnv(bars, reward=lambda info: info["cost"]).counterfactuals() is None
    assert Taxed(bars).counterfactuals() is None


def test_a_history_too_short_for_the_longest_horizons_is_named():
    bars = random_walk(400)
    with pytest.warns(BarsWarning, match="257 bars"):
        latest_observation(bars[-100:], Features.fit(bars, extended=True), 0)


FUTURES = {"contract": {"multiplier": 20}, "sizes": (1, 2), "initial_capital": 1e10}


@pytest.mark.parametrize("terms", [{}, FUTURES])
def test_the_exits_foretell_what_stepping_does_to_the_account(terms):
    """A change of size hides the entry price from the observation, so each trade keeps its size."""
    env = BracketTradingEnv(random_walk(400), flat_actions=True, fee=0, **terms)
    table, rng = env.counterfactuals(), np.random.default_rng(0)
    obs, exits, levels = env.reset(seed=0)[0], 0, table["levels"][table["holds"], 0]
    for row in range(len(table["rewards"])):
        changes = obs[-2] == 0 or rng.random() < 0.2
        allowed = levels * obs[-2] <= 0 if changes else levels == obs[-2]
        action = rng.choice(np.flatnonzero(allowed))
        _, missed, following = table["exits"](np.array([row]), obs[None, -2:])
        obs, *_, info = env.step(action)
        exits += (has_exited := info["exit_price"] > 0)
        assert has_exited == (missed[0, action] > 0)
        expected = [0, 0] if has_exited else following[0, table["holds"][action]]
        np.testing.assert_allclose(obs[-2:], expected, rtol=1e-3, atol=1e-9)
    assert exits > 20


def test_an_exits_gain_is_the_return_at_its_level_over_that_of_holding():
    bars = bars_from(100, (100, 101, 90, 92), (93, 93), 93)
    menu = {
        "sizes": (1,),
        "stop_losses": (0.05, None),
        "take_profits": (None,),
        "directions": (0, 1),
    }
    table = BracketTradingEnv(bars, fee=0, **menu).counterfactuals()
    gains, missed, following = table["exits"](np.array([0, 0]), np.array([[0, 0], [1, -9.0]]))
    np.testing.assert_allclose(gains[0], [0, 0, np.log(95 / 93), 0])
    np.testing.assert_array_equal(missed, [[0, 0, 0.5, 0], [0, 0, 1, 0]])
    np.testing.assert_allclose(following[0], [[0, 0], [1, 100 * np.log(0.92)]])


@pytest.mark.parametrize("gamma", [0.0, 0.7, 0.99, 1.0])
@pytest.mark.parametrize("kind", [TradingEnv, BracketTradingEnv])
def test_any_orders_have_the_same_discounted_return_shaped_or_not(kind, gamma):
    """So both rewards have the same best policy. Shaping that is settled by an episode's end and
    starts flat adds a potential of 0 at both ends."""
    totals = []
    for reward in ("log_return", "shaped"):
        env = kind(random_walk(60), reward=reward, gamma=gamma, borrow_rate=0.1, cash_rate=0.02)
        env.action_space.seed(0)
        actions = [each for _ in range(20) for each in [env.action_space.sample()] * 3]
        rewards = run_actions(env, actions, seed=0)["reward"].to_numpy()
        totals.append(rewards @ gamma ** np.arange(len(rewards)))
    assert totals[1] == pytest.approx(totals[0], abs=1e-12)
