"""Logged transitions for offline learning, and their conversion to vector-env steps."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from fox_agent.agent.rollout.runner import Step
from fox_agent.agent.spaces.from_gymnasium import read_layout
from fox_agent.agent.spaces.layout import (
    MEMORY,
    THRESHOLD,
    UNSTACKED,
    ActionLayout,
    Fields,
    Layout,
    ObservationLayout,
    push_stacks,
)
from fox_agent.agent.spaces.masks import MASK, checked_masks, read_masks
from fox_agent.agent.spaces.memory import Memory
from fox_agent.errors import InvalidInputError


@dataclass(frozen=True, eq=False, repr=False)
class Logs:
    """Transitions to learn from, one per row. Pass them to `C51` as `logs=`, or in place of an env.

    A row continues the previous row's episode if its observation is that row's next observation.
    Any other row starts an episode, so shuffled rows work too.

    Attributes:
        observations: A batch, in the format of a vector env.
        actions: In the env's action space.
        rewards: (rows,).
        next_observations: At an episode's end, its final observation.
        terminations: (rows,) true where the episode reached a terminal state.
        truncations: (rows,) true where it was cut short, as by a time limit.
        action_masks: For an agent with `action_mask`: the legal actions at each observation.
        next_action_masks: The same at each next observation.
        observation_space: Needed without an env, unless the observations are one array of floats
            or of images.
        action_space: Without it or an env, actions run from 0 to the largest that was logged.
    """

    observations: Any
    actions: Any
    rewards: Any
    next_observations: Any
    terminations: Any
    truncations: Any = None
    action_masks: Any = None
    next_action_masks: Any = None
    observation_space: spaces.Space[Any] | None = None
    action_space: spaces.Space[Any] | None = None

    @classmethod
    def from_minari(cls, dataset: Any) -> Logs:
        """Convert all the episodes of a dataset from `minari.load_dataset`."""
        episodes = list(dataset.iterate_episodes())
        if not episodes:
            raise InvalidInputError("The Minari dataset has no episodes.")

        def concatenated(name: str, rows: slice = slice(None)) -> Any:
            return _concatenate([getattr(episode, name) for episode in episodes], rows)

        masks: list[Any] = [None, None]
        if all(MASK in (episode.infos or {}) for episode in episodes):
            each = [episode.infos[MASK] for episode in episodes]
            masks = [_concatenate(each, rows) for rows in (slice(-1), slice(1, None))]
        return cls(
            observations=concatenated("observations", slice(-1)),
            next_observations=concatenated("observations", slice(1, None)),
            **{n: concatenated(n) for n in ("actions", "rewards", "terminations", "truncations")},
            action_masks=masks[0],
            next_action_masks=masks[1],
            observation_space=dataset.observation_space,
            action_space=dataset.action_space,
        )


def _concatenate(parts: list[Any], rows: slice) -> Any:
    if isinstance(parts[0], Mapping):
        return {key: _concatenate([part[key] for part in parts], rows) for key in parts[0]}
    if isinstance(parts[0], tuple):
        return tuple(_concatenate(list(each), rows) for each in zip(*parts, strict=True))
    return np.concatenate([part[rows] for part in parts])


def layout_of(logs: Logs) -> Layout:
    """Return the layout of the logs' spaces, inferring any missing space from the arrays."""
    observation_space, action_space = logs.observation_space, logs.action_space
    if observation_space is None:
        is_array = not isinstance(logs.observations, Mapping | tuple)
        array = np.asarray(logs.observations if is_array else None)
        if array.dtype.kind not in "bf" and not (array.dtype == np.uint8 and array.ndim > 2):
            raise InvalidInputError(
                "Give the Logs an observation_space: it cannot be inferred from these observations."
            )
        bounds = {"f": (-np.inf, np.inf), "b": (0, 1), "u": (0, 255)}[array.dtype.kind]
        observation_space = spaces.Box(*bounds, array.shape[1:], array.dtype)
    if action_space is None:
        counts = _numbers("actions", logs.actions).max(0, initial=1).astype(np.int64) + 1
        action_space = spaces.MultiDiscrete(counts) if counts.ndim else spaces.Discrete(counts)
    return read_layout(observation_space, action_space)


