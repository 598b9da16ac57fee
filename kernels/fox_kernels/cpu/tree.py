"""The 16-way sum, max and min trees over a sampler's slots.

Inner nodes lie level after level in flat arrays. Level 0 holds the leaves' parents, and the last
level is one group of 16, so there is no root. Four arrays share that numbering:

    total           float64  sum of mass
    live            float64  sum of mass that is not cooling
    max_priorities  float32  highest priority
    min_masses      float32  smallest mass above 0, kept only when weights are normalised by it

A group of `live` siblings counts only if its stamp is the open window. Otherwise nothing under it
is cooling, and `total` is read instead. That is what lets a window close in constant time.

Work goes one level at a time over many rows, so that their cache misses overlap.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import from_dtype

from fox_kernels.cpu import simd
from fox_kernels.cpu.jit import inlined, internal, kernel
from fox_kernels.cpu.memory import address_as, copy, f32, f64, i64, prefetch
from fox_kernels.state import Counter

CHUNK = 128
"""Rows handled together: enough to hide memory latency, few enough to stay in the L1 cache."""

_SHARING = 8  # points per node from which they share one computation of its prefix sums

_STATE = ["priority", "mass", "cooling", "ranking", "place", "previous", "counters", "gauges"]
_TREES = ["total", "live", "stamp", "max_priorities", "min_masses", "starts"]
_ADDRESSES = [*_STATE, *_TREES, "nodes", "others", "points"]
_INTEGERS = ["capacity", "depth", "cooldown", "by_rank", "normalize_by_buffer"]
_REALS = ["alpha", "beta", "beta_max", "beta_annealing_steps", "min_priority", "max_priority"]
TREE = np.dtype(
    [(name, np.int64) for name in _ADDRESSES + _INTEGERS]
    + [(name, np.float64) for name in [*_REALS, "window_share", "mass_share"]],
    align=True,
)
"""All that a kernel needs, behind one address.

