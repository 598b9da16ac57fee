"""Prioritized n-step transitions from a vector env, with each observation stored once."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fox_agent.replay import n_step
from fox_agent.replay.base import BaseReplay
from fox_agent.replay.options import Options, real, whole
from fox_agent.replay.storage import Storage, carrier, layout_of
from fox_kernels.interface import Backend, Column

_OUTCOME = "<outcome>"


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
        self._num_envs = whole("num_envs", num_envs, 1)
        self._n_steps = whole("n_steps", n_steps, 1)
        self._gamma = real("gamma", gamma, 0, 1)
        least = 2 * self._num_envs * (self._n_steps + 1)
        if whole("capacity", capacity, 1) < least:
            raise ValueError(
                f"A replay buffer for {num_envs} envs and {n_steps}-step returns needs a capacity "
                f"of at least {least}, not {capacity}."
            )
        super().__init__(capacity, Options.from_keywords(options), device, seed, backend)
        self._action: Column | None = None
        self._windows: n_step.Windows | None = None
        self._drawable = np.zeros(self._capacity, bool)  # so that len() never waits for a device
        self._flags = np.zeros((3, self._num_envs), bool)

    def add(
        self,
        obs: Mapping[str, NDArray[Any]],
        action: NDArray[Any],
        reward: NDArray[Any],
        next_obs: Mapping[str, NDArray[Any]],
        terminated: NDArray[Any],
        truncated: NDArray[Any],
        valid: NDArray[Any] | None = None,
    ) -> None:
        """Copy in one step of every env. All arrays have the envs as their leading dimension.

        `next_obs` is the true successor, so the final observation at an episode's end. Within an
        episode, `obs` is taken to be the previous `next_obs`: call `cut` before any other reset.
        An env whose `valid` is false made no transition, as on the step that only resets it.
        """
        with self._lock:
            if self._storage is None:
                self._allocate(obs, action)
            assert self._storage is not None
            assert self._windows is not None
            obs, next_obs = self._observations("obs", obs), self._observations("next_obs", next_obs)
            actions = self._action_bytes(action)
            rewards = np.array(self._per_env("reward", reward), np.float64)
            flags = self._flags
            flags[0] = True if valid is None else self._per_env("valid", valid)
            flags[1] = self._per_env("terminated", terminated)
            flags[2] = self._per_env("truncated", truncated)
            if valid is not None:
                flags[2] &= flags[0]

            step = self._windows.advance(self._head, self._capacity, actions, rewards, flags)
            head = self._head
            for envs, source in ((step.starting, obs), (step.continuing, next_obs)):
                if count := len(envs):
                    if count < self._num_envs:
                        source = {key: value[envs] for key, value in source.items()}
                    self._storage.write(head, count, source)
                    head += count
            self._hold(head - self._head)
            self._complete(step)

    def cut(self) -> None:
        """Close all open windows as if truncated, because the envs are about to be reset."""
        with self._lock:
            if self._windows is not None:
                self._complete(self._windows.cut(self._head, self._capacity))

    def sample(self, batch_size: int) -> TransitionBatch:
        """Draw a batch. If there are fewer transitions than that, they repeat."""
        with self._lock:
            ids, weights, top = self._draw(batch_size)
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

    def clear(self) -> None:
        with self._lock:
            super().clear()
            self._drawable.fill(False)
            if self._windows is not None:
                self._windows.clear()

    def _hold(self, count: int) -> None:
        """Account for new rows, which cannot be drawn yet and may overwrite some that could."""
        if count:
            start = self._head % self._capacity
            parts = [self._drawable[start : start + count]]
            if start + count > self._capacity:
                parts.append(self._drawable[: start + count - self._capacity])
            for overwritten in parts:
                self._size -= int(np.count_nonzero(overwritten))
                overwritten.fill(False)
            self._sampler.add(count, None, True)
            self._head += count

    def _complete(self, step: n_step.Step) -> None:
        if len(step.ids):
            assert self._storage is not None
            slots = step.ids % self._capacity
            self._storage.scatter(_OUTCOME, slots, step.outcomes)
            ids = torch.from_numpy(step.ids)
            self._sampler.release(ids.to(self._device) if self._on_card else ids)
            self._drawable[slots] = True
            self._size += len(slots)

    def _allocate(self, obs: Mapping[str, Any], action: Any) -> None:
        if not isinstance(obs, Mapping) or not obs:
            raise TypeError("obs must be a dict of arrays, such as {'obs': array}.")
        layout = layout_of({key: self._per_env("obs", value, None) for key, value in obs.items()})
        column = Column(0, *layout_of({"action": self._per_env("action", action, None)})["action"])
        windows = n_step.Windows(self._num_envs, self._n_steps, self._gamma, column.nbytes)
        layout[_OUTCOME] = ((windows.outcome_bytes,), torch.uint8)
        storage = Storage(self._capacity, layout, self._device)
        self._action, self._windows = column, windows
        self._attach(storage)

    def _attach(self, storage: Storage | None) -> None:
        super()._attach(storage)
        if storage is None or self._action is None:
            return
        obs = {key: column for key, column in storage.columns.items() if key != _OUTCOME}
        self._keys = {key: column.shape for key, column in obs.items()}
        at = storage.columns[_OUTCOME].offset
        outcome = [
            Column(at + n_step.LINK, (), torch.int64),
            self._action._replace(offset=at + n_step.ACTION),
            Column(at + n_step.REWARD, (), torch.float32),
            Column(at + n_step.DISCOUNT, (), torch.float32),
        ]
        self._read = self._backend.reader(storage.rows, [*outcome, *obs.values()])
        self._read_obs = self._backend.reader(storage.rows, list(obs.values()))

    def _per_env(self, name: str, value: Any, shape: tuple[int, ...] | None = ()) -> NDArray[Any]:
        """An array with one item of the given shape (None for any) for each env."""
        array = np.asarray(value)
        wanted = (self._num_envs, *(array.shape[1:] if shape is None else shape))
        if array.shape != wanted:
            raise ValueError(f"{name} has shape {array.shape}, but must have {wanted}.")
        if array.dtype.kind not in "fiub":
            raise TypeError(f"{name} must hold numbers, not {array.dtype}.")
        return array

    def _observations(self, name: str, obs: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
        if obs.keys() != self._keys.keys():
            raise ValueError(f"{name} has keys {list(obs)}, but must have {list(self._keys)}.")
        return {key: self._per_env(name, obs[key], shape) for key, shape in self._keys.items()}

    def _action_bytes(self, action: Any) -> NDArray[np.uint8]:
        assert self._action is not None
        array = self._per_env("action", action, self._action.shape)
        copy = np.array(array, carrier(self._action.dtype), order="C")
        return copy.reshape(self._num_envs, -1).view(np.uint8)

    def _arguments(self) -> dict[str, Any]:
        return super()._arguments() | self._shape()

    def _shape(self) -> dict[str, Any]:
        return {"num_envs": self._num_envs, "n_steps": self._n_steps, "gamma": self._gamma}

    def _extra_state(self) -> dict[str, Any]:
        if self._windows is None or self._action is None:
            return self._shape() | {"action": None}
        action = [list(self._action.shape), str(self._action.dtype).removeprefix("torch.")]
        return self._shape() | {"action": action, "windows": self._windows.state_dict()}

    def _parse_extra_state(self, extra: Mapping[str, Any]) -> Any:
        for name, value in self._shape().items():
            if extra[name] != value:
                raise ValueError(
                    f"The replay was saved with {name}={extra[name]}, and cannot be loaded with "
                    f"{name}={value}. Use the saved value, or start with an empty buffer."
                )
        if extra["action"] is None:
            return None, None
        action = Column(0, tuple(extra["action"][0]), getattr(torch, extra["action"][1]))
        windows = n_step.Windows(self._num_envs, self._n_steps, self._gamma, action.nbytes)
        windows.load_state_dict(extra["windows"])
        return action, windows

    def _adopt(self, storage: Storage | None, extra: Any) -> None:
        action, self._windows = extra
        if storage is not self._storage or action != self._action:
            self._action = action
            self._attach(storage)
        self._drawable = (self._state.priority[: self._capacity] > 0).cpu().numpy()
        if self._windows is not None:
            self._windows.keep_sound(self._head, self._drawable)
