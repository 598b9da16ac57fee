"""Gather packed rows into one tensor per column."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from numpy import empty
from torch import Tensor, from_numpy

from fox_kernels.cpu.jit import inlined, kernel
from fox_kernels.cpu.memory import copy, i64, prefetch_once, u8
from fox_kernels.interface import Column

_HEADER = 4  # a plan is: rows' address, capacity, width, columns; then offset, size, output of each
_INLINE = 256  # bytes
_AHEAD = 32  # rows being fetched while one is copied
_FETCHED = 512  # bytes of a row to ask for; the hardware follows a longer one by itself


class CpuReader:
    """See `Backend.reader`. Calls must not overlap, since they share the plan."""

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
                (at, (size, *column.shape), _numpy(column.dtype), column.dtype)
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


def _numpy(dtype: torch.dtype) -> np.dtype | None:
    try:
        return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
    except TypeError:  # such as bfloat16
        return None


@inlined
def _copy_item(target: int, source: int, size: int) -> None:
    """memcpy, without the call for the small sizes that most fields have."""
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

    # Ids that are drawn together lie within a lap of each other, which saves dividing each.
    lap = items[0] - items[0] % capacity
    for ahead in range(count + _AHEAD):
        if ahead < count:
            row = rows + width * _slot(items[ahead], lap, capacity)
            for line in range((row + low) & -64, row + high, 64):
                prefetch_once(u8(line), 0)
        i = ahead - _AHEAD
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
