"""Small vector envs whose right answers are known, each for one question about the agent."""

from typing import Any, ClassVar

import numpy as np
from gymnasium import Env, spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space


class KnownEnv(VectorEnv):
    """A subclass gives `start` and `move`. An episode that ends restarts within the same step."""

    metadata: ClassVar[dict[str, Any]] = {"autoreset_mode": AutoresetMode.SAME_STEP}
    single_observation_space: Any = spaces.Box(-1, 1, (4,))
    single_action_space: Any = spaces.Discrete(2)

    def __init__(self, num_envs: int = 8) -> None:
        self.num_envs, self.steps = num_envs, 0
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.state = self.start()
        return self.state, {}

    def step(self, actions: np.ndarray) -> Any:
        following, rewards, ended = self.move(actions)
        self.steps += self.num_envs
        self.state = following.copy()
        self.state[ended] = self.start()[ended]
        return self.state, rewards, ended, np.zeros_like(ended), {"final_obs": following}

    def start(self) -> np.ndarray:
        shape = self.observation_space.shape
        return self.np_random.uniform(-1, 1, shape).astype(np.float32)

    def move(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        raise NotImplementedError

    def chance(self, probability: float) -> np.ndarray:
        return self.np_random.random(self.num_envs) < probability

    @classmethod
    def states(cls) -> np.ndarray:
        """Where a policy is judged."""
        shape = (2_000, *cls.single_observation_space.shape)
        return np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)


class Single(Env):
    """One env of a `KnownEnv`'s class, for Stable-Baselines3."""

    def __init__(self, kind: type[KnownEnv]) -> None:
        self._envs = envs = kind(1)
        self.observation_space = envs.single_observation_space
        self.action_space = envs.single_action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self._envs.reset(seed=seed)[0][0], {}

    def step(self, action: Any) -> Any:
        _, rewards, ended, _, info = self._envs.step(np.array([action]))
        return info["final_obs"][0], float(rewards[0]), bool(ended[0]), False, {}


class RareLoss(KnownEnv):
    """Action 0 pays nothing. Action 1 pays 1, but on a share `risk` of steps it loses 50."""

    def __init__(self, risk: float, ending: float) -> None:
        super().__init__()
        self.risk, self.ending = risk, ending
        self.advantage = 1 - 51 * risk
        self.gambles: list[float] = []

    def start(self) -> np.ndarray:
        return np.zeros(self.observation_space.shape, np.float32)

    def move(self, actions: np.ndarray) -> Any:
        rewards = actions * np.where(self.chance(self.risk), -50.0, 1.0)
        self.gambles += rewards[actions == 1].tolist()
        return self.start(), rewards, self.chance(self.ending)


class Signs(KnownEnv):
    """Pays 1 for the first entry's sign, and ends on a tenth of steps. One reward is a glitch."""

    def __init__(self, glitch: float, at: int) -> None:
        super().__init__()
        self.glitch, self.at = glitch, at

    def move(self, actions: np.ndarray) -> Any:
        rewards = (actions == (self.state[:, 0] > 0)).astype(float)
        if self.steps <= self.at < self.steps + self.num_envs:
            rewards[0] = self.glitch
        return self.start(), rewards, self.chance(0.1)

    @classmethod
    def score(cls, agent: Any) -> float:
        states = cls.states()
        return float(np.mean(agent.predict(states) == (states[:, 0] > 0)))

    @classmethod
    def value_error(cls, agent: Any) -> float:
        """The mean relative error of the right action's Q."""
        states, truth = cls.states(), 1 / (1 - 0.9 * agent.settings.gamma)
        values = agent.q_values(states)[np.arange(len(states)), (states[:, 0] > 0).astype(int)]
        return float(np.abs(values / truth - 1).mean())


class Needles(KnownEnv):
    """One step. Of 500 states and 8 actions, 20 pairs pay 1, and all the others nothing."""

    single_observation_space = spaces.Discrete(500)
    single_action_space = spaces.Discrete(8)
    STATES = np.arange(0, 500, 25)

    def start(self) -> np.ndarray:
        return self.np_random.integers(500, size=self.num_envs)

    def move(self, actions: np.ndarray) -> Any:
        found = np.isin(self.state, self.STATES) & (actions == self.state % 8)
        return self.state, found.astype(float), self.chance(1.0)

    @classmethod
    def score(cls, policy: Any) -> float:
        """The share of those 20 states with the right action."""
        return float(np.mean(policy(cls.STATES) == cls.STATES % 8))


class Haystack(KnownEnv):
    """One step. One state in twenty pays 1 for the sign of a product, and the rest pay nothing."""

    EDGE = 0.9

    def move(self, actions: np.ndarray) -> Any:
        pays = (self.state[:, 0] > self.EDGE) & (actions == self.sign(self.state))
        return self.state, pays.astype(float), self.chance(1.0)

    @staticmethod
    def sign(states: np.ndarray) -> np.ndarray:
        return states[:, 1:].prod(1) > 0

    @classmethod
    def score(cls, policy: Any) -> float:
        """The share of the paying states with the right action."""
        states = cls.states()
        states[:, 0] = cls.EDGE + (1 - cls.EDGE) * (states[:, 0] + 1) / 2
        return float(np.mean(policy(states) == cls.sign(states)))


class Distractor(KnownEnv):
    """One step. Half of the states pay 1 for their checkerboard colour, and the rest pay noise."""

    NOISE = 5.0

    def move(self, actions: np.ndarray) -> Any:
        noise = self.np_random.normal(0, self.NOISE, self.num_envs)
        rewards = np.where(self.state[:, 0] > 0, noise, actions == self.colour(self.state))
        return self.state, rewards, self.chance(1.0)

    @staticmethod
    def colour(states: np.ndarray) -> np.ndarray:
        return np.floor(2 * states[:, 1:3]).sum(1) % 2

    @classmethod
    def score(cls, policy: Any) -> float:
        """The share of the quiet states with the right action."""
        quiet = (states := cls.states())[states[:, 0] <= 0]
        return float(np.mean(policy(quiet) == cls.colour(quiet)))
