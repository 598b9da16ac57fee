"""An Adam step and a Polyak update of the target network, in one pass over the parameters."""

import numpy as np

from fox_kernels.cpu.memory import f32
from fox_kernels.nn.jit import kernel
from fox_kernels.nn.simd import LANES, Integers, flush_to_zero, load, sqrt, store

GRADIENT = 3  # its column in the table
_TINY = np.float32(1e-30)  # a dead unit's moments would decay into denormals


@kernel
def adam_step(
    table: Integers, lr: float, beta1: float, beta2: float, eps: float, tau: float
) -> None:
    """Step the parameters that have a gradient, and move every target copy by `tau`.

    `table` has a row for each parameter: its size, then the addresses of the parameter, its target
    copy, its gradient, and the optimiser's `exp_avg`, `exp_avg_sq` and `step`. A missing one is 0.
    """
    for row in range(len(table)):
        count, weight, target, grad, exp_avg, exp_avg_sq, steps = table[row]
        step_size = bias_correction = 0.0
        if grad:
            f32(steps)[0] += 1
            step_size = lr / (1 - beta1 ** np.float64(f32(steps)[0]))
            bias_correction = 1 / np.sqrt(1 - beta2 ** np.float64(f32(steps)[0]))
        for i in range(0, count, LANES):
            left = count - i
            value = load(weight, i, left)
            if grad:
                g, m, v = load(grad, i, left), load(exp_avg, i, left), load(exp_avg_sq, i, left)
                m, v = m + (1 - beta1) * (g - m), v + (1 - beta2) * (g * g - v)
                store(exp_avg, i, left, flush_to_zero(m, _TINY))
                store(exp_avg_sq, i, left, flush_to_zero(v, _TINY))
                value -= step_size * m / (sqrt(v) * bias_correction + eps)
                store(weight, i, left, value)
            if target:
                target_value = load(target, i, left)
                store(target, i, left, target_value + tau * (value - target_value))
