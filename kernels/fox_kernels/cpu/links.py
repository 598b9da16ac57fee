"""Reads that follow links: from a row to its episode's next, and from a stack to its frames."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from fox_kernels.cpu.jit import kernel
from fox_kernels.cpu.memory import copy, f32, i32, i64, prefetch, u8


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
    """All chains take a step together, so that their cache misses overlap."""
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
