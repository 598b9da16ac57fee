"""`Surroundings`, on the pairs of cells that are not 0."""

import numpy as np

from fox_agent.agent.learning.fused.jit import kernel, routine
from fox_agent.agent.learning.fused.layers import ZERO, Array, Integers
from fox_agent.agent.learning.fused.vectors import LANES, address, load, spread, store
from fox_agent.agent.model.surroundings import FEATURES

assert FEATURES == LANES


@kernel
def forward(
    where: Integers, held: Array, places: Integers, weight: Array, out: Array, at: int
) -> None:
    cells, shares, first = np.empty_like(places), np.empty(len(weight), np.float32), 0
    for row in range(len(out)):
        count = _read_row(where, held, places, row, first, cells, shares)
        out[row, at : at + len(weight) * LANES] = ZERO
        for own in range(count):
            channel, total = cells[own, 0], spread(ZERO)
            table = address(weight, channel)
            for other in range(count):
                index = _index(cells, own, other, weight.shape[2])
                if index >= 0:
                    total += held[first + other] * load(table, index, LANES)
            line, start = address(out, row), at + channel * LANES
            total = total * (held[first + own] * shares[channel]) + load(line, start, LANES)
            store(line, start, LANES, total)
        first += count


@kernel
def backward(
    where: Integers, held: Array, places: Integers, grad: Array, column: int, weight: Array
) -> None:
    """Set `weight` to its gradient."""
    cells, shares, first = np.empty_like(places), np.empty(len(weight), np.float32), 0
    weight.fill(ZERO)
    for row in range(len(grad)):
        count = _read_row(where, held, places, row, first, cells, shares)
        for own in range(count):
            channel = cells[own, 0]
            above = load(address(grad, row), column + channel * LANES, LANES)
            above, table = above * (held[first + own] * shares[channel]), address(weight, channel)
            for other in range(count):
                index = _index(cells, own, other, weight.shape[2])
                if index >= 0:
                    total = load(table, index, LANES) + held[first + other] * above
                    store(table, index, LANES, total)
        first += count


@routine
def _read_row(
    where: Integers,
    held: Array,
    places: Integers,
    row: int,
    first: int,
    cells: Integers,
    shares: Array,
) -> int:
    """Set the places of a row's cells, and each channel's share of its mean. Gives their count."""
    count, start = 0, row * len(places)
    shares[:] = ZERO
    while first + count < len(where) and where[first + count] < start + len(places):
        for axis in range(3):
            cells[count, axis] = places[where[first + count] - start, axis]
        shares[cells[count, 0]] += abs(held[first + count])
        count += 1
    for channel in range(len(shares)):
        shares[channel] = 1 / max(shares[channel], 1)
    return count


@routine
def _index(cells: Integers, own: int, other: int, side: int) -> int:
    """Of the pair's weights among those of `own`'s channel, or -1 if it is out of reach."""
    i, j = cells[other, 1] - cells[own, 1] + side // 2, cells[other, 2] - cells[own, 2] + side // 2
    is_near = (i >= 0) & (i < side) & (j >= 0) & (j < side)
    return int(((cells[other, 0] * side + i) * side + j) * LANES) if is_near else -1
