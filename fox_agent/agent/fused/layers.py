"""Numba kernels for the network's layers and its optimiser. Arrays are contiguous float32."""

import numpy as np
from numba import njit
from numpy.typing import NDArray

Array = NDArray[np.float32]
Integers = NDArray[np.int64]

# Sums may be reordered, so that they vectorise. NaN still propagates, and shows in the loss.
kernel = njit(cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "contract", "nsz"})

ZERO, ONE = np.float32(0), np.float32(1)


@kernel
def standardize(values: Array, mean: Array, gain: Array, clip: float, out: Array, at: int) -> None:
    limit = np.float32(clip)
    for row in range(len(values)):
        source, target = values[row], out[row, at:]
        for i in range(len(source)):
            target[i] = min(max((source[i] - mean[i]) * gain[i], -limit), limit)


@kernel
def activate(z: Array, vectors: tuple[Array, ...], norm: bool, inverse: Array, out: Array) -> None:
    """Bias, layer norm and ReLU. Leaves the normalised rows in `z`, and 1 / deviation."""
    bias, gain, offset = vectors
    width = z.shape[1]
    for row in range(len(z)):
        x, y = z[row], out[row]
        total = ZERO
        for i in range(width):
            x[i] += bias[i]
            total += x[i]
        if not norm:
            for i in range(width):
                y[i] = ZERO if x[i] < ZERO else x[i]
            continue
        mean, squares = total / np.float32(width), ZERO
        for i in range(width):
            squares += (x[i] - mean) * (x[i] - mean)
        inverse[row] = scale = ONE / np.sqrt(squares / np.float32(width) + np.float32(1e-5))
        for i in range(width):
            x[i] = (x[i] - mean) * scale
        for i in range(width):
            value = x[i] * gain[i] + offset[i]
            y[i] = ZERO if value < ZERO else value


@kernel
def activate_backward(
    grad: Array, z: Array, out: Array, gain: Array, norm: bool, inverse: Array, sums: Array
) -> None:
    """Turn the gradient of `activate`'s output into that of its input, in place.

    The three rows of `sums` get the gradients of the bias, the gain and the offset.
    """
    sums[:] = 0
    d_bias, d_gain, d_offset = sums[0], sums[1], sums[2]
    width = grad.shape[1]
    for row in range(len(grad)):
        g, x, y = grad[row], z[row], out[row]
        for i in range(width):
            g[i] = g[i] if y[i] > ZERO else ZERO
        if norm:
            total, along = ZERO, ZERO
            for i in range(width):
                d_gain[i] += g[i] * x[i]
                d_offset[i] += g[i]
            for i in range(width):
                total += g[i] * gain[i]
                along += g[i] * gain[i] * x[i]
            total, along, scale = total / np.float32(width), along / np.float32(width), inverse[row]
            for i in range(width):
                g[i] = (g[i] * gain[i] - total - x[i] * along) * scale
        for i in range(width):
            d_bias[i] += g[i]


@kernel
def fold_dueling(rows: Array, sizes: Integers, out: Array) -> None:
    """Value + advantage - mean advantage is linear, so apply it to the last layer's parameters.

    `rows` is (branches, 1 + actions, n) and `out` is (branches, actions, n).
    """
    for branch in range(len(rows)):
        base = rows[branch, 0].copy()
        share = ONE / np.float32(sizes[branch])
        for action in range(sizes[branch]):
            source = rows[branch, 1 + action]
            for i in range(len(base)):
                base[i] -= share * source[i]
        for action in range(out.shape[1]):
            source, target = rows[branch, 1 + action], out[branch, action]
            for i in range(len(base)):
                target[i] = base[i] + source[i]


@kernel
def unfold_dueling(grad: Array, sizes: Integers, out: Array) -> None:
    """The transpose of `fold_dueling`. Padded actions are never taken, and keep a zero gradient."""
    for branch in range(len(grad)):
        total = out[branch, 0]
        total[:] = 0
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
def adam_and_target(arrays: tuple[Array, ...], options: tuple[float, ...]) -> None:
    """One Adam step of a flat parameter, after which its copy in the target network follows."""
    weight, grad, mean, square, steps, trailing = arrays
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
