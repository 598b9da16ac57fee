"""Numba kernels for the last layer: B rows of K features, D branches, A actions and N atoms.

`weight` is (D * A * N, K) and `bias` (D * A * N,). Only choosing an action needs all the logits,
and then of a block of rows at a time. For the loss, the rows are grouped by their action, and meet
that action's weights alone. `rows` (block, K) and `logits` (block, D * A * N) are scratch.
"""

import numpy as np
from numpy.typing import NDArray

from fox_kernels.nn.dense import add_row
from fox_kernels.nn.jit import kernel, routine
from fox_kernels.nn.matmul import multiply, rows_of, transposed
from fox_kernels.nn.simd import (
    LANES,
    ONE,
    ZERO,
    Array,
    Integers,
    address,
    exp,
    flushed,
    highest,
    larger,
    load,
    load_or,
    spread,
    store,
    total,
)

_NOTHING = np.float32(-np.inf)


@kernel
def fold_dueling(rows: Array, sizes: Integers, out: Array) -> None:
    """Value + advantage - mean advantage is linear, so apply it to the last layer's parameters.

    `rows` is (branches, 1 + actions, n) and `out` is (branches, actions, n).
    """
    width = rows.shape[2]
    for branch in range(len(rows)):
        stored, folded, size = address(rows, branch), address(out, branch), sizes[branch]
        share = ONE / np.float32(size)
        for i in range(0, width, LANES):
            left = width - i
            base = load(stored, i, left)
            for action in range(size):
                base -= share * load(stored, (1 + action) * width + i, left)
            for action in range(size):
                at = action * width + i
                store(folded, at, left, base + load(stored, width + at, left))


@kernel
def unfold_dueling(grad: Array, sizes: Integers, out: Array) -> None:
    """The transpose of `fold_dueling`. Padded actions are never taken, and keep a zero gradient."""
    width = grad.shape[2]
    for branch in range(len(grad)):
        folded, stored, size = address(grad, branch), address(out, branch), sizes[branch]
        share = ONE / np.float32(size)
        for i in range(0, width, LANES):
            left, sums = width - i, spread(ZERO)
            for action in range(size):
                sums += load(folded, action * width + i, left)
            store(stored, i, left, sums)
            for action in range(size):
                at = action * width + i
                store(stored, width + at, left, load(folded, at, left) - share * sums)


@routine
def _peak(logits: int, count: int) -> float:
    peaks = spread(_NOTHING)
    for i in range(0, count, LANES):
        peaks = larger(peaks, load_or(logits, i, count - i, _NOTHING))
    return highest(peaks)


@routine
def _softmax(logits: int, count: int, out: int) -> None:
    peak, sums = _peak(logits, count), spread(ZERO)
    for i in range(0, count, LANES):
        powers = exp(load_or(logits, i, count - i, _NOTHING) - peak)
        sums += powers
        store(logits, i, count - i, powers)
    share = ONE / total(sums)
    for i in range(0, count, LANES):
        store(out, i, count - i, load(logits, i, count - i) * share)


@routine
def _mean(logits: int, atoms: int, count: int) -> float:
    peak, sums, moments = _peak(logits, count), spread(ZERO), spread(ZERO)
    for i in range(0, count, LANES):
        powers = exp(load_or(logits, i, count - i, _NOTHING) - peak)
        sums, moments = sums + powers, moments + powers * load(atoms, i, count - i)
    return total(moments) / total(sums)


