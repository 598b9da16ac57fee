"""Numba kernels for the inputs and the hidden layers. Arrays are contiguous float32."""

import numpy as np

from fox_kernels.nn.jit import kernel, routine
from fox_kernels.nn.matmul import BLOCK, multiply, rows_of, transposed
from fox_kernels.nn.simd import (
    LANES,
    ONE,
    ZERO,
    Array,
    Integers,
    address,
    larger,
    load,
    load_or,
    spread,
    store,
    total,
    where_positive,
)


@kernel
def standardize(values: Array, mean: Array, gain: Array, clip: float, out: Array, at: int) -> None:
    limit = np.float32(clip)
    for row in range(len(values)):
        source, target = values[row], out[row, at:]
        for i in range(len(source)):
            target[i] = min(max((source[i] - mean[i]) * gain[i], -limit), limit)


@kernel
def add_columns(weight: Array, codes: Integers, out: Array) -> None:
    """Add to each row of `out` the columns of `weight` that its codes name."""
    for unit in range(len(weight)):
        for row in range(len(codes)):
            for entry in range(codes.shape[1]):
                out[row, unit] += weight[unit, codes[row, entry]]


@kernel
def column_gradients(grad: Array, codes: Integers, out: Array) -> None:
    """The transpose of `add_columns`."""
    for unit in range(len(out)):
        target = out[unit]
        for i in range(len(target)):
            target[i] = ZERO
        for row in range(len(codes)):
            for entry in range(codes.shape[1]):
                target[codes[row, entry]] += grad[row, unit]


@kernel
def forward(
    x: Array,
    weight: Array,
    bias: Array,
    gain: Array,
    offset: Array,
    z: Array,
    inverse: Array,
    out: Array,
) -> None:
    """A linear layer, a layer norm unless `gain` is empty, and a ReLU. `out` may be `z`.

    If `x` has no rows, `z` already holds its product. For `backward`, a layer norm leaves the
    standardised rows in `z` and 1 / deviation in `inverse`.
    """
    width, b, g, o = len(bias), address(bias, 0), address(gain, 0), address(offset, 0)
    for first in range(0, len(z), BLOCK):
        count = min(BLOCK, len(z) - first)
        if len(x):
            stored = transposed(rows_of(weight, 0, width))
            multiply(rows_of(x, first, count), stored, rows_of(z, first, count), b, np.int64(0))
        else:
            for row in range(first, first + count):
                add_row(address(z, row), b, width)
        if len(gain):
            _center(z, first, count, inverse)
        for row in range(first, first + count):
            source, target = address(z, row), address(out, row)
            for i in range(0, width, LANES):
                value = load(source, i, width - i)
                if len(gain):
                    value *= inverse[row]
                    store(source, i, width - i, value)
                    value = value * load(g, i, width - i) + load(o, i, width - i)
                store(target, i, width - i, larger(value, ZERO))


@routine
def add_row(target: int, source: int, width: int) -> None:
    for i in range(0, width, LANES):
        store(target, i, width - i, load(target, i, width - i) + load(source, i, width - i))


@routine
def _center(z: Array, first: int, count: int, inverse: Array) -> None:
    """Each step has a loop of its own, so that no row waits for its sum or its square root."""
    width = z.shape[1]
    share = ONE / np.float32(width)
    for row in range(first, first + count):
        x, sums = address(z, row), spread(ZERO)
        for i in range(0, width, LANES):
            sums += load(x, i, width - i)
        inverse[row] = total(sums) * share
    for row in range(first, first + count):
        x, squares, mean = address(z, row), spread(ZERO), inverse[row]
        for i in range(0, width, LANES):
            value = load_or(x, i, width - i, mean) - mean
            squares += value * value
            store(x, i, width - i, value)
        inverse[row] = total(squares)
    for row in range(first, first + count):
        inverse[row] = ONE / np.sqrt(inverse[row] * share + np.float32(1e-5))


@kernel
def backward(
    x: Array,
    weight: Array,
    gain: Array,
    z: Array,
    inverse: Array,
    out: Array,
    grad: Array,
    d_weight: Array,
    d_bias: Array,
    d_gain: Array,
    d_offset: Array,
    d_x: Array,
) -> None:
    """Turn `grad`, the gradient of `forward`'s `out`, into that of the product, and set the rest.

    If `x` has no rows, `d_weight` and `d_x` are left to the caller. `d_x` may have none too.
    """
    width = len(d_bias)
    d_bias[:] = d_gain[:] = d_offset[:] = ZERO
    for first in range(0, len(z), BLOCK):
        count = min(BLOCK, len(z) - first)
        for row in range(first, first + count):
            g, y = address(grad, row), address(out, row)
            for i in range(0, width, LANES):
                store(g, i, width - i, where_positive(load(y, i, width - i), load(g, i, width - i)))
            if len(gain):
                sums = address(d_gain, 0), address(d_offset, 0)
                _through_norm(g, address(z, row), address(gain, 0), width, inverse[row], sums)
            add_row(address(d_bias, 0), g, width)
        if len(x):
            above, summed = rows_of(grad, first, count), rows_of(d_weight, 0, width)
            so_far = summed[0] if first else np.int64(0)
            multiply(transposed(above), rows_of(x, first, count), summed, so_far, summed[3])
            if len(d_x):
                none = np.int64(0)
                multiply(above, rows_of(weight, 0, width), rows_of(d_x, first, count), none, none)


@routine
def _through_norm(
    grad: int, z: int, gain: int, width: int, inverse: float, sums: tuple[int, int]
) -> None:
    d_gain, d_offset = sums
    means = alongs = spread(ZERO)
    for i in range(0, width, LANES):
        left = width - i
        g, x = load(grad, i, left), load(z, i, left)
        store(d_gain, i, left, load(d_gain, i, left) + g * x)
        store(d_offset, i, left, load(d_offset, i, left) + g)
        g *= load(gain, i, left)
        store(grad, i, left, g)
        means, alongs = means + g, alongs + g * x
    mean, along = total(means) / np.float32(width), total(alongs) / np.float32(width)
    for i in range(0, width, LANES):
        left = width - i
        store(grad, i, left, (load(grad, i, left) - mean - load(z, i, left) * along) * inverse)
