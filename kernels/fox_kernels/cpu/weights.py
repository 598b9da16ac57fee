"""Importance weights, from each row's chance of being drawn: steps 5 and 6 of `Sampler.sample`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fox_kernels.cpu import lanes, powers
from fox_kernels.cpu.jit import inlined, routine
from fox_kernels.cpu.memory import f32, f64, i32, i64
from fox_kernels.cpu.tree import live_mass, summit, total_mass
from fox_kernels.state import LARGEST, SMALLEST, Counter, Gauge


@routine
def _beta(tree: Any) -> float:
    steps = i64(tree.counters)[Counter.STEPS.value]
    if steps >= tree.beta_annealing_steps:
        return tree.beta_max
    return tree.beta + (tree.beta_max - tree.beta) * steps / tree.beta_annealing_steps


@routine
def _window_model(tree: Any, size: int, top: int) -> tuple[int, float, int]:
    """A window's batches, its pressure, and how far its top rows reach into the ranking."""
    counters, gauges = i64(tree.counters), f64(tree.gauges)
    if tree.cooldown <= 1:
        return tree.cooldown, gauges[Gauge.PRESSURE.value], 0
    batches = counters[Counter.LAST_BATCHES.value]
    if batches > 0:
        return batches, gauges[Gauge.LAST_PRESSURE.value], counters[Counter.LAST_REACH.value]
    drawable = counters[Counter.DRAWABLE.value]
    batches = min(tree.cooldown, drawable // size)
    if tree.window_share > 0:
        batches = min(batches, math.ceil(tree.window_share * drawable / size))
    return batches, -drawable * math.log(1 - min(batches * size / drawable, 0.999)), top * batches


@inlined
def _inclusion(expected: float, batches: int) -> float:
    """The chance of a hit in any of several batches, when `expected` hits are spread over them."""
    missed = max(1.0 - expected * (1.0 / batches), SMALLEST)
    chance = 1.0 - powers.exp(batches * powers.log(missed))
    return expected if expected < 1e-6 else chance


@routine
def _to_chances(masses: Any, count: int, rate: float, batches: int) -> None:
    if batches == 0:
        for i in range(count):
            masses[i] = min(max(rate * masses[i], SMALLEST), LARGEST)
    else:
        for i in range(count):
            masses[i] = max(_inclusion(rate * masses[i], batches), SMALLEST)


@routine
def _length_by_mass(tree: Any, size: int) -> int:
    """How many batches the open window is taken to last."""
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
    """As `_inclusion`, if a hit in one window's last batch bars a hit in the next one's first."""
    missed = max(1.0 - hit, SMALLEST)
    between = powers.exp((batches - 2) * powers.log(missed))
    barred = hit * between / (1.0 + hit)
    chance = 1.0 - between * missed * (missed + hit * barred)
    return hit * batches if hit < 1e-7 else chance


@routine
def _to_carried_chances(masses: Any, count: int, rate: float, batches: int) -> None:
    if batches == 1:
        for i in range(count):
            masses[i] = min(max(rate * masses[i], SMALLEST), 1.0)
    else:
        for i in range(count):
            masses[i] = max(_carried_inclusion(min(rate * masses[i], 1.0), batches), SMALLEST)


@routine
def _chances_by_mass(tree: Any, slots: Any, size: int, top: int, taken: int, out: int) -> None:
    """Turn the masses at `out`, and the one in `tree.points`, into chances."""
    counters, values = i64(tree.counters), f32(out)
    batches, pressure = _length_by_mass(tree, size), f64(tree.gauges)[Gauge.PRESSURE.value]
    rate = (pressure if pressure > 0 else 1.0) / total_mass(tree)
    _to_carried_chances(f32(out + 4 * taken), size - taken, rate, batches)
    _to_carried_chances(f32(tree.points), np.int64(1), rate, batches)
    for i in range(taken):
        values[i] = 1.0
    to_come = top * (batches - 1 - counters[Counter.WINDOW_BATCHES.value])
    if to_come > 0:
        cursor, ranked = counters[Counter.CURSOR.value], counters[Counter.RANKED.value]
        for i in range(taken, size):
            place = i32(tree.place)[slots[i]]
            if cursor <= place < ranked and (place - cursor) * (1.0 - values[i]) < to_come:
                values[i] = 1.0


@routine
def weigh(tree: Any, slots: Any, size: int, top: int, taken: int, plain: bool, out: int) -> None:
    """Write the weights of a batch whose first `taken` rows came from the ranking."""
    gauges, values, mass = f64(tree.gauges), f32(out), f32(tree.mass)
    for i in range(size):
        values[i] = mass[slots[i]]
    floor = f32(tree.points)
    floor[0] = lanes.lowest(f32(tree.least), summit(tree)) if tree.normalize_by_buffer else 1.0

    if not plain and tree.mass_share > 0:
        _chances_by_mass(tree, slots, size, top, taken, out)
    elif not plain:
        batches, pressure, reach = _window_model(tree, size, top)
        rate = (pressure if pressure > 0 else 1.0) / total_mass(tree)
        _to_chances(f32(out + 4 * taken), size - taken, rate, batches)
        _to_chances(floor, np.int64(1), rate, batches)
        floor[0] = min(floor[0], 1.0)
        for i in range(taken):
            values[i] = 1.0
        if reach > 0:
            for i in range(taken, size):
                values[i] = 1.0 if i32(tree.place)[slots[i]] < reach else values[i]

    # Positive floats order as their bits do, and a minimum of integers is vectorised.
    bits = i32(out)[0]
    for i in range(size):
        bits = min(bits, i32(out)[i])
    reference = np.float64(np.int32(bits).view(np.float32))
    if not plain:
        if gauges[Gauge.RAREST.value] > 0:
            reference = min(reference, gauges[Gauge.RAREST.value])
        gauges[Gauge.RAREST.value] = reference
        settled = i64(tree.counters)[Counter.LAST_BATCHES.value] > 0
        if settled and tree.cooldown > 1 and tree.mass_share == 0:
            reference = gauges[Gauge.LAST_RAREST.value]
    if tree.normalize_by_buffer:
        reference = np.float64(floor[0])

    beta, anchor = _beta(tree), powers.log(reference)
    for i in range(size):
        exponent = beta * min(anchor - powers.log(np.float64(values[i])), 0.0)
        values[i] = max(powers.exp(exponent), SMALLEST)
    first = second = 0.0
    for i in range(size):
        weight = np.float64(values[i])
        first += weight
        second += weight * weight
    gauges[Gauge.EFFECTIVE_SIZE.value] = first * first / second
