"""The kernel that draws a batch: the diversity window, top-K, stratified draws and the weights.

The numbered steps are those of `Sampler.sample` in `fox_kernels.interface`.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fox_kernels.cpu import simd
from fox_kernels.cpu.jit import inlined, internal, kernel
from fox_kernels.cpu.memory import f32, f64, i32, i64, prefetch, u8
from fox_kernels.cpu.tree import (
    CHUNK,
    cooling_bits,
    descend,
    live_mass,
    prefetch_group,
    repair_live_ancestors,
    repair_live_parent,
    top_level,
    total_mass,
    tree_at,
)
from fox_kernels.state import LARGEST, LOOKAHEAD, SMALLEST, Counter, Gauge

_AHEAD = 16  # rows being fetched while one is handled
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@kernel
def sample(address: int, size: int, top: int, ids: int, weights: int, is_top: int) -> None:
    """Draw a batch into the arrays at the addresses `ids`, `weights` and `is_top`."""
    tree = tree_at(address)
    counters, gauges, slots = i64(tree.counters), f64(tree.gauges), i64(ids)
    if tree.mass_share > 0:
        _update_window_by_mass(tree, size)
    elif tree.cooldown > 0:
        _update_window(tree, size)
    plain = counters[Counter.DRAWABLE.value] < size or (tree.cooldown == 0 and top == 0)
    distinct = tree.cooldown > 0 and not plain

    taken = _take_top(tree, slots, top) if top > 0 and not plain else 0
    filled, round_ = taken, np.int64(0)
    while filled < size:
        if not plain:
            gauges[Gauge.DRAW_RATE.value] += (size - filled) * total_mass(tree) / live_mass(tree)
        filled = _draw_round(tree, slots, f32(weights), filled, size, round_, distinct)
        round_ += 1
    _write_weights(tree, slots, size, top, taken, plain, weights)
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
            _close_window(tree)


@inlined
def _mix(z: np.uint64) -> np.uint64:
    """Apply the output function of SplitMix64."""
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return z ^ z >> np.uint64(31)


@internal
def _draw_round(
    tree: Any, slots: Any, masses: Any, filled: int, size: int, round_: int, distinct: bool
) -> int:
    """Step 4: draw once for each unfilled row, and return how many rows are then filled.

    Rows start cooling while their leaves are still in the cache. Later draws of the round lie
    further right, so they never see that, provided that the latest draw's group of parents and all
    higher levels are left for later.
    """
    counters, points, nodes = i64(tree.counters), f64(tree.points), i64(tree.nodes)
    seed, batch = np.uint64(counters[Counter.SEED.value]), counters[Counter.BATCHES.value]
    key = _mix(_mix(seed) + _GOLDEN * np.uint64(batch + 1))
    missing, live, previous = size - filled, live_mass(tree), -1
    start = cooled = filled
    for first in range(0, missing, CHUNK):
        count = min(CHUNK, missing - first)
        for i in range(count):
            bits = _mix(key + _GOLDEN * np.uint64((round_ << 32) + first + i + 1))
            uniform = np.int64(bits >> np.uint64(11)) * 2.0**-53
            points[i] = (first + i + uniform) / missing * live
        descend(tree, points, nodes, count)
        for i in range(count):
            slot = slots[filled] = nodes[i]
            masses[filled] = f32(tree.mass)[slot]
            # A point that rounds onto the next stratum's start must not lead to a later repeat.
            filled += slot > previous or not distinct
            previous = max(previous, slot)
        if distinct:
            stop = filled
            while (
                first + count < missing and stop > cooled and slots[stop - 1] >> 8 == previous >> 8
            ):
                stop -= 1
            _cool_leaves(tree, slots, cooled, stop, np.int64(0))
            cooled = stop
    if distinct:
        repair_live_ancestors(tree, slots, start, filled)
    return filled


@inlined
def _is_cooling(cooling: Any, slot: int, window: int) -> int:
    return cooling_bits(cooling[slot >> 4], window) >> (slot & 15) & 1


@internal
def _free_all(tree: Any) -> None:
    counters = i64(tree.counters)
    counters[Counter.CURSOR.value] = counters[Counter.COOLING.value] = 0
    counters[Counter.WINDOW.value] += 1


@internal
def _close_window(tree: Any) -> None:
    counters, gauges = i64(tree.counters), f64(tree.gauges)
    counters[Counter.LAST_BATCHES.value] = counters[Counter.WINDOW_BATCHES.value]
    counters[Counter.LAST_SCANNED.value] = counters[Counter.SCANNED.value]
    gauges[Gauge.LAST_DRAW_RATE.value] = gauges[Gauge.DRAW_RATE.value]
    gauges[Gauge.LAST_MIN_PROB.value] = gauges[Gauge.MIN_PROB.value]
    counters[Counter.WINDOW_BATCHES.value] = counters[Counter.SCANNED.value] = 0
    gauges[Gauge.DRAW_RATE.value] = gauges[Gauge.MIN_PROB.value] = 0.0
    _free_all(tree)


@internal
def _update_window(tree: Any, size: int) -> None:
    """Step 1: close a fixed window if it is over, or has too few items left for a batch."""
    counters = i64(tree.counters)
    drawable, cooling = counters[Counter.DRAWABLE.value], counters[Counter.COOLING.value]
    batches = counters[Counter.WINDOW_BATCHES.value]
    due = batches >= tree.cooldown or 0 < tree.window_share * drawable <= cooling
    short = drawable - cooling < size
    counters[Counter.FALLBACKS.value] += (short and not due) or drawable < size
    if (due or short) and batches > 0:
        _close_window(tree)


@internal
def _update_window_by_mass(tree: Any, size: int) -> None:
    """Step 1 with a mass share: the previous batch keeps cooling into a new window."""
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
            _close_window(tree)
        else:
            _free_all(tree)
        if fits:
            _cool(tree, previous, carried)
    else:
        counters[Counter.FALLBACKS.value] += drawable < size
    f64(tree.gauges)[Gauge.DRAW_RATE.value] = f64(tree.gauges)[Gauge.MIN_PROB.value] = 0.0


@internal
def _cool_leaves(tree: Any, slots: Any, start: int, stop: int, ahead: int) -> None:
    """Start the cooldown of `slots[start:stop]`, and take their mass out of their parents' alone.

    It prefetches that many rows `ahead`.
    """
    cooling, counters = i64(tree.cooling), i64(tree.counters)
    window = counters[Counter.WINDOW.value]
    for i in range(start - ahead, stop):
        if ahead and i + ahead < stop:
            slot = slots[i + ahead]
            prefetch(f32(tree.mass), slot)
            prefetch(cooling, slot >> 4)
            prefetch_group(f64(tree.live), slot >> 4)
            prefetch_group(f64(tree.total), slot >> 4)
        if i >= start:
            slot = np.int64(slots[i])
            bits = cooling_bits(cooling[slot >> 4], window) | 1 << (slot & 15)
            cooling[slot >> 4] = window << 16 | bits
            repair_live_parent(tree, slot, window)
    counters[Counter.COOLING.value] += stop - start


@internal
def _cool(tree: Any, slots: Any, count: int) -> None:
    """Start the cooldown of the first `count` slots, which takes their mass off the live tree."""
    _cool_leaves(tree, slots, np.int64(0), count, np.int64(_AHEAD))
    repair_live_ancestors(tree, slots, np.int64(0), count)


@internal
def _top_threshold(tree: Any, wanted: int) -> float:
    """Return the priority that an entry before the frontier must exceed to be a top row again."""
    counters, threshold = i64(tree.counters), np.float32(0)
    frontier, ranked = counters[Counter.FRONTIER.value], counters[Counter.RANKED.value]
    if ranked - frontier >= wanted + counters[Counter.COOLING.value]:
        for i in range(frontier, min(frontier + LOOKAHEAD, ranked)):
            threshold = max(threshold, f32(tree.priority)[i32(tree.ranking)[i]])
    return float(threshold)


@internal
def _take_top(tree: Any, slots: Any, wanted: int) -> int:
    """Step 3: put up to `wanted` top rows in `slots`, and return how many."""
    ranking, place, cooling = i32(tree.ranking), i32(tree.place), i64(tree.cooling)
    counters = i64(tree.counters)
    window, ranked = counters[Counter.WINDOW.value], counters[Counter.RANKED.value]
    cursor, found = counters[Counter.CURSOR.value], np.int64(0)
    frontier = counters[Counter.FRONTIER.value]
    threshold = _top_threshold(tree, wanted) if cursor < frontier else 0.0
    while found < wanted and cursor < ranked:
        ahead = ranking[min(cursor + 2 * _AHEAD, ranked - 1)]
        if cursor + 2 * _AHEAD < frontier:
            prefetch(f32(tree.priority), ahead)
        else:
            prefetch(place, ahead)
            prefetch(cooling, ahead >> 4)
        slot = slots[found] = ranking[cursor]
        if cursor >= frontier or f32(tree.priority)[slot] > threshold:
            found += (place[slot] == cursor) & (_is_cooling(cooling, slot, window) == 0)
        cursor += 1
    counters[Counter.CURSOR.value] = counters[Counter.SCANNED.value] = cursor
    if tree.mass_share > 0:
        counters[Counter.FRONTIER.value] = max(frontier, cursor)
    _cool(tree, slots, found)
    return int(found)


@internal
def _beta(tree: Any) -> float:
    steps = i64(tree.counters)[Counter.STEPS.value]
    if steps >= tree.beta_annealing_steps:
        return tree.beta_max
    return tree.beta + (tree.beta_max - tree.beta) * steps / tree.beta_annealing_steps


@internal
def _window_model(tree: Any, size: int, top: int) -> tuple[int, float, int]:
    """Return a fixed window's length in batches, its draw rate, and its scanned ranks."""
    counters, gauges = i64(tree.counters), f64(tree.gauges)
    if tree.cooldown <= 1:
        return tree.cooldown, gauges[Gauge.DRAW_RATE.value], 0
    batches = counters[Counter.LAST_BATCHES.value]
    if batches > 0:
        return batches, gauges[Gauge.LAST_DRAW_RATE.value], counters[Counter.LAST_SCANNED.value]
    drawable = counters[Counter.DRAWABLE.value]
    batches = min(tree.cooldown, drawable // size)
    if tree.window_share > 0:
        batches = min(batches, math.ceil(tree.window_share * drawable / size))
    return batches, -drawable * math.log(1 - min(batches * size / drawable, 0.999)), top * batches


@inlined
def _inclusion(expected: float, batches: int) -> float:
    """Return the probability of at least one hit, given `expected` hits over `batches`."""
    missed = max(1.0 - expected * (1.0 / batches), SMALLEST)
    prob = 1.0 - simd.exp(batches * simd.log(missed))
    return expected if expected < 1e-6 else prob


@internal
def _to_probs(masses: Any, count: int, rate: float, batches: int) -> None:
    """Step 5: turn masses into inclusion probabilities, in place."""
    if batches == 0:
        for i in range(count):
            masses[i] = min(max(rate * masses[i], SMALLEST), LARGEST)
    else:
        for i in range(count):
            masses[i] = max(_inclusion(rate * masses[i], batches), SMALLEST)


@internal
def _length_by_mass(tree: Any, size: int) -> int:
    """Return the estimated length of the open window, in batches."""
    counters = i64(tree.counters)
    drawable, done = counters[Counter.DRAWABLE.value], counters[Counter.WINDOW_BATCHES.value] + 1
    if drawable < 2 * size:
        return 1
    length = counters[Counter.LAST_BATCHES.value]
    if length == 0:
        drawn = max(1.0 - live_mass(tree) / total_mass(tree), SMALLEST)
        most = min(tree.cooldown, drawable // size)
        if tree.window_share > 0:
            most = min(most, math.ceil(tree.window_share * drawable / size))
        length = math.ceil(min(tree.mass_share * done / drawn, most))
    return max(length, done, 2)


@inlined
def _carried_inclusion(hit: float, batches: int) -> float:
    """Like `_inclusion`, where a window's last batch is excluded from the next one's first."""
    missed = max(1.0 - hit, SMALLEST)
    between, square = 1.0, missed
    for bit in range(6):  # missed ** (batches - 2), for at most MAX_MASS_WINDOW batches
        between *= square if (batches - 2) >> bit & 1 else 1.0
        square = max(square * square, SMALLEST)
    barred = hit * between / (1.0 + hit)
    prob = 1.0 - between * missed * (missed + hit * barred)
    return hit * batches if hit < 1e-7 else prob


@internal
def _to_carried_probs(masses: Any, count: int, rate: float, batches: int) -> None:
    if batches == 1:
        for i in range(count):
            masses[i] = min(max(rate * masses[i], SMALLEST), 1.0)
    else:
        for i in range(count):
            masses[i] = max(_carried_inclusion(min(rate * masses[i], 1.0), batches), SMALLEST)


@internal
def _probs_by_mass(tree: Any, slots: Any, size: int, top: int, taken: int, out: int) -> None:
    """Turn the masses at `out`, and the one in `tree.points`, into inclusion probabilities."""
    counters, values = i64(tree.counters), f32(out)
    batches, draw_rate = _length_by_mass(tree, size), f64(tree.gauges)[Gauge.DRAW_RATE.value]
    rate = (draw_rate if draw_rate > 0 else 1.0) / total_mass(tree)
    _to_carried_probs(f32(out + 4 * taken), size - taken, rate, batches)
    _to_carried_probs(f32(tree.points), np.int64(1), rate, batches)
    for i in range(taken):
        values[i] = 1.0
    top_rows_left = top * (batches - 1 - counters[Counter.WINDOW_BATCHES.value])
    if top_rows_left > 0:
        cursor, ranked = counters[Counter.CURSOR.value], counters[Counter.RANKED.value]
        for i in range(taken, size):  # without branches, so that the cache misses overlap
            prefetch(i32(tree.place), slots[min(i + 2 * _AHEAD, size - 1)])
            place, prob = i32(tree.place)[slots[i]], values[i]
            is_near = (place - cursor) * (1.0 - prob) < top_rows_left
            values[i] = max(prob, np.float32((cursor <= place) & (place < ranked) & is_near))


@internal
def _write_weights(
    tree: Any, slots: Any, size: int, top: int, taken: int, plain: bool, out: int
) -> None:
    """Steps 5 and 6: turn the masses at `out` into weights. The first `taken` rows are top rows."""
    gauges, values = f64(tree.gauges), f32(out)
    floor = f32(tree.points)
    floor[0] = (
        simd.lowest(f32(tree.min_masses), top_level(tree)) if tree.normalize_by_buffer else 1.0
    )

    if not plain and tree.mass_share > 0:
        _probs_by_mass(tree, slots, size, top, taken, out)
    elif not plain:
        batches, draw_rate, scanned = _window_model(tree, size, top)
        rate = (draw_rate if draw_rate > 0 else 1.0) / total_mass(tree)
        _to_probs(f32(out + 4 * taken), size - taken, rate, batches)
        _to_probs(floor, np.int64(1), rate, batches)
        floor[0] = min(floor[0], 1.0)
        for i in range(taken):
            values[i] = 1.0
        if scanned > 0:
            for i in range(taken, size):
                values[i] = 1.0 if i32(tree.place)[slots[i]] < scanned else values[i]

    # Positive floats order as their bits do, and a minimum of integers is vectorised.
    bits = i32(out)[0]
    for i in range(size):
        bits = min(bits, i32(out)[i])
    reference = np.float64(np.int32(bits).view(np.float32))
    if not plain:
        if gauges[Gauge.MIN_PROB.value] > 0:
            reference = min(reference, gauges[Gauge.MIN_PROB.value])
        gauges[Gauge.MIN_PROB.value] = reference
        has_previous = i64(tree.counters)[Counter.LAST_BATCHES.value] > 0
        if has_previous and tree.cooldown > 1 and tree.mass_share == 0:
            reference = gauges[Gauge.LAST_MIN_PROB.value]
    if tree.normalize_by_buffer:
        reference = np.float64(floor[0])

    beta, anchor = _beta(tree), simd.log(reference)
    last_top = max(taken - 1, 0)  # the top rows share one weight
    rest = f32(out + 4 * last_top)
    for i in range(size - last_top):
        exponent = beta * min(anchor - simd.log(np.float64(rest[i])), 0.0)
        rest[i] = max(simd.exp(exponent), SMALLEST)
    for i in range(last_top):
        values[i] = rest[0]
    first = second = 0.0
    for i in range(size):
        weight = np.float64(values[i])
        first += weight
        second += weight * weight
    gauges[Gauge.EFFECTIVE_SIZE.value] = first * first / second
