"""An env that offers counterfactuals and has nothing to do with prices."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Shop(gym.Env):
    """Stay shut, or open and earn what the weather brings. Opening or closing costs `cost`.

    The first entry of an observation tells the takings, and the second tells nothing.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (3,))
    action_space = spaces.Discrete(2)

    def __init__(self, days=600, signal=1.0, cost=0.2, scale=1.0, change=None):
        rng = np.random.default_rng(0)
        self.weather = rng.standard_normal((days + 1, 2)).astype(np.float32)
        self.takings = scale * (signal * self.weather[:-1, 0] + rng.standard_normal(days))
        self.cost, self.change = scale * cost, change or (lambda table: table)

    def counterfactuals(self):
        table = {
            "observations": self.weather[:-1],
            "rewards": np.outer(self.takings, [0, 1]),
            "levels": [[0], [1]],
            "costs": [self.cost],
        }
        return self.change(table)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day, self.open = 0, 0
        return self._show(), {}

    def step(self, action):
        reward = action * self.takings[self.day] - self.cost * abs(action - self.open)
        self.day, self.open = self.day + 1, action
        return self._show(), float(reward), False, self.day == len(self.takings), {}

    def _show(self):
        return np.append(self.weather[self.day], self.open).astype(np.float32)
