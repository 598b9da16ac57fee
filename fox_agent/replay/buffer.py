"""The general-purpose prioritized replay buffer."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fox_agent.errors import InvalidInputError
from fox_agent.replay.base import BaseReplay
from fox_agent.replay.fields import Nesting, as_errors
from fox_agent.replay.options import SamplingOptions
from fox_agent.replay.storage import Array, Storage, layout_of
from fox_kernels.interface import Backend

_STALLED_BATCHES = 100
"""Batches without a new item, after which a buffer with room left no longer counts as filling."""

_new_tuple = tuple.__new__  # what a NamedTuple's constructor calls, in half of its time


class Batch(NamedTuple):
    """A sample of B items. Every tensor is new, and on the buffer's device.

    Attributes:
        data: Each field, (B, ...), in dicts as it was added.
        indices: (B,) int64 ids, for `update_priorities`.
        weights: (B,) float32 in (0, 1]. Multiply each item's loss by its weight.
        top: (B,) bool, true for the rows that top-K chose.
    """

    data: dict[str, Any]
    indices: Tensor
    weights: Tensor
    top: Tensor


class PrioritizedReplay(BaseReplay):
    """Prioritized experience replay (Schaul et al. 2016) over any named fields.

    The first `add` fixes the fields, and the oldest items are overwritten once the buffer is full.
    All methods are safe to call from several threads.

    Args:
        capacity: The most items it holds.
        alpha: Items are drawn in proportion to `priority ** alpha`; 0 is uniform.
        beta: The importance weights' first exponent. `step` moves it linearly to `beta_max`.
        beta_max: The final exponent; 1 removes all bias.
        beta_annealing_steps: How many steps that takes; 0 means at once.
        min_priority: Added to each absolute error, so that every item can be drawn.
        cooldown: No item is drawn twice within a window of this many batches. 0 allows repeats.
            "auto" ends a window once the items drawn hold 5% of the mass, so that a high priority
            comes back soon, though never in consecutive batches.
        topk_fraction: The share of each batch that holds the highest priorities not yet drawn.
        strategy: "proportional", or "rank" for a priority of `1 / rank`.
        device: Where items live. Without a back end for it they stay on the host, with a warning.
        seed: Seeds the draws. None takes a random seed.
        max_priority: A cap on priorities.
        window_share: Also end a window once this share of the items has been drawn. Without it, a
            buffer smaller than a fixed window is swept evenly whatever its priorities.
        refresh_interval: Batches between rankings, for top-K and the "rank" strategy. With
            `cooldown="auto"`, top-K ranks a small buffer sooner.
        normalize: Divide weights by the largest of the "batch" (of the previous window, if
            `cooldown` is a number above 1) or by the largest possible in the "buffer".
        directory: Keep the items in a memory-mapped file in this folder, for a buffer that is
            larger than the memory. The file is deleted with the buffer: use `save` to keep it.
        backend: Kernels to use in place of the device's own, for tests.
    """

    _FORMAT = "PrioritizedReplay"

    def __init__(
        self,
        capacity: int,
        alpha: float = 0.6,
        beta: float = 0.4,
        beta_max: float = 1.0,
        beta_annealing_steps: int = 500_000,
        min_priority: float = 1e-6,
        cooldown: int | Literal["auto"] = "auto",
        topk_fraction: float = 0.2,
        strategy: str = "proportional",
        device: torch.device | str = "cpu",
        seed: int | None = None,
        *,
        max_priority: float | None = None,
        window_share: float | None = None,
        refresh_interval: int = 50,
        normalize: str = "batch",
        directory: str | os.PathLike[str] | None = None,
        backend: Backend | None = None,
    ) -> None:
        options = SamplingOptions(
            alpha=alpha,
            beta=beta,
            beta_max=beta_max,
            beta_annealing_steps=beta_annealing_steps,
            min_priority=min_priority,
            max_priority=max_priority,
            cooldown=cooldown,
            window_share=window_share,
            topk_fraction=topk_fraction,
            refresh_interval=refresh_interval,
            strategy=strategy,  # type: ignore[arg-type]
            normalize=normalize,  # type: ignore[arg-type]
        )
        super().__init__(capacity, options, device, seed, backend, directory)
        self._nesting = Nesting([])
        prioritized = options.alpha > 0 or options.topk_fraction > 0
        self._may_sweep = prioritized and options.cooldown != "auto"
        self._sweep_batches = 2 * options.longest_window  # a larger buffer cannot be swept
        self._since_growth = 0  # batches drawn since the buffer last grew

    def add(self, /, *, priorities: Any = None, **fields: Any) -> Tensor:
        """Store copies of some items, and return their ids.

        Args:
            priorities: One error for each item, as for `update_priorities`. Without them, new
                items get the highest priority now in the buffer.
            **fields: Arrays or tensors that share a leading dimension, also for a single item.
                A field may be a dict of them, to any depth.
        """
        if not fields:
            raise InvalidInputError("add needs at least one field, as in add(obs=..., reward=...).")
        with self._lock:
            if self._interrupted or self._forked:
                self._before_write()
            storage = self._storage
            nesting = Nesting.of(fields) if storage is None else self._nesting
            flat = fields if nesting.is_flat else nesting.flatten(fields)
            if storage is None:
                layout = layout_of(flat)
                storage = Storage(self._capacity, layout, self._device, None, self._directory)
            values, count = storage.conform(flat)
            errors = None if priorities is None else self._checked_priorities(priorities, count)
            first = self._sampler.head
            if count:
                self._with_retry(self._store, storage, nesting, first, count, values, errors)
        if self._on_gpu:
            return torch.arange(first, first + count, device=self._device)
        return torch.from_numpy(np.arange(first, first + count))

    def sample(self, batch_size: int) -> Batch:
        """Draw a batch. If the buffer holds fewer items than that, they repeat."""
        with self._lock:
            ids, weights, top = self._draw(batch_size)
            self._since_growth += 1
            if self._may_sweep and self._sampler.size <= self._sweep_batches * int(batch_size):
                self._warn_if_sweeping(int(batch_size))
            return _new_tuple(Batch, (self._nesting.nest(self._read(ids)), ids, weights, top))

    def get(self, indices: Any) -> dict[str, Any]:
        """Return the fields of some items, as in `Batch.data`. Nothing counts as drawn.

        An id that is not stored is refused. On a GPU that check waits for the device.
        """
        with self._lock:
            ids = self._checked_ids(indices)
            fields = [field.view(ids.shape + field.shape[1:]) for field in self._read(ids.view(-1))]
            return self._nesting.nest(fields)

    def _store(
        self,
        storage: Storage,
        nesting: Nesting,
        first: int,
        count: int,
        values: dict[str, Array],
        errors: Tensor | None,
    ) -> None:
        """Write and add the items from id `first` on, at most `capacity` at a time."""
        if storage is not self._storage:
            self._install(storage, nesting)
        capacity, sampler = self._capacity, self._sampler
        while (start := sampler.head - first) < count:
            size, chunk, chunk_errors = count, values, errors
            if count > capacity:
                size = min(capacity, count - start)
                chunk = {name: value[start : start + size] for name, value in values.items()}
                chunk_errors = None if errors is None else errors[start : start + size]
            storage.write(first + start, size, chunk)
            sampler.kernels.add(size, chunk_errors)  # `add_until`, inlined
            sampler.head += size
        if sampler.size < capacity:
            sampler.size, self._since_growth = min(sampler.size + count, capacity), 0

    def _extra_state(self) -> dict[str, Any]:
        return {"nesting": self._nesting.to_plain()}

    def _parse_extra_state(self, state: Mapping[str, Any]) -> Nesting:
        names = [] if state["storage"] is None else list(state["storage"]["layout"])
        return Nesting.for_fields(state["extra"].get("nesting"), names)

    def _install(self, storage: Storage | None, extra: Nesting) -> None:
        self._nesting = extra
        if storage is not None:
            self._read = storage.reader(self._backend, extra.names)
        self._set_storage(storage)

    def _warn_if_sweeping(self, batch_size: int) -> None:
        """Warn once if each window draws half of the items, unless the buffer will outgrow that."""
        options, size = self._sampler.options, self._sampler.size
        if size > 2 * batch_size * self._since_growth:
            return
        stalled = self._since_growth >= _STALLED_BATCHES
        if options.sweeps(size, batch_size) and (
            stalled or options.sweeps(self._capacity, batch_size)
        ):
            self._may_sweep = False
            rows = options.window_batches(size, batch_size) * batch_size
            warnings.warn(
                f"With cooldown={options.cooldown}, the window is sweeping the buffer: it "
                f"draws {rows:,} of the {size:,} items before any can repeat, so priorities "
                'hardly matter. Use cooldown="auto".',
                stacklevel=3,
            )

    def _checked_priorities(self, priorities: Any, count: int) -> Tensor:
        errors = as_errors("priorities", priorities, self._device).view(-1)
        if len(errors) != count:
            raise InvalidInputError(f"There are {count} items but {len(errors)} priorities.")
        if errors.is_cpu and not np.isfinite(errors.numpy()).all():
            self._warn_of_non_finite()
        return errors
