"""Vector envs with an optimum from dynamic programming: for CVaR, many envs and many branches."""

import itertools
from typing import Any

import numpy as np
from gymnasium import spaces

from benchmarks.shared.known_tasks import KnownEnv


def cvar_of(totals: np.ndarray, level: float) -> float:
    return float(np.sort(totals)[: round(level * len(totals))].mean())


class Bets(KnownEnv):
    """Twenty bets, each of mean 0.5 and deviation 1. Action 1 takes one. The state is the time."""

    single_observation_space = spaces.Box(0, 1, (1,))
    STEPS = 20

    def start(self) -> np.ndarray:
        return np.zeros((self.num_envs, 1), np.float32)

    def move(self, actions: np.ndarray) -> Any:
        step = np.rint(self.state * self.STEPS) + 1
        rewards = actions * self.np_random.normal(0.5, 1, self.num_envs)
        return (step / self.STEPS).astype(np.float32), rewards, step[:, 0] == self.STEPS

    @classmethod
    def cvars(cls, level: float) -> tuple[float, float]:
        """The CVaR of the policy with the best mean, and the best CVaR."""
        values = np.arange(-100, 121) * 0.05
        chances = np.exp(-((values - 0.5) ** 2) / 2)
        table = np.stack([values == 0, chances / chances.sum()])[None]
        return _cvars(table, np.ones((1, 1)), values, cls.STEPS, level)


class Weather(KnownEnv):
    """Twelve steps, under a Markov chain of three kinds of weather. Each of four actions has its
    own distribution of whole rewards in each, drawn by `seed`. Bolder ones pay more on average."""

    single_observation_space = spaces.Box(0, 1, (4,))
    single_action_space = spaces.Discrete(4)
    STEPS, VALUES = 12, np.arange(-14, 9)
    MOVES = 0.1 + 0.7 * np.eye(3)

    def __init__(self, num_envs: int = 8, seed: int = 0) -> None:
        super().__init__(num_envs)
        rng, self.table = np.random.default_rng(seed), np.zeros((3, 4, len(self.VALUES)))
        self.table[:, 0, 14] = 1
        for weather, bold in itertools.product(range(3), range(1, 4)):
            gain, loss = bold + rng.integers(1, 3), bold**2 + rng.integers(0, 4)
            mean = bold**0.5 * rng.uniform(1.1, 1.5) * (1 - weather / 4)
            risk = (gain - mean) / (gain + loss)
            self.table[weather, bold, [14 + gain, 14 - loss]] = 1 - risk, risk

    def start(self) -> np.ndarray:
        return np.tile(np.float32([0, 1, 0, 0]), (self.num_envs, 1))

    def move(self, actions: np.ndarray) -> Any:
        weather, step = self.state[:, 1:].argmax(1), np.rint(self.state[:, 0] * self.STEPS) + 1
        rewards = self.VALUES[self._draw(self.table[weather, actions])]
        following = np.column_stack([step / self.STEPS, np.eye(3)[self._draw(self.MOVES[weather])]])
        return following.astype(np.float32), rewards.astype(float), step == self.STEPS

    def cvars(self, level: float) -> tuple[float, float]:
        """The CVaR of the policy with the best mean, and the best CVaR."""
        return _cvars(self.table, self.MOVES, self.VALUES, self.STEPS, level)

    def _draw(self, chances: np.ndarray) -> np.ndarray:
        return (chances.cumsum(1)[:, :-1] < self.np_random.random((self.num_envs, 1))).sum(1)


def _cvars(
    table: np.ndarray, moves: np.ndarray, values: np.ndarray, steps: int, level: float
) -> tuple[float, float]:
    """`table` is (states, actions, values) chances of evenly spaced rewards, and state 0 starts.

    The CVaR is the greatest `v + E[min(total - v, 0)] / level` (Rockafellar and Uryasev 2000).
    """
    unit = values[1] - values[0]
    shifts = np.rint(values / unit).astype(int)
    reach = steps * np.abs(shifts).max()
    excess = np.arange(-2 * reach, 2 * reach + 1)  # the total so far, less v
    after = (np.arange(len(excess)) + shifts[:, None]).clip(0, len(excess) - 1)
    by_mean, found = (table @ values).argmax(1), []
    for choose in (lambda q: q[np.arange(len(q)), by_mean], lambda q: q.max(1)):
        shortfall = np.tile(unit * np.minimum(excess, 0.0), (len(table), 1))
        for _ in range(steps):
            shortfall = choose(table @ (moves @ shortfall)[:, after])
        found.append(float((shortfall[0] / level - unit * excess)[reach:-reach].max()))
    return found[0], found[1]