class CheckedLogs:
    """Logs that have been validated against an agent's `layout`.

    Attributes:
        rows_needed: Replay rows to hold them. A truncated episode's last observation takes one.
    """

    def __init__(self, logs: Logs, layout: Layout) -> None:
        self._history = layout.history
        self._rewards = _numbers("rewards", logs.rewards)
        if self._rewards.ndim != 1 or not (count := len(self._rewards)):
            raise InvalidInputError("The logs' rewards must be one number for each of some rows.")
        self._terminated, truncated = (
            _numbers(name, np.zeros(count) if flags is None else flags, (count,)) != 0
            for name, flags in (
                ("terminations", logs.terminations),
                ("truncations", logs.truncations),
            )
        )
        self._choices = _choices(logs.actions, layout.actions, count)
        self._obs, self._next = (
            _fields(name, getattr(logs, name), layout.unstacked_observations(), count)
            for name in ("observations", "next_observations")
        )
        self._ended = self._terminated | truncated
        self._ended[-1] = True
        for name, part in self._obs.items():
            self._ended[:-1] |= (part[1:] != self._next[name][:-1]).any(tuple(range(1, part.ndim)))
        begins = np.append(True, self._ended[:-1])
        self._episode_starts = np.maximum.accumulate(np.arange(count) * begins)
        self.rows_needed = count + int((self._ended & ~self._terminated).sum())
        if layout.masked:
            sizes = layout.actions.sizes
            for fields, name in ((self._obs, "action_masks"), (self._next, "next_action_masks")):
                given = getattr(logs, name)
                if given is None or len(masks := read_masks(given, sizes)) != count:
                    raise InvalidInputError(f"action_mask=True needs {name} for each logged row.")
                fields[MASK] = checked_masks(
                    masks, sizes, self._ended if fields is self._next else None
                )

    def __len__(self) -> int:
        return len(self._rewards)

    def add_thresholds(self, random: np.random.Generator) -> None:
        """Start each episode at the total of a random one, for the CVaR of whole episodes."""
        earned = self._rewards.cumsum()
        before = (earned - self._rewards)[self._episode_starts]
        totals = (earned - before)[self._ended]
        first = random.choice(totals, len(self))[self._episode_starts]
        after = first - (earned - before)
        self._obs[THRESHOLD] = (after + self._rewards).astype(np.float32)[:, None]
        self._next[THRESHOLD] = after.astype(np.float32)[:, None]

    def add_memory(self, memory: Memory) -> None:
        """Summarise every episode, a step of all at a time."""
        rows = np.unique(self._episode_starts)
        before, after = np.zeros((2, len(self), memory.width), np.float32)
        before[rows] = memory.start({name: part[rows] for name, part in self._obs.items()})
        while len(rows):
            seen = {name: part[rows] for name, part in self._next.items()}
            after[rows] = memory.after(before[rows], self._choices[rows], self._rewards[rows], seen)
            rows = rows[~self._ended[rows]] + 1
            before[rows] = after[rows - 1]
        self._obs[MEMORY], self._next[MEMORY] = before, after

    def steps(self, envs: int, rank: int, processes: int) -> Iterator[tuple[Step, NDArray[Any]]]:
        """Yield vector steps and their actions. Each env of each rank gets a contiguous slice."""
        length = -(-len(self) // (envs * processes))
        starts = (rank * envs + np.arange(envs)) * length
        for step in range(length):
            valid, rows = starts + step < len(self), np.minimum(starts + step, len(self) - 1)
            terminated = valid & self._terminated[rows]
            ended = valid & (self._ended[rows] | (step == length - 1))
            obs, next_obs = self._observations(rows)
            flags = terminated, ended & ~terminated, valid, bool(ended.any())
            yield Step(obs, self._rewards[rows] * valid, next_obs, *flags), self._choices[rows]

    def _observations(self, rows: NDArray[np.int64]) -> tuple[Fields, Fields]:
        obs, after = ({n: part[rows] for n, part in x.items()} for x in (self._obs, self._next))
        if self._history == 1:
            return obs, after
        earlier = (rows[:, None] + np.arange(1 - self._history, 1)).clip(
            self._episode_starts[rows, None]
        )
        obs |= {name: part[earlier] for name, part in self._obs.items() if name not in UNSTACKED}
        return obs, push_stacks(obs, after)


def _numbers(name: str, given: Any, shape: tuple[int, ...] | None = None) -> NDArray[np.float64]:
    array = np.asarray(given)
    if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
        raise InvalidInputError(f"The logs' {name} must be finite numbers.")
    if shape not in (None, array.shape):
        raise InvalidInputError(f"The logs' {name} must be shaped {shape}, not {array.shape}.")
    return array.astype(np.float64)


def _choices(given: Any, actions: ActionLayout, count: int) -> NDArray[np.int64]:
    choices = (
        _numbers("actions", given, (count, *actions.shape)).reshape(count, -1) - actions.starts
    )
    if (wrong := ((choices < 0) | (choices >= actions.sizes) | (choices % 1 != 0)).any(1)).any():
        raise InvalidInputError(
            f"The logs' action in row {wrong.argmax()} is not one of the {actions.sizes} whole "
            f"numbers from {actions.starts}."
        )
    return choices.astype(np.int64)


def _fields(name: str, given: Any, layout: ObservationLayout, count: int) -> Fields:
    try:
        fields = layout.flatten(given)
    except InvalidInputError as error:
        raise InvalidInputError(f"The logs' {name} do not fit: {error}") from None
    if (rows := len(next(iter(fields.values())))) != count:
        raise InvalidInputError(f"The logs have {rows:,} {name} and {count:,} rewards.")
    return fields
