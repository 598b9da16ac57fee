"""Numba kernels for the categorical loss: B rows, D branches and N atoms."""

import numpy as np
from numpy.typing import NDArray

from fox_kernels.nn.jit import kernel, routine
from fox_kernels.nn.simd import LANES, ONE, ZERO, Array, address, broadcast, load, reduce_sum


@kernel
def project(
    reward: Array,
    discount: Array,
    shift: float,
    scale: float,
    atoms: Array,
    next_probs: Array,
    origins: Array,
    out: Array,
) -> None:
    """Project the target distribution onto the atoms (Bellemare et al. 2017), into `out`.

    It has the (B, D, N) probabilities `next_probs` at the points `origin + discount * atoms`, where
    `origins` is set to the rewards in normalised units. The points ascend, so one sweep suffices,
    with the masses of the two enclosing atoms in registers.
    """
    last = atoms.shape[1] - 1
    inv_gaps = np.empty_like(atoms)
    out.reshape(-1)[:] = ZERO
    for branch in range(len(atoms)):
        for i in range(last):
            inv_gaps[branch, i] = ONE / (atoms[branch, i + 1] - atoms[branch, i])
    for row in range(len(reward)):
        origins[row] = (reward[row] - (1.0 - discount[row]) * shift) / scale
        origin, factor = origins[row], discount[row]
        for branch in range(len(atoms)):
            z, inv_gap = atoms[branch], inv_gaps[branch]
            low, below, above, one = np.uint64(0), ZERO, ZERO, np.uint64(1)
            for i in range(last + 1):
                point, mass = origin + factor * z[i], next_probs[row, branch, i]
                while point >= z[low + one] and low + one < np.uint64(last):
                    out[row, branch, low] = below
                    low, below, above = low + one, above, ZERO
                upper = (point - z[low]) * inv_gap[low]
                upper = ZERO if upper < ZERO else upper  # NaN propagates
                upper = ONE if upper > ONE else upper
                below, above = below + mass * (ONE - upper), above + mass * upper
            out[row, branch, low], out[row, branch, low + one] = below, above


@kernel
def errors(
    target: Array, probs: Array, atoms: Array, td_errors: Array, deviations: Array, surprises: Array
) -> None:
    """Set each row's absolute TD error and deviation, averaged over branches, and its surprise."""
    count = atoms.shape[1]
    for row in range(len(probs)):
        error = deviation = ZERO
        for branch in range(len(atoms)):
            t, p = (address(target, row), address(probs, row))
            z, gaps, means = address(atoms, branch), broadcast(ZERO), broadcast(ZERO)
            for i in range(0, count, LANES):
                at, left = branch * count + i, count - i
                gaps += (load(t, at, left) - load(p, at, left)) * load(z, i, left)
                means += load(p, at, left) * load(z, i, left)
            mean, squares = reduce_sum(means), broadcast(ZERO)
            for i in range(0, count, LANES):
                centered = load(z, i, count - i) - mean
                squares += load(p, branch * count + i, count - i) * centered * centered
            error += abs(reduce_sum(gaps))
            floor = np.float32(1e-3) * (atoms[branch, count - 1] - atoms[branch, 0])
            deviation += np.sqrt(reduce_sum(squares)) + floor
        td_errors[row], deviations[row] = error / len(atoms), deviation / len(atoms)
        surprises[row] = max(float(error / (2 * deviation)) ** 2, 1.0)


@kernel
def curriculum(errors: Array, keep: NDArray[np.bool_], fraction: float, weights: Array) -> None:
    """Multiply `weights` by those of `LossWeighter`, which needs only the median error."""
    keys, ranked, row_bits = np.empty(len(keep), np.int64), 0, 0
    while len(keep) >> row_bits:
        row_bits += 1
    for row in range(len(keep)):
        # Non-negative floats sort as their bit patterns do. The row number breaks ties.
        size = np.int64(np.float32(errors[row]).view(np.int32) & 0x7FFFFFFF)
        keys[row] = 1 << 62 if keep[row] else size << row_bits | row
        ranked += not keep[row]
    median = _radix_select(keys, ranked // 2, 31 + row_bits)
    for row in range(len(keep)):
        if not keep[row] and not (keys[row] == median and ranked % 2):
            weights[row] *= 2 * (1 - fraction if keys[row] < median else fraction)


@routine
def _radix_select(keys: NDArray[np.int64], rank: int, bits: int) -> int:
    """Return the key of the given rank, counted from 0, finding one bit at a time."""
    found = 0
    for bit in range(bits - 1, -1, -1):
        trial, below = found | 1 << bit, 0
        for i in range(len(keys)):
            below += keys[i] < trial
        found = trial if below <= rank else found
    return found
