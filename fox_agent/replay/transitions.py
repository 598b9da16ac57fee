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
from fox_agent.replay.base import BaseReplay
from fox_agent.replay.fields import Nesting, as_array, as_ids, cast_array, shaped_array, typed_array
from fox_agent.replay.frames import FramePlan, find_stacking, possible_stackings
from fox_agent.replay.n_step import (
    GAP_BYTES,
    NStepAccumulator,
    StepFlags,
    StepRows,
    update_drawable,
)
from fox_agent.replay.options import (
    MAX_BATCH_SIZE,
    MAX_ENVS,
    MAX_N_STEPS,
    SamplingOptions,
    checked_float,
    checked_int,
)
from fox_agent.replay.storage import Layout, Storage, host_dtype, layout_of
from fox_kernels.interface import Backend, Column
from fox_kernels.state import PADDING
from fox_kernels.transfers import PendingUpload

_OUTCOME = "<outcome>"

Arrays = dict[str, NDArray[Any]]
Specs = dict[str, tuple[tuple[int, ...], np.dtype]]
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
    """B sequences of L consecutive transitions: the fields of `TransitionBatch`, as (B, L, ...).

    Attributes:
        indices: (B, L) ids, and -1 for padding, which `update_priorities` ignores.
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
            n-step return is still open, cannot be drawn, so `len` stays a little below it.
        num_envs: How many envs each `add` holds a step of.
        n_steps: The length of the returns.
        gamma: Their discount.
        **options: The sampling options of `PrioritizedReplay`. Its other arguments are the same.
    """

    _FORMAT = "TransitionReplay"
    _READS_PER_ITEM = 2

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
        self._num_envs = checked_int("num_envs", num_envs, 1, MAX_ENVS)
        self._n_steps = checked_int("n_steps", n_steps, 1, MAX_N_STEPS)
        self._gamma = checked_float("gamma", gamma, 0, 1)
        least = 2 * self._num_envs * (self._n_steps + 1)
        if checked_int("capacity", capacity, 1) < least:
            raise InvalidInputError(
                f"A replay buffer for {num_envs} envs and {n_steps}-step returns needs a capacity "
                f"of at least {least}, not {capacity}."
            )
        super().__init__(
            capacity, SamplingOptions.from_keywords(options), device, seed, backend, directory
        )
        self._nesting = Nesting([])
        self._last_obs: dict[str, bytes] | None = None  # each env's latest observation
        self._accumulator: NStepAccumulator | None = None
        self._drawable = np.zeros(self._capacity, bool)  # so that len() never waits for a device

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> TransitionReplay:
        """Return a buffer on the host with this state and its settings."""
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

    def _add_with_uploads(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        flags: StepFlags,
        extra_uploads: Sequence[PendingUpload],
    ) -> None:
        """Like `add`, for the agent, and upload `extra_uploads` to the GPU in the same copy.

        Observations that are tensors are trusted to be well formed, on the device, and to follow
        from the last step.
        """
        storage, accumulator = self._storage, self._accumulator
        on_device = isinstance(next(iter(obs.values())), Tensor)
        if not on_device or storage is None or accumulator is None or storage.frames:
            self._add(obs, action, reward, next_obs, flags, extra_uploads)
            return
        with self._lock:
            if self._interrupted or self._forked:
                self._before_write()
            accumulator.set_step(action, reward, flags)
            accumulator.restarted.fill(False)
            call_id, head = next(accumulator.call_ids), self._sampler.head
            where = storage, self._nesting, accumulator, call_id, head
            if not self._with_retry(self._store, *where, obs, next_obs, {}, extra_uploads):
                raise self._overflow_error(accumulator)

    def _add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        flags: StepFlags,
        extra_uploads: Sequence[PendingUpload],
    ) -> None:
        with self._lock:
            if self._interrupted or self._forked:
                self._before_write()
            storage, accumulator = self._storage, self._accumulator
            if storage is None or accumulator is None:
                nesting, layout, accumulator = self._infer_layout(obs, action)
                specs = self._specs_of(layout)
            else:
                nesting, specs = self._nesting, self._specs
            obs = _observations("obs", nesting.flatten(obs), specs)
            next_obs = _observations("next_obs", nesting.flatten(next_obs), specs)
            accumulator.set_step(action, reward, flags)
            if storage is not None:
                self._detect_restarts(accumulator, obs)
            elif accumulator.valid.any():
                storage = self._allocate(layout, accumulator, obs, next_obs)
            else:
                return
            plans = self._plan_frames(storage, accumulator, obs, next_obs) if storage.frames else {}
            where = storage, nesting, accumulator, next(accumulator.call_ids), self._sampler.head
            if not self._with_retry(self._store, *where, obs, next_obs, plans, extra_uploads):
                raise self._overflow_error(accumulator)

    def _overflow_error(self, accumulator: NStepAccumulator) -> InvalidTypeError:
        return InvalidTypeError(
            f"Returns are stored as float32, which cannot hold {self._n_steps} of the "
            f"rewards {accumulator.reward}. Scale the rewards down."
        )

    def cut(self) -> None:
        """Truncate every running episode, so that its last steps can be drawn before a reset."""
        with self._lock:
            self._before_write()
            if self._accumulator is not None:
                self._with_retry(self._cut, self._accumulator, next(self._accumulator.call_ids))

    def sample(self, batch_size: int) -> TransitionBatch:
        """Draw a batch. If there are fewer transitions than that, they repeat."""
        with self._lock:
            ids, weights, top = self._draw(batch_size)
            link, action, reward, discount, *obs = self._read(ids)
            nest = self._nesting.nest
            next_obs = nest(self._read_obs(link))
        return TransitionBatch(nest(obs), action, reward, discount, next_obs, ids, weights, top)

    def sample_sequences(self, batch_size: int, length: int) -> SequenceBatch:
        """Draw transitions as `sample` does, each with the `length - 1` that follow it in its env.

        A sequence never passes the end of its episode or the newest transition: see `mask`.
        """
        with self._lock:
            size = self._checked_batch_size(batch_size)
            if type(length) is not int or not 0 < size * length <= self._largest_batch:
                length = checked_int("length", length, 1, MAX_BATCH_SIZE // size)
                self._require_batch_memory(size * length, "Lower batch_size or length.")
                self._largest_batch = max(size * length, self._largest_batch)
            starts, weights, _ = self._draw(size)
            ids, mask = self._backend.follow(
                *self._gaps, self._sampler.state.priority, starts, length
            )
            return SequenceBatch(
                *self._read_transitions(ids), ids.where(mask, PADDING), weights, mask
            )

    def get(self, indices: Any) -> TransitionBatch:
        """Return the transitions with these ids, with weights of 1. Nothing counts as drawn.

        An id that could not be drawn is refused. On a GPU that check waits for the device.
        """
        with self._lock:
            return self._unweighted_batch(self._checked_ids(indices).clone())

    def outcomes(self) -> tuple[NDArray[np.int64], NDArray[np.float32], NDArray[np.float32]]:
        """Return the slot, reward and discount of every drawable transition, on the host."""
        with self._lock:
            self._before_read()
            slots = np.flatnonzero(self._drawable)
            if self._storage is None:
                return slots, np.zeros(0, np.float32), np.zeros(0, np.float32)
            rewards, discounts = self._read_outcome(torch.from_numpy(slots).to(self._device))
        return slots, rewards.cpu().numpy(), discounts.cpu().numpy()

    def actions(self) -> NDArray[Any]:
        """Return the action of every drawable transition, on the host."""
        with self._lock:
            self._before_read()
            if self._storage is None:
                return np.zeros(0, np.int64)
            slots = torch.from_numpy(np.flatnonzero(self._drawable)).to(self._device)
            return self._read_action(slots)[0].cpu().numpy()

    def peek(self, slots: NDArray[np.int64]) -> TransitionBatch:
        """Like `get`, for slots that `outcomes` gave."""
        with self._lock:
            self._before_read()
            slots = as_ids(slots, torch.device("cpu")).numpy()
            inside = ((slots >= 0) & (slots < self._capacity)).all()
            if self._storage is None or not (inside and self._drawable[slots].all()):
                raise InvalidInputError("peek takes only slots that outcomes() now gives.")
            return self._unweighted_batch(as_ids(self._sampler.ids_of(slots), self._device))

    def _unweighted_batch(self, ids: Tensor) -> TransitionBatch:
        weights = torch.ones_like(ids, dtype=torch.float32)
        return TransitionBatch(*self._read_transitions(ids), ids, weights, weights == 0)

    def _read_transitions(self, ids: Tensor) -> tuple[Any, Tensor, Tensor, Tensor, Any]:
        """Return obs, action, reward, discount and next_obs, for ids of any shape."""
        link, *fields = self._read(ids.view(-1))
        fields = [
            field.view(ids.shape + field.shape[1:]) for field in fields + self._read_obs(link)
        ]
        nest, middle = self._nesting.nest, 3 + len(self._specs)
        return nest(fields[3:middle]), fields[0], fields[1], fields[2], nest(fields[middle:])

    def differences(self, state: Mapping[str, Any]) -> list[str]:
        """Return a phrase such as "n_steps was 3" for each setting that differs in a state."""
        saved = {"capacity": state["capacity"], **state["extra"]}
        own = {"capacity": self._capacity, **self._n_step_settings()}
        return [f"{name} was {saved[name]}" for name in own if saved[name] != own[name]]

    def _store(
        self,
        storage: Storage,
        nesting: Nesting,
        accumulator: NStepAccumulator,
        call_id: int,
        first: int,
        obs: Arrays,
        next_obs: Arrays,
        plans: dict[str, FramePlan],
        extra_uploads: Sequence[PendingUpload],
    ) -> bool:
        """Store the accumulator's step. Return False, with no change, if rewards are too large."""
        step = accumulator.advance(call_id, first, self._capacity)
        if step is None:
            return False
        if storage is not self._storage:
            self._accumulator, self._nesting = accumulator, nesting
            self._set_storage(storage)
        head = first + len(step.starting) + len(step.continuing)
        if not self._on_gpu:
            self._write(storage, step, first, obs, next_obs, plans)
            self._commit(first, head, step, step.ids)
            return True
        ids: list[Tensor] = []
        with storage.uploads.batched():
            self._write(storage, step, first, obs, next_obs, plans)
            storage.uploads.post((step.id_array, ids.append), *extra_uploads)
        self._commit(first, head, step, ids[0])
        return True

    def _write(
        self,
        storage: Storage,
        step: StepRows,
        head: int,
        obs: Arrays,
        next_obs: Arrays,
        plans: dict[str, FramePlan],
    ) -> None:
        """Write the new rows' observations, and the outcomes of the rows that are now complete."""
        on_device = isinstance(next(iter(obs.values())), Tensor)
        if on_device:
            self._last_obs = None
        else:
            self._remember_obs(next_obs, step.continuing)
        for key, plan in plans.items():
            storage.frames[key].write(plan)
            obs, next_obs = obs | {key: plan.obs}, next_obs | {key: plan.next_obs}
        for envs, source in ((step.starting, obs), (step.continuing, next_obs)):
            if len(envs) == self._num_envs:
                storage.write(head, len(envs), source)
            elif len(envs) and on_device:
                storage.uploads.post((envs, functools.partial(_write_envs, storage, head, source)))
            elif len(envs):
                _write_envs(storage, head, source, envs)
            head += len(envs)
        if len(step.slots):
            storage.scatter(_OUTCOME, step.slots, step.outcomes)

    def _detect_restarts(self, accumulator: NStepAccumulator, obs: Arrays) -> None:
        """Mark the envs whose `obs` is not their last `next_obs`, bytewise so that NaN matches."""
        accumulator.restarted.fill(False)
        if self._last_obs is None:  # after a load
            rows = self._read_obs(as_ids(accumulator.latest_rows().clip(0), self._device))
            self._last_obs = {
                key: part.cpu().view(-1).view(torch.uint8).numpy().tobytes()
                for key, part in zip(self._specs, rows, strict=True)
            }
        for key, last in self._last_obs.items():
            if (seen := obs[key].tobytes()) != last:
                row = f"V{len(seen) // self._num_envs}"
                accumulator.restarted |= np.frombuffer(seen, row) != np.frombuffer(last, row)

    def _remember_obs(self, next_obs: Arrays, envs: NDArray[np.int64]) -> None:
        last = {}
        for key, value in next_obs.items():
            if self._last_obs is not None and len(envs) < self._num_envs:
                merged = np.frombuffer(self._last_obs[key], value.dtype).reshape(value.shape).copy()
                merged[envs] = value[envs]
                value = merged
            last[key] = value.tobytes()
        self._last_obs = last

    def _plan_frames(
        self, storage: Storage, accumulator: NStepAccumulator, obs: Arrays, next_obs: Arrays
    ) -> dict[str, FramePlan]:
        stepping = np.flatnonzero(accumulator.valid).tolist()
        ending = set(np.flatnonzero(accumulator.terminated).tolist())
        return {
            key: frames.plan(self._sampler.head, obs[key], next_obs[key], stepping, ending)
            for key, frames in storage.frames.items()
        }

    def _cut(self, accumulator: NStepAccumulator, call_id: int) -> None:
        assert self._storage is not None
        step = accumulator.cut(call_id, self._sampler.head, self._capacity)
        if len(step.slots):
            self._storage.scatter(_OUTCOME, step.slots, step.outcomes)
        self._commit(self._sampler.head, self._sampler.head, step, step.ids.to(self._device))

    def _commit(self, first: int, head: int, step: StepRows, ids: Tensor) -> None:
        """Hold the new rows, which cannot be drawn yet, and release those that are complete."""
        self._sampler.add_until(head, held=True)
        if len(step.slots):
            self._sampler.release(ids)
        self._sampler.size += update_drawable(self._drawable, first, head - first, step.slots)

    def _clear(self, window: Tensor) -> None:
        super()._clear(window)
        self._drawable.fill(False)
        if self._accumulator is not None:
            self._accumulator.clear()

    def _infer_layout(self, obs: Any, action: Any) -> tuple[Nesting, Layout, NStepAccumulator]:
        """Return the nesting, the layout and an accumulator that suit the first step."""
        nesting = Nesting.of(obs)
        fields = {
            key: self._first_value("obs", value) for key, value in nesting.flatten(obs).items()
        }
        column = Column(0, *layout_of({"action": self._first_value("action", action)})["action"])
        accumulator = NStepAccumulator(self._num_envs, self._n_steps, self._gamma, column)
        return nesting, layout_of(fields), accumulator

    def _allocate(
        self, layout: Layout, accumulator: NStepAccumulator, obs: Arrays, next_obs: Arrays
    ) -> Storage:
        """Return new storage, with frame stacks detected from the first step.

        A terminal step's `next_obs` is never used, so it counts only if every env terminated.
        """
        continuing, stacks = accumulator.valid & ~accumulator.terminated, {}
        envs = continuing if continuing.any() else accumulator.valid
        for key, spec in layout.items():
            candidates = possible_stackings(*spec, self._num_envs, self._capacity)
            if candidates and (
                stacking := find_stacking(candidates, obs[key][envs], next_obs[key][envs])
            ):
                stacks[key] = stacking
        layout = (
            layout
            | {key: stacking.row_field for key, stacking in stacks.items()}
            | _outcome_layout(accumulator)
        )
        return Storage(self._capacity, layout, self._device, stacks, self._directory)

    def _set_storage(self, storage: Storage | None) -> None:
        if storage is not None and self._accumulator is not None:
            self._bind_readers(storage, self._accumulator)
        super()._set_storage(storage)

    def _bind_readers(self, storage: Storage, accumulator: NStepAccumulator) -> None:
        obs = self._nesting.names
        given = storage.layout | {key: (s.shape, s.dtype) for key, s in storage.stacks.items()}
        self._specs = self._specs_of({key: given[key] for key in obs})
        at, size = storage.columns[_OUTCOME].offset, storage.columns[_OUTCOME].nbytes
        self._gaps = storage.rows, at + size - GAP_BYTES
        outcome = accumulator.outcome_columns(at)
        self._read = storage.reader(self._backend, [*outcome, *obs])
        self._read_action = storage.reader(self._backend, outcome[1:2])
        self._read_outcome = storage.reader(self._backend, outcome[2:])
        self._read_obs = storage.reader(self._backend, obs)

    def _first_value(self, name: str, value: Any) -> NDArray[Any]:
        """Return a first value in the dtype to store: its own, or float32 for Python floats."""
        if isinstance(value, Mapping):
            raise InvalidTypeError(f"{name} must be one array, not a dict. Concatenate its parts.")
        array = as_array(name, value)
        array = shaped_array(name, array, (self._num_envs, *array.shape[1:]))
        if array.dtype == np.float64 and not hasattr(value, "dtype"):
            return cast_array(name, array, np.dtype(np.float32))
        return array

    def _specs_of(self, layout: Layout) -> Specs:
        return {
            key: ((self._num_envs, *shape), host_dtype(dtype))
            for key, (shape, dtype) in layout.items()
        }

    @classmethod
    def _saved_arguments(cls, state: Mapping[str, Any]) -> dict[str, Any]:
        arguments = super()._saved_arguments(state)
        return arguments | {name: state["extra"][name] for name in ("num_envs", "n_steps", "gamma")}

    def _arguments(self) -> dict[str, Any]:
        return super()._arguments() | self._n_step_settings()

    def _n_step_settings(self) -> dict[str, Any]:
        return {"num_envs": self._num_envs, "n_steps": self._n_steps, "gamma": self._gamma}

    def _extra_state(self) -> dict[str, Any]:
        if self._accumulator is None:
            return self._n_step_settings() | {"action": None}
        _, shape, dtype = self._accumulator.action_column
        action = [list(shape), str(dtype).removeprefix("torch.")]
        parts = {"windows": self._accumulator.state_dict(), "nesting": self._nesting.to_plain()}
        return self._n_step_settings() | {"action": action} | parts

    def _parse_extra_state(self, state: Mapping[str, Any]) -> Any:
        extra = state["extra"]
        for name, value in self._n_step_settings().items():
            if extra[name] != value:
                raise InvalidInputError(
                    f"The replay was saved with {name}={extra[name]}, and cannot be loaded with "
                    f"{name}={value}. Use the saved value, or start with an empty buffer."
                )
        if extra["action"] is None:
            return None, Nesting([])
        action = Column(0, tuple(extra["action"][0]), getattr(torch, extra["action"][1]))
        accumulator = NStepAccumulator(self._num_envs, self._n_steps, self._gamma, action)
        accumulator.load_state_dict(extra["windows"])
        names = [name for name in state["storage"]["layout"] if name != _OUTCOME]
        return accumulator, Nesting.for_fields(extra.get("nesting"), names)

    def _widened_fields(self, extra: Any) -> Layout:
        return _outcome_layout(extra[0])

    def _install(self, storage: Storage | None, extra: Any) -> None:
        (self._accumulator, self._nesting), self._last_obs = extra, None
        self._set_storage(storage)
        self._drawable = (self._sampler.state.priority[: self._capacity] > 0).cpu().numpy()
        if self._accumulator is not None:
            self._accumulator.drop_inconsistent(self._sampler.head, self._drawable)


def _write_envs(storage: Storage, head: int, source: Mapping[str, Any], envs: Any) -> None:
    storage.write(head, len(envs), {key: value[envs] for key, value in source.items()})


def _outcome_layout(accumulator: NStepAccumulator) -> Layout:
    return {_OUTCOME: ((accumulator.outcome_bytes,), torch.uint8)}


def _observations(name: str, obs: Mapping[str, Any], specs: Specs) -> Arrays:
    if obs.keys() != specs.keys():
        raise InvalidInputError(f"{name} has keys {list(obs)}, but must have {list(specs)}.")
    arrays = {}
    for key, (shape, dtype) in specs.items():
        arrays[key] = typed_array(name, obs[key], shape, dtype)
    return arrays
