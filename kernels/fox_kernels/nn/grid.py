"""Sparse kernels for the default encoder of a small grid, whose cells are mostly 0.

A batch is given by `nonzero`, the sorted flat indices of its nonzero entries, and their `values`.
`coords` is (entries of one observation, 3): the channel, row and column of each entry. The features
start at `out_column` of `out`, and their gradient at `grad_column` of `grad`.
"""

import numpy as np

from fox_kernels.nn.jit import kernel, routine
from fox_kernels.nn.simd import LANES, ZERO, Array, Integers, address, broadcast, load, store

CONV_FILTERS = 16


@kernel
def conv_forward(
    nonzero: Integers,
    values: Array,
    coords: Integers,
    weight: Array,
    bias: Array,
    scratch: Array,
    out: Array,
    out_column: int,
) -> None:
    """Apply one convolution and a ReLU.

    `weight` is (channels, side, side, filters) and `scratch` is (height, width, filters). With the
    filters last, each nonzero cell adds whole vectors.
    """
    height, width, side, cell = scratch.shape[0], scratch.shape[1], weight.shape[1], 0
    sums = scratch.reshape(-1, CONV_FILTERS)
    for row in range(len(out)):
        sums[:] = ZERO
        while cell < len(nonzero) and nonzero[cell] < (row + 1) * len(coords):
            entry = nonzero[cell] - row * len(coords)
            channel, y, x, value = (
                coords[entry, 0],
                coords[entry, 1],
                coords[entry, 2],
                values[cell],
            )
            for i in range(max(0, y - height + 1), min(side, y + 1)):
                for j in range(max(0, x - width + 1), min(side, x + 1)):
                    source, target = weight[channel, i, j], scratch[y - i, x - j]
                    for f in range(CONV_FILTERS):
                        target[f] += value * source[f]
            cell += 1
        for f in range(CONV_FILTERS):
            plane, offset = out[row, out_column + f * len(sums) :], bias[f]
            for p in range(len(sums)):
                value = sums[p, f] + offset
                plane[p] = ZERO if value < ZERO else value


@kernel
def conv_backward(
    nonzero: Integers,
    values: Array,
    coords: Integers,
    out: Array,
    out_column: int,
    grad: Array,
    grad_column: int,
    scratch: Array,
    weight: Array,
    bias: Array,
) -> None:
    """Set `weight` and `bias` to the gradients of `conv_forward`'s."""
    height, width, side, cell = scratch.shape[0], scratch.shape[1], weight.shape[1], 0
    d_conv = scratch.reshape(-1, CONV_FILTERS)
    bias[:] = ZERO
    for row in range(len(out)):
        for f in range(CONV_FILTERS):
            first, total = f * len(d_conv), ZERO
            plane, upstream = out[row, out_column + first :], grad[row, grad_column + first :]
            for p in range(len(d_conv)):
                d_conv[p, f] = value = upstream[p] * np.float32(plane[p] > ZERO)
                total += value
            bias[f] += total
        while cell < len(nonzero) and nonzero[cell] < (row + 1) * len(coords):
            entry = nonzero[cell] - row * len(coords)
            channel, y, x, value = (
                coords[entry, 0],
                coords[entry, 1],
                coords[entry, 2],
                values[cell],
            )
            for i in range(max(0, y - height + 1), min(side, y + 1)):
                for j in range(max(0, x - width + 1), min(side, x + 1)):
                    source, target = scratch[y - i, x - j], weight[channel, i, j]
                    for f in range(CONV_FILTERS):
                        target[f] += value * source[f]
            cell += 1


@kernel
def relative_position_forward(
    nonzero: Integers, values: Array, coords: Integers, weight: Array, out: Array, out_column: int
) -> None:
    """Compute the relative-position features. `weight` is (channels, channels, side, side, 16)."""
    cells, scales, first = np.empty_like(coords), np.empty(len(weight), np.float32), 0
    for row in range(len(out)):
        count = _gather_cells(nonzero, values, coords, row, first, cells, scales)
        out[row, out_column : out_column + len(weight) * LANES] = ZERO
        for anchor in range(count):
            channel, total = cells[anchor, 0], broadcast(ZERO)
            table = address(weight, channel)
            for other in range(count):
                index = _pair_index(cells, anchor, other, weight.shape[2])
                if index >= 0:
                    total += values[first + other] * load(table, index, LANES)
            line, start = address(out, row), out_column + channel * LANES
            total = total * (values[first + anchor] * scales[channel]) + load(line, start, LANES)
            store(line, start, LANES, total)
        first += count


@kernel
def relative_position_backward(
    nonzero: Integers, values: Array, coords: Integers, grad: Array, grad_column: int, weight: Array
) -> None:
    """Set `weight` to the gradient of `relative_position_forward`'s."""
    cells, scales, first = np.empty_like(coords), np.empty(len(weight), np.float32), 0
    weight.fill(ZERO)
    for row in range(len(grad)):
        count = _gather_cells(nonzero, values, coords, row, first, cells, scales)
        for anchor in range(count):
            channel = cells[anchor, 0]
            upstream = load(address(grad, row), grad_column + channel * LANES, LANES)
            upstream, table = (
                upstream * (values[first + anchor] * scales[channel]),
                address(weight, channel),
            )
            for other in range(count):
                index = _pair_index(cells, anchor, other, weight.shape[2])
                if index >= 0:
                    total = load(table, index, LANES) + values[first + other] * upstream
                    store(table, index, LANES, total)
        first += count


@routine
def _gather_cells(
    nonzero: Integers,
    values: Array,
    coords: Integers,
    row: int,
    first: int,
    cells: Integers,
    scales: Array,
) -> int:
    """Put the coordinates of one observation's nonzero cells in `cells`, and return their count.

    Also set `scales` to 1 / max(sum of magnitudes, 1) of each channel, which makes its sum a mean.
    """
    count, start = 0, row * len(coords)
    scales[:] = ZERO
    while first + count < len(nonzero) and nonzero[first + count] < start + len(coords):
        for axis in range(3):
            cells[count, axis] = coords[nonzero[first + count] - start, axis]
        scales[cells[count, 0]] += abs(values[first + count])
        count += 1
    for channel in range(len(scales)):
        scales[channel] = 1 / max(scales[channel], 1)
    return count


@routine
def _pair_index(cells: Integers, anchor: int, other: int, side: int) -> int:
    """Return the pair's offset in the weights of `anchor`'s channel, or -1 if out of reach."""
    i, j = (
        cells[other, 1] - cells[anchor, 1] + side // 2,
        cells[other, 2] - cells[anchor, 2] + side // 2,
    )
    is_near = (i >= 0) & (i < side) & (j >= 0) & (j < side)
    return int(((cells[other, 0] * side + i) * side + j) * LANES) if is_near else -1
