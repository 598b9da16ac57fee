"""The default encoder of a small grid: one convolution and a ReLU, on the cells that are not 0.

A board or a game's grid is nearly empty, and torch's convolution is slow at this size anyway.
"""

import numpy as np

from fox_kernels.nn.jit import kernel, routine
from fox_kernels.nn.simd import LANES, ZERO, Array, Integers, address, load, spread, store

CONV_FILTERS = 16


@kernel
def conv_forward(
    where: Integers,
    held: Array,
    places: Integers,
    weight: Array,
    bias: Array,
    room: Array,
    out: Array,
    at: int,
) -> None:
    """`weight` and `room` have the filters last, so that a cell adds whole vectors."""
    height, width, side, cell = room.shape[0], room.shape[1], weight.shape[1], 0
    sums = room.reshape(-1, CONV_FILTERS)
    for row in range(len(out)):
        sums[:] = ZERO
        while cell < len(where) and where[cell] < (row + 1) * len(places):
            entry = where[cell] - row * len(places)
            channel, y, x, value = places[entry, 0], places[entry, 1], places[entry, 2], held[cell]
            for i in range(max(0, y - height + 1), min(side, y + 1)):
                for j in range(max(0, x - width + 1), min(side, x + 1)):
                    source, target = weight[channel, i, j], room[y - i, x - j]
                    for f in range(CONV_FILTERS):
                        target[f] += value * source[f]
            cell += 1
        for f in range(CONV_FILTERS):
            plane, offset = out[row, at + f * len(sums) :], bias[f]
            for p in range(len(sums)):
                value = sums[p, f] + offset
                plane[p] = ZERO if value < ZERO else value


@kernel
def conv_backward(
    where: Integers,
    held: Array,
    places: Integers,
    out: Array,
    at: int,
    grad: Array,
    column: int,
    room: Array,
    weight: Array,
    bias: Array,
) -> None:
    height, width, side, cell = room.shape[0], room.shape[1], weight.shape[1], 0
    passed = room.reshape(-1, CONV_FILTERS)
    bias[:] = ZERO
    for row in range(len(out)):
        for f in range(CONV_FILTERS):
            first, total = f * len(passed), ZERO
            plane, above = out[row, at + first :], grad[row, column + first :]
            for p in range(len(passed)):
                passed[p, f] = value = above[p] * np.float32(plane[p] > ZERO)
                total += value
            bias[f] += total
        while cell < len(where) and where[cell] < (row + 1) * len(places):
            entry = where[cell] - row * len(places)
            channel, y, x, value = places[entry, 0], places[entry, 1], places[entry, 2], held[cell]
            for i in range(max(0, y - height + 1), min(side, y + 1)):
                for j in range(max(0, x - width + 1), min(side, x + 1)):
                    source, target = room[y - i, x - j], weight[channel, i, j]
                    for f in range(CONV_FILTERS):
                        target[f] += value * source[f]
            cell += 1


@kernel
def relative_position_forward(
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
def relative_position_backward(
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