@kernel
def best_actions(
    features: Array,
    weight: Array,
    bias: Array,
    logits: Array,
    atoms: Array,
    sizes: Integers,
    legal: NDArray[np.bool_],
    cvar: float,
    out: Integers,
) -> bool:
    """(B, D) actions, by the mean of the worst `cvar` share of their returns.

    `legal` is (B, D, A), or has no rows if all are. Tells whether all values were finite.
    """
    finite, n_atoms, stored = True, atoms.shape[1], transposed(rows_of(weight, 0, len(weight)))
    for first in range(0, len(features), len(logits)):
        count = min(len(logits), len(features) - first)
        block = rows_of(features, first, count)
        multiply(block, stored, rows_of(logits, 0, count), address(bias, 0), np.int64(0))
        for row in range(count):
            for branch in range(len(sizes)):
                best, choice = _NOTHING, 0
                for action in range(sizes[branch]):
                    if len(legal) and not legal[first + row, branch, action]:
                        continue
                    at = branch * (len(bias) // len(sizes)) + action * n_atoms
                    own = address(logits, row) + 4 * at
                    if cvar >= 1:
                        value = _mean(own, address(atoms, branch), n_atoms)
                    else:
                        _softmax(own, n_atoms, own)
                        value, left = ZERO, np.float32(cvar)
                        for i in range(n_atoms):
                            value += min(logits[row, at + i], left) * atoms[branch, i]
                            left = max(left - logits[row, at + i], ZERO)
                        finite &= logits[row, at] < np.inf
                    choice = action if value > best else choice
                    best = max(best, value)
                    finite &= abs(value) < np.inf
                out[first + row, branch] = choice
    return finite


@routine
def _grouped(actions: Integers, sizes: Integers, block: int) -> tuple[Integers, Integers]:
    """Rows in some order, and groups of at most `block` of them: branch, action, first and count.

    Every branch goes through a span of rows before the next span, which so stays in the cache.
    """
    rows, most = len(actions), 0
    for size in sizes:
        most = max(most, size)
    span, used, found = max(block * most * 7 // 8, 1), 0, 0
    order, places = np.empty(actions.size, np.int64), np.empty(most, np.int64)
    groups = np.empty((len(sizes) * (rows // block + (rows // span + 1) * most), 4), np.int64)
    for start in range(0, rows, span):
        for branch in range(len(sizes)):
            places[:] = 0
            for row in range(start, min(start + span, rows)):
                places[actions[row, branch]] += 1
            for action in range(sizes[branch]):
                places[action], used = used, used + places[action]
                for first in range(places[action], used, block):
                    groups[found, 0], groups[found, 1], groups[found, 2] = branch, action, first
                    groups[found, 3], found = min(block, used - first), found + 1
            for row in range(start, min(start + span, rows)):
                order[places[actions[row, branch]]] = row
                places[actions[row, branch]] += 1
    return order, groups[:found]


@routine
def _gather(features: Array, order: Integers, first: int, count: int, rows: Array) -> None:
    width = features.shape[1]
    for row in range(count):
        source, target = address(features, order[first + row]), address(rows, row)
        for i in range(0, width, LANES):
            store(target, i, width - i, load(source, i, width - i))


@kernel
def probabilities(
    features: Array,
    weight: Array,
    bias: Array,
    rows: Array,
    logits: Array,
    sizes: Integers,
    actions: Integers,
    out: Array,
) -> None:
    """(B, D, N), of the (B, D) actions."""
    n_atoms = out.shape[2]
    pitch = min(-(-n_atoms // LANES) * LANES, logits.shape[1])
    order, groups = _grouped(actions, sizes, len(rows))
    for branch, action, first, count in groups:
        at = branch * (len(bias) // len(sizes)) + action * n_atoms
        _gather(features, order, first, count, rows)
        stored = transposed(rows_of(weight, at, n_atoms))
        room = address(logits, 0), count, n_atoms, 4 * pitch, np.int64(4)
        multiply(rows_of(rows, 0, count), stored, room, address(bias, at), np.int64(0))
        for row in range(count):
            target = address(out, order[first + row]) + 4 * branch * n_atoms
            _softmax(room[0] + row * room[3], n_atoms, target)


@kernel
def backward(
    features: Array,
    weight: Array,
    rows: Array,
    logits: Array,
    sizes: Integers,
    actions: Integers,
    probs: Array,
    target: Array,
    row_weights: Array,
    d_weight: Array,
    d_bias: Array,
    d_features: Array,
) -> None:
    """The gradients of the weighted mean cross-entropy. `probs` and `target` are (B, D, N)."""
    n_atoms, width, none = probs.shape[2], features.shape[1], np.int64(0)
    pitch = min(-(-n_atoms // LANES) * LANES, logits.shape[1])
    d_weight.reshape(-1)[:] = ZERO
    d_features.reshape(-1)[:] = ZERO
    d_bias[:] = ZERO
    order, groups = _grouped(actions, sizes, len(rows))
    for branch, action, first, count in groups:
        at = branch * (len(d_bias) // len(sizes)) + action * n_atoms
        grad = address(logits, 0), count, n_atoms, 4 * pitch, np.int64(4)
        for row in range(count):
            own, g = order[first + row], grad[0] + row * grad[3]
            p, t = address(probs, own), address(target, own)
            share = row_weights[own] / np.float32(actions.size)
            for i in range(0, n_atoms, LANES):
                left, j = n_atoms - i, branch * n_atoms + i
                gap = share * (load(p, j, left) - load(t, j, left))
                store(g, i, left, flushed(gap, np.float32(1e-20)))
            add_row(address(d_bias, at), g, n_atoms)
        _gather(features, order, first, count, rows)
        block, summed = rows_of(rows, 0, count), rows_of(d_weight, at, n_atoms)
        multiply(transposed(grad), block, summed, summed[0], summed[3])
        multiply(grad, rows_of(weight, at, n_atoms), block, none, none)
        for row in range(count):
            add_row(address(d_features, order[first + row]), address(rows, row), width)
