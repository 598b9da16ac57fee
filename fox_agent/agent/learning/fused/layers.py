"""Numba kernels for the network's layers and its optimiser. Arrays are contiguous float32."""

import numpy as np
from numpy.typing import NDArray

from fox_agent.agent.compiled import kernel

Array = NDArray[np.float32]
Integers = NDArray[np.int64]

ZERO, ONE = np.float32(0), np.float32(1)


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
def normalize(rows: Array, bias: Array, norm: bool, inverse: Array) -> None:
    """Add the bias, and for a layer norm standardise each row and keep 1 / deviation."""
    share = ONE / np.float32(len(bias))
    for row in range(len(rows)):
        x, total, squares = rows[row], ZERO, ZERO
        for i in range(len(x)):
            x[i] += bias[i]
            total += x[i]
        if norm:
            mean = total * share
            for i in range(len(x)):
                x[i] -= mean
                squares += x[i] * x[i]
            inverse[row] = squares
    if norm:  # in loops of their own, so that no row waits for its square root
        for row in range(len(rows)):
            inverse[row] = ONE / np.sqrt(inverse[row] * share + np.float32(1e-5))
        for row in range(len(rows)):
            x, scale = rows[row], inverse[row]
            for i in range(len(x)):
                x[i] *= scale


@kernel
def activate(rows: Array, gain: Array, offset: Array, norm: bool) -> None:
    """A layer norm's gain and offset, then ReLU."""
    for row in range(len(rows)):
        x = rows[row]
        for i in range(len(x)):
            value = x[i] * gain[i] + offset[i] if norm else x[i]
            x[i] = ZERO if value < ZERO else value


@kernel
def relu_backward(grad: Array, out: Array) -> None:
    g, y = grad.reshape(-1), out.reshape(-1)
    for i in range(len(g)):
        g[i] *= np.float32(y[i] > ZERO)


@kernel
def norm_backward(
    grad: Array, z: Array, gain: Array, inverse: Array, d_gain: Array, d_offset: Array
) -> None:
    """Turn the gradient of a layer norm's output into that of its input. `z` is standardised."""
    share = ONE / np.float32(len(gain))
    for i in range(len(gain)):
        d_gain[i] = d_offset[i] = ZERO
    for row in range(len(grad)):
        g, x, total, along = grad[row], z[row], ZERO, ZERO
        for i in range(len(g)):
            d_gain[i] += g[i] * x[i]
            d_offset[i] += g[i]
        for i in range(len(g)):
            total += g[i] * gain[i]
            along += g[i] * gain[i] * x[i]
        total, along, scale = total * share, along * share, inverse[row]
        for i in range(len(g)):
            g[i] = (g[i] * gain[i] - total - x[i] * along) * scale


@kernel
def add_to_rows(rows: Array, vector: Array) -> None:
    for row in range(len(rows)):
        for i in range(len(vector)):
            rows[row, i] += vector[i]


@kernel
def sum_rows(rows: Array, out: Array) -> None:
    for i in range(len(out)):
        out[i] = ZERO
    for row in range(len(rows)):
        for i in range(len(out)):
            out[i] += rows[row, i]


@kernel
def fold_dueling(rows: Array, sizes: Integers, out: Array) -> None:
    """Value + advantage - mean advantage is linear, so apply it to the last layer's parameters.

    `rows` is (branches, 1 + actions, n) and `out` is (branches, actions, n).
    """
    for branch in range(len(rows)):
        base = out[branch, 0]
        for i in range(len(base)):
            base[i] = rows[branch, 0, i]
        share = ONE / np.float32(sizes[branch])
        for action in range(sizes[branch]):
            source = rows[branch, 1 + action]
            for i in range(len(base)):
                base[i] -= share * source[i]
        for action in range(1, out.shape[1]):
            source, target = rows[branch, 1 + action], out[branch, action]
            for i in range(len(base)):
                target[i] = base[i] + source[i]
        for i in range(len(base)):
            base[i] += rows[branch, 1, i]


@kernel
def unfold_dueling(grad: Array, sizes: Integers, out: Array) -> None:
    """The transpose of `fold_dueling`. Padded actions are never taken, and keep a zero gradient."""
    for branch in range(len(grad)):
        total = out[branch, 0]
        for i in range(len(total)):
            total[i] = ZERO
        share = ONE / np.float32(sizes[branch])
        for action in range(sizes[branch]):
            source = grad[branch, action]
            for i in range(len(total)):
                total[i] += source[i]
        for action in range(sizes[branch]):
            source, target = grad[branch, action], out[branch, 1 + action]
            for i in range(len(total)):
                target[i] = source[i] - share * total[i]


@kernel
def adam_and_target(
    weight: Array,
    grad: Array,
    mean: Array,
    square: Array,
    steps: Array,
    trailing: Array,
    options: tuple[float, ...],
) -> None:
    """One Adam step of a flat parameter, after which its copy in the target network follows."""
    rate, beta1, beta2, eps, follow = options
    steps[0] += 1
    size = np.float32(rate / (1 - beta1 ** np.float64(steps[0])))
    unbias = np.float32(1 / np.sqrt(1 - beta2 ** np.float64(steps[0])))
    new1, new2 = np.float32(1 - beta1), np.float32(1 - beta2)
    floor, share, tiny = np.float32(eps), np.float32(follow), np.float32(1e-30)
    for i in range(len(weight)):
        m = mean[i] + new1 * (grad[i] - mean[i])
        v = square[i] + new2 * (grad[i] * grad[i] - square[i])
        # A dead unit's moments would decay into denormals, which are very slow.
        mean[i] = ZERO if abs(m) < tiny else m
        square[i] = ZERO if v < tiny else v
        weight[i] -= size * m / (np.sqrt(v) * unbias + floor)
    for i in range(len(weight)):
        trailing[i] += share * (weight[i] - trailing[i])
