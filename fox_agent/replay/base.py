"""The base class of every buffer: the public calls on priorities, and the checks around a draw.

It joins `sampler.py`, which chooses ids, to `storage.py`, which holds rows. It inherits its lock
and its retry from `guard.py`, and saving and loading from `persistence.py`.
"""

from __future__ import annotations

import os
import secrets
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fox_agent.errors import InvalidInputError, SettingError
from fox_agent.replay.fields import as_errors, as_ids, is_kernel_ready
from fox_agent.replay.memory import check_directory, require_capacity, require_memory
from fox_agent.replay.options import MAX_BATCH_SIZE, SamplingOptions, checked_float, checked_int
from fox_agent.replay.persistence import Persistent
from fox_agent.replay.sampler import PrioritySampler
from fox_agent.replay.storage import Storage
from fox_kernels import replay_device
from fox_kernels.dispatch import backend_for
from fox_kernels.interface import Backend
from fox_kernels.state import LARGEST, MAX_CAPACITY, SMALLEST, Counter

_MANY_STEPS = 2**32  # a `step` this long is clamped to the end of the annealing
_DRAW_BYTES = 64  # at most, for each row of a batch: its id, weight and the like


class BaseReplay(Persistent):
    """A `PrioritySampler` that chooses ids, and a `Storage` of rows that a subclass lays out."""

    _READS_PER_ITEM = 1  # rows that are read for each item drawn

    @torch.inference_mode(False)  # or else the state could not be written outside that mode
    def __init__(
        self,
        capacity: int,
        options: SamplingOptions,
        device: torch.device | str,
        seed: int | None,
        backend: Backend | None,
        directory: str | os.PathLike[str] | None = None,
    ) -> None:
        self._capacity = checked_int("capacity", capacity, 1)
        seed = secrets.randbits(63) if seed is None else checked_int("seed", seed, 0)
        self._backend = backend or backend_for(replay_device(device, for_training=False))
        self._device = self._backend.device
        self._directory = None if directory is None else check_directory(directory, self._device)
        require_capacity(self._capacity, 0, self._device)
        if self._capacity > MAX_CAPACITY:
            raise SettingError("capacity", capacity, f"at most {MAX_CAPACITY:,}")

        self._sampler = PrioritySampler(self._capacity, options, seed, self._backend)
        self._storage = None
        self._on_gpu = self._device.type == "cuda"
        self._on_disk = directory is not None
        self._accelerator = None if self._device.type == "cpu" else self._device
        self._largest_batch = 0  # the largest size that has passed the memory check
        self._warned = False
        super().__init__()

    def __len__(self) -> int:
        """Return the number of items that can be drawn."""
        self._finish_interrupted()
        return self._sampler.size

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self):,} of {self._capacity:,} on {self._device})"

    @property
    def capacity(self) -> int:
        return self._capacity

    @property
    def device(self) -> torch.device:
        """Where the items live, and where batches are returned."""
        return self._device

    @property
    def nbytes(self) -> int:
        """The bytes allocated for the items' fields, which is 0 before the first `add`."""
        return 0 if self._storage is None else self._storage.nbytes

    @property
    def beta(self) -> float:
        """The importance weights' present exponent. On a GPU, reading it waits for the device."""
        self._finish_interrupted()
        return self._sampler.settings.beta_at(int(self._sampler.state.counters[Counter.STEPS]))

    def update_priorities(self, indices: Any, errors: Any) -> None:
        """Set each item's priority to `|error| + min_priority`.

        If an id is given twice, the last value wins. An id whose item has been overwritten is
        dropped, and a NaN or infinite error leaves the priority as it was; `metrics` counts both.
        The id -1, which pads a sequence, is ignored.
        """
        sampler, device = self._sampler, self._accelerator
        if not (indices is sampler.latest_ids or is_kernel_ready(indices, torch.int64, device)):
            indices = as_ids(indices, self._device)
        if not is_kernel_ready(errors, torch.float32, device):
            errors = as_errors("errors", errors, self._device)
        count = indices.numel()
        if count != errors.numel():
            raise InvalidInputError(
                f"There must be one error for each index, but indices have shape "
                f"{tuple(indices.shape)} and errors {tuple(errors.shape)}."
            )
        if count:
            with self._lock:
                if self._interrupted or self._forked:
                    self._before_write()
                non_finite = sampler.kernels.update(indices, errors)
            if non_finite:
                self._warn_of_non_finite()

    def scale_priorities(self, factor: float) -> None:
        """Multiply every stored priority by `factor`, for when errors change their units."""
        factor, sampler = checked_float("factor", factor, SMALLEST, LARGEST), self._sampler
        with self._lock:
            self._before_write()
            priority = sampler.state.priority[: sampler.used]
            scaled = (priority.double() * factor).clamp_(SMALLEST, sampler.settings.max_priority)
            self._with_retry(sampler.set_priorities, scaled.mul_(priority > 0))

    def step(self, n: int = 1) -> None:
        """Anneal beta by `n` steps towards `beta_max`."""
        with self._lock:
            if self._interrupted or self._forked:
                self._before_write()
            if type(n) is not int or not 0 <= n < _MANY_STEPS:
                n = checked_int("n", n, 0)
                if n >= _MANY_STEPS:  # or else the counter could overflow
                    taken = int(self._sampler.state.counters[Counter.STEPS])
                    n = min(n, max(0, self._sampler.options.beta_annealing_steps - taken))
            self._sampler.kernels.step(n)

    def refresh(self) -> None:
        """Rank the items now, for top-K and for rank-based priorities."""
        with self._lock:
            self._before_write()
            if self._sampler.ranked_for:  # or else the first sample will, knowing how many to rank
                self._with_retry(self._sampler.rank_if_due, 0, 0)

    def before_replay(self) -> None:
        """Refresh the ranking if due. Call it before each replay of a CUDA graph that samples."""
        with self._lock:
            self._before_write()
            if self._sampler.ranked_for:
                self._with_retry(self._sampler.rank_if_due, self._sampler.countdown, 1)

    @contextmanager
    def _rollback(self) -> Iterator[None]:
        """Undo the draws and the priority updates that are made inside this context."""
        with self._lock:
            self._before_write()
            saved = self._sampler.snapshot()
            try:
                yield
            finally:
                self._with_retry(self._sampler.restore, saved)

    def priorities(self, indices: Any) -> Tensor:
        """Return the priorities of some items, and 0 for those that are no longer stored."""
        ids = as_ids(indices, self._device)
        with self._lock:
            self._finish_interrupted()
            return self._sampler.priorities(ids)

    def metrics(self) -> dict[str, float]:
        """Return statistics for a logger. This reads every priority, so call it rarely."""
        with self._lock:
            self._finish_interrupted()
            metrics = self._sampler.metrics()
        if metrics["non_finite_updates"]:
            self._warn_of_non_finite()
        return metrics

    def clear(self) -> None:
        """Drop every item, and reset the window and the counts. Ids and beta carry on."""
        with self._lock:
            self._before_write()
            self._with_retry(self._clear, self._sampler.next_window())

    def _clear(self, window: Tensor) -> None:
        self._sampler.clear(window)
        self._warned = False
        for frames in self._storage.frames.values() if self._storage else ():
            frames.clear()

    def _set_storage(self, storage: Storage | None) -> None:
        """Call this last when installing storage, since a retry takes it as the sign of success."""
        self._largest_batch, self._storage = 0, storage

    def _draw(self, batch_size: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return a batch's ids, weights and mask of top rows. The caller holds the lock."""
        sampler = self._sampler
        if self._on_gpu and torch.cuda.is_current_stream_capturing():
            return sampler.draw_captured(self._checked_batch_size(batch_size))
        size, top, ranked = sampler.steady
        first, countdown = sampler.batches, sampler.countdown
        has_work = (ranked and countdown <= 0) or self._interrupted or self._forked
        if has_work or type(batch_size) is not int or batch_size != size or not size:
            plan = sampler.plan(self._checked_batch_size(batch_size))
            return self._with_retry(sampler.draw, plan)
        # Fast path for a batch like the last one: `_with_retry(sampler.draw, plan)`, inlined.
        try:
            drawn = sampler.kernels.sample(size, top)
            sampler.latest_ids, sampler.batches = drawn[0], first + 1
            sampler.countdown = countdown - ranked
        except BaseException:
            # A plain tuple, since a second Ctrl-C could land in the call of `DrawPlan`.
            same_plan = size, top, sampler.ranked_for, countdown, first, first + 1, None
            self._interrupted = sampler.draw, (same_plan,)
            self._finish_interrupted()
            raise
        return drawn

    def _checked_batch_size(self, size: int) -> int:
        """Return the size as an int, if a batch of it can be drawn now."""
        self._before_write()
        if type(size) is not int or not 0 < size <= self._largest_batch:
            size = checked_int("batch_size", size, 1, MAX_BATCH_SIZE)
            if self._storage is not None:
                self._require_batch_memory(size, "Lower batch_size.")
                self._largest_batch = max(size, self._largest_batch)
        if not self._sampler.size:
            raise InvalidInputError("Cannot sample from an empty replay buffer. Add items first.")
        return size

    def _checked_ids(self, indices: Any) -> Tensor:
        """Return the ids as a tensor, if every one is drawable. The caller holds the lock."""
        self._before_read()
        ids = as_ids(indices, self._device)
        if len(missing := ids[self.priorities(ids) == 0]):
            raise InvalidInputError(
                f"No item with the id {int(missing[0])} is stored: it has been overwritten or "
                "cleared, or is not complete yet. priorities(ids) is 0 for each such id."
            )
        if self._storage is None:
            raise InvalidInputError("Cannot read from an empty replay buffer. Add items first.")
        self._require_batch_memory(ids.numel(), "Ask for fewer ids.")
        return ids

    def _require_batch_memory(self, count: int, advice: str) -> None:
        assert self._storage is not None
        needed = count * (self._READS_PER_ITEM * self._storage.read_bytes + _DRAW_BYTES)
        require_memory(f"A batch of {count:,}", needed, self._device, advice)

    def _warn_of_non_finite(self) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                "Some errors given to the replay buffer were NaN or infinite, so those items kept "
                "their priorities. Check the rewards and the learning rate. This is reported once; "
                "metrics()['non_finite_updates'] keeps count.",
                RuntimeWarning,
                stacklevel=3,
            )