`starts` is each level's first node. `nodes`, `others` (int64) and `points` (float64) are scratch
of CHUNK entries.
"""

tree_at = address_as(from_dtype(TREE))


def level_starts(capacity: int) -> list[int]:
    """Return each level's first node, followed by the number of nodes."""
    starts, count = [0], -(-capacity // 16)
    while True:
        count = -(-count // 16)
        starts.append(starts[-1] + 16 * count)
        if count == 1:
            return starts


@inlined
def cooling_bits(word: int, window: int) -> int:
    return word & 0xFFFF if word >> 16 == window else 0


@inlined
def top_level(tree: Any) -> int:
    """Return the first node of the top level."""
    return i64(tree.starts)[tree.depth - 1]


@inlined
def live_sums(tree: Any, first: int, window: int) -> Any:
    """Return the array that holds the live mass of the group that starts at node `first`."""
    return f64(tree.live if i64(tree.stamp)[first >> 4] == window else tree.total)


@inlined
def prefetch_group(sums: Any, node: int) -> None:
    """Prefetch a node and its siblings, which take two cache lines."""
    prefetch(sums, node & -16)
    prefetch(sums, node | 8)


@internal
def total_mass(tree: Any) -> float:
    return simd.total(f64(tree.total), top_level(tree), 0)


@internal
def live_mass(tree: Any) -> float:
    window = i64(tree.counters)[Counter.WINDOW.value]
    return simd.total(live_sums(tree, top_level(tree), window), top_level(tree), 0)


@internal
def _to_parents(nodes: Any, count: int) -> int:
    """Replace nodes by their parents, dropping adjacent repeats. Return how many remain."""
    kept, previous = 0, -1
    for i in range(count):
        parent = nodes[i] >> 4
        nodes[kept] = parent
        kept += parent != previous
        previous = parent
    return kept


@internal
def repair(tree: Any, slots: Any, count: int) -> None:
    """Recompute all but `live` above the given slots. `slots` is overwritten."""
    total = f64(tree.total)
    max_priorities, min_masses = f32(tree.max_priorities), f32(tree.min_masses)
    mass, priority, starts = f32(tree.mass), f32(tree.priority), i64(tree.starts)
    for level in range(tree.depth):
        count = _to_parents(slots, count)
        here = starts[level]
        if level == 0:
            for i in range(count):
                node = slots[i]
                total[node] = simd.total(mass, 16 * node, 0)
                max_priorities[node] = simd.highest(priority, 16 * node)
        else:
            below = starts[level - 1]
            for i in range(count):
                node = slots[i]
                total[here + node] = simd.total(total, below + 16 * node, 0)
                max_priorities[here + node] = simd.highest(max_priorities, below + 16 * node)
        if tree.normalize_by_buffer:
            children = mass if level == 0 else f32(tree.min_masses + 4 * starts[level - 1])
            for i in range(count):
                min_masses[here + slots[i]] = simd.lowest(children, 16 * slots[i])


@inlined
def _set_live(tree: Any, node: int, value: float, window: int) -> None:
    group = node >> 4
    if i64(tree.stamp)[group] != window:
        i64(tree.stamp)[group] = window
        copy(tree.live + 128 * group, tree.total + 128 * group, 128)
    f64(tree.live)[node] = value


@inlined
def repair_live_parent(tree: Any, slot: int, window: int) -> None:
    """Recompute `live` at a slot's parent, from a correct `total`."""
    masked = cooling_bits(i64(tree.cooling)[slot >> 4], window)
    _set_live(tree, slot >> 4, simd.total(f32(tree.mass), slot & -16, masked), window)


@internal
def repair_live_ancestors(tree: Any, slots: Any, start: int, stop: int) -> None:
    """Recompute `live` above the parents of `slots[start:stop]`, which must be correct."""
    starts, window = i64(tree.starts), i64(tree.counters)[Counter.WINDOW.value]
    for level in range(1, tree.depth):
        here, below = starts[level], starts[level - 1]
        nodes, previous = (here - below) >> 4, -1
        is_dense = nodes <= stop - start  # then it is quicker to sweep the level
        for i in range(nodes if is_dense else stop - start):
            node = i if is_dense else slots[start + i] >> 4 * (level + 1)
            if node != previous:
                first, previous = below + 16 * node, node
                live = simd.total(live_sums(tree, first, window), first, 0)
                _set_live(tree, here + node, live, window)


@internal
def repair_live(tree: Any, slots: Any, count: int) -> None:
    """Recompute `live` above the given slots, from a correct `total`."""
    window, previous = i64(tree.counters)[Counter.WINDOW.value], -1
    for i in range(count):
        if slots[i] >> 4 != previous:
            previous = slots[i] >> 4
            repair_live_parent(tree, slots[i], window)
    repair_live_ancestors(tree, slots, np.int64(0), count)


@internal
def _descend_together(tree: Any, here: int, points: Any, slots: Any, count: int) -> None:
    """Descend one level, where runs of points lie in the same node."""
    window = i64(tree.counters)[Counter.WINDOW.value]
    edges = f64(tree.others + 56)  # so that all but the first lie in whole cache lines
    any_cooling = i64(tree.counters)[Counter.COOLING.value] > 0
    edges[0], i = 0.0, 0
    while i < count:
        parent = slots[i]
        first = here + 16 * parent
        sums = live_sums(tree, first, window) if any_cooling else f64(tree.total)
        filled = simd.prefix_sums(sums, first, edges)
        while i < count and slots[i] == parent:
            child = simd.locate(edges, filled, points[i])
            slots[i], points[i] = 16 * parent + child, points[i] - edges[child]
            i += 1


@internal
def descend(tree: Any, points: Any, slots: Any, count: int) -> None:
    """Find the slot at each point of the live mass. `points` is overwritten."""
    mass, cooling, starts = f32(tree.mass), i64(tree.cooling), i64(tree.starts)
    counters = i64(tree.counters)
    window, any_cooling = counters[Counter.WINDOW.value], counters[Counter.COOLING.value] > 0
    total = f64(tree.total)
    for i in range(count):
        slots[i] = 0
    for level in range(tree.depth - 1, -1, -1):
        here, below = starts[level], starts[max(level - 1, 0)]
        if level > 0 and _SHARING * (slots[count - 1] - slots[0] + 1) <= count:
            _descend_together(tree, here, points, slots, count)
            continue
        for i in range(count):
            first = here + 16 * slots[i]
            sums = live_sums(tree, first, window) if any_cooling else total
            child, points[i] = simd.pick(sums, first, 0, points[i])
            node = slots[i] = 16 * slots[i] + child
            if level == 0:
                prefetch(mass, 16 * node)
                if any_cooling:
                    prefetch(cooling, node)
            elif level == 1:
                first = below + 16 * node
                sums = live_sums(tree, first, window) if any_cooling else total
                prefetch_group(sums, first)
    for i in range(count):
        node = slots[i]
        masked = cooling_bits(cooling[node], window) if any_cooling else 0
        slots[i] = 16 * node + simd.pick(mass, 16 * node, masked, points[i])[0]


@kernel
def rebuild(address: int) -> None:
    """Recompute every node. Stamps must have been cleared."""
    tree = tree_at(address)
    nodes, cooling = i64(tree.nodes), i64(tree.cooling)
    window = i64(tree.counters)[Counter.WINDOW.value]
    groups = (tree.capacity + 15) >> 4
    for first in range(0, groups, CHUNK):
        count = min(CHUNK, groups - first)
        for i in range(count):
            nodes[i] = 16 * (first + i)
        repair(tree, nodes, count)
    for first in range(0, groups, CHUNK):
        count = np.int64(0)
        for group in range(first, min(first + CHUNK, groups)):
            nodes[count] = 16 * group
            count += cooling_bits(cooling[group], window) != 0
        repair_live(tree, nodes, count)


@kernel
def totals(address: int) -> tuple[float, float]:
    tree = tree_at(address)
    return total_mass(tree), live_mass(tree)
