"""The sampling kernel: the stratified draws, and the order of the other steps.

The steps are those of `Sampler.sample` in the interface.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from fox_kernels.cpu.jit import inlined, kernel, routine
from fox_kernels.cpu.memory import f64, i32, i64, u8
from fox_kernels.cpu.tree import CHUNK, descend, live_mass, total_mass, tree_at
from fox_kernels.cpu.weights import weigh
from fox_kernels.cpu.window import close_window, cool, make_room, make_room_by_mass, take_top
from fox_kernels.state import Counter, Gauge

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@inlined
def _mix(z: np.uint64) -> np.uint64:
    """The output function of SplitMix64."""
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return z ^ z >> np.uint64(31)


@routine
def _draw_round(tree: Any, slots: Any, filled: int, size: int, turn: int, distinct: bool) -> int:
    """Draw once for each open row. Returns how many rows are then filled."""
    counters, points, nodes = i64(tree.counters), f64(tree.points), i64(tree.nodes)
    seed, batch = np.uint64(counters[Counter.SEED.value]), counters[Counter.BATCHES.value]
    key = _mix(_mix(seed) + _GOLDEN * np.uint64(batch + 1))
    missing, live, previous = size - filled, live_mass(tree), -1
    for first in range(0, missing, CHUNK):
        count = min(CHUNK, missing - first)
        for i in range(count):
            bits = _mix(key + _GOLDEN * np.uint64((turn << 32) + first + i + 1))
            uniform = np.int64(bits >> np.uint64(11)) * 2.0**-53
            points[i] = (first + i + uniform) / missing * live
        descend(tree, points, nodes, count)
        for i in range(count):
            slot = slots[filled] = nodes[i]
            # A point that rounds onto the next stratum's start must not lead to a later repeat.
            filled += slot > previous or not distinct
            previous = max(previous, slot)
    return filled


@kernel
def sample(address: int, size: int, top: int, ids: int, weights: int, is_top: int) -> None:
    tree = tree_at(address)
    counters, gauges, slots = i64(tree.counters), f64(tree.gauges), i64(ids)
    if tree.mass_share > 0:
        make_room_by_mass(tree, size)
    elif tree.cooldown > 0:
        make_room(tree, size)
    plain = counters[Counter.DRAWABLE.value] < size or (tree.cooldown == 0 and top == 0)
    distinct = tree.cooldown > 0 and not plain

    taken = take_top(tree, slots, top) if top > 0 and not plain else 0
    filled, turn = taken, np.int64(0)
    while filled < size:
        if not plain:
            gauges[Gauge.PRESSURE.value] += (size - filled) * total_mass(tree) / live_mass(tree)
        start, filled = filled, _draw_round(tree, slots, filled, size, turn, distinct)
        if distinct:
            cool(tree, slots, start, filled)
        turn += 1
    weigh(tree, slots, size, top, taken, plain, weights)
    if tree.mass_share > 0 and not plain:
        for i in range(size):
            i32(tree.previous)[i] = slots[i]
        counters[Counter.PREVIOUS.value] = size

    head = counters[Counter.HEAD.value]
    edge = head % tree.capacity
    lap, previous_lap = head - edge, head - edge - tree.capacity
    for i in range(size):
        slots[i] += lap if slots[i] < edge else previous_lap
    for i in range(size):
        u8(is_top)[i] = i < taken
    counters[Counter.BATCHES.value] += 1
    counters[Counter.SAMPLES.value] += size
    if not plain:
        counters[Counter.WINDOW_BATCHES.value] += 1
        if tree.cooldown == 0:
            close_window(tree)
