"""Prioritized n-step transitions from a vector env, with each observation stored once."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fox_agent.errors import InvalidInputError, InvalidTypeError
from fox_agent.replay import limits, n_step
from fox_agent.replay.base import BaseReplay
from fox_agent.replay.options import Options, real, whole
from fox_agent.replay.storage import Storage, carrier, layout_of
from fox_agent.replay.values import as_array, as_ids, cast_array
from fox_kernels.interface import Backend, Column

_OUTCOME = "<outcome>"

Arrays = dict[str, NDArray[Any]]
Kinds = dict[str, tuple[tuple[int, ...], np.dtype]]
"""The shape and dtype of one step's array of each observation."""


class TransitionBatch(NamedTuple):
    """A sample of B transitions. The target is `reward + discount * value(next_obs)`.

    Attributes:
        reward: (B,) the discounted sum of k <= n raw rewards.
        discount: (B,) `gamma ** k`, or 0 if the episode terminated.
        next_obs: The observation k steps later. Where `discount` is 0 it is just `obs` again.
        top: (B,) true for the rows that top-K chose.
    """

    obs: dict[str, Tensor]
    action: Tensor
    reward: Tensor
    discount: Tensor
    next_obs: dict[str, Tensor]
    indices: Tensor
    weights: Tensor
    top: Tensor


