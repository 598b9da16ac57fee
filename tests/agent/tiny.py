"""Tiny envs that each diagnose one fault, and a tiny agent."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from fox_agent import C51
from tests.trainers import quiet_trainer

REGIME = "fox_envs:FoxRegime-v0"
SMALL = {
    "seed": 0,
    "num_envs": 4,
    "steps_per_epoch": 80,
    "rollout_length": 5,
    "learning_starts": 40,
    "batch_size": 16,
    "buffer_size": 2_000,
    "hidden_sizes": (32,),
    "num_atoms": 21,
    "eval_episodes": 2,
}


# For a test that resumes a `ModelCheckpoint`'s file under a Trainer that has none.
RESUMES_WITHOUT_ITS_CALLBACK = pytest.mark.filterwarnings(
    "ignore:Be aware that when using `ckpt_path`, callbacks used to create the checkpoint"
)
# Gymnasium logs a worker's exception as warnings, before it raises it.
WORKER_RAISES = pytest.mark.filterwarnings(
    "ignore:.*ERROR. (Received the following error from Worker|Traceback|Raising the last)"
)


def small_agent(env="CartPole-v1", **settings):
    return C51(env, **SMALL | settings)


def trained(env="CartPole-v1", epochs=2, callbacks=None, **settings):
    agent = small_agent(env, **settings)
    quiet_trainer(max_epochs=epochs, callbacks=callbacks).fit(agent)
    return agent


def assert_same_weights(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


class Counting(gym.Env):
    """Shows and pays its step count, in one reused array, and ends after `length` steps."""

    observation_space = spaces.Box(0, 100, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=3, truncate=False, reuse=True):
        self.length, self.truncate, self.reuse = length, truncate, reuse
        self.count = np.zeros(1, np.float32)
        self.closed = False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count[0] = 0
        return self._show(), {}

    def step(self, action):
        self.count += 1
        over = bool(self.count[0] >= self.length)
        return (
            self._show(),
            float(self.count[0]),
            over and not self.truncate,
            over and self.truncate,
            {},
        )

    def close(self):
        self.closed = True

    def _show(self):
        return self.count if self.reuse else self.count.copy()


class Corridor(gym.Env):
    """Action 0 pays 2 and moves on, action 1 pays 3 and quits. The third step always ends it."""

    observation_space = spaces.Discrete(3)
    action_space = spaces.Discrete(2)

    def __init__(self, scale=1.0):
        self.scale = scale

    def q_values(self, gamma):
        q = np.array([[2.0, 3.0]] * 3)
        for state in (1, 0):
            q[state, 0] += gamma * q[state + 1].max()
        return q * self.scale

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return self.state, {}

    def step(self, action):
        over = bool(action == 1 or self.state == 2)
        self.state += not over
        return self.state, (2.0 + action) * self.scale, over, False, {}


class Cue(gym.Env):
    """One step: shows one of two observations, and pays `pay(cue, action, random)`."""

    def __init__(self, space=None, cues=(0, 1), actions=None, pay=None):
        self.observation_space = spaces.Discrete(2) if space is None else space
        self.action_space = spaces.Discrete(2) if actions is None else actions
        self.cues = cues
        self.pay = pay or (lambda cue, action, random: float(action == cue))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        return self.cues[self.cue], {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.cues[self.cue], self.pay(self.cue, action, self.np_random), True, False, {}
