import gymnasium as gym
import numpy as np
import pytest
from scipy import stats

from fox_agent import C51
from fox_agent.agent.rollout.predictions import PredictedReturns
from fox_agent.evaluation.calibration import calibrate_returns


class Pays(gym.Env):
    """Pays 1 at each of `length` steps."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, length, truncates=False):
        self.length, self.truncates = length, truncates

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        over = self.time == self.length
        return (
            np.zeros(1, np.float32),
            1.0,
            over and not self.truncates,
            over and self.truncates,
            {},
        )


def test_each_step_has_its_discounted_return_and_the_greedy_actions_distribution():
    agent = C51(lambda: Pays(3), gamma=0.5, seed=0)
    found, obs = agent.predicted_returns(episodes=20), np.zeros(1, np.float32)
    for episode in range(20):
        assert found.realised[found.episode == episode].tolist() == [1.75, 1.5, 1]
    atoms, probabilities = agent.return_distribution(obs)
    np.testing.assert_allclose(found.atoms[0], atoms)
    np.testing.assert_allclose(found.probabilities[0], probabilities[agent.predict(obs)], atol=1e-6)


def test_steps_near_a_time_limit_are_not_scored_and_the_tail_is_the_agents():
    found = C51(lambda: Pays(4, True), gamma=0.5, seed=0).predicted_returns(episodes=1)
    assert len(found.realised) == 3  # The last step's tail would weigh a half.
    assert np.isclose((found.realised[0] - 1.875) * 16, found.atoms[0]).any()
    undiscounted = C51(lambda: Pays(4, True), gamma=1.0, seed=0).predicted_returns(episodes=1)
    assert calibrate_returns([undiscounted]) is None


@pytest.mark.parametrize("deviation", [0.5, 1, 2])
def test_coverage_is_that_of_the_true_distribution(deviation):
    atoms, rows = np.linspace(-5, 5, 101), 5_000
    masses = stats.norm.pdf(atoms) / stats.norm.pdf(atoms).sum()
    realised = np.random.default_rng(0).normal(0, deviation, rows)
    part = PredictedReturns(
        np.arange(rows) // 10, *np.tile([[atoms], [masses]], (1, rows, 1)), realised
    )
    for row in calibrate_returns([part])["coverage"]:
        truth = 2 * stats.norm.cdf(stats.norm.ppf(0.5 + row["level"] / 2) / deviation) - 1
        assert row["covered"] == pytest.approx(truth, abs=0.02)
        assert row["low"] <= row["covered"] <= row["high"]
