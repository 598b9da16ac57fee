"""Numba kernels for the output layer: B rows of K features, D branches, A actions and N atoms.

`weight` is (D * A * N, K) and `bias` is (D * A * N,). Only the argmax needs every action's logits,
and it computes them a block of rows at a time. The loss groups the rows by action, and multiplies
each group by that action's weights alone. `rows` (block, K) and `logits` (block, D * A * N) are
scratch.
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
    broadcast,
    exp,
    flush_to_zero,
    load,
    load_or,
    reduce_max,
    reduce_sum,
    store,
    vector_max,
)

_NEG_INF = np.float32(-np.inf)


@kernel
def fold_dueling(rows: Array, sizes: Integers, out: Array) -> None:
    """Fold the dueling combination, value + advantage - mean advantage, into the parameters.

    The combination is linear, so this equals applying it to the outputs. `rows` is
    (branches, 1 + actions, n) and `out` is (branches, actions, n).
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
    """Backpropagate through `fold_dueling`. Padded actions keep a zero gradient."""
    width = grad.shape[2]
    for branch in range(len(grad)):
        folded, stored, size = address(grad, branch), address(out, branch), sizes[branch]
        share = ONE / np.float32(size)
        for i in range(0, width, LANES):
            left, sums = width - i, broadcast(ZERO)
            for action in range(size):
                sums += load(folded, action * width + i, left)
            store(stored, i, left, sums)
            for action in range(size):
                at = action * width + i
                store(stored, width + at, left, load(folded, at, left) - share * sums)


@routine
def _max_logit(logits: int, count: int) -> float:
    maxima = broadcast(_NEG_INF)
    for i in range(0, count, LANES):
        maxima = vector_max(maxima, load_or(logits, i, count - i, _NEG_INF))
    return reduce_max(maxima)


@routine
def _softmax(logits: int, count: int, out: int) -> None:
    max_logit, sums = _max_logit(logits, count), broadcast(ZERO)
    for i in range(0, count, LANES):
        exps = exp(load_or(logits, i, count - i, _NEG_INF) - max_logit)
        sums += exps
        store(logits, i, count - i, exps)
    share = ONE / reduce_sum(sums)
    for i in range(0, count, LANES):
        store(out, i, count - i, load(logits, i, count - i) * share)


@routine
def _expected_value(logits: int, atoms: int, count: int) -> float:
    max_logit, sums, weighted = _max_logit(logits, count), broadcast(ZERO), broadcast(ZERO)
    for i in range(0, count, LANES):
        exps = exp(load_or(logits, i, count - i, _NEG_INF) - max_logit)
        sums, weighted = sums + exps, weighted + exps * load(atoms, i, count - i)
    return reduce_sum(weighted) / reduce_sum(sums)


