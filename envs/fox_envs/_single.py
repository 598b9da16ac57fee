"""A simulation of one row, as a Gymnasium env."""

import operator
from typing import Any, Generic, TypeVar

import gymnasium as gym
import numpy as np

from fox_envs import _state
from fox_envs._errors import InvalidInputError, ResetNeededError
from fox_envs._simulation import Simulation

S = TypeVar("S", bound=Simulation)


class SingleEnv(gym.Env[np.ndarray, Any], Generic[S]):
    def __init__(self, simulation: S, render_mode: str | None) -> None:
        self._simulation = simulation
        self.observation_space = simulation.observation_space
        self.action_space = space = simulation.action_space
        self.render_mode = render_mode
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
        self._action[0] = self._flat(action)
        simulation.advance(self._action, self._idle)
        terminated, truncated = simulation.terminated.item(), simulation.truncated.item()
        self._running = not (terminated or truncated)
        observation = simulation.observations[0].copy()
        return observation, simulation.rewards.item(), terminated, truncated, simulation.info(0)

    def render(self) -> Any:
        return self._simulation.frame(0)

    def state_dict(self) -> dict[str, Any]:
        """The running episode and the random state, as plain Python values."""
        return _state.pack(self._simulation, [self.np_random]) | {"running": self._running}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue, bit for bit, from the `state_dict()` of an env with the same settings."""
        (self.np_random,) = _state.unpack(self._simulation, state)
        self._running = state.get("running", True)

    def _flat(self, action: Any) -> Any:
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
        raise InvalidInputError(
            f"action {action!r} is not in {self.action_space}: "
            "an action is the index of a choice, counted from 0"
        )
