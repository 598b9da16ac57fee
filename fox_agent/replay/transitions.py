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
from fox_agent.replay.storage import Storage, layout_of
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

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> TransitionReplay:
        """The buffer that gave `state`, on the host."""
        shape = {name: state["extra"][name] for name in ("num_envs", "n_steps", "gamma")}
        replay = cls(state["capacity"], **shape, **state["options"])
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
            if self._storage is None:
                self._allocate(obs, action)
            storage, windows = self._storage, self._windows
            assert storage is not None
            assert windows is not None
            obs, next_obs = self._observations("obs", obs), self._observations("next_obs", next_obs)
            each = (self._num_envs,)
            windows.action[...] = _checked("action", action, windows.action.shape)
            windows.reward[...] = _checked("reward", reward, each)
            windows.valid[...] = True if valid is None else _checked("valid", valid, each)
            windows.terminated[...] = _checked("terminated", terminated, each)
            windows.truncated[...] = _checked("truncated", truncated, each)
            windows.exploratory[...] = exploratory is not None and _checked(
                "exploratory", exploratory, each
            )

            step = windows.advance(self._head, self._capacity)
            head = self._head
            for envs, source in ((step.starting, obs), (step.continuing, next_obs)):
                if count := len(envs):
                    if count < self._num_envs:
                        source = {key: value.take(envs, 0) for key, value in source.items()}
                    storage.write(head, count, source)
                    head += count
            self._commit(head - self._head, step)

    def cut(self) -> None:
        """Close all open windows as if truncated, because the envs are about to be reset."""
        with self._lock:
            if self._windows is not None:
                self._commit(0, self._windows.cut(self._head, self._capacity))

    def sample(self, batch_size: int) -> TransitionBatch:
        """Draw a batch. If there are fewer transitions than that, they repeat."""
        with self._lock:
            return self._batch(*self._draw(batch_size))

    def outcomes(self) -> tuple[NDArray[np.int64], NDArray[np.float32], NDArray[np.float32]]:
        """The slot, reward and discount of every transition that can be drawn, on the host."""
        with self._lock:
            slots = np.flatnonzero(self._drawable)
            if self._storage is None:
                return slots, np.zeros(0, np.float32), np.zeros(0, np.float32)
            rewards, discounts = self._read_outcome(torch.from_numpy(slots).to(self._device))
        return slots, rewards.cpu().numpy(), discounts.cpu().numpy()

    def peek(self, slots: NDArray[np.int64]) -> TransitionBatch:
        """The transitions in some of those slots, with weights of 1. Nothing counts as drawn."""
        with self._lock:
            newest = self._head - 1
            ids = torch.from_numpy(newest - (newest - slots) % self._capacity).to(self._device)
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

    def clear(self) -> None:
        with self._lock:
            super().clear()
            self._drawable.fill(False)
            if self._windows is not None:
                self._windows.clear()

    def differences(self, state: Mapping[str, Any]) -> list[str]:
        """Why this buffer could not load a saved state, in words. Empty if it could."""
        saved = {"capacity": state["capacity"], **state["extra"]}
        own = {"capacity": self._capacity, **self._shape()}
        return [f"{name} was {saved[name]}" for name in own if saved[name] != own[name]]

    def _commit(self, added: int, step: n_step.Step) -> None:
        """Hold the new rows, which cannot be drawn yet, and release those that are complete."""
        assert self._storage is not None
        head = self._head
        if added:
            self._sampler.add(added, None, True)
            self._head += added
        if len(step.slots):
            self._storage.scatter(_OUTCOME, step.slots, step.outcomes)
            self._sampler.release(step.ids.to(self._device) if self._on_card else step.ids)
        self._size += n_step.tally(self._drawable, head, added, step.slots)

    def _allocate(self, obs: Mapping[str, Any], action: Any) -> None:
        if not isinstance(obs, Mapping) or not obs:
            raise TypeError("obs must be a dict of arrays, such as {'obs': array}.")
        layout = layout_of({key: self._per_env("obs", value) for key, value in obs.items()})
        column = Column(0, *layout_of({"action": self._per_env("action", action)})["action"])
        windows = n_step.Windows(self._num_envs, self._n_steps, self._gamma, column)
        layout[_OUTCOME] = ((windows.outcome_bytes,), torch.uint8)
        storage = Storage(self._capacity, layout, self._device)
        self._action, self._windows = column, windows
        self._attach(storage)

    def _attach(self, storage: Storage | None) -> None:
        super()._attach(storage)
        if storage is None or self._action is None:
            return
        obs = {key: column for key, column in storage.columns.items() if key != _OUTCOME}
        self._keys = {key: (self._num_envs, *column.shape) for key, column in obs.items()}
        at = storage.columns[_OUTCOME].offset
        outcome = [
            Column(at + n_step.LINK, (), torch.int64),
            self._action._replace(offset=at + n_step.ACTION),
            Column(at + n_step.REWARD, (), torch.float32),
            Column(at + n_step.DISCOUNT, (), torch.float32),
        ]
        self._read = self._backend.reader(storage.rows, [*outcome, *obs.values()])
        self._read_outcome = self._backend.reader(storage.rows, outcome[2:])
        self._read_obs = self._backend.reader(storage.rows, list(obs.values()))

    def _per_env(self, name: str, value: Any) -> NDArray[Any]:
        return _checked(name, value, (self._num_envs, *np.shape(value)[1:]))

    def _observations(self, name: str, obs: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
        if obs.keys() != self._keys.keys():
            raise ValueError(f"{name} has keys {list(obs)}, but must have {list(self._keys)}.")
        return {key: _checked(name, obs[key], shape) for key, shape in self._keys.items()}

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
        windows = n_step.Windows(self._num_envs, self._n_steps, self._gamma, action)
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


def _checked(name: str, value: Any, shape: tuple[int, ...]) -> NDArray[Any]:
    array = np.asarray(value)
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, but must have {shape}.")
    if array.dtype.kind not in "fiub":
        raise TypeError(f"{name} must hold numbers, not {array.dtype}.")
    return array
