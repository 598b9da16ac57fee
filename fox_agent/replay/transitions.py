"""Prioritized n-step transitions from a vector env, with each observation stored once."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fox_agent.errors import InvalidInputError, InvalidTypeError
from fox_agent.replay import limits, n_step
from fox_agent.replay.base import BaseReplay
from fox_agent.replay.frames import FramePlan, find_stacking, stackings
from fox_agent.replay.nesting import Nesting
from fox_agent.replay.options import Options, real, whole
from fox_agent.replay.storage import Layout, Storage, carrier, layout_of
from fox_agent.replay.values import as_array, as_ids, cast_array
from fox_kernels.interface import Backend, Column
from fox_kernels.state import PADDING
from fox_kernels.transfers import Parcel

_OUTCOME = "<outcome>"

Arrays = dict[str, NDArray[Any]]
Flags = tuple[Any, Any, Any, Any]
"""Which envs are terminated, truncated, valid and exploratory."""
Kinds = dict[str, tuple[tuple[int, ...], np.dtype]]
"""The shape and dtype of one step's array of each observation."""


class TransitionBatch(NamedTuple):
    """A sample of B transitions. The target is `reward + discount * value(next_obs)`.

    Attributes:
        obs: A (B, ...) tensor, or dicts of them, as it was added.
        reward: (B,) the discounted sum of k <= n raw rewards.
        discount: (B,) `gamma ** k`, or 0 if the episode terminated.
        next_obs: The observation k steps later. Where `discount` is 0 it is just `obs` again.
        top: (B,) true for the rows that top-K chose.
    """

    obs: Any
    action: Tensor
    reward: Tensor
    discount: Tensor
    next_obs: Any
    indices: Tensor
    weights: Tensor
    top: Tensor


class SequenceBatch(NamedTuple):
    """B runs of L consecutive transitions, each as in `TransitionBatch`, so shaped (B, L, ...).

    Attributes:
        indices: (B, L) ids, and -1 for padding, which `update_priorities` passes over.
        weights: (B,) the weight of each sequence.
        mask: (B, L) true for real steps. After its episode's end, or the newest transition, a
            sequence is padded with copies of its last step.
    """

    obs: Any
    action: Tensor
    reward: Tensor
    discount: Tensor
    next_obs: Any
    indices: Tensor
    weights: Tensor
    mask: Tensor


