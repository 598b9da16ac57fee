"""An agent with `action_mask=True` neither takes an illegal action nor counts on one."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from fox_agent import C51, C51Settings, Exploration
from fox_agent.agent.rollout.env_source import EnvSource
from fox_agent.errors import InvalidInputError
from tests.agent.tiny import small_agent, trained


class Doors(gym.Env):
    """Action 2 pays 10, but only in room 0. Room 1 shows the same and leads out, for 0 or 1."""

    observation_space = spaces.Box(0, 2, (1,))
    action_space = spaces.Discrete(3)

    def __init__(self, truncate=False):
        self.truncate = truncate

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.room = 2 * int(self.np_random.integers(2))
        return self.show()

    def step(self, action):
        assert self.show()[1]["action_mask"][action], "an illegal action"
        over, reward = self.room < 2, [0.0, 1.0, 10.0][action] * (self.room < 2)
        self.room = 3 if over else 1
        obs, info = self.show()
        return obs, reward, over and not self.truncate, over and self.truncate, info

    def show(self):
        mask = [[0, 1, 1], [1, 1, 0], [1, 0, 0], [int(self.truncate), 0, 0]][self.room]
        return np.array([self.room // 2], np.float32), {"action_mask": np.array(mask, np.int8)}


class Pair(gym.Env):
    observation_space = spaces.Discrete(1)
    action_space = spaces.MultiDiscrete([2, 3], start=[5, 0])

    def reset(self, *, seed=None, options=None):
        return 0, {"action_mask": (np.array([0, 1]), np.array([1, 0, 1]))}

    def step(self, action):
        assert action[0] == 6
        assert action[1] != 1
        return 0, float(action[1]), True, False, {}


@pytest.mark.parametrize("fused", [True, False])
def test_targets_count_only_on_legal_actions(fused):
    agent = trained(Doors, epochs=12, action_mask=True, fused=fused, learning_rate=1e-2, n_steps=1)
    assert agent.update_path == ("fused" if fused else "plain")
    assert agent.q_values([0])[2] == pytest.approx(10, abs=1)
    assert agent.q_values([1])[0] == pytest.approx(1, abs=0.7)
    assert agent.predict([[0], [0]], action_mask=[[0, 1, 1], [1, 1, 0]]).tolist() == [2, 1]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_each_observation_has_its_own_mask_in_any_autoreset_mode(mode):
    env = SyncVectorEnv([lambda: Doors(truncate=True)] * 3, autoreset_mode=mode)
    runner = EnvSource(C51Settings(action_mask=True), env).open(3)
    runner.reset(0)
    for _ in range(12):
        step = runner.step(runner.obs["action_mask"].argmax(-1))
        assert (step.next_obs["action_mask"][step.truncated, 0] == [1, 0, 0]).all()
        rooms = [each.show()[1]["action_mask"] for each in env.envs]
        np.testing.assert_array_equal(runner.obs["action_mask"][:, 0], rooms)


def test_branches_have_a_mask_each_also_when_exported(tmp_path):
    agent = trained(Pair, epochs=6, action_mask=True, eval_epsilon=0.5, learning_rate=1e-2)
    assert agent.predict(0, action_mask=Pair().reset()[1]["action_mask"]).tolist() == [6, 2]
    obs, masks = np.zeros(3, np.int64), np.array([[0, 1, 1, 0, 1], [1, 0, 1, 0, 0], [0] * 5], bool)
    expected = [[6, 2], [5, 0], [-(2**63)] * 2]
    assert agent.export().module()(torch.tensor(obs), torch.tensor(masks)).tolist() == expected
    agent.to_onnx(tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert session.run(None, {"obs": obs, "action_mask": masks})[0].tolist() == expected
    agent.save(tmp_path / "agent.ckpt")
    loaded = C51.load_from_checkpoint(tmp_path / "agent.ckpt")
    assert loaded.predict(obs[:2], action_mask=masks[:2]).tolist() == expected[:2]


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (None, "needs to know which are legal"),
        ([0, 0, 0], "allows no action"),
        ([0, 1], "3 in all"),
        ([0, 1, 2], "1 or True"),
        ([[0, 1, 1]] * 2, "1 observations and 2 masks"),
    ],
)
def test_predict_refuses_a_mask_that_cannot_be_obeyed(mask, message):
    with pytest.raises(InvalidInputError, match=message):
        small_agent(Doors, action_mask=True).predict([0], action_mask=mask)


def test_an_env_without_masks_and_an_exploration_that_ignores_them_are_refused():
    class Stubborn(Exploration):
        def act(self, decision):
            return np.ones((4, 1), int)

    with pytest.raises(InvalidInputError, match=r"needs info\['action_mask'\]"):
        trained(action_mask=True)
    with pytest.raises(InvalidInputError, match=r"Stubborn\.act chose an illegal action"):
        trained(Doors, action_mask=True, exploration=Stubborn())
