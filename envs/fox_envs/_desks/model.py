"""What a desk's model provides. It holds no episode: `envs.py` does."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from gymnasium import spaces

from fox_envs._arguments import MAX_ENVS, OBSERVATION_LIMIT, number
from fox_envs._desks.arrays import Array, Arrays, Streams, to_host
from fox_envs._errors import EnvValueError

State = dict[str, Array]
Policy = Callable[[Any], Any]

MAX_STEPS, _MAX_PATH_STEPS = 10_000, 20_000_000


class Rule(NamedTuple):
    """A textbook policy: `act(observations, value)`, where the value is that of its parameter."""

    act: Callable[[np.ndarray, Any], np.ndarray]
    parameter: str | None = None
    default: float | None = None
    candidates: Sequence[float] = ()

    def policy(self, value: float | None = None) -> Policy:
        """A function of one observation or a batch. It answers with NumPy arrays."""
        return functools.partial(_apply, self.act, self.default if value is None else value)


def _apply(act: Callable[..., np.ndarray], value: Any, observations: Any) -> Any:
    batch = to_host(observations).astype(float)
    return act(batch, value) if batch.ndim > 1 else act(batch[None], value)[0]


class Picture(NamedTuple):
    """How to plot a policy: a quantity of each step, against one of its observation."""

    x: str
    y: str
    points: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


class Model(ABC):
    """Pure functions over a batch of episodes, which all last `steps` steps.

    Attributes:
        unit: That of the profit.
        terms: The keywords that define it, which a saved state must match.
        is_solvable: Whether `solve` works.
        windows: How many runs of consecutive bars it can replay. 0 if it is simulated.
    """

    observed: ClassVar[tuple[str, ...]]
    unit: str
    action_space: spaces.Discrete | spaces.MultiDiscrete
    steps: int
    terms: dict[str, Any]
    windows = 0
    is_solvable = False

    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays
        self.observation_space = spaces.Box(
            -OBSERVATION_LIMIT, OBSERVATION_LIMIT, (len(self.observed),)
        )

    @abstractmethod
    def start(self, random: Streams, windows: Array | None) -> State:
        """The state of new episodes, in `windows` of the bars if it has any."""

    @abstractmethod
    def step(
        self, state: State, time: Array, actions: Array, random: Streams
    ) -> tuple[State, Array, Array]:
        """The entries of the state that change, the profit, and the reward."""

    @abstractmethod
    def observe(self, state: State, time: Array) -> list[Array]:
        """The entries of the observation, in the order of `observed`."""

    @property
    @abstractmethod
    def rules(self) -> dict[str, Rule]:
        """The textbook policies by name, the plain one first."""

    @property
    @abstractmethod
    def picture(self) -> Picture: ...

    @property
    def xp(self) -> Any:
        return self.arrays.xp

    @property
    def max_envs(self) -> int:
        """An episode's paths are drawn when it starts, so their size limits the batch."""
        return min(MAX_ENVS, _MAX_PATH_STEPS // self.steps)

    @property
    def sizes(self) -> Any:
        """The number of actions, or of those in each branch."""
        space = self.action_space
        return space.nvec if isinstance(space, spaces.MultiDiscrete) else space.n

    def solve(self, policy: Policy | None) -> tuple[float, Policy]:
        """The expected total reward of `policy`, or of the best one, and that policy."""
        raise EnvValueError("dynamic programming cannot solve this env: score a policy on episodes")

    def checked_actions(self, policy: Policy, observations: np.ndarray) -> np.ndarray:
        actions, space = to_host(policy(observations.astype(np.float32))), self.action_space
        sizes = self.sizes
        is_shaped = actions.shape == (len(observations), *np.shape(sizes))
        if not (
            is_shaped and actions.dtype.kind in "iu" and ((actions >= 0) & (actions < sizes)).all()
        ):
            raise EnvValueError(
                f"the policy must return an action in {space} for each of the "
                f"{len(observations)} observations, got {actions!r}"
            )
        return actions


def positive(name: str, value: Any, below: float = 1e9) -> float:
    if number(name, value, below=below) <= 0:
        raise EnvValueError(f"{name} must be above 0, got {value!r}")
    return float(value)


def one_of(name: str, value: Any, *options: Any) -> Any:
    if not any(type(value) is type(option) and value == option for option in options):
        raise EnvValueError(f"{name} must be {' or '.join(map(repr, options))}, got {value!r}")
    return value


def nearest(choices: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The index of the choice that is closest to each of `wanted`."""
    return np.abs(choices - wanted[..., None]).argmin(-1)
