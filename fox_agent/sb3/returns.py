"""N-step returns over rows in Stable-Baselines3's order, summed on the host as a batch is read."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fox_kernels.cpu.jit import kernel


def host_returns(
    ids: Tensor, fields: list[Any], envs: int, newest: int, n_steps: int, gamma: float
) -> list[Tensor]:
    """Return each n-step return's last id, and its (B, 1) terminal flag, reward and discount.

    `fields` are the terminal, reward and timeout of every slot. Ids from `newest` on have no
    successor yet.
    """
    last, out = np.empty(len(ids), np.int64), np.empty((3, len(ids), 1), np.float32)
    _n_step_returns(ids.numpy(), *fields, envs, newest, n_steps, float(gamma), last, out)
    return [torch.from_numpy(array) for array in (last, *out)]


@kernel
def _n_step_returns(
    ids: Any,
    terminal: Any,
    reward: Any,
    timeout: Any,
    envs: int,
    newest: int,
    n_steps: int,
    gamma: float,
    last: Any,
    out: Any,
) -> None:
    for row in range(len(ids)):
        total, discount = 0.0, 1.0
        for item in range(ids[row], ids[row] + n_steps * envs, envs):
            slot = item % len(reward)
            total += discount * reward[slot, 0]
            discount *= gamma
            last[row], out[0, row, 0] = item, terminal[slot, 0]
            if terminal[slot, 0] or timeout[slot, 0] or item >= newest:
                break
        out[1, row, 0], out[2, row, 0] = total, discount
