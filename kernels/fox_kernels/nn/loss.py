"""Numba kernels for the categorical loss: B rows, D branches and N atoms."""

import numpy as np
from numpy.typing import NDArray

from fox_kernels.nn.jit import kernel, routine
from fox_kernels.nn.simd import LANES, ONE, ZERO, Array, address, load, spread, total


@kernel
def project(
    reward: Array,
    discount: Array,
    shift: float,
    scale: float,
    atoms: Array,
    following: Array,
    origins: Array,
    out: Array,
) -> None:
    """Put on the atoms the (B, D, N) probabilities `following`, at `origin + discount * atoms`.

    Those points rise, so one sweep does, with the masses of the two atoms around it in registers.
    """
    last = atoms.shape[1] - 1
    per_gaps = np.empty_like(atoms)
    out.reshape(-1)[:] = ZERO
    for branch in range(len(atoms)):
        for i in range(last):
            per_gaps[branch, i] = ONE / (atoms[branch, i + 1] - atoms[branch, i])
    for row in range(len(reward)):
        origins[row] = (reward[row] - (1.0 - discount[row]) * shift) / scale
        origin, factor = origins[row], discount[row]
        for branch in range(len(atoms)):
            z, per_gap = atoms[branch], per_gaps[branch]
            low, below, above, one = np.uint64(0), ZERO, ZERO, np.uint64(1)
            for i in range(last + 1):
                point, mass = origin + factor * z[i], following[row, branch, i]
                while point >= z[low + one] and low + one < np.uint64(last):
                    out[row, branch, low] = below
                    low, below, above = low + one, above, ZERO
                share = (point - z[low]) * per_gap[low]
                share = ZERO if share < ZERO else share  # a NaN stays one
                share = ONE if share > ONE else share
                below, above = below + mass * (ONE - share), above + mass * share
            out[row, branch, low], out[row, branch, low + one] = below, above


@kernel
def errors(target: Array, probs: Array, atoms: Array, td_errors: Array, surprises: Array) -> None:
    """Each row's |td|, averaged over branches, and `learner.surprise` of it."""
    count = atoms.shape[1]
    for row in range(len(probs)):
        error = deviation = ZERO
        for branch in range(len(atoms)):
            t, p = (address(target, row), address(probs, row))
            z, gaps, means = address(atoms, branch), spread(ZERO), spread(ZERO)
            for i in range(0, count, LANES):
                at, left = branch * count + i, count - i
                gaps += (load(t, at, left) - load(p, at, left)) * load(z, i, left)
                means += load(p, at, left) * load(z, i, left)
            mean, squares = total(means), spread(ZERO)
            for i in range(0, count, LANES):
                apart = load(z, i, count - i) - mean
                squares += load(p, branch * count + i, count - i) * apart * apart
            error += abs(total(gaps))
            floor = np.float32(1e-3) * (atoms[branch, count - 1] - atoms[branch, 0])
            deviation += np.sqrt(total(squares)) + floor
        td_errors[row] = error / len(atoms)
        surprises[row] = max(float(error / (2 * deviation)) ** 2, 1.0)


@kernel
def curriculum(errors: Array, keep: NDArray[np.bool_], fraction: float, weights: Array) -> None:
    """Multiply `weights` by those of `LossWeighter`. Only the middle rank is needed."""
    keys, others, row_bits = np.empty(len(keep), np.int64), 0, 0
    while len(keep) >> row_bits:
        row_bits += 1
    for row in range(len(keep)):
        # Sizes order as their bits do, and ties go by row.
        size = np.int64(np.float32(errors[row]).view(np.int32) & 0x7FFFFFFF)
        keys[row] = 1 << 62 if keep[row] else size << row_bits | row
        others += not keep[row]
    middle = _with_rank(keys, others // 2, 31 + row_bits)
    for row in range(len(keep)):
        if not keep[row] and not (keys[row] == middle and others % 2):
            weights[row] *= 2 * (1 - fraction if keys[row] < middle else fraction)


@routine
def _with_rank(keys: NDArray[np.int64], rank: int, bits: int) -> int:
    """The highest value that at most `rank` keys lie below, found a bit at a time."""
    found = 0
    for bit in range(bits - 1, -1, -1):
        trial, below = found | 1 << bit, 0
        for i in range(len(keys)):
            below += keys[i] < trial
        found = trial if below <= rank else found
    return found