class TransitionReplay(BaseReplay):
    """The agent's replay. It takes the sampling options of `PrioritizedReplay`.

    `capacity` counts observations. The last of a truncated episode, and those whose n-step window
    is still open, take a row without being drawable, so `len` stays a little below the capacity.
    """

    _FORMAT = "TransitionReplay"
    _READS = 2

    def __init__(
        self,
        capacity: int,
        *,
        num_envs: int = 1,
        n_steps: int = 1,
        gamma: float = 0.99,
        device: torch.device | str = "cpu",
        seed: int | None = None,
        backend: Backend | None = None,
        **options: Any,
    ) -> None:
        self._num_envs = whole("num_envs", num_envs, 1, limits.NUM_ENVS)
        self._n_steps = whole("n_steps", n_steps, 1, limits.N_STEPS)
        self._gamma = real("gamma", gamma, 0, 1)
        least = 2 * self._num_envs * (self._n_steps + 1)
        if whole("capacity", capacity, 1) < least:
            raise InvalidInputError(
                f"A replay buffer for {num_envs} envs and {n_steps}-step returns needs a capacity "
                f"of at least {least}, not {capacity}."
            )
        super().__init__(capacity, Options.from_keywords(options), device, seed, backend)
        self._windows: n_step.Windows | None = None
        self._drawable = np.zeros(self._capacity, bool)  # so that len() never waits for a device

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> TransitionReplay:
        """The buffer that gave `state`, on the host."""
        shape = {name: state["extra"][name] for name in ("num_envs", "n_steps", "gamma")}
        options = dataclasses.asdict(Options.from_saved(state["options"]))
        replay = cls(state["capacity"], **shape, **options)
        replay.load_state_dict(state)
        return replay

    def add(
        self,
        obs: Mapping[str, NDArray[Any]],
        action: NDArray[Any],
        reward: NDArray[Any],
        next_obs: Mapping[str, NDArray[Any]],
        terminated: NDArray[Any],
        truncated: NDArray[Any],
        valid: NDArray[Any] | None = None,
        exploratory: NDArray[Any] | None = None,
    ) -> None:
        """Copy in one step of every env. All arrays have the envs as their leading dimension.

        `next_obs` is the true successor, so the final observation at an episode's end. Within an
        episode, `obs` is taken to be the previous `next_obs`: call `cut` before any other reset.
        An env whose `valid` is false made no transition, as on the step that only resets it.
        The returns of earlier steps stop before an action that is `exploratory`, and bootstrap.
        """
        with self._lock:
            self._prepare()
            storage, windows = self._storage, self._windows
            if storage is None or windows is None:
                storage, windows = self._allocate(obs, action)
                kinds = self._kinds_of(storage)
            else:
                kinds = self._keys
            obs = _observations("obs", obs, kinds)
            next_obs = _observations("next_obs", next_obs, kinds)
            each, chosen = (self._num_envs,), windows.action
            chosen[...] = _fitted("action", action, chosen.shape, chosen.dtype)
            windows.reward[...] = _checked("reward", reward, each)
            windows.terminated[...] = _checked("terminated", terminated, each)
            windows.truncated[...] = _checked("truncated", truncated, each)
            if valid is None:
                windows.valid.fill(True)
            else:
                windows.valid[...] = _checked("valid", valid, each)
            if exploratory is None:
                windows.exploratory.fill(False)
            else:
                windows.exploratory[...] = _checked("exploratory", exploratory, each)
            turn = next(windows.turns)
            if not self._surely(self._store, storage, windows, turn, self._head, obs, next_obs):
                raise InvalidTypeError(
                    f"Returns are stored as float32, which cannot hold {self._n_steps} of the "
                    f"rewards {windows.reward}. Scale the rewards down."
                )

    def cut(self) -> None:
        """Close all open windows as if truncated, because the envs are about to be reset."""
        with self._lock:
            self._prepare()
            if self._windows is not None:
                self._surely(self._cut, self._windows, next(self._windows.turns))

    def sample(self, batch_size: int) -> TransitionBatch:
        """Draw a batch. If there are fewer transitions than that, they repeat."""
        with self._lock:
            return self._batch(*self._draw(batch_size))

    def outcomes(self) -> tuple[NDArray[np.int64], NDArray[np.float32], NDArray[np.float32]]:
        """The slot, reward and discount of every transition that can be drawn, on the host."""
        with self._lock:
            self._settle()
            slots = np.flatnonzero(self._drawable)
            if self._storage is None:
                return slots, np.zeros(0, np.float32), np.zeros(0, np.float32)
            rewards, discounts = self._read_outcome(torch.from_numpy(slots).to(self._device))
        return slots, rewards.cpu().numpy(), discounts.cpu().numpy()

    def peek(self, slots: NDArray[np.int64]) -> TransitionBatch:
        """The transitions in some of those slots, with weights of 1. Nothing counts as drawn."""
        with self._lock:
            self._settle()
            newest = self._head - 1
            ids = as_ids(
                newest - (newest - np.asarray(slots, np.int64)) % self._capacity, self._device
            )
            weights = torch.ones(len(ids), device=self._device)
            return self._batch(ids, weights, torch.zeros_like(ids, dtype=torch.bool))

    def _batch(self, ids: Tensor, weights: Tensor, top: Tensor) -> TransitionBatch:
        link, action, reward, discount, *obs = self._read(ids)
        next_obs = self._read_obs(link)
        return TransitionBatch(
            dict(zip(self._keys, obs, strict=True)),
            action,
            reward,
            discount,
            dict(zip(self._keys, next_obs, strict=True)),
            ids,
            weights,
            top,
        )

    def differences(self, state: Mapping[str, Any]) -> list[str]:
        """Why this buffer could not load a saved state, in words. Empty if it could."""
        saved = {"capacity": state["capacity"], **state["extra"]}
        own = {"capacity": self._capacity, **self._shape()}
        return [f"{name} was {saved[name]}" for name in own if saved[name] != own[name]]

    def _store(
        self,
        again: bool,
        storage: Storage,
        windows: n_step.Windows,
        turn: int,
        first: int,
        obs: Arrays,
        next_obs: Arrays,
    ) -> bool:
        """False, and no change, if the rewards are too large."""
        step = windows.advance(turn, first, self._capacity)
        if step is None:
            return False
        if storage is not self._storage:
            self._windows = windows
            self._attach(storage)
        head = first
        for envs, source in ((step.starting, obs), (step.continuing, next_obs)):
            if count := len(envs):
                if count < self._num_envs:
                    source = {key: value.take(envs, 0) for key, value in source.items()}
                storage.write(head, count, source)
                head += count
        self._commit(again, first, head, step)
        return True

    def _cut(self, again: bool, windows: n_step.Windows, turn: int) -> None:
        self._commit(again, self._head, self._head, windows.cut(turn, self._head, self._capacity))

    def _commit(self, again: bool, first: int, head: int, step: n_step.Step) -> None:
        """Hold the new rows, which cannot be drawn yet, and release those that are complete."""
        assert self._storage is not None
        if self._head < head:
            self._sampler.add(head - first, None, True)
            self._head = head
        if len(step.slots):
            self._storage.scatter(_OUTCOME, step.slots, step.outcomes)
            if not (again and self._state.priority[step.slots[0]] > 0):
                self._sampler.release(step.ids.to(self._device) if self._on_card else step.ids)
        self._size += n_step.tally(self._drawable, first, head - first, step.slots)

    def _empty(self, again: bool, window: Tensor) -> None:
        super()._empty(again, window)
        self._drawable.fill(False)
        if self._windows is not None:
            self._windows.clear()

    def _allocate(self, obs: Mapping[str, Any], action: Any) -> tuple[Storage, n_step.Windows]:
        if not isinstance(obs, Mapping) or not obs:
            raise InvalidTypeError("obs must be a dict of arrays, such as {'obs': array}.")
        layout = layout_of({key: self._per_env("obs", value) for key, value in obs.items()})
        column = Column(0, *layout_of({"action": self._per_env("action", action)})["action"])
        windows = n_step.Windows(self._num_envs, self._n_steps, self._gamma, column)
        layout[_OUTCOME] = ((windows.outcome_bytes,), torch.uint8)
        return Storage(self._capacity, layout, self._device), windows

    def _attach(self, storage: Storage | None) -> None:
        if storage is not None and self._windows is not None:
            self._bind(storage, self._windows.column)
        super()._attach(storage)

    def _bind(self, storage: Storage, action: Column) -> None:
        obs = {key: column for key, column in storage.columns.items() if key != _OUTCOME}
        self._keys = self._kinds_of(storage)
        at = storage.columns[_OUTCOME].offset
        outcome = [
            Column(at + n_step.LINK, (), torch.int64),
            action._replace(offset=at + n_step.ACTION),
            Column(at + n_step.REWARD, (), torch.float32),
            Column(at + n_step.DISCOUNT, (), torch.float32),
        ]
        self._read = self._backend.reader(storage.rows, [*outcome, *obs.values()])
        self._read_outcome = self._backend.reader(storage.rows, outcome[2:])
        self._read_obs = self._backend.reader(storage.rows, list(obs.values()))

    def _per_env(self, name: str, value: Any) -> NDArray[Any]:
        return _checked(name, value, (self._num_envs, *np.shape(value)[1:]))

    def _kinds_of(self, storage: Storage) -> Kinds:
        return {
            key: ((self._num_envs, *shape), carrier(dtype))
            for key, (shape, dtype) in storage.layout.items()
            if key != _OUTCOME
        }

    def _arguments(self) -> dict[str, Any]:
        return super()._arguments() | self._shape()

    def _shape(self) -> dict[str, Any]:
        return {"num_envs": self._num_envs, "n_steps": self._n_steps, "gamma": self._gamma}

    def _extra_state(self) -> dict[str, Any]:
        if self._windows is None:
            return self._shape() | {"action": None}
        _, shape, dtype = self._windows.column
        action = [list(shape), str(dtype).removeprefix("torch.")]
        return self._shape() | {"action": action, "windows": self._windows.state_dict()}

    def _parse_extra_state(self, extra: Mapping[str, Any]) -> Any:
        for name, value in self._shape().items():
            if extra[name] != value:
                raise InvalidInputError(
                    f"The replay was saved with {name}={extra[name]}, and cannot be loaded with "
                    f"{name}={value}. Use the saved value, or start with an empty buffer."
                )
        if extra["action"] is None:
            return None
        action = Column(0, tuple(extra["action"][0]), getattr(torch, extra["action"][1]))
        windows = n_step.Windows(self._num_envs, self._n_steps, self._gamma, action)
        windows.load_state_dict(extra["windows"])
        return windows

    def _adopt(self, storage: Storage | None, extra: Any) -> None:
        self._windows = extra
        self._attach(storage)
        self._drawable = (self._state.priority[: self._capacity] > 0).cpu().numpy()
        if self._windows is not None:
            self._windows.keep_sound(self._head, self._drawable)


def _observations(name: str, obs: Mapping[str, Any], kinds: Kinds) -> Arrays:
    if obs.keys() != kinds.keys():
        raise InvalidInputError(f"{name} has keys {list(obs)}, but must have {list(kinds)}.")
    arrays = {}
    for key, (shape, dtype) in kinds.items():
        arrays[key] = _fitted(name, obs[key], shape, dtype)
    return arrays


def _fitted(name: str, value: Any, shape: tuple[int, ...], dtype: np.dtype) -> NDArray[Any]:
    if type(value) is np.ndarray and value.dtype is dtype and value.shape == shape:
        return value
    return cast_array(name, _checked(name, value, shape), dtype)


def _checked(name: str, value: Any, shape: tuple[int, ...]) -> NDArray[Any]:
    array = value if type(value) is np.ndarray else as_array(name, value)
    if array.shape != shape:
        raise InvalidInputError(f"{name} has shape {array.shape}, but must have {shape}.")
    if array.dtype.kind not in "fiub":
        raise InvalidTypeError(f"{name} must hold numbers, not {array.dtype}.")
    return array
