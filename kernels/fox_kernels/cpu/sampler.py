"""The CPU sampler: it owns the trees' memory and hands addresses to the kernels."""

from __future__ import annotations

import dataclasses
import itertools

import numpy as np
import torch
from numpy import empty
from torch import Tensor, from_numpy

from fox_kernels.cpu import draw, priorities, ranking, tree
from fox_kernels.state import SMALLEST, Counter, SamplerSettings, SamplerState
from fox_kernels.tensors import zeros

_INT64, _FLOAT32, _BOOL = np.dtype(np.int64), np.dtype(np.float32), np.dtype(np.bool_)


class CpuSampler:
    """See `fox_kernels.interface.Sampler`. It is not thread-safe, since calls share scratch."""

    def __init__(self, settings: SamplerSettings, state: SamplerState) -> None:
        self._settings, self._state = settings, state
        self._counters = state.counters.numpy()
        starts = tree.level_starts(settings.capacity)
        nodes = starts[-1]
        self._memory = {
            "total": zeros(nodes, torch.float64),
            "live": zeros(nodes, torch.float64),
            "stamp": zeros(nodes // 16, torch.int64),
            "max_priorities": zeros(nodes, torch.float32),
            "min_masses": zeros(nodes, torch.float32),
            "starts": torch.tensor(starts, device="cpu"),
            "nodes": zeros(tree.CHUNK, torch.int64),
            "others": zeros(tree.CHUNK, torch.int64),
            "points": zeros(tree.CHUNK, torch.float64),
        }
        self._record = np.zeros(1, tree.TREE)
        self._record["depth"] = len(starts) - 1
        for name, value in dataclasses.asdict(settings).items():
            self._record[name] = value
        for name, tensor in (state.tensors() | self._memory).items():
            self._record[name] = tensor.data_ptr()
        self._address = self._record.ctypes.data

        max_priorities = self._memory["max_priorities"].numpy().view(np.int32)
        self._levels = [state.priority.numpy().view(np.int32)]
        self._levels += [max_priorities[start:stop] for start, stop in itertools.pairwise(starts)]

    def __reduce__(self) -> tuple[object, ...]:
        raise TypeError("A sampler holds addresses and cannot be copied. Copy its state instead.")

    def add(self, count: int, errors: Tensor | None = None, held: bool = False) -> None:
        priorities.add(self._address, count, 0 if errors is None else errors.data_ptr(), held)

    def release(self, ids: Tensor) -> None:
        priorities.release(self._address, ids.data_ptr(), ids.numel())

    def update(self, ids: Tensor, errors: Tensor) -> int:
        return priorities.update(self._address, ids.data_ptr(), errors.data_ptr(), ids.numel())

    def sample(self, size: int, top: int) -> tuple[Tensor, Tensor, Tensor]:
        ids = from_numpy(empty(size, _INT64))
        weights = from_numpy(empty(size, _FLOAT32))
        is_top = from_numpy(empty(size, _BOOL))
        draw.sample(self._address, size, top, ids.data_ptr(), weights.data_ptr(), is_top.data_ptr())
        return ids, weights, is_top

    def rank(self, count: int) -> None:
        keys = ranking.top_keys(self._levels, count)
        ranking.store_ranking(self._address, keys)
        if self._settings.by_rank:
            masses = np.arange(1.0, len(keys) + 1) ** -self._settings.alpha
            slots = self._state.ranking.numpy()[: len(keys)]
            self._state.mass.numpy()[slots] = np.maximum(masses, SMALLEST)
            self.rebuild()

    def step(self, count: int) -> None:
        self._counters[Counter.STEPS] += count

    def rebuild(self) -> None:
        self._memory["stamp"].zero_()
        tree.rebuild(self._address)

    def totals(self) -> Tensor:
        return from_numpy(np.array(tree.totals(self._address)))
