"""FoxRegime-v0: a synthetic market whose best possible profit is known exactly."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from fox_envs._arguments import (
    MAX_ENVS,
    MAX_REGIME_BARS,
    OBSERVATION_LIMIT,
    discount,
    integer,
    number,
)
from fox_envs._compile import compiled
from fox_envs._envs.base import BatchedEnv, Shapeable, SingleEnv
from fox_envs._envs.simulation import Simulation
from fox_envs._errors import EnvTypeError, EnvValueError
from fox_envs._ledger.terms import DEFAULT_GAMMA, SHAPED_BAR_SHARE

Policy = Callable[[np.ndarray], Any]

SIGNALS = np.arange(-5, 6) / 5
POSITIONS = np.array([-1.0, 0.0, 1.0])
FLAT = 1
PERSISTENCE = 0.9
DRIFT = 2e-4  # a bar's mean return at a signal of 1
NOISE = 2e-4
JUMP_PROBABILITY = 0.005
JUMP_SIZE = 10 * NOISE
TRADE_RETURN_UNIT = 10 * DRIFT  # a typical trade's size, which keeps its observation near 1
SIMULATED_EPISODES = 2048
# The fields of an account. TRADE_PROFIT is the open trade's unrealised profit.
POSITION, EPISODE_PROFIT, TRADE_PROFIT = range(3)


def _signal_chain() -> tuple[np.ndarray, np.ndarray]:
    """The transition matrix and stationary distribution of an AR(1) process on `SIGNALS`.

    The grid spans two standard deviations each way.
    """
    shock = 0.5 * np.sqrt(1 - PERSISTENCE**2)
    density = np.exp(-0.5 * ((SIGNALS - PERSISTENCE * SIGNALS[:, None]) / shock) ** 2)
    transitions = density / density.sum(axis=1, keepdims=True)
    return transitions, np.linalg.matrix_power(transitions, 1024)[0]


TRANSITIONS, STATIONARY = _signal_chain()
_THRESHOLDS = np.cumsum([*TRANSITIONS, STATIONARY], axis=1)[:, :-1]


@compiled
def _sample_chain(thresholds: np.ndarray, uniforms: np.ndarray, levels: np.ndarray) -> None:
    level = len(thresholds) - 1  # the last row is the stationary distribution
    for t in range(len(levels)):
        level = (thresholds[level] < uniforms[t]).sum()
        levels[t] = level


@compiled
def _advance(
    actions: np.ndarray,
    idle: np.ndarray,
    cost: float,
    bar_share: float,
    gamma: float,
    levels: np.ndarray,
    shocks: np.ndarray,
    clock: np.ndarray,
    accounts: np.ndarray,
    observations: np.ndarray,
    rewards: np.ndarray,
    truncated: np.ndarray,
) -> None:
    for row in range(len(actions)):
        if idle[row]:
            continue
        t, held, target = clock[row], accounts[row, POSITION], POSITIONS[actions[row]]
        move = DRIFT * SIGNALS[levels[row, t]] + shocks[row, t]
        profit = target * move - cost * abs(target - held)
        truncated[row] = t + 1 == shocks.shape[1]

        realised = 0.0 if target == held else accounts[row, TRADE_PROFIT] - cost * abs(held)
        unrealised = accounts[row, TRADE_PROFIT] + profit - realised if target != 0 else 0.0
        if truncated[row]:
            realised, unrealised = realised + unrealised, 0.0
        rewards[row] = bar_share * profit + (1 - bar_share) * (realised + (1 - gamma) * unrealised)

        clock[row] = t + 1
        accounts[row, POSITION] = target
        accounts[row, EPISODE_PROFIT] += profit
        accounts[row, TRADE_PROFIT] = unrealised
        observations[row, 0] = SIGNALS[levels[row, t + 1]]
        observations[row, 1] = target
        if observations.shape[1] == 3:
            scaled = unrealised / TRADE_RETURN_UNIT
            observations[row, 2] = min(max(scaled, -OBSERVATION_LIMIT), OBSERVATION_LIMIT)


class RegimeSimulation(Simulation):
    """A Markov signal that sets each bar's drift, with one account per row."""

    state_arrays = ("levels", "shocks", "clock", "accounts")
    replays_bars = False

    def __init__(
        self,
        rows: int,
        *,
        cost: float = 1e-4,
        episode_length: int = 250,
        reward: str = "profit",
        gamma: float = DEFAULT_GAMMA,
    ) -> None:
        if reward not in ("profit", "shaped"):
            raise EnvValueError(f"reward must be 'profit' or 'shaped', got {reward!r}")
        self.cost = number("cost", cost, 0, 1)
        self.length = integer("episode_length", episode_length, 1)
        if rows * self.length > MAX_REGIME_BARS:
            raise EnvValueError(
                f"num_envs times episode_length must be at most {MAX_REGIME_BARS:,}, "
                f"got {rows:,} times {self.length:,}"
            )
        self.reward, self.gamma = reward, discount(gamma)
        # The shaped reward depends on the open trade's return, so the agent has to see it.
        high = np.array([1, 1, OBSERVATION_LIMIT][: 3 if reward == "shaped" else 2], np.float32)
        super().__init__(rows, spaces.Box(-high, high), spaces.Discrete(len(POSITIONS)))
        self.levels = np.zeros((rows, self.length + 1), np.int64)
        self.shocks = np.zeros((rows, self.length))
        self.clock = np.zeros(rows, np.int64)
        self.accounts = np.zeros((rows, 3))

    def begin(self, row: int, rng: np.random.Generator, options: dict[str, Any]) -> None:
        _sample_chain(_THRESHOLDS, rng.random(self.length + 1), self.levels[row])
        noise, jumps = rng.standard_normal((2, self.length))
        self.shocks[row] = NOISE * noise + JUMP_SIZE * jumps * (
            rng.random(self.length) < JUMP_PROBABILITY
        )
        self.clock[row] = self.accounts[row] = self.observations[row] = self.rewards[row] = 0
        self.truncated[row] = False
        self.observations[row, 0] = SIGNALS[self.levels[row, 0]]

    def advance(self, actions: np.ndarray, idle: np.ndarray) -> None:
        bar_share = SHAPED_BAR_SHARE if self.reward == "shaped" else 1.0
        state = self.levels, self.shocks, self.clock, self.accounts
        outputs = self.observations, self.rewards, self.truncated
        _advance(actions, idle, self.cost, bar_share, self.gamma, *state, *outputs)

    def info(self, row: int) -> dict[str, Any]:
        position, profit, _ = self.accounts[row].tolist()
        return {"position": position, "profit": profit}

    def infos(self) -> dict[str, Any]:
        return {
            "position": self.accounts[:, POSITION].copy(),
            "profit": self.accounts[:, EPISODE_PROFIT].copy(),
        }

    def identity(self) -> str:
        return f"{self.rows} x regime, {self.length} bars, cost {self.cost}, reward {self.reward}"

    def mean_profits(self) -> np.ndarray:
        """One bar's expected profit, by (signal level, position held, action)."""
        traded = np.abs(POSITIONS - POSITIONS[:, None])
        return DRIFT * SIGNALS[:, None, None] * POSITIONS - self.cost * traded


