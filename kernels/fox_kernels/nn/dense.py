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
    broadcast,
    load,
    load_or,
    reduce_sum,
    store,
    vector_max,
    where_positive,
)


@kernel
def standardize(
    values: Array, mean: Array, gain: Array, clip: float, out: Array, column: int
) -> None:
    """Write `clip((values - mean) * gain)` into `out`, starting at `column`."""
    limit = np.float32(clip)
    for row in range(len(values)):
        source, target = values[row], out[row, column:]
        for i in range(len(source)):
            target[i] = min(max((source[i] - mean[i]) * gain[i], -limit), limit)


@kernel
def add_columns(weight: Array, indices: Integers, out: Array) -> None:
    """Add to each row of `out` the columns of `weight` at its `indices`: a one-hot product."""
    for unit in range(len(weight)):
        for row in range(len(indices)):
            for entry in range(indices.shape[1]):
                out[row, unit] += weight[unit, indices[row, entry]]


@kernel
def column_gradients(grad: Array, indices: Integers, out: Array) -> None:
    """Set `out` to the gradient of `add_columns`'s `weight`."""
    for unit in range(len(out)):
        target = out[unit]
        for i in range(len(target)):
            target[i] = ZERO
        for row in range(len(indices)):
            for entry in range(indices.shape[1]):
                target[indices[row, entry]] += grad[row, unit]


@kernel
def forward(
    x: Array,
    weight: Array,
    bias: Array,
    gain: Array,
    shift: Array,
    z: Array,
    inv_std: Array,
    out: Array,
) -> None:
    """Apply a linear layer, a layer norm unless `gain` is empty, and a ReLU. `out` may alias `z`.

    If `x` has no rows, the caller has already put `x @ weight.T` in `z`. For `backward`, the layer
    norm leaves the normalised rows in `z` and each row's 1 / std in `inv_std`.
    """
    width, b, g, o = len(bias), address(bias, 0), address(gain, 0), address(shift, 0)
    for first in range(0, len(z), BLOCK):
        count = min(BLOCK, len(z) - first)
        if len(x):
            weight_t = transposed(rows_of(weight, 0, width))
            multiply(rows_of(x, first, count), weight_t, rows_of(z, first, count), b, np.int64(0))
        else:
            for row in range(first, first + count):
                add_row(address(z, row), b, width)
        if len(gain):
            _center(z, first, count, inv_std)
        for row in range(first, first + count):
            source, target = address(z, row), address(out, row)
            for i in range(0, width, LANES):
                value = load(source, i, width - i)
                if len(gain):
                    value *= inv_std[row]
                    store(source, i, width - i, value)
                    value = value * load(g, i, width - i) + load(o, i, width - i)
                store(target, i, width - i, vector_max(value, ZERO))


@kernel
def linear(x: Array, weight: Array, bias: Array, out: Array) -> None:
    weight_t = transposed(rows_of(weight, 0, len(weight)))
    for first in range(0, len(x), BLOCK):
        count = min(BLOCK, len(x) - first)
        block = rows_of(out, first, count)
        multiply(rows_of(x, first, count), weight_t, block, address(bias, 0), np.int64(0))


@kernel
def linear_backward(
    x: Array, weight: Array, grad: Array, d_weight: Array, d_bias: Array, d_x: Array
) -> None:
    d_bias[:] = ZERO
    for row in range(len(grad)):
        add_row(address(d_bias, 0), address(grad, row), len(d_bias))
    for first in range(0, len(x), BLOCK):
        _products_backward(x, weight, grad, d_weight, d_x, first, min(BLOCK, len(x) - first))


@routine
def _products_backward(
    x: Array, weight: Array, grad: Array, d_weight: Array, d_x: Array, first: int, count: int
) -> None:
    """Add some rows' part to `d_weight`, which the first rows overwrite, and set any `d_x`."""
    d_z, summed, none = rows_of(grad, first, count), rows_of(d_weight, 0, len(weight)), np.int64(0)
    addend = summed[0] if first else none
    multiply(transposed(d_z), rows_of(x, first, count), summed, addend, summed[3])
    if len(d_x):
        multiply(d_z, rows_of(weight, 0, len(weight)), rows_of(d_x, first, count), none, none)


@routine
def add_row(target: int, source: int, width: int) -> None:
    for i in range(0, width, LANES):
        store(target, i, width - i, load(target, i, width - i) + load(source, i, width - i))


@routine
def _center(z: Array, first: int, count: int, inv_std: Array) -> None:
    """Centre some rows of `z`, and set their `inv_std`.

    Each stage has its own loop over the rows, which hides the latency of the sums and square roots.
    """
    width = z.shape[1]
    inv_width = ONE / np.float32(width)
    for row in range(first, first + count):
        x, sums = address(z, row), broadcast(ZERO)
        for i in range(0, width, LANES):
            sums += load(x, i, width - i)
        inv_std[row] = reduce_sum(sums) * inv_width
    for row in range(first, first + count):
        x, squares, mean = address(z, row), broadcast(ZERO), inv_std[row]
        for i in range(0, width, LANES):
            value = load_or(x, i, width - i, mean) - mean
            squares += value * value
            store(x, i, width - i, value)
        inv_std[row] = reduce_sum(squares)
    for row in range(first, first + count):
        inv_std[row] = ONE / np.sqrt(inv_std[row] * inv_width + np.float32(1e-5))


@kernel
def backward(
    x: Array,
    weight: Array,
    gain: Array,
    z: Array,
    inv_std: Array,
    out: Array,
    grad: Array,
    d_weight: Array,
    d_bias: Array,
    d_gain: Array,
    d_shift: Array,
    d_x: Array,
) -> None:
    """Backpropagate through `forward`, and set each `d_` argument to the gradient of its namesake.

    `grad` enters as the gradient of `out`, and leaves as that of the linear layer's output. If `x`
    has no rows, the caller computes `d_weight` and `d_x`. A `d_x` with no rows is skipped.
    """
    width = len(d_bias)
    d_bias[:] = d_gain[:] = d_shift[:] = ZERO
    for first in range(0, len(z), BLOCK):
        count = min(BLOCK, len(z) - first)
        for row in range(first, first + count):
            g, y = address(grad, row), address(out, row)
            for i in range(0, width, LANES):
                store(g, i, width - i, where_positive(load(y, i, width - i), load(g, i, width - i)))
            if len(gain):
                sums = address(d_gain, 0), address(d_shift, 0)
                _layer_norm_backward(
                    g, address(z, row), address(gain, 0), width, inv_std[row], sums
                )
            add_row(address(d_bias, 0), g, width)
        if len(x):
            _products_backward(x, weight, grad, d_weight, d_x, first, count)


@routine
def _layer_norm_backward(
    grad: int, z: int, gain: int, width: int, inv_std: float, sums: tuple[int, int]
) -> None:
    d_gain, d_shift = sums
    means = projections = broadcast(ZERO)
    for i in range(0, width, LANES):
        left = width - i
        g, x = load(grad, i, left), load(z, i, left)
        store(d_gain, i, left, load(d_gain, i, left) + g * x)
        store(d_shift, i, left, load(d_shift, i, left) + g)
        g *= load(gain, i, left)
        store(grad, i, left, g)
        means, projections = means + g, projections + g * x
    mean, projection = (
        reduce_sum(means) / np.float32(width),
        reduce_sum(projections) / np.float32(width),
    )
    for i in range(0, width, LANES):
        left = width - i
        store(grad, i, left, (load(grad, i, left) - mean - load(z, i, left) * projection) * inv_std)
