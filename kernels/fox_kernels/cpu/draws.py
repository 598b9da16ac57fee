"""The sampling kernel: the window, the top rows and the stratified draws.

The steps are those of `Sampler.sample` in the interface.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from fox_kernels.cpu.jit import inlined, kernel, routine
from fox_kernels.cpu.memory import f64, i32, i64, prefetch, u8
from fox_kernels.cpu.tree import (
    CHUNK,
    cooling_bits,
    descend,
    live_mass,
    prefetch_group,
    repair_live,
    total_mass,
    tree_at,
)
from fox_kernels.cpu.weights import weigh
from fox_kernels.state import Counter, Gauge

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@inlined
def _mix(z: np.uint64) -> np.uint64:
    """The output function of SplitMix64."""
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return z ^ z >> np.uint64(31)


@routine
def _close_window(tree: Any) -> None:
    counters, gauges = i64(tree.counters), f64(tree.gauges)
    counters[Counter.LAST_BATCHES.value] = counters[Counter.WINDOW_BATCHES.value]
    counters[Counter.LAST_REACH.value] = counters[Counter.REACH.value]
    gauges[Gauge.LAST_PRESSURE.value] = gauges[Gauge.PRESSURE.value]
    gauges[Gauge.LAST_RAREST.value] = gauges[Gauge.RAREST.value]
    counters[Counter.WINDOW_BATCHES.value] = counters[Counter.REACH.value] = 0
    counters[Counter.CURSOR.value] = counters[Counter.COOLING.value] = 0
    gauges[Gauge.PRESSURE.value] = gauges[Gauge.RAREST.value] = 0.0
    counters[Counter.WINDOW.value] += 1


@routine
def _make_room(tree: Any, size: int) -> None:
    counters = i64(tree.counters)
    drawable, cooling = counters[Counter.DRAWABLE.value], counters[Counter.COOLING.value]
    batches = counters[Counter.WINDOW_BATCHES.value]
    due = batches >= tree.cooldown or 0 < tree.window_share * drawable <= cooling
    short = drawable - cooling < size
    counters[Counter.FALLBACKS.value] += (short and not due) or drawable < size
    if (due or short) and batches > 0:
        _close_window(tree)


@routine
def _cool(tree: Any, slots: Any, start: int, stop: int) -> None:
    """Take the mass of `slots[start:stop]` out of the live tree."""
    cooling, nodes, counters = i64(tree.cooling), i64(tree.nodes), i64(tree.counters)
    window = counters[Counter.WINDOW.value]
    for first in range(start, stop, CHUNK):
        count = min(CHUNK, stop - first)
        for i in range(count):
            slot = nodes[i] = slots[first + i]
            bits = cooling_bits(cooling[slot >> 4], window) | 1 << (slot & 15)
            cooling[slot >> 4] = window << 16 | bits
            prefetch(i32(tree.mass), slot)
            prefetch_group(f64(tree.live), slot >> 4)
            prefetch_group(f64(tree.total), slot >> 4)
            prefetch(i64(tree.stamp), slot >> 8)
            prefetch(i32(tree.place), slot)  # for its weight
        repair_live(tree, nodes, count)
    counters[Counter.COOLING.value] += stop - start


@routine
def _take_top(tree: Any, slots: Any, wanted: int) -> int:
    ranking, place, cooling = i32(tree.ranking), i32(tree.place), i64(tree.cooling)
    counters = i64(tree.counters)
    window, ranked = counters[Counter.WINDOW.value], counters[Counter.RANKED.value]
    cursor, found = counters[Counter.CURSOR.value], np.int64(0)
    while found < wanted and cursor < ranked:
        ahead = ranking[min(cursor + 16, ranked - 1)]
        prefetch(place, ahead)
        prefetch(cooling, ahead >> 4)
        slot = slots[found] = ranking[cursor]
        cooled = cooling_bits(cooling[slot >> 4], window) >> (slot & 15) & 1
        found += (place[slot] == cursor) & (cooled == 0)
        cursor += 1
    counters[Counter.CURSOR.value] = counters[Counter.REACH.value] = cursor
    _cool(tree, slots, np.int64(0), found)
    return int(found)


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
    if tree.cooldown > 0:
        _make_room(tree, size)
    plain = counters[Counter.DRAWABLE.value] < size or (tree.cooldown == 0 and top == 0)
    distinct = tree.cooldown > 0 and not plain

    taken = _take_top(tree, slots, top) if top > 0 and not plain else 0
    filled, turn = taken, np.int64(0)
    while filled < size:
        if not plain:
            gauges[Gauge.PRESSURE.value] += (size - filled) * total_mass(tree) / live_mass(tree)
        start, filled = filled, _draw_round(tree, slots, filled, size, turn, distinct)
        if distinct:
            _cool(tree, slots, start, filled)
        turn += 1
    weigh(tree, slots, size, top, taken, plain, weights)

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
            _close_window(tree)
