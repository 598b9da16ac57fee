"""The general-purpose prioritized replay buffer."""

from __future__ import annotations

import dataclasses
import os
import warnings
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fox_agent.atomic import replacing
from fox_agent.errors import InvalidInputError
from fox_agent.replay import files, snapshot
from fox_agent.replay.base import BaseReplay
from fox_agent.replay.options import Options, whole
from fox_agent.replay.storage import Array, Storage, layout_of
from fox_agent.replay.values import as_errors
from fox_kernels.interface import Backend

_STANDSTILL = 100
"""Batches without a new item, after which a buffer with room left no longer counts as filling."""


class Batch(NamedTuple):
    """A sample of B items. Every tensor is new, and on the buffer's device.

    Attributes:
        data: Each field, (B, ...).
        indices: (B,) int64 ids, for `update_priorities`.
        weights: (B,) float32 in (0, 1]. Multiply each item's loss by its weight.
        top: (B,) bool, true for the rows that top-K chose.
    """

    data: dict[str, Tensor]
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
        beta: The exponent of the weights at first. `step` moves it linearly to `beta_max`.
        beta_max: The exponent in the end; 1 removes all bias.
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
        cooldown: int | Literal["auto"] = 50,
        topk_fraction: float = 0.2,
        strategy: str = "proportional",
        device: torch.device | str = "cpu",
        seed: int | None = None,
        *,
        max_priority: float | None = None,
        window_share: float | None = None,
        refresh_interval: int = 50,
        normalize: str = "batch",
        backend: Backend | None = None,
    ) -> None:
        options = Options(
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
        super().__init__(capacity, options, device, seed, backend)
        prioritized = options.alpha > 0 or options.topk_fraction > 0
        self._may_sweep = prioritized and options.cooldown != "auto"
        self._since_growth = 0  # batches

    def add(self, /, *, priorities: Any = None, **fields: Any) -> Tensor:
        """Store copies of some items, and return their ids.

        Args:
            priorities: One error for each item, as for `update_priorities`. Without them, new
                items get the highest priority now in the buffer.
            **fields: Arrays or tensors that share a leading dimension, also for a single item.
        """
        if not fields:
            raise InvalidInputError("add needs at least one field, as in add(obs=..., reward=...).")
        with self._lock:
            if self._unfinished or self._forked:
                self._prepare()
            storage = self._storage or Storage(self._capacity, layout_of(fields), self._device)
            values, count = storage.conform(fields)
            errors = None if priorities is None else self._checked_priorities(priorities, count)
            first = self._head
            if count:
                self._surely(self._store, storage, first, count, values, errors)
        if self._on_card:
            return torch.arange(first, first + count, device=self._device)
        return torch.from_numpy(np.arange(first, first + count))

    def sample(self, batch_size: int) -> Batch:
        """Draw a batch. If the buffer holds fewer items than that, they repeat."""
        with self._lock:
            ids, weights, top = self._draw(batch_size)
            self._since_growth += 1
            if self._may_sweep and self._size <= 2 * self._settings.cooldown * int(batch_size):
                self._warn_if_sweeping(int(batch_size))
            return Batch(dict(zip(self._names, self._read(ids))), ids, weights, top)  # noqa: B905

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole buffer to a file. An existing file is replaced only once that is done."""
        with self._lock, replacing(path) as file:
            torch.save(self._borrowed_state(), file)

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], device: torch.device | str = "cpu"
    ) -> PrioritizedReplay:
        """Read a buffer that `save` wrote, with its options. No code in the file is run.

        A file that differs from what was written is refused, with its name.
        """
        with files.naming(path):
            state = files.read(path)
            snapshot.check_header(state, cls._FORMAT)
            options = dataclasses.asdict(Options.from_saved(state["options"]))
            capacity = whole("capacity", state["capacity"], 1)
        replay = cls(capacity, device=device, **options)
        with files.naming(path):
            replay.load_state_dict(state)
        return replay

    def _store(
        self,
        again: bool,
        storage: Storage,
        first: int,
        count: int,
        values: dict[str, Array],
        errors: Tensor | None,
    ) -> None:
        if storage is not self._storage:
            self._attach(storage)
        capacity = self._capacity
        while (start := self._head - first) < count:
            size, chunk, chunk_errors = count, values, errors
            if count > capacity:
                size = min(capacity, count - start)
                chunk = {name: value[start : start + size] for name, value in values.items()}
                chunk_errors = None if errors is None else errors[start : start + size]
            storage.write(self._head, size, chunk)
            self._sampler.add(size, chunk_errors)
            self._head += size
        if self._size < capacity:
            self._size, self._since_growth = min(self._size + count, capacity), 0

    def _attach(self, storage: Storage | None) -> None:
        if storage is not None:
            self._names = tuple(storage.columns)
            self._read = self._backend.reader(storage.rows, list(storage.columns.values()))
        super()._attach(storage)

    def _warn_if_sweeping(self, batch_size: int) -> None:
        """Warn once if each window draws half of the items, and filling is not about to mend it."""
        if 2 * self._since_growth * batch_size < self._size:
            return
        settled = self._since_growth >= _STANDSTILL
        if self._options.sweeps(self._size, batch_size) and (
            settled or self._options.sweeps(self._capacity, batch_size)
        ):
            self._may_sweep = False
            rows = self._options.window_batches(self._size, batch_size) * batch_size
            warnings.warn(
                f"With cooldown={self._options.cooldown}, the window is sweeping the buffer: it "
                f"draws {rows:,} of the {self._size:,} items before any can repeat, so priorities "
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
