"""The `Simulation` interface, its saved state, and the argument checks that the envs share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces

from fox_envs._arguments import number
from fox_envs._errors import EnvTypeError, EnvValueError
from fox_envs._features import Features
from fox_envs._ledger import holding

VERSION = 3


class Simulation(ABC):
    """A batch of independent episodes, one per row of each array. A single env has one row.

    All randomness is drawn in `begin`, from the row's own generator. That makes a row's episodes
    independent of how many rows run beside it.
    """

    # The array attributes to save, besides observations, rewards and the two done flags.
    state_arrays: ClassVar[tuple[str, ...]]
    # Whether `advance` takes one action per branch in place of a flat index.
    branched: ClassVar[bool] = False
    # Whether episodes come from a fixed history, so that a test needs later bars.
    replays_bars = True

    def __init__(
        self,
        rows: int,
        observation_space: spaces.Box,
        action_space: spaces.Discrete | spaces.MultiDiscrete,
    ) -> None:
        self.rows = rows
        self.observation_space = observation_space
        self.action_space = action_space
        self.observations = np.zeros((rows, *observation_space.shape), np.float32)
        self.rewards = np.zeros(rows)
        self.terminated = np.zeros(rows, bool)
        self.truncated = np.zeros(rows, bool)

    @abstractmethod
    def begin(self, row: int, rng: np.random.Generator, options: dict[str, Any]) -> None:
        """Start an episode in `row` and write its first observation."""

    @abstractmethod
    def advance(self, actions: np.ndarray, idle: np.ndarray) -> None:
        """Step the rows that are not idle. Actions are valid indices, flat unless branched."""

    @abstractmethod
    def info(self, row: int) -> dict[str, Any]:
        """One row's info, as Python values."""

    @abstractmethod
    def infos(self) -> dict[str, Any]:
        """All rows' infos, as new arrays."""

    @abstractmethod
    def identity(self) -> str:
        """A fingerprint of the data and settings. A saved state loads only where it matches."""

    def frame(self, row: int) -> np.ndarray | None:
        """An RGB image of the row's episode, or None if rendering is off."""
        return None

    def state(self) -> dict[str, Any]:
        """The mutable arrays, as lists."""
        return {name: array.tolist() for name, array in self._arrays().items()}

    def restore(self, state: dict[str, Any]) -> None:
        """Load what `state` returned. If any array does not fit, nothing changes."""
        arrays = self._arrays()
        loaded = {
            name: np.array(state[name], array.dtype).reshape(array.shape)
            for name, array in arrays.items()
        }
        for name, array in arrays.items():
            array[...] = loaded[name]

    def _arrays(self) -> dict[str, np.ndarray]:
        names = ("observations", "rewards", "terminated", "truncated", *self.state_arrays)
        return {name: getattr(self, name) for name in names}


def pack(simulation: Simulation, generators: Sequence[np.random.Generator]) -> dict[str, Any]:
    """An env's `state_dict`: the simulation's state and each row's random generator."""
    return {
        "version": VERSION,
        "identity": simulation.identity(),
        "generators": [generator.bit_generator.state for generator in generators],
        "simulation": simulation.state(),
    }


def unpack(simulation: Simulation, state: dict[str, Any]) -> list[np.random.Generator]:
    """Restore `simulation` and return the rows' generators, or raise and change nothing."""
    try:
        if state["version"] > VERSION:
            raise EnvValueError(
                f"this env state has format version {state['version']}, and only {VERSION} is "
                "known here: upgrade fox-agent"
            )
        if state["identity"] != simulation.identity():
            raise EnvValueError(
                f"this state was saved by another env ({state['identity']}) than this one "
                f"({simulation.identity()}): use the same bars, settings and num_envs"
            )
        generators = [np.random.default_rng(0) for _ in range(simulation.rows)]
        for generator, saved in zip(generators, state["generators"], strict=True):
            generator.bit_generator.state = saved
        simulation.restore(state["simulation"])
    except (KeyError, TypeError) as error:
        raise EnvValueError(
            f"this is not what an env's state_dict() returns ({error!r})"
        ) from error
    return generators


def check_cursors(state: dict[str, Any], shape: tuple[int, ...], bars: int) -> None:
    """Reject saved cursors that are out of range, since the kernels do not check bounds."""
    cursors = np.array(state["cursors"], np.int64).reshape(shape)
    running = ~np.logical_or(state["terminated"], state["truncated"])
    now, last = cursors[:, holding.ROW], cursors[:, holding.LAST_ROW]
    if ((now < 0) | (last >= bars) | (now + running > last.clip(1))).any():
        raise EnvValueError("this env state is damaged: it points outside the bars")


def pad_holdings(holdings: Any) -> np.ndarray:
    """Zero-pad the holdings of a version 1 or 2 state, which have fewer fields."""
    holdings = np.array(holdings, float, ndmin=1)
    if holdings.shape[-1] not in (holding.CARRY, holding.PENDING):
        return holdings
    missing = np.zeros((*holdings.shape[:-1], holding.FIELDS - holdings.shape[-1]))
    return np.concatenate([holdings, missing], axis=-1)


def checked_features(features: Any) -> Features:
    if not isinstance(features, Features | None):
        raise EnvTypeError(
            f"features must be made by Features.fit(training_bars, columns), got {features!r}"
        )
    return features or Features()


def checked_capital(capital: Any) -> float:
    if number("initial_capital", capital) <= 0:
        raise EnvValueError(f"initial_capital must be above 0, got {capital!r}")
    return float(capital)


def checked_reward(function: Callable[[dict[str, Any]], float], info: dict[str, Any]) -> float:
    time, reward = info["time"], function(info)
    try:
        if math.isfinite(reward):
            return reward
    except TypeError:
        pass
    raise EnvValueError(
        f"the reward function must return a finite number, got {reward!r} at {time}"
    )
