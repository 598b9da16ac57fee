"""Adam's step and the target network's, in one pass over the optimiser's own state."""

import numpy as np

from fox_kernels.cpu.memory import f32
from fox_kernels.nn.jit import kernel
from fox_kernels.nn.simd import LANES, Integers, flushed, load, root, store

_TINY = np.float32(1e-30)  # a dead unit's moments would decay into denormals


@kernel
def adam_step(
    table: Integers,
    stepped: Integers,
    rate: float,
    beta1: float,
    beta2: float,
    eps: float,
    follow: float,
) -> None:
    for row in range(len(table)):
        count, weight, trailing, grad, mean, square, steps = table[row]
        size = unbias = 0.0
        if stepped[row]:
            f32(steps)[0] += 1
            size = rate / (1 - beta1 ** np.float64(f32(steps)[0]))
            unbias = 1 / np.sqrt(1 - beta2 ** np.float64(f32(steps)[0]))
        for i in range(0, count, LANES):
            left = count - i
            value, behind = load(weight, i, left), load(trailing, i, left)
            if stepped[row]:
                g, m, v = load(grad, i, left), load(mean, i, left), load(square, i, left)
                m, v = m + (1 - beta1) * (g - m), v + (1 - beta2) * (g * g - v)
                store(mean, i, left, flushed(m, _TINY))
                store(square, i, left, flushed(v, _TINY))
                value -= size * m / (root(v) * unbias + eps)
                store(weight, i, left, value)
            store(trailing, i, left, behind + follow * (value - behind))
