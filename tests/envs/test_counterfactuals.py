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
    assert BracketTradingEnv(bars).counterfactuals() is None
    assert TradingEnv(bars, reward="shaped").counterfactuals() is None
    assert Taxed(bars).counterfactuals() is None


def test_a_history_too_short_for_the_longest_horizons_is_named():
    bars = random_walk(400)
    with pytest.warns(BarsWarning, match="257 bars"):
        latest_observation(bars[-100:], Features.fit(bars, extended=True), 0)
