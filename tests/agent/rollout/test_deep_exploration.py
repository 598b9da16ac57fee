import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from fox_agent.agent.rollout.cells import Cells
from tests.agent.tiny import Corridor, Cue, small_agent, trained


class Ladder(gym.Env):
    """Only the right action on each of 16 rungs pays, and a wrong one ends the episode."""

    RIGHT = np.random.default_rng(0).integers(3, size=16)
    action_space = spaces.Discrete(3)

    def __init__(self, noise=None):
        self.noise, self.codes = noise, np.random.default_rng(1).normal(size=(17, 24))
        self.observation_space = spaces.Discrete(17) if noise is None else spaces.Box(-9, 9, (24,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.rung = 0
        return self.show(), {}

    def step(self, action):
        is_right = action == self.RIGHT[self.rung]
        self.rung += int(is_right)
        return self.show(), float(self.rung == 16), self.rung == 16 or not is_right, False, {}

    def show(self):
        if self.noise is None:
            return self.rung
        return np.float32(self.codes[self.rung] + self.noise * self.np_random.normal(size=24))


@pytest.mark.parametrize("noise", [None, 0.0, 0.3], ids=["one-hot", "dense", "noisy"])
def test_it_finds_a_reward_that_one_random_episode_in_43_million_would(noise):
    settings = {
        "exploration": "deep",
        "learning_rate": 3e-3,
        "eval_episodes": 0,
        "buffer_size": 20_000,
    }
    agent = trained(lambda: Ladder(noise), 12, steps_per_epoch=1_000, rollout_length=25, **settings)
    assert agent.update_path == "fused"
    assert agent.evaluate(episodes=10).mean() >= 0.9


def test_values_are_those_of_the_envs_own_reward():
    agent = trained(Corridor, 40, exploration="deep", gamma=0.9, learning_rate=3e-3)
    np.testing.assert_allclose(agent.q_values(np.arange(3)), Corridor().q_values(0.9), atol=0.15)


def test_it_keeps_to_masks_and_to_branches_of_different_sizes():
    taxi = trained("Taxi-v4", 3, exploration="deep", action_mask=True, eval_episodes=0)
    batch = taxi.replay.peek(taxi.replay.outcomes()[0])
    assert batch.obs["action_mask"].gather(2, batch.action[:, :, None].long()).all()
    actions = spaces.MultiDiscrete(
        [2, 5, 4], start=[1, 0, -2]
    )  # `Cue` asserts that each is its own.
    agent = trained(lambda: Cue(actions=actions, pay=lambda *_: 0.0), exploration="deep")
    assert agent._policy.tried.is_complete


def test_distinct_states_get_their_own_cells_and_noise_does_not():
    random, cells = np.random.default_rng(0), Cells([40], 4_096)
    states = np.eye(40, dtype=np.float32)
    assert len({*cells(states)}) == 40
    assert cells(states[::-1].copy()).tolist() == [*range(39, -1, -1)]
    noisy = Cells([40], 4_096)
    for _ in range(1_000):
        rows = random.integers(40, size=8)
        noisy(np.float32(states[rows] + 0.05 * random.normal(size=(8, 40))))
    assert noisy.count < 0.15 * 8_000
    assert len({*noisy(states)}) == 40


def test_a_part_of_small_values_is_told_apart_beside_one_of_large_values():
    points = np.c_[np.tile(1e-3 * np.eye(20), (2, 1)), np.repeat([0, 100], 20)].astype(np.float32)
    assert len({*Cells([20, 1], 100)(points)}) == 40


def test_an_unknown_name_is_refused():
    with pytest.raises(ValueError, match="exploration must be 'epsilon' or 'deep'"):
        small_agent(exploration="wide")