@kernel
def best_actions(
    features: Array,
    weight: Array,
    bias: Array,
    logits: Array,
    atoms: Array,
    sizes: Integers,
    legal: NDArray[np.bool_],
    thresholds: Array,
    mean_weight: float,
    out: Integers,
) -> bool:
    """Set `out` (B, D) to the actions with the highest expected utility, and return whether all
    values were finite.

    A return z has the utility `min(z - threshold, 0) + mean_weight * z`, or z if `thresholds` (B,)
    is empty. `legal` is (B, D, A), or has no rows if every action is legal.
    """
    finite, n_atoms, stored = True, atoms.shape[1], transposed(rows_of(weight, 0, len(weight)))
    utilities = atoms.copy()
    for first in range(0, len(features), len(logits)):
        count = min(len(logits), len(features) - first)
        block = rows_of(features, first, count)
        multiply(block, stored, rows_of(logits, 0, count), address(bias, 0), np.int64(0))
        for row in range(count):
            for branch in range(len(sizes)):
                best, choice = _NEG_INF, 0
                for i in range(n_atoms if len(thresholds) else 0):
                    z = atoms[branch, i]
                    utilities[branch, i] = min(z - thresholds[first + row], ZERO) + mean_weight * z
                for action in range(sizes[branch]):
                    if len(legal) and not legal[first + row, branch, action]:
                        continue
                    at = branch * (len(bias) // len(sizes)) + action * n_atoms
                    own = address(logits, row) + 4 * at
                    value = _expected_value(own, address(utilities, branch), n_atoms)
                    choice = action if value > best else choice
                    best = max(best, value)
                    finite &= abs(value) < np.inf
                out[first + row, branch] = choice
    return finite


@routine
def _group_by_action(actions: Integers, sizes: Integers, block: int) -> tuple[Integers, Integers]:
    """Counting-sort the rows by action, and return their order and the groups.

    A group is (branch, action, first position in the order, count), with at most `block` rows. All
    branches finish one span of rows before the next, so that the span stays in cache.
    """
    rows, max_actions = len(actions), 0
    for size in sizes:
        max_actions = max(max_actions, size)
    span, used, found = max(block * max_actions * 7 // 8, 1), 0, 0
    order, cursors = np.empty(actions.size, np.int64), np.empty(max_actions, np.int64)
    groups = np.empty(
        (len(sizes) * (rows // block + (rows // span + 1) * max_actions), 4), np.int64
    )
    for start in range(0, rows, span):
        for branch in range(len(sizes)):
            cursors[:] = 0
            for row in range(start, min(start + span, rows)):
                cursors[actions[row, branch]] += 1
            for action in range(sizes[branch]):
                cursors[action], used = used, used + cursors[action]
                for first in range(cursors[action], used, block):
                    groups[found, 0], groups[found, 1], groups[found, 2] = branch, action, first
                    groups[found, 3], found = min(block, used - first), found + 1
            for row in range(start, min(start + span, rows)):
                order[cursors[actions[row, branch]]] = row
                cursors[actions[row, branch]] += 1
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
    """Set `out` (B, D, N) to the probabilities of the given (B, D) actions."""
    n_atoms = out.shape[2]
    stride = min(-(-n_atoms // LANES) * LANES, logits.shape[1])
    order, groups = _group_by_action(actions, sizes, len(rows))
    for branch, action, first, count in groups:
        at = branch * (len(bias) // len(sizes)) + action * n_atoms
        _gather(features, order, first, count, rows)
        stored = transposed(rows_of(weight, at, n_atoms))
        scratch = address(logits, 0), count, n_atoms, 4 * stride, np.int64(4)
        multiply(rows_of(rows, 0, count), stored, scratch, address(bias, at), np.int64(0))
        for row in range(count):
            target = address(out, order[first + row]) + 4 * branch * n_atoms
            _softmax(scratch[0] + row * scratch[3], n_atoms, target)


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
    """Set the gradients of the weighted mean cross-entropy. `probs` and `target` are (B, D, N)."""
    n_atoms, width, none = probs.shape[2], features.shape[1], np.int64(0)
    stride = min(-(-n_atoms // LANES) * LANES, logits.shape[1])
    d_weight.reshape(-1)[:] = ZERO
    d_features.reshape(-1)[:] = ZERO
    d_bias[:] = ZERO
    order, groups = _group_by_action(actions, sizes, len(rows))
    for branch, action, first, count in groups:
        at = branch * (len(d_bias) // len(sizes)) + action * n_atoms
        grad = address(logits, 0), count, n_atoms, 4 * stride, np.int64(4)
        for row in range(count):
            own, g = order[first + row], grad[0] + row * grad[3]
            p, t = address(probs, own), address(target, own)
            share = row_weights[own] / np.float32(actions.size)
            for i in range(0, n_atoms, LANES):
                left, j = n_atoms - i, branch * n_atoms + i
                d_logits = share * (load(p, j, left) - load(t, j, left))
                store(g, i, left, flush_to_zero(d_logits, np.float32(1e-20)))
            add_row(address(d_bias, at), g, n_atoms)
        _gather(features, order, first, count, rows)
        block, summed = rows_of(rows, 0, count), rows_of(d_weight, at, n_atoms)
        multiply(transposed(grad), block, summed, summed[0], summed[3])
        multiply(grad, rows_of(weight, at, n_atoms), block, none, none)
        for row in range(count):
            add_row(address(d_features, order[first + row]), address(rows, row), width)
