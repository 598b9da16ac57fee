"""The diversity window and the top rows: steps 1 and 3 of `Sampler.sample` in the interface."""

from __future__ import annotations

from typing import Any

import numpy as np

from fox_kernels.cpu.jit import inlined, routine
from fox_kernels.cpu.memory import f32, f64, i32, i64, prefetch
from fox_kernels.cpu.tree import (
    CHUNK,
    cooling_bits,
    live_mass,
    prefetch_group,
    repair_live,
    total_mass,
)
from fox_kernels.state import RIVALS, Counter, Gauge


@inlined
def _is_cooling(cooling: Any, slot: int, window: int) -> int:
    return cooling_bits(cooling[slot >> 4], window) >> (slot & 15) & 1


@routine
def _free_all(tree: Any) -> None:
    counters = i64(tree.counters)
    counters[Counter.CURSOR.value] = counters[Counter.COOLING.value] = 0
    counters[Counter.WINDOW.value] += 1


@routine
def close_window(tree: Any) -> None:
    counters, gauges = i64(tree.counters), f64(tree.gauges)
    counters[Counter.LAST_BATCHES.value] = counters[Counter.WINDOW_BATCHES.value]
    counters[Counter.LAST_REACH.value] = counters[Counter.REACH.value]
    gauges[Gauge.LAST_PRESSURE.value] = gauges[Gauge.PRESSURE.value]
    gauges[Gauge.LAST_RAREST.value] = gauges[Gauge.RAREST.value]
    counters[Counter.WINDOW_BATCHES.value] = counters[Counter.REACH.value] = 0
    gauges[Gauge.PRESSURE.value] = gauges[Gauge.RAREST.value] = 0.0
    _free_all(tree)


@routine
def make_room(tree: Any, size: int) -> None:
    counters = i64(tree.counters)
    drawable, cooling = counters[Counter.DRAWABLE.value], counters[Counter.COOLING.value]
    batches = counters[Counter.WINDOW_BATCHES.value]
    due = batches >= tree.cooldown or 0 < tree.window_share * drawable <= cooling
    short = drawable - cooling < size
    counters[Counter.FALLBACKS.value] += (short and not due) or drawable < size
    if (due or short) and batches > 0:
        close_window(tree)


@routine
def make_room_by_mass(tree: Any, size: int) -> None:
    counters, previous, cooling = i64(tree.counters), i32(tree.previous), i64(tree.cooling)
    drawable, cooled = counters[Counter.DRAWABLE.value], counters[Counter.COOLING.value]
    batches, window = counters[Counter.WINDOW_BATCHES.value], counters[Counter.WINDOW.value]
    over = batches > 1 and (
        batches >= tree.cooldown
        or 0 < tree.window_share * drawable <= cooled
        or drawable - cooled < size
        or live_mass(tree) <= (1 - tree.mass_share) * total_mass(tree)
    )
    if over or batches == 1:
        carried = np.int64(0)
        for i in range(counters[Counter.PREVIOUS.value]):
            slot = previous[carried] = previous[i]
            carried += _is_cooling(cooling, slot, window)
        fits = drawable - carried >= size
        counters[Counter.FALLBACKS.value] += not fits
        counters[Counter.PREVIOUS.value] = 0
        if over or not fits:
            close_window(tree)
        else:
            _free_all(tree)
        if fits:
            cool(tree, previous, np.int64(0), carried)
    else:
        counters[Counter.FALLBACKS.value] += drawable < size
    f64(tree.gauges)[Gauge.PRESSURE.value] = f64(tree.gauges)[Gauge.RAREST.value] = 0.0


@routine
def cool(tree: Any, slots: Any, start: int, stop: int) -> None:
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
def _bar(tree: Any, wanted: int) -> float:
    """The priority that an entry before the frontier needs, to be a top row again."""
    counters, bar = i64(tree.counters), np.float32(0)
    frontier, ranked = counters[Counter.FRONTIER.value], counters[Counter.RANKED.value]
    if ranked - frontier >= wanted + counters[Counter.COOLING.value]:
        for i in range(frontier, min(frontier + RIVALS, ranked)):
            bar = max(bar, f32(tree.priority)[i32(tree.ranking)[i]])
    return float(bar)


@routine
def take_top(tree: Any, slots: Any, wanted: int) -> int:
    ranking, place, cooling = i32(tree.ranking), i32(tree.place), i64(tree.cooling)
    counters = i64(tree.counters)
    window, ranked = counters[Counter.WINDOW.value], counters[Counter.RANKED.value]
    cursor, found = counters[Counter.CURSOR.value], np.int64(0)
    frontier = counters[Counter.FRONTIER.value]
    bar = _bar(tree, wanted) if cursor < frontier else 0.0
    while found < wanted and cursor < ranked:
        ahead = ranking[min(cursor + 16, ranked - 1)]
        prefetch(place, ahead)
        prefetch(cooling, ahead >> 4)
        slot = slots[found] = ranking[cursor]
        if cursor >= frontier or f32(tree.priority)[slot] > bar:
            found += (place[slot] == cursor) & (_is_cooling(cooling, slot, window) == 0)
        cursor += 1
    counters[Counter.CURSOR.value] = counters[Counter.REACH.value] = cursor
    if tree.mass_share > 0:
        counters[Counter.FRONTIER.value] = max(frontier, cursor)
    cool(tree, slots, np.int64(0), found)
    return int(found)
