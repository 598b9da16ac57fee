"""The Gymnasium `Env` and `VectorEnv` interfaces over a `Simulation`."""

import operator
from collections.abc import Sequence
from numbers import Integral
from typing import Any, Generic, TypeVar

import gymnasium as gym
import numpy as np
from gymnasium.utils.seeding import np_random
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from fox_envs._arguments import discount
from fox_envs._envs.simulation import Simulation, pack, unpack
from fox_envs._errors import EnvValueError, ResetNeededError

S = TypeVar("S", bound=Simulation)


class Shapeable:
    """For an env that offers the shaped reward."""

    _simulation: Any

    def set_shaping_gamma(self, gamma: float) -> float:
        """Set the discount that the shaped reward assumes, and return the previous one."""
        previous, self._simulation.gamma = self._simulation.gamma, discount(gamma)
        return previous


class SingleEnv(gym.Env[np.ndarray, Any], Generic[S]):
    """A Gymnasium env over a simulation with one row."""

    def __init__(self, simulation: S, render_mode: str | None) -> None:
        self._simulation = simulation
        self.observation_space = simulation.observation_space
        self.action_space = space = simulation.action_space
        self.render_mode, self.replays_bars = render_mode, simulation.replays_bars
        self._branches = space.nvec.tolist() if isinstance(space, gym.spaces.MultiDiscrete) else []
        self._count = int(space.n) if isinstance(space, gym.spaces.Discrete) else 0
        self._action = np.zeros((1, len(self._branches)) if simulation.branched else 1, np.int64)
        self._idle = np.zeros(1, bool)
        self._running = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        simulation = self._simulation
        simulation.begin(0, self.np_random, options or {})
        self._running = True
        return simulation.observations[0].copy(), simulation.info(0)

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if not self._running:
            raise ResetNeededError("no episode is running: call reset() before step()")
        simulation = self._simulation
        self._action[0] = self._encode(action)
        simulation.advance(self._action, self._idle)
        terminated, truncated = simulation.terminated.item(), simulation.truncated.item()
        self._running = not (terminated or truncated)
        observation = simulation.observations[0].copy()
        return observation, simulation.rewards.item(), terminated, truncated, simulation.info(0)

    def render(self) -> Any:
        return self._simulation.frame(0)

    def state_dict(self) -> dict[str, Any]:
        """The running episode and the random state, as plain Python values."""
        return pack(self._simulation, [self.np_random]) | {"running": self._running}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue, bit for bit, from the `state_dict()` of an env with the same settings."""
        (self.np_random,) = unpack(self._simulation, state)
        self._running = state.get("running", True)

    def _encode(self, action: Any) -> Any:
        """Validate an action, and return it in the form that `Simulation.advance` takes."""
        try:
            if self._branches and self._simulation.branched:
                chosen = np.ravel_multi_index((action,), self._branches[:1])  # checks their range
                return np.reshape(chosen, len(self._branches))
            if self._branches:
                # np.ravel_multi_index would take as long as the rest of the step.
                index = 0
                entries = action.tolist() if isinstance(action, np.ndarray) else action
                for entry, count in zip(entries, self._branches, strict=True):
                    index = index * count + range(count).index(operator.index(entry))
                return index
            index = operator.index(action.item() if isinstance(action, np.ndarray) else action)
            if 0 <= index < self._count:
                return index
        except (TypeError, ValueError):
            pass
        raise EnvValueError(
            f"action {action!r} is not in {self.action_space}: "
            "an action is the index of a choice, counted from 0"
        )


class BatchedEnv(VectorEnv[np.ndarray, np.ndarray, np.ndarray], Generic[S]):
    """Equivalent to `SyncVectorEnv` over single envs, with one compiled call per step."""

    def __init__(
        self, simulation: S, render_mode: str | None, autoreset_mode: AutoresetMode | str
    ) -> None:
        self._simulation = simulation
        self.num_envs = simulation.rows
        self.render_mode, self.replays_bars = render_mode, simulation.replays_bars
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        self.metadata = self.metadata | {"autoreset_mode": self.autoreset_mode}
        self.single_observation_space = simulation.observation_space
        self.single_action_space = simulation.action_space
        self.observation_space = batch_space(simulation.observation_space, self.num_envs)
        self.action_space = batch_space(simulation.action_space, self.num_envs)
        self._generators = [np.random.default_rng() for _ in range(self.num_envs)]
        self._all_envs = np.ones(self.num_envs, bool)
        self._started = False

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[np.ndarray, dict[str, Any]]:
        options = dict(options or {})
        mask = np.asarray(options.pop("reset_mask", self._all_envs))
        if mask.shape != (self.num_envs,) or mask.dtype != bool:
            raise EnvValueError(f"reset_mask must be {self.num_envs} booleans, got {mask!r}")
        if not (self._started or mask.all()):
            raise ResetNeededError("the first reset() must reset every env")
        seeds = self._seeds(seed)
        for row in np.flatnonzero(mask).tolist():
            if seeds[row] is not None:
                self._generators[row] = np_random(seeds[row])[0]
            self._simulation.begin(row, self._generators[row], options)
        self._started = True
        return self._simulation.observations.copy(), self._infos(mask)

    def step(
        self, actions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        simulation = self._simulation
        ended = simulation.terminated | simulation.truncated
        if not self._started or (self.autoreset_mode is AutoresetMode.DISABLED and ended.any()):
            raise ResetNeededError("an env has no running episode: call reset() before step()")
        simulation.advance(self._encode(actions), ended)
        self._reset_rows(ended)
        outcome = (
            simulation.rewards.copy(),
            simulation.terminated.copy(),
            simulation.truncated.copy(),
        )
        final = self._same_step_reset() if self.autoreset_mode is AutoresetMode.SAME_STEP else {}
        return simulation.observations.copy(), *outcome, self._infos(self._all_envs) | final

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        return tuple(self._simulation.frame(row) for row in range(self.num_envs))

    def state_dict(self) -> dict[str, Any]:
        """The running episodes and the random states, as plain Python values."""
        return pack(self._simulation, self._generators) | {"running": self._started}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue, bit for bit, from the `state_dict()` of an env with the same settings."""
        self._generators = unpack(self._simulation, state)
        self._started = state.get("running", True)

    def _seeds(self, seed: Any) -> list[int | None]:
        if seed is None:
            return [None] * self.num_envs
        if isinstance(seed, Integral):
            super().reset(seed=int(seed))
            return [int(seed) + row for row in range(self.num_envs)]
        if len(seed) != self.num_envs:
            raise EnvValueError(f"give one seed or {self.num_envs} of them, got {len(seed)}")
        return [None if each is None else int(each) for each in seed]

    def _encode(self, actions: Any) -> np.ndarray:
        actions, space = np.asarray(actions), self._simulation.action_space
        if actions.shape == self.action_space.shape and actions.dtype.kind in "iu":
            try:
                if isinstance(space, gym.spaces.MultiDiscrete) and self._simulation.branched:
                    return np.ravel_multi_index((actions,), (int(space.nvec[0]),))
                if isinstance(space, gym.spaces.MultiDiscrete):
                    return np.ravel_multi_index(tuple(actions.T), space.nvec.tolist())
                return np.ravel_multi_index((actions,), (int(space.n),))
            except ValueError:
                pass
        raise EnvValueError(f"give {self.num_envs} actions, each in {space}; got {actions!r}")

    def _reset_rows(self, mask: np.ndarray) -> None:
        for row in mask.nonzero()[0].tolist():
            self._simulation.begin(row, self._generators[row], {})

    def _same_step_reset(self) -> dict[str, Any]:
        """Reset the episodes that just ended, and return their final observations and infos."""
        ended = self._simulation.terminated | self._simulation.truncated
        if not ended.any():
            return {}
        last = np.full(self.num_envs, None, object)
        for row in ended.nonzero()[0]:
            last[row] = self._simulation.observations[row].copy()
        infos = self._infos(ended)
        self._reset_rows(ended)
        return {"final_obs": last, "_final_obs": ended, "final_info": infos, "_final_info": ended}

    def _infos(self, mask: np.ndarray) -> dict[str, Any]:
        infos, mask = self._simulation.infos(), mask.copy()
        return infos | {"_" + key: mask for key in infos}
