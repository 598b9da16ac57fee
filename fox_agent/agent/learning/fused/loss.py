"""Numba kernels for the categorical head: B rows, D branches, A actions and N atoms."""

import numpy as np
from numpy.typing import NDArray

from fox_agent.agent.compiled import kernel
from fox_agent.agent.learning.fused.layers import ONE, ZERO, Array, Integers

# e ** -60 is nothing beside 1, and products of it are still not denormal, which would be slow.
_FLOOR = np.float32(-60)
_LN2, _PER_LN2 = np.float32(np.log(2)), np.float32(1 / np.log(2))
_SERIES = tuple(np.float32(1 / factorial) for factorial in (720, 120, 24, 6, 2, 1, 1))


@kernel
def softmax(rows: Array) -> None:
    """Of each row, in place. The C library's exp would keep the loop from being vectorised."""
    for row in range(len(rows)):
        x = rows[row]
        # Floats order as these integers do, and an integer maximum vectorises.
        top = np.int32(-(2**31))
        for i in range(len(x)):
            bits = np.float32(x[i]).view(np.int32)
            top = max(top, np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF)))
        largest = np.int32(top ^ ((top >> 31) & 0x7FFFFFFF)).view(np.float32)
        for i in range(len(x)):
            x[i] -= largest
    flat = rows.reshape(-1)
    for i in range(len(flat)):
        value = _FLOOR if flat[i] < _FLOOR else flat[i]
        power = np.rint(value * _PER_LN2)
        r = value - power * _LN2
        c6, c5, c4, c3, c2, c1, c0 = _SERIES
        series = c0 + r * (c1 + r * (c2 + r * (c3 + r * (c4 + r * (c5 + r * c6)))))
        flat[i] = series * np.int32((np.int32(power) + 127) << 23).view(np.float32)
    for row in range(len(rows)):
        x, total = rows[row], ZERO
        for i in range(len(x)):
            total += x[i]
        share = ONE / total
        for i in range(len(x)):
            x[i] *= share


@kernel
def best_actions(
    probs: Array,
    atoms: Array,
    sizes: Integers,
    legal: NDArray[np.bool_],
    cvar: float,
    out: Integers,
) -> bool:
    """(B, D, A, N) probabilities to (B, D) actions, by the mean of the worst `cvar` share.

    `legal` is (B, D, A), or has no rows if all are. Tells whether all values were finite.
    """
    finite = True
    for row in range(len(probs)):
        for branch in range(len(sizes)):
            z, best, is_first = atoms[branch], ZERO, True
            for action in range(sizes[branch]):
                if len(legal) and not legal[row, branch, action]:
                    continue
                p, value = probs[row, branch, action], ZERO
                if cvar >= 1:
                    for i in range(len(z)):
                        value += p[i] * z[i]
                else:
                    left = np.float32(cvar)
                    for i in range(len(z)):
                        value += min(p[i], left) * z[i]
                        left = max(left - p[i], ZERO)
                if is_first or value > best:
                    best, out[row, branch], is_first = value, action, False
                finite &= abs(value) + p[0] < np.inf
    return finite


@kernel
def of_actions(logits: Array, actions: Integers, out: Array) -> None:
    """(B, D, A, N) at (B, D) actions."""
    for row in range(len(actions)):
        for branch in range(actions.shape[1]):
            source, target = logits[row, branch, actions[row, branch]], out[row, branch]
            for i in range(len(source)):
                target[i] = source[i]


@kernel
def target_points(
    reward: Array, discount: Array, shift: float, scale: float, atoms: Array, out: Array
) -> None:
    for row in range(len(reward)):
        origin = np.float32((reward[row] - (1.0 - discount[row]) * shift) / scale)
        factor = discount[row]
        for branch in range(len(atoms)):
            z, target = atoms[branch], out[row, branch]
            for i in range(len(z)):
                target[i] = origin + factor * z[i]


@kernel
def mean_errors(target: Array, probs: Array, atoms: Array, out: Array) -> None:
    """|td| of each row, averaged over branches."""
    for row in range(len(out)):
        total = ZERO
        for branch in range(len(atoms)):
            t, p, z, error = target[row, branch], probs[row, branch], atoms[branch], ZERO
            for i in range(len(z)):
                error += (t[i] - p[i]) * z[i]
            total += abs(error)
        out[row] = total / len(atoms)


@kernel
def surprises(td_errors: Array, probs: Array, atoms: Array, out: Array) -> None:
    """`learner.surprise`, with the deviations that `CategoricalHead.loss` gives."""
    for row in range(len(out)):
        total = ZERO
        for branch in range(len(atoms)):
            p, z, mean, variance = probs[row, branch], atoms[branch], ZERO, ZERO
            for i in range(len(z)):
                mean += p[i] * z[i]
            for i in range(len(z)):
                variance += p[i] * (z[i] - mean) ** 2
            total += np.sqrt(variance) + np.float32(1e-3) * (z[-1] - z[0])
        out[row] = max((td_errors[row] * len(atoms) / (2 * total)) ** 2, 1)


@kernel
def curriculum(errors: Array, keep: NDArray[np.bool_], fraction: float, weights: Array) -> None:
    """Multiply `weights` by those of `LossWeighter`."""
    others = 0
    for row in range(len(keep)):
        others += not keep[row]
    for row in range(len(keep)):
        if not keep[row]:
            rank, own = 0, errors[row]
            for i in range(len(keep)):
                rank += (not keep[i]) & ((errors[i] < own) | ((errors[i] == own) & (i < row)))
            weights[row] *= 1 + (2 * fraction - 1) * np.sign(2 * rank - (others - 1))


@kernel
def gradient(target: Array, probs: Array, weights: Array, actions: Integers, out: Array) -> None:
    """Of the weighted mean cross-entropy, for the (B, D, A, N) logits."""
    flat = out.reshape(-1)
    for i in range(len(flat)):
        flat[i] = ZERO
    for row in range(len(actions)):
        weight = weights[row] / np.float32(actions.size)
        for branch in range(actions.shape[1]):
            t, p, g = (
                target[row, branch],
                probs[row, branch],
                out[row, branch, actions[row, branch]],
            )
            for i in range(len(t)):
                value = weight * (p[i] - t[i])
                g[i] = ZERO if abs(value) < np.float32(1e-20) else value  # keeps denormals out