class TransitionReplay(BaseReplay):
    """Prioritized n-step transitions of several envs. Observations and frames are stored once.

    Args:
        capacity: The most observations it holds. The last of a truncated episode, and those whose
            n-step window is still open, cannot be drawn, so `len` stays a little below it.
        num_envs: How many envs each `add` holds a step of.
        n_steps: The length of the returns.
        gamma: Their discount.
        **options: The sampling options of `PrioritizedReplay`. Its other arguments are the same.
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
        directory: str | os.PathLike[str] | None = None,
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
        super().__init__(capacity, Options.from_keywords(options), device, seed, backend, directory)
        self._nesting = Nesting([])
        self._expected: dict[str, bytes] | None = None  # each env's latest observation
        self._windows: n_step.Windows | None = None
        self._drawable = np.zeros(self._capacity, bool)  # so that len() never waits for a device

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> TransitionReplay:
        """The buffer that gave `state`, on the host."""
        replay = cls(**cls._saved_arguments(state))
        replay.load_state_dict(state)
        return replay

    def add(
        self,
        obs: Any,
        action: NDArray[Any],
        reward: NDArray[Any],
        next_obs: Any,
        terminated: NDArray[Any],
        truncated: NDArray[Any],
        valid: NDArray[Any] | None = None,
        exploratory: NDArray[Any] | None = None,
    ) -> None:
        """Copy in one step of every env. All arrays have the envs as their leading dimension.

        An observation is an array, or dicts of them. `next_obs` is the true successor, so the final
        observation at an episode's end. If an env's `obs` is not its previous `next_obs`, that
        episode counts as truncated there.
        An env whose `valid` is false made no transition, as on the step that only resets it.
        The returns of earlier steps stop before an action that is `exploratory`, and bootstrap.
        """
        self._add(obs, action, reward, next_obs, (terminated, truncated, valid, exploratory), ())

    def _add_own(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        flags: Flags,
        cargo: Sequence[Parcel],
    ) -> None:
        """The agent's `add`. Its `cargo` may travel to a GPU with the step.

        Tensors are trusted to be well formed, on the device, and to follow on from the last step.
        """
        storage, windows = self._storage, self._windows
        is_resident = isinstance(next(iter(obs.values())), Tensor)
        if not is_resident or storage is None or windows is None or storage.frames:
            self._add(obs, action, reward, next_obs, flags, cargo)
            return
        with self._lock:
            self._prepare()
            self._fill(windows, action, reward, *flags)
            windows.jumped.fill(False)
            self._advance(storage, self._nesting, windows, obs, next_obs, {}, cargo)

    def _add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        flags: Flags,
        cargo: Sequence[Parcel],
    ) -> None:
        with self._lock:
            self._prepare()
            storage, windows = self._storage, self._windows
            if storage is None or windows is None:
                nesting, layout, windows = self._first_sight(obs, action)
                kinds = self._kinds_of(layout)
            else:
                nesting, kinds = self._nesting, self._kinds
            obs = _observations("obs", nesting.flatten(obs), kinds)
            next_obs = _observations("next_obs", nesting.flatten(next_obs), kinds)
            self._fill(windows, action, reward, *flags)
            if storage is not None:
                self._find_jumps(windows, obs)
            elif windows.valid.any():
                storage = self._allocate(layout, windows, obs, next_obs)
            else:
                return
            plans = self._plan_frames(storage, windows, obs, next_obs) if storage.frames else {}
            self._advance(storage, nesting, windows, obs, next_obs, plans, cargo)

    def _fill(self, windows: n_step.Windows, action: Any, reward: Any, *flags: Any) -> None:
        terminated, truncated, valid, exploratory = flags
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

    def _advance(
        self, storage: Storage, nesting: Nesting, windows: n_step.Windows, *step: Any
    ) -> None:
        where = storage, nesting, windows, next(windows.turns), self._head
        if not self._surely(self._store, *where, *step):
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

    def sample_sequences(self, batch_size: int, length: int) -> SequenceBatch:
        """Draw transitions as `sample` does, each with the `length - 1` that follow it in its env.

        A sequence never passes the end of its episode or the newest transition: see `mask`.
        """
        with self._lock:
            size = self._checked_batch(batch_size)
            if type(length) is not int or not 0 < size * length <= self._largest_batch:
                length = whole("length", length, 1, limits.BATCH_SIZE // size)
                self._require_reading(size * length, "Lower batch_size or length.")
                self._largest_batch = max(size * length, self._largest_batch)
            starts, weights, _ = self._draw(size)
            ids, mask = self._backend.follow(*self._gaps, self._state.priority, starts, length)
            return SequenceBatch(*self._shaped(ids), ids.where(mask, PADDING), weights, mask)

    def get(self, indices: Any) -> TransitionBatch:
        """The transitions with these ids, with weights of 1. Nothing counts as drawn.

        An id that could not be drawn is refused. On a GPU that check waits for the device.
        """
        with self._lock:
            return self._undrawn(self._stored(indices).clone())

    def outcomes(self) -> tuple[NDArray[np.int64], NDArray[np.float32], NDArray[np.float32]]:
        """The slot, reward and discount of every transition that can be drawn, on the host."""
        with self._lock:
            self._prepare_to_read()
            slots = np.flatnonzero(self._drawable)
            if self._storage is None:
                return slots, np.zeros(0, np.float32), np.zeros(0, np.float32)
            rewards, discounts = self._read_outcome(torch.from_numpy(slots).to(self._device))
        return slots, rewards.cpu().numpy(), discounts.cpu().numpy()

    def actions(self) -> NDArray[Any]:
        """The action of every transition that can be drawn, on the host."""
        with self._lock:
            self._prepare_to_read()
            if self._storage is None:
                return np.zeros(0, np.int64)
            slots = torch.from_numpy(np.flatnonzero(self._drawable)).to(self._device)
            return self._read_action(slots)[0].cpu().numpy()

    def peek(self, slots: NDArray[np.int64]) -> TransitionBatch:
        """The transitions in some of those slots, with weights of 1. Nothing counts as drawn."""
        with self._lock:
            self._prepare_to_read()
            slots = as_ids(slots, torch.device("cpu")).numpy()
            inside = ((slots >= 0) & (slots < self._capacity)).all()
            if self._storage is None or not (inside and self._drawable[slots].all()):
                raise InvalidInputError("peek takes only slots that outcomes() now gives.")
            newest = self._head - 1
            return self._undrawn(as_ids(newest - (newest - slots) % self._capacity, self._device))

    def _undrawn(self, ids: Tensor) -> TransitionBatch:
        weights = torch.ones_like(ids, dtype=torch.float32)
        return TransitionBatch(*self._shaped(ids), ids, weights, weights == 0)

    def _shaped(self, ids: Tensor) -> tuple[Any, Tensor, Tensor, Tensor, Any]:
        """The first five fields of a batch, for ids of any shape."""
        link, *fields = self._read(ids.view(-1))
        fields = [
            field.view(ids.shape + field.shape[1:]) for field in fields + self._read_obs(link)
        ]
        nest, middle = self._nesting.nest, 3 + len(self._kinds)
        return nest(fields[3:middle]), fields[0], fields[1], fields[2], nest(fields[middle:])

    def _batch(self, ids: Tensor, weights: Tensor, top: Tensor) -> TransitionBatch:
        link, action, reward, discount, *obs = self._read(ids)
        nest = self._nesting.nest
        next_obs = nest(self._read_obs(link))
        return TransitionBatch(nest(obs), action, reward, discount, next_obs, ids, weights, top)

    def differences(self, state: Mapping[str, Any]) -> list[str]:
        """Why this buffer could not load a saved state, in words. Empty if it could."""
        saved = {"capacity": state["capacity"], **state["extra"]}
        own = {"capacity": self._capacity, **self._shape()}
        return [f"{name} was {saved[name]}" for name in own if saved[name] != own[name]]

    def _store(
        self,
        again: bool,
        storage: Storage,
        nesting: Nesting,
        windows: n_step.Windows,
        turn: int,
        first: int,
        obs: Arrays,
        next_obs: Arrays,
        plans: dict[str, FramePlan],
        cargo: Sequence[Parcel],
    ) -> bool:
        """False, and no change, if the rewards are too large."""
        step = windows.advance(turn, first, self._capacity)
        if step is None:
            return False
        if storage is not self._storage:
            self._windows, self._nesting = windows, nesting
            self._attach(storage)
        head = first + len(step.starting) + len(step.continuing)
        if not self._on_gpu:
            self._write(storage, step, first, obs, next_obs, plans)
            self._commit(again, first, head, step, step.ids)
            return True
        ids: list[Tensor] = []
        with storage.uploads.batched():
            self._write(storage, step, first, obs, next_obs, plans)
            storage.uploads.post((step.numbers, ids.append), *cargo)
        self._commit(again, first, head, step, ids[0])
        return True

    def _write(
        self,
        storage: Storage,
        step: n_step.Step,
        head: int,
        obs: Arrays,
        next_obs: Arrays,
        plans: dict[str, FramePlan],
    ) -> None:
        """The new rows' observations, and the outcomes of the rows that are now complete."""
        is_resident = isinstance(next(iter(obs.values())), Tensor)
        if is_resident:
            self._expected = None
        else:
            self._expect(next_obs, step.continuing)
        for key, plan in plans.items():
            storage.frames[key].write(plan)
            obs, next_obs = obs | {key: plan.obs}, next_obs | {key: plan.next_obs}
        for envs, source in ((step.starting, obs), (step.continuing, next_obs)):
            if len(envs) == self._num_envs:
                storage.write(head, len(envs), source)
            elif len(envs) and is_resident:
                storage.uploads.post((envs, functools.partial(_write_some, storage, head, source)))
            elif len(envs):
                _write_some(storage, head, source, envs)
            head += len(envs)
        if len(step.slots):
            storage.scatter(_OUTCOME, step.slots, step.outcomes)

    def _find_jumps(self, windows: n_step.Windows, obs: Arrays) -> None:
        """Bytes are compared, so that NaN equals itself."""
        windows.jumped.fill(False)
        if self._expected is None:  # after a load
            rows = self._read_obs(as_ids(windows.latest_rows().clip(0), self._device))
            self._expected = {
                key: part.cpu().view(-1).view(torch.uint8).numpy().tobytes()
                for key, part in zip(self._kinds, rows, strict=True)
            }
        for key, expected in self._expected.items():
            if (seen := obs[key].tobytes()) != expected:
                row = f"V{len(seen) // self._num_envs}"
                windows.jumped |= np.frombuffer(seen, row) != np.frombuffer(expected, row)

    def _expect(self, next_obs: Arrays, envs: NDArray[np.int64]) -> None:
        expected = {}
        for key, value in next_obs.items():
            if self._expected is not None and len(envs) < self._num_envs:
                merged = np.frombuffer(self._expected[key], value.dtype).reshape(value.shape).copy()
                merged[envs] = value[envs]
                value = merged
            expected[key] = value.tobytes()
        self._expected = expected

    def _plan_frames(
        self, storage: Storage, windows: n_step.Windows, obs: Arrays, next_obs: Arrays
    ) -> dict[str, FramePlan]:
        stepping = np.flatnonzero(windows.valid).tolist()
        ending = set(np.flatnonzero(windows.terminated).tolist())
        return {
            key: frames.plan(self._head, obs[key], next_obs[key], stepping, ending)
            for key, frames in storage.frames.items()
        }

    def _cut(self, again: bool, windows: n_step.Windows, turn: int) -> None:
        assert self._storage is not None
        step = windows.cut(turn, self._head, self._capacity)
        if len(step.slots):
            self._storage.scatter(_OUTCOME, step.slots, step.outcomes)
        self._commit(again, self._head, self._head, step, step.ids.to(self._device))

    def _commit(self, again: bool, first: int, head: int, step: n_step.Step, ids: Tensor) -> None:
        """Hold the new rows, which cannot be drawn yet, and release those that are complete."""
        if self._head < head:
            self._sampler.add(head - first, None, True)
            self._head = head
        if len(step.slots) and not (again and self._state.priority[step.slots[0]] > 0):
            self._sampler.release(ids)
        self._size += n_step.tally(self._drawable, first, head - first, step.slots)

    def _empty(self, again: bool, window: Tensor) -> None:
        super()._empty(again, window)
        self._drawable.fill(False)
        if self._windows is not None:
            self._windows.clear()

    def _first_sight(self, obs: Any, action: Any) -> tuple[Nesting, Layout, n_step.Windows]:
        nesting = Nesting.of(obs)
        fields = {key: self._per_env("obs", value) for key, value in nesting.flatten(obs).items()}
        column = Column(0, *layout_of({"action": self._per_env("action", action)})["action"])
        windows = n_step.Windows(self._num_envs, self._n_steps, self._gamma, column)
        return nesting, layout_of(fields), windows

    def _allocate(
        self, layout: Layout, windows: n_step.Windows, obs: Arrays, next_obs: Arrays
    ) -> Storage:
        """A terminal step's `next_obs` is never used, so it is judged only for want of another."""
        going, stacks = windows.valid & ~windows.terminated, {}
        envs = going if going.any() else windows.valid
        for key, kind in layout.items():
            ways = stackings(*kind, self._num_envs, self._capacity)
            if ways and (way := find_stacking(ways, obs[key][envs], next_obs[key][envs])):
                stacks[key] = way
        layout = layout | {key: way.links for key, way in stacks.items()} | _outcome(windows)
        return Storage(self._capacity, layout, self._device, stacks, self._directory)

    def _attach(self, storage: Storage | None) -> None:
        if storage is not None and self._windows is not None:
            self._bind(storage, self._windows.column)
        super()._attach(storage)

    def _bind(self, storage: Storage, action: Column) -> None:
        obs = self._nesting.names
        given = storage.layout | {key: (s.shape, s.dtype) for key, s in storage.stacks.items()}
        self._kinds = self._kinds_of({key: given[key] for key in obs})
        at, size = storage.columns[_OUTCOME].offset, storage.columns[_OUTCOME].nbytes
        self._gaps = storage.rows, at + size - n_step.GAP_BYTES
        outcome = [
            Column(at + n_step.LINK, (), torch.int64),
            action._replace(offset=at + n_step.ACTION),
            Column(at + n_step.REWARD, (), torch.float32),
            Column(at + n_step.DISCOUNT, (), torch.float32),
        ]
        self._read = storage.reader(self._backend, [*outcome, *obs])
        self._read_action = storage.reader(self._backend, outcome[1:2])
        self._read_outcome = storage.reader(self._backend, outcome[2:])
        self._read_obs = storage.reader(self._backend, obs)

    def _per_env(self, name: str, value: Any) -> NDArray[Any]:
        """A first value, in the dtype to store: its own, or float32 for Python's floats."""
        if isinstance(value, Mapping):
            raise InvalidTypeError(f"{name} must be one array, not a dict. Concatenate its parts.")
        array = as_array(name, value)
        array = _checked(name, array, (self._num_envs, *array.shape[1:]))
        if array.dtype == np.float64 and not hasattr(value, "dtype"):
            return cast_array(name, array, np.dtype(np.float32))
        return array

    def _kinds_of(self, layout: Layout) -> Kinds:
        return {
            key: ((self._num_envs, *shape), carrier(dtype))
            for key, (shape, dtype) in layout.items()
        }

    @classmethod
    def _saved_arguments(cls, state: Mapping[str, Any]) -> dict[str, Any]:
        arguments = super()._saved_arguments(state)
        return arguments | {name: state["extra"][name] for name in ("num_envs", "n_steps", "gamma")}

    def _arguments(self) -> dict[str, Any]:
        return super()._arguments() | self._shape()

    def _shape(self) -> dict[str, Any]:
        return {"num_envs": self._num_envs, "n_steps": self._n_steps, "gamma": self._gamma}

    def _extra_state(self) -> dict[str, Any]:
        if self._windows is None:
            return self._shape() | {"action": None}
        _, shape, dtype = self._windows.column
        action = [list(shape), str(dtype).removeprefix("torch.")]
        parts = {"windows": self._windows.state_dict(), "nesting": self._nesting.to_plain()}
        return self._shape() | {"action": action} | parts

    def _parse_extra_state(self, state: Mapping[str, Any]) -> Any:
        extra = state["extra"]
        for name, value in self._shape().items():
            if extra[name] != value:
                raise InvalidInputError(
                    f"The replay was saved with {name}={extra[name]}, and cannot be loaded with "
                    f"{name}={value}. Use the saved value, or start with an empty buffer."
                )
        if extra["action"] is None:
            return None, Nesting([])
        action = Column(0, tuple(extra["action"][0]), getattr(torch, extra["action"][1]))
        windows = n_step.Windows(self._num_envs, self._n_steps, self._gamma, action)
        windows.load_state_dict(extra["windows"])
        names = [name for name in state["storage"]["layout"] if name != _OUTCOME]
        return windows, Nesting.for_fields(extra.get("nesting"), names)

    def _widened(self, extra: Any) -> Layout:
        return _outcome(extra[0])

    def _adopt(self, storage: Storage | None, extra: Any) -> None:
        (self._windows, self._nesting), self._expected = extra, None
        self._attach(storage)
        self._drawable = (self._state.priority[: self._capacity] > 0).cpu().numpy()
        if self._windows is not None:
            self._windows.keep_sound(self._head, self._drawable)


def _write_some(storage: Storage, head: int, source: Mapping[str, Any], envs: Any) -> None:
    storage.write(head, len(envs), {key: value[envs] for key, value in source.items()})


def _outcome(windows: n_step.Windows) -> Layout:
    return {_OUTCOME: ((windows.outcome_bytes,), torch.uint8)}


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
