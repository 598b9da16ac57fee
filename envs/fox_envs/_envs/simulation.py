"""What a market must offer in order to be served as a single env and as a vector env."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces

from fox_envs._arguments import number
from fox_envs._errors import InvalidInputError, InvalidTypeError
from fox_envs._features import Features
from fox_envs._ledger import holding

VERSION = 3


class Simulation(ABC):
    """Independent episodes, one per row of each array. A single env is the case of one row.

    All randomness is drawn in `begin`, from the row's own generator. That makes a row's episodes
    independent of how many rows run beside it.
    """

    # The attributes, beyond the four below, that change as episodes run.
    changing: ClassVar[tuple[str, ...]]
    # Whether `advance` takes each branch's action, since the combinations are too many to number.
    branched: ClassVar[bool] = False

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
        """Equal for two simulations only if one can continue from the other's state."""

    def frame(self, row: int) -> np.ndarray | None:
        """A picture of the row's episode, if rendering is on."""
        return None

    def state(self) -> dict[str, Any]:
        """Everything that changes, as lists."""
        return {name: array.tolist() for name, array in self._arrays().items()}

    def restore(self, state: dict[str, Any]) -> None:
        """Undo `state`. Nothing changes unless all of it fits."""
        arrays = self._arrays()
        loaded = {
            name: np.array(state[name], array.dtype).reshape(array.shape)
            for name, array in arrays.items()
        }
        for name, array in arrays.items():
            array[...] = loaded[name]

    def _arrays(self) -> dict[str, np.ndarray]:
        names = ("observations", "rewards", "terminated", "truncated", *self.changing)
        return {name: getattr(self, name) for name in names}


def pack(simulation: Simulation, generators: Sequence[np.random.Generator]) -> dict[str, Any]:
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
            raise InvalidInputError(
                f"this env state has format version {state['version']}, and only {VERSION} is "
                "known here: upgrade fox-agent"
            )
        if state["identity"] != simulation.identity():
            raise InvalidInputError(
                f"this state was saved by another env ({state['identity']}) than this one "
                f"({simulation.identity()}): use the same bars, settings and num_envs"
            )
        generators = [np.random.default_rng(0) for _ in range(simulation.rows)]
        for generator, saved in zip(generators, state["generators"], strict=True):
            generator.bit_generator.state = saved
        simulation.restore(state["simulation"])
    except (KeyError, TypeError) as error:
        raise InvalidInputError(
            f"this is not what an env's state_dict() returns ({error!r})"
        ) from error
    return generators


def check_cursors(state: dict[str, Any], shape: tuple[int, ...], bars: int) -> None:
    """Compiled code does not check bounds, so a damaged cursor must not reach it."""
    cursors = np.array(state["cursors"], np.int64).reshape(shape)
    running = ~np.logical_or(state["terminated"], state["truncated"])
    now, last = cursors[:, 0], cursors[:, 1]
    if ((now < 0) | (last >= bars) | (now + running > last.clip(1))).any():
        raise InvalidInputError("this env state is damaged: it points outside the bars")


def with_all_fields(holdings: Any) -> np.ndarray:
    """Versions 1 and 2 of an env's state end before fields that were 0 in them."""
    holdings = np.array(holdings, float, ndmin=1)
    if holdings.shape[-1] not in (holding.CARRY, holding.PENDING):
        return holdings
    missing = np.zeros((*holdings.shape[:-1], holding.FIELDS - holdings.shape[-1]))
    return np.concatenate([holdings, missing], axis=-1)


def checked_features(features: Any) -> Features:
    if not isinstance(features, Features | None):
        raise InvalidTypeError(
            f"features must be made by Features.fit(training_bars, columns), got {features!r}"
        )
    return features or Features()


def checked_capital(capital: Any) -> float:
    if number("initial_capital", capital) <= 0:
        raise InvalidInputError(f"initial_capital must be above 0, got {capital!r}")
    return float(capital)


def checked_reward(function: Callable[[dict[str, Any]], float], info: dict[str, Any]) -> float:
    time, reward = info["time"], function(info)
    try:
        if math.isfinite(reward):
            return reward
    except TypeError:
        pass
    raise InvalidInputError(
        f"the reward function must return a finite number, got {reward!r} at {time}"
    )
