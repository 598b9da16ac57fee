"""Numba kernels for the scalar head. `values` are the Q-values: B rows, D branches, A actions."""

import numpy as np
from numpy.typing import NDArray

from fox_kernels.nn.jit import kernel
from fox_kernels.nn.simd import ONE, ZERO, Array, Integers


@kernel
def best_actions(values: Array, sizes: Integers, legal: NDArray[np.bool_], out: Integers) -> bool:
    """Set `out` (B, D) to the best actions, and return whether all values were finite.

    `legal` is (B, D, A), or has no rows if every action is legal.
    """
    finite = True
    for row in range(len(values)):
        for branch in range(len(sizes)):
            best, choice = np.float32(-np.inf), 0
            for action in range(sizes[branch]):
                if not len(legal) or legal[row, branch, action]:
                    value = values[row, branch, action]
                    choice = action if value > best else choice
                    best = max(best, value)
                    finite &= abs(value) < np.inf
            out[row, branch] = choice
    return finite


@kernel
def errors(
    values: Array,
    actions: Integers,
    next_values: Array,
    best: Integers,
    reward: Array,
    discount: Array,
    shift: float,
    scale: float,
    signed: Array,
    td_errors: Array,
) -> None:
    """Set `signed` (B, D) to each value taken less its target, and `td_errors` to its mean size."""
    for row in range(len(values)):
        origin, total = np.float32((reward[row] - (1.0 - discount[row]) * shift) / scale), ZERO
        for branch in range(actions.shape[1]):
            target = origin + discount[row] * next_values[row, branch, best[row, branch]]
            signed[row, branch] = values[row, branch, actions[row, branch]] - target
            total += abs(signed[row, branch])
        td_errors[row] = total / actions.shape[1]


@kernel
def gradient(signed: Array, actions: Integers, weights: Array, huber: bool, out: Array) -> None:
    """Set `out` (B, D, A) to the gradient of the weighted mean Huber or squared loss."""
    out[:] = ZERO
    for row in range(len(signed)):
        for branch in range(actions.shape[1]):
            error = signed[row, branch]
            clipped = -ONE if error < -ONE else ONE if error > ONE else error  # NaN propagates
            slope = clipped if huber else error + error
            out[row, branch, actions[row, branch]] = slope * weights[row] / actions.size