class _Solvable:
    """Expected profits by dynamic programming, for the single env and the vector env."""

    _simulation: RegimeSimulation

    def optimal_profit(self) -> float:
        """The highest expected profit of an episode that any policy can earn. Exact."""
        return self._backward_induction(lambda values: values.max(axis=2))

    def expected_profit(self, policy: Policy) -> float:
        """The expected profit of an episode under a deterministic `policy`.

        `policy` maps a batch of observations to a batch of actions. The result is exact, except
        under the shaped reward, whose observation is continuous: there it is the mean over 2,048
        fixed episodes, counting each bar at its expected profit.
        """
        if self._simulation.reward == "shaped":
            return self._simulate(policy)
        grid = np.stack(np.meshgrid(SIGNALS, POSITIONS, indexing="ij"), axis=-1)
        actions = _checked_actions(policy, grid.reshape(-1, 2).astype(np.float32))
        chosen = actions.reshape(len(SIGNALS), len(POSITIONS), 1)
        return self._backward_induction(
            lambda values: np.take_along_axis(values, chosen, axis=2)[..., 0]
        )

    def _backward_induction(self, choose: Callable[[np.ndarray], np.ndarray]) -> float:
        profits = self._simulation.mean_profits()
        values = np.zeros(profits.shape[:2])
        for _ in range(self._simulation.length):
            values = choose(profits + (TRANSITIONS @ values)[:, None, :])
        return float(STATIONARY @ values[:, FLAT])

    def _simulate(self, policy: Policy) -> float:
        own, rng = self._simulation, np.random.default_rng(0)
        runs = RegimeSimulation(
            SIMULATED_EPISODES, cost=own.cost, episode_length=own.length, reward="shaped"
        )
        for row in range(runs.rows):
            runs.begin(row, rng, {})
        profits, held, total = runs.mean_profits(), np.full(runs.rows, FLAT), 0.0
        for t in range(runs.length):
            actions = _checked_actions(policy, runs.observations.copy())
            total += profits[runs.levels[:, t], held, actions].mean()
            runs.advance(actions, np.zeros(runs.rows, bool))
            held = actions
        return float(total)


def _checked_actions(policy: Policy, observations: np.ndarray) -> np.ndarray:
    actions = np.asarray(policy(observations))
    if actions.shape != (len(observations),) or not np.isin(actions, (0, 1, 2)).all():
        raise EnvValueError(
            f"the policy must return one action (0, 1 or 2) for each of the {len(observations)} "
            f"observations, got {actions!r}"
        )
    return actions.astype(np.int64)


def _refuse_rendering(render_mode: str | None) -> None:
    if render_mode is not None:
        # SB3's make_vec_env passes "rgb_array", and retries without it only on a TypeError.
        raise EnvTypeError(f"FoxRegime-v0 does not render, got render_mode={render_mode!r}")


class RegimeEnv(SingleEnv[RegimeSimulation], _Solvable, Shapeable):
    """Observes (signal, position); actions 0, 1 and 2 are short, flat and long.

    Settings: `cost` per unit traded, `episode_length`, `reward` ("profit" or "shaped"), and the
    `gamma` that the shaped reward assumes.
    """

    def __init__(self, *, render_mode: str | None = None, **settings: Any) -> None:
        _refuse_rendering(render_mode)
        super().__init__(RegimeSimulation(1, **settings), None)


class RegimeVectorEnv(BatchedEnv[RegimeSimulation], _Solvable, Shapeable):
    """`num_envs` copies of `RegimeEnv`."""

    def __init__(
        self,
        num_envs: int = 1,
        *,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        render_mode: str | None = None,
        **settings: Any,
    ) -> None:
        _refuse_rendering(render_mode)
        super().__init__(
            RegimeSimulation(integer("num_envs", num_envs, 1, MAX_ENVS), **settings),
            None,
            autoreset_mode,
        )
