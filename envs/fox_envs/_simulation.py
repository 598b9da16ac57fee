"""What a market must offer in order to be served as a single env and as a vector env."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces

# The share of each bar's return that the shaped reward pays at once. The rest is paid when the
# trade closes or the episode ends, so that shaping changes no episode's total.
SHAPED_BAR_SHARE = 0.1
OBSERVATION_LIMIT = 10.0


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
