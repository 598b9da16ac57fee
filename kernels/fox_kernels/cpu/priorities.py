"""Kernels that write priorities: add, release and update."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fox_kernels.cpu import simd
from fox_kernels.cpu.jit import inlined, internal, kernel
from fox_kernels.cpu.memory import f32, f64, i32, i64, prefetch
from fox_kernels.cpu.tree import (
    CHUNK,
    cooling_bits,
    prefetch_group,
    repair,
    repair_live,
    top_level,
    tree_at,
)
from fox_kernels.state import LARGEST, PADDING, SMALLEST, UNRANKED, Counter

_AHEAD = 32  # rows being fetched while one is updated


@inlined
def _clamp(value: float) -> float:
    return min(max(value, SMALLEST), LARGEST)


@inlined
def _priority_of(tree: Any, error: float) -> float:
    return _clamp(min(abs(np.float64(error)) + tree.min_priority, tree.max_priority))


@internal
def _default_priority(tree: Any) -> float:
    highest = np.float64(simd.highest(f32(tree.max_priorities), top_level(tree)))
    if highest > 0:
        return highest
    return _clamp(min(max(1.0, tree.min_priority), tree.max_priority))


@internal
def _to_masses(values: Any, count: int, exponent: float) -> None:
    for i in range(count):
        values[i] = _clamp(simd.exp(exponent * simd.log(values[i])))


@internal
def _repair_trees(tree: Any, count: int) -> None:
    """Repair the trees above the slots in `tree.nodes`, whose leaves have changed."""
    slots, warm, cooling = i64(tree.nodes), i64(tree.others), i64(tree.cooling)
    window, changed = i64(tree.counters)[Counter.WINDOW.value], np.int64(0)
    if tree.cooldown > 0:
        # A cooling slot has no live mass before or after, and those are most of what is updated.
        for i in range(count):
            slot = warm[changed] = slots[i]
            changed += 1 - (cooling_bits(cooling[slot >> 4], window) >> (slot & 15) & 1)
    repair(tree, slots, count)
    repair_live(tree, warm, changed)


@internal
def _assign_masses(tree: Any, count: int) -> None:
    """Set the masses of the slots in `tree.nodes`, which have just become drawable."""
    slots, values, counters = i64(tree.nodes), f64(tree.points), i64(tree.counters)
    for i in range(count):
        rank = counters[Counter.ADDED.value] + i + 1.0
        values[i] = rank if tree.by_rank else f32(tree.priority)[slots[i]]
    _to_masses(values, count, -tree.alpha if tree.by_rank else tree.alpha)
    for i in range(count):
        f32(tree.mass)[slots[i]] = values[i]
    counters[Counter.ADDED.value] += count
    counters[Counter.DRAWABLE.value] += count


@kernel
def add(address: int, count: int, errors: int, held: bool) -> None:
    tree = tree_at(address)
    priority, cooling, counters = f32(tree.priority), i64(tree.cooling), i64(tree.counters)
    slots, window = i64(tree.nodes), counters[Counter.WINDOW.value]
    default = 0.0 if held else _default_priority(tree)
    slot = counters[Counter.HEAD.value] % tree.capacity
    for first in range(0, count, CHUNK):
        chunk = min(CHUNK, count - first)
        for i in range(chunk):
            if cooling_bits(cooling[slot >> 4], window) >> (slot & 15) & 1:
                cooling[slot >> 4] ^= 1 << (slot & 15)
                counters[Counter.COOLING.value] -= 1
            counters[Counter.DRAWABLE.value] -= priority[slot] > 0
            i32(tree.place)[slot] = UNRANKED
            f32(tree.mass)[slot] = 0.0
            priority[slot] = default
            if errors and not held:
                if math.isfinite(f32(errors)[first + i]):
                    priority[slot] = _priority_of(tree, f32(errors)[first + i])
                else:
                    counters[Counter.NON_FINITE.value] += 1
            slots[i] = slot
            slot = slot + 1 if slot + 1 < tree.capacity else 0
        if not held:
            _assign_masses(tree, chunk)
        _repair_trees(tree, chunk)
    counters[Counter.HEAD.value] += count


@kernel
def release(address: int, ids: int, count: int) -> None:
    tree = tree_at(address)
    slots, default = i64(tree.nodes), _default_priority(tree)
    for first in range(0, count, CHUNK):
        chunk = min(CHUNK, count - first)
        for i in range(chunk):
            slots[i] = i64(ids)[first + i] % tree.capacity
            f32(tree.priority)[slots[i]] = default
        _assign_masses(tree, chunk)
        _repair_trees(tree, chunk)


@inlined
def _slot_of(item: int, lap: int, capacity: int) -> int:
    """Return a current id's slot. `lap` is the id of slot 0 in the ring's present pass."""
    return item - lap if item >= lap else item - lap + capacity


@inlined
def _prefetch_slot(tree: Any, slot: int) -> None:
    """Prefetch what an update of this slot and of its parent will touch."""
    prefetch(f32(tree.priority), slot)
    prefetch(f32(tree.mass), slot)
    prefetch(f32(tree.max_priorities), slot >> 4)
    prefetch_group(f64(tree.total), slot >> 4)
    if tree.cooldown > 0:
        prefetch(i64(tree.cooling), slot >> 4)


@kernel
def update(address: int, ids: int, errors: int, count: int) -> int:
    tree = tree_at(address)
    priority, mass, counters = f32(tree.priority), f32(tree.mass), i64(tree.counters)
    slots, values = i64(tree.nodes), f64(tree.points)
    head, capacity = counters[Counter.HEAD.value], tree.capacity
    oldest, lap = max(0, head - capacity), head - head % capacity
    applied = non_finite = padding = 0
    for i in range(min(count, _AHEAD)):
        _prefetch_slot(tree, _slot_of(i64(ids)[i], lap, capacity))
    for first in range(0, count, CHUNK):
        chunk, kept = min(CHUNK, count - first), np.int64(0)
        for i in range(chunk):
            if first + i + _AHEAD < count:
                _prefetch_slot(tree, _slot_of(i64(ids)[first + i + _AHEAD], lap, capacity))
            item, error = i64(ids)[first + i], f32(errors)[first + i]
            slot = _slot_of(item, lap, capacity)
            if not oldest <= item < head or priority[slot] == 0:
                padding += item == PADDING
                continue
            if not math.isfinite(error):
                non_finite += 1
                continue
            priority[slot] = _priority_of(tree, error)
            slots[kept], values[kept] = slot, priority[slot]
            kept += 1
        if not tree.by_rank:
            _to_masses(values, kept, tree.alpha)
            for i in range(kept):
                mass[slots[i]] = values[i]
        _repair_trees(tree, kept)
        applied += int(kept)
    counters[Counter.UPDATES.value] += applied
    counters[Counter.NON_FINITE.value] += non_finite
    counters[Counter.STALE.value] += count - applied - non_finite - padding
    return non_finite
