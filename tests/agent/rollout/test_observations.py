"""What the agent sees of an env: a history, no text, and the spaces that it really trains on."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import FrameStackObservation

from fox_agent import C51, C51Settings
from fox_agent.agent.rollout.env_source import EnvSource
from fox_agent.errors import InvalidInputError
from tests.agent.tiny import Counting, Cue, trained


class Memory(gym.Env):
    """Shows a cue, then nothing, and pays for naming the cue."""

    action_space = spaces.Discrete(2)

    def __init__(self, space, shown):
        self.observation_space, self.shown = space, shown

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.asked = int(self.np_random.integers(2)), False
        return self.shown(self.cue), {}

    def step(self, action):
        over, self.asked = self.asked, True
        return self.shown(2), float(over and action == self.cue), over, False, {}


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_history_is_what_gymnasiums_stack_gives(mode):
    def steps(wrap, history):
        makers = [lambda n=n: wrap(Counting(n, truncate=True, reuse=False)) for n in (2, 5)]
        env = SyncVectorEnv(makers, autoreset_mode=mode)
        runner = EnvSource(C51Settings(history=history), env).open(2)
        runner.reset(0)
        made = [runner.step(np.zeros((2, 1), int)) for _ in range(12)]
        return [(step.obs["part0"], step.next_obs["part0"]) for step in made]

    stacked = steps(lambda env: FrameStackObservation(env, 3), 1)
    np.testing.assert_array_equal(steps(lambda env: env, 3), stacked)


@pytest.mark.parametrize(
    ("space", "shown"),
    [
        (spaces.Discrete(3), int),
        (spaces.Box(0, 2, (1,)), lambda cue: np.array([cue], np.float32)),
        (spaces.Box(0, 2, (5, 5), np.uint8), lambda cue: np.full((5, 5), cue, np.uint8)),
    ],
)
def test_a_history_lets_it_remember(space, shown, tmp_path):
    agent = trained(lambda: Memory(space, shown), epochs=8, history=2, learning_rate=1e-2)
    assert agent.evaluate(episodes=10).mean() == 1
    stacks = np.array([[shown(cue), shown(2)] for cue in (0, 1)])
    agent.save(tmp_path / "agent.ckpt")
    assert C51.load_from_checkpoint(tmp_path / "agent.ckpt").predict(stacks).tolist() == [0, 1]
    assert agent.export().module()(torch.tensor(stacks)).tolist() == [0, 1]
    with pytest.raises(InvalidInputError, match="last 2 observations"):
        agent.predict(shown(0))


def test_text_in_a_dict_is_left_out_with_a_notice():
    space = spaces.Dict(mission=spaces.Text(9), light=spaces.Discrete(2))
    cues = [{"mission": "go", "light": light} for light in (0, 1)]
    with pytest.warns(UserWarning, match=r"leaves out observation\['mission'\]"):
        agent = trained(lambda: Cue(space, cues), epochs=6, learning_rate=1e-2)
    assert [agent.predict(cue) for cue in cues] == [0, 1]


def test_an_ids_spaces_are_those_of_its_own_vector_env(monkeypatch):
    def vector(num_envs):
        return SyncVectorEnv([lambda: FrameStackObservation(Counting(), 4)] * num_envs)

    spec = gym.envs.registration.EnvSpec("Stacked-v0", Counting, vector_entry_point=vector)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    assert trained(spec.id).q_values(np.zeros((4, 1))).shape == (2,)
    with pytest.raises(ValueError, match="does not take length=2"):
        trained(spec.id, env_kwargs={"length": 2})
