"""Numba kernels for the categorical head: B rows, D branches, A actions and N atoms."""

import numpy as np

from fox_agent.agent.fused.layers import ZERO, Array, Integers, kernel


@kernel
def best_actions(probs: Array, atoms: Array, sizes: Integers, cvar: float, out: Integers) -> None:
    """(B, D, A, N) probabilities to (B, D) actions, by the mean of the worst `cvar` share."""
    for row in range(len(probs)):
        for branch in range(len(sizes)):
            z, best = atoms[branch], ZERO
            for action in range(sizes[branch]):
                p, value = probs[row, branch, action], ZERO
                if cvar >= 1:
                    for i in range(len(z)):
                        value += p[i] * z[i]
                else:
                    left = np.float32(cvar)
                    for i in range(len(z)):
                        value += min(p[i], left) * z[i]
                        left = max(left - p[i], ZERO)
                if action == 0 or value > best:
                    best, out[row, branch] = value, action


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
def cross_entropy(
    target: Array, probs: Array, logs: Array, weights: Array, actions: Integers, grad: Array
) -> float:
    """The weighted mean loss. `grad`, (B, D, A, N), gets its gradient for the logits."""
    grad[:] = 0
    loss = 0.0
    for row in range(len(actions)):
        weight = weights[row] / np.float32(actions.size)
        for branch in range(actions.shape[1]):
            t, p, log = target[row, branch], probs[row, branch], logs[row, branch]
            g, total = grad[row, branch, actions[row, branch]], ZERO
            for i in range(len(t)):
                total += t[i] * log[i]
            for i in range(len(t)):
                value = weight * (p[i] - t[i])
                g[i] = ZERO if abs(value) < np.float32(1e-20) else value  # keeps denormals out
            loss -= weight * total
    return loss
