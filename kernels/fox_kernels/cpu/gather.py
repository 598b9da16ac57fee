"""Kernels that read replay's storage: packed rows, sequences of ids, and stacked frames."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from numpy import empty
from torch import Tensor, from_numpy

from fox_kernels.cpu.jit import inlined, kernel
from fox_kernels.cpu.memory import copy, f32, i32, i64, prefetch, prefetch_once, u8
from fox_kernels.interface import Column
from fox_kernels.tensors import numpy_dtype

_HEADER = 4  # a plan is: rows' address, capacity, width, columns; then offset, size, output of each
_INLINE = 256  # bytes up to which a field is copied without a call of memcpy
_AHEAD = 32  # rows being fetched while one is copied
_AHEAD_BYTES = 4_096  # and their most bytes: on Intel's, more would be evicted before they are read
_FETCHED = 512  # bytes of a row to prefetch; the hardware's prefetcher fetches the rest


class CpuReader:
    """See `Backend.reader`. It is not thread-safe, since its calls share one plan."""

    def __init__(self, rows: Tensor, columns: Sequence[Column]) -> None:
        self._rows, self._columns = rows, list(columns)
        plan = [rows.data_ptr(), *rows.shape, len(columns)]
        for column in columns:
            plan += [column.offset, column.nbytes, 0]
        self._plan = np.array(plan, np.int64)
        self._address = self._plan.ctypes.data
        self._outputs = self._plan.data[_HEADER + 2 :: 3]
        self._size = -1
        self._shapes: list[tuple[int, tuple[int, ...], np.dtype | None, torch.dtype]] = []

    def __call__(self, ids: Tensor) -> list[Tensor]:
        size = ids.numel()
        if size != self._size:
            self._size = -1  # an interruption must not pair a size with another's shapes
            self._shapes = [
                (at, (size, *column.shape), numpy_dtype(column.dtype), column.dtype)
                for at, column in enumerate(self._columns)
            ]
            self._size = size
        tensors, outputs = [], self._outputs
        for i, shape, kind, dtype in self._shapes:
            if kind is None:
                tensor = torch.empty(shape, dtype=dtype, device="cpu")
            else:
                tensor = from_numpy(empty(shape, kind))  # quicker than torch.empty
            outputs[i] = tensor.data_ptr()
            tensors.append(tensor)
        _gather(self._address, ids.data_ptr(), size)
        return tensors


@inlined
def _copy_item(target: int, source: int, size: int) -> None:
    """Copy `size` bytes, inline for the small sizes that most fields have."""
    if size == 4:
        copy(target, source, 4)
    elif size == 8:
        copy(target, source, 8)
    elif size == 1:
        copy(target, source, 1)
    elif 32 <= size <= _INLINE:
        for at in range(0, size - 32, 32):
            copy(target + at, source + at, 32)
        copy(target + size - 32, source + size - 32, 32)
    else:
        copy(target, source, size)


@kernel
def _gather(address: int, ids: int, count: int) -> None:
    plan, items = i64(address), i64(ids)
    rows, capacity, width, columns = plan[0], plan[1], plan[2], plan[3]
    if columns == 0 or count == 0:
        return
    low, high = width, 0
    for at in range(_HEADER, _HEADER + 3 * columns, 3):
        low, high = min(low, plan[at]), max(high, plan[at] + plan[at + 1])
    high = min(high, low + _FETCHED)

    # Ids that are drawn together lie within one capacity of each other, which saves a modulo each.
    lap = items[0] - items[0] % capacity
    lead = min(_AHEAD, _AHEAD_BYTES // (high - low + 64))
    for ahead in range(count + lead):
        if ahead < count:
            row = rows + width * _slot(items[ahead], lap, capacity)
            for line in range((row + low) & -64, row + high, 64):
                prefetch_once(u8(line), 0)
        i = ahead - lead
        if i >= 0:
            row = rows + width * _slot(items[i], lap, capacity)
            for at in range(_HEADER, _HEADER + 3 * columns, 3):
                _copy_item(plan[at + 2] + i * plan[at + 1], row + plan[at], plan[at + 1])


@inlined
def _slot(item: int, lap: int, capacity: int) -> int:
    slot = item - lap
    slot += capacity if slot < 0 else 0
    slot -= capacity if slot >= capacity else 0
    return slot if 0 <= slot < capacity else item % capacity


def follow(
    rows: Tensor, offset: int, priority: Tensor, ids: Tensor, length: int
) -> tuple[Tensor, Tensor]:
    shape = ids.numel(), length
    chains, real = (torch.from_numpy(np.empty(shape, kind)) for kind in (np.int64, np.bool_))
    tensors = priority, ids, chains, real
    _follow(rows.data_ptr() + offset, *rows.shape, *(t.data_ptr() for t in tensors), *shape)
    return chains, real


def frames(blocks: Tensor, per_block: int, size: int, numbers: Tensor) -> Tensor:
    count = numbers.numel()
    out = torch.from_numpy(np.empty((count, size), np.uint8))
    table = blocks.data_ptr(), len(blocks), per_block
    _frames(*table, size, numbers.data_ptr(), count, out.data_ptr())
    return out


@kernel
def _follow(
    gaps: int,
    capacity: int,
    width: int,
    priority: int,
    ids: int,
    chains: int,
    real: int,
    count: int,
    length: int,
) -> None:
    """Advance all chains a step at a time, so that their cache misses overlap."""
    for chain in range(count):
        i64(chains)[chain * length], u8(real)[chain * length] = i64(ids)[chain], 1
    for step in range(1, length):
        for at in range(step, count * length, length):
            item, goes_on = i64(chains)[at - 1], False
            if u8(real)[at - 1]:
                gap = i32(gaps + item % capacity * width)[0]
                slot = (item + gap) % capacity
                goes_on = gap > 0 and f32(priority)[slot] > 0
                if goes_on:
                    item += gap
                    prefetch(u8(gaps), slot * width)
            i64(chains)[at], u8(real)[at] = item, goes_on


@kernel
def _frames(
    blocks: int, n_blocks: int, per_block: int, size: int, numbers: int, count: int, out: int
) -> None:
    for i in range(count):
        number, target = i32(numbers)[i], out + i * size
        block = i64(blocks)[number // per_block] if 0 <= number < n_blocks * per_block else 0
        if block:
            copy(target, block + number % per_block * size, size)
        else:
            for byte in range(size):
                u8(target)[byte] = 0
