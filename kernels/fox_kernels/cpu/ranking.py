"""Rank the highest priorities without reading most of the buffer.

The n highest leaves lie under the n highest nodes of every level of the max tree, so each level
keeps n nodes and expands only those. NumPy selects and sorts int64 keys, which hold an inverted
priority in the upper half and an index in the lower.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from fox_kernels.cpu import simd
from fox_kernels.cpu.jit import kernel
from fox_kernels.cpu.memory import i32, i64, prefetch
from fox_kernels.cpu.tree import tree_at
from fox_kernels.state import UNRANKED, Counter

_SAMPLE = 2048  # nodes sampled to estimate a level's cut-off
_TOP = 2**31 - 1  # a key's upper half is this minus the priority's bits
_INDEX = 2**32 - 1  # the mask of its lower half


def top_keys(levels: list[NDArray[np.int32]], count: int) -> NDArray[np.int64]:
    """Return the sorted keys of the highest leaves. `levels` hold float32 bits, leaves first."""
    start = max((i for i, level in enumerate(levels) if len(level) > 2 * count), default=0)
    keys = np.arange(len(levels[start]) // 16)
    floor = 1
    for level in levels[start::-1]:
        children = np.empty(16 * len(keys), np.int64)
        guess = _estimate_floor(level, count) if level is levels[start] else floor
        kept = _expand(keys, level, guess, children)
        if kept < count and guess > floor:
            kept = _expand(keys, level, floor, children)
        keys = children[:kept]
        if len(keys) > (1.25 * count if level is levels[0] else count):  # or trim after the sort
            keys.partition(count - 1)
            keys = keys[:count]
            floor = _TOP - (int(keys[-1]) >> 32)
    keys.sort()
    return keys[:count]


def _estimate_floor(level: NDArray[np.int32], count: int) -> int:
    """Return a value that just over `count` nodes reach, from a sample. It can be too high."""
    sample = level[:: len(level) // _SAMPLE | 1]
    expected = count * len(sample) / len(level)
    below = len(sample) - int(expected + 4 * expected**0.5 + 4)
    return max(1, int(np.partition(sample, below)[below])) if below > 0 else 1


@kernel
def _expand(
    parents: NDArray[np.int64], level: NDArray[np.int32], floor: int, out: NDArray[np.int64]
) -> int:
    """Write the keys of the children that are at least `floor`, and return their number."""
    bits, kept = i32(level.ctypes.data), np.uint64(0)
    for i in range(len(parents)):
        prefetch(bits, 16 * (parents[min(i + 12, len(parents) - 1)] & _INDEX))
        first = 16 * (parents[i] & _INDEX)
        chosen = simd.mask_at_least(bits, first, floor)
        while chosen:
            child = first + simd.lowest_bit(chosen)
            out[kept] = (_TOP - bits[child]) << 32 | child
            kept += np.uint64(1)
            chosen &= chosen - 1
    return int(kept)


@kernel
def store_ranking(address: int, keys: NDArray[np.int64]) -> None:
    """Replace the state's ranking with the slots of the sorted `keys`."""
    tree = tree_at(address)
    ranking, place, counters = i32(tree.ranking), i32(tree.place), i64(tree.counters)
    ranked = counters[Counter.RANKED.value]
    if 16 * ranked > tree.capacity:
        for slot in range(tree.capacity):
            place[slot] = UNRANKED
    else:
        for i in range(ranked):
            prefetch(place, ranking[min(i + 16, ranked - 1)])
            place[ranking[i]] = UNRANKED
    for i in range(len(keys)):
        prefetch(place, keys[min(i + 16, len(keys) - 1)] & _INDEX)
        ranking[i] = keys[i] & _INDEX
        place[ranking[i]] = i
    counters[Counter.RANKED.value] = len(keys)
    counters[Counter.CURSOR.value] = counters[Counter.ADDED.value] = 0
    counters[Counter.FRONTIER.value] = 0