class Liquidation(KnownEnv):
    """Sell 40 lots in 20 steps, up to 8 at a time and all that is left at the last.

    Impact is quadratic, and its size follows a Markov chain. Unsold lots bear price risk.
    """

    single_observation_space = spaces.Box(0, 1, (3,))  # the time, the lots left and the liquidity
    single_action_space = spaces.Discrete(9)
    STEPS, LOTS, NOISE = 20, 40, 0.05
    IMPACTS = np.array([0.05, 0.1, 0.2])
    MOVES = np.array([[0.7, 0.25, 0.05], [0.15, 0.7, 0.15], [0.05, 0.25, 0.7]])
    UNITS = np.array([STEPS, LOTS, 2])

    def start(self) -> np.ndarray:
        return np.tile(np.float32([0, 1, 0.5]), (self.num_envs, 1))

    def move(self, actions: np.ndarray) -> Any:
        step, left, liquidity = np.rint(self.state * self.UNITS).astype(int).T
        sold = np.where(step == self.STEPS - 1, left, np.minimum(actions, left))
        noise = self.NOISE * (left - sold) * self.np_random.standard_normal(self.num_envs)
        draws = self.np_random.random((self.num_envs, 1))
        later = (self.MOVES[liquidity].cumsum(1)[:, :-1] < draws).sum(1)
        following = (np.column_stack([step + 1, left - sold, later]) / self.UNITS).astype(
            np.float32
        )
        return following, noise - self.IMPACTS[liquidity] * sold**2, step == self.STEPS - 1

    @classmethod
    def score(cls, agent: Any) -> float:
        """Exact, from even slices (0) to the optimum (1)."""
        states = np.indices((cls.STEPS, cls.LOTS + 1, 3)).reshape(3, -1).T / cls.UNITS
        actions = agent.predict(states.astype(np.float32)).reshape(cls.STEPS, -1, 3)
        even = cls._cost(np.full_like(actions, cls.LOTS // cls.STEPS))
        return (even - cls._cost(actions)) / (even - cls._cost(None))

    @classmethod
    def _cost(cls, actions: np.ndarray | None) -> float:
        left = np.arange(cls.LOTS + 1)
        sold = np.minimum(np.arange(9), left[:, None])
        costs = np.outer(left**2, cls.IMPACTS)
        for step in reversed(range(cls.STEPS - 1)):
            each = sold[..., None] ** 2 * cls.IMPACTS + (costs @ cls.MOVES.T)[left[:, None] - sold]
            chosen = each.argmin(1) if actions is None else actions[step]
            costs = np.take_along_axis(each, chosen[:, None], 1)[:, 0]
        return float(costs[-1, 1])


class Climbing(KnownEnv):
    """Each branch plays the climbing game (Claus and Boutilier 1998) with a distant one.

    The best pair of actions pays 11, and either of them alone loses 30. Playing safe pays 5. Which
    pair is best depends on the state's sign. An episode ends on a fifth of steps.
    """

    single_observation_space = spaces.Box(-1, 1, (1,))
    PAYOFFS = np.array([[11, -30, 0], [-30, 7, 6], [0, 0, 5]])

    def __init__(self, branches: int, num_envs: int = 8) -> None:
        self.single_action_space = spaces.MultiDiscrete([3] * branches)
        self.partners = np.random.default_rng(0).permutation(branches).reshape(2, -1)
        super().__init__(num_envs)

    def move(self, actions: np.ndarray) -> Any:
        noise = self.np_random.standard_normal(self.num_envs)
        return self.start(), self._payoffs(self.state, actions).sum(1) + noise, self.chance(0.2)

    def score(self, agent: Any) -> float:
        """From playing safe (0) to the optimum (1)."""
        states = self.states()
        return float(self._payoffs(states, agent.predict(states)).mean() - 5) / 6

    def _payoffs(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        turned = (actions + (states > 0)) % 3
        return self.PAYOFFS[turned[:, self.partners[0]], turned[:, self.partners[1]]]
