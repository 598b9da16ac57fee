"""Compiled shortcuts for batches on the host, where each small torch call costs microseconds.

Each repeats a plain torch version, which serves every other device and which the tests compare.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fox_kernels.cpu.jit import kernel
from fox_kernels.cpu.memory import f32, i64
from fox_kernels.tensors import has_memory, materialize


def suits_dqn(output: Tensor, batch: Any) -> bool:
    """Whether `dqn_errors` can read this network's output and this batch."""
    return (
        output.is_cpu
        and output.dtype is torch.float32
        and has_memory(output)
        and output.is_contiguous()
        and not output.is_neg()
        and batch.actions.dtype is torch.int64
    )


def dqn_errors(values: Tensor, next_values: Tensor, batch: Any, gamma: float) -> Tensor:
    """(B,) TD errors from the (B, actions) outputs of the online and the target network."""
    rows, choices = next_values.shape
    if values.shape != (rows, choices) or batch.actions.numel() != rows:
        raise ValueError("A Q-network must give one row of values for each observation.")
    if not suits_dqn(values, batch):
        values = materialize(values).float().contiguous()
    errors = torch.from_numpy(np.empty(rows, np.float32))
    _dqn_errors(
        values.data_ptr(),
        next_values.data_ptr(),
        batch.actions.data_ptr(),
        batch.rewards.data_ptr(),
        batch.dones.data_ptr(),
        0 if batch.discounts is None else batch.discounts.data_ptr(),
        errors.data_ptr(),
        rows,
        choices,
        float(gamma),
    )
    return errors


def n_step_returns(
    ids: Tensor, fields: list[Any], envs: int, newest: int, n_steps: int, gamma: float
) -> list[Tensor]:
    """Each return's last id, and its (B, 1) terminal flag, reward and discount.

    `fields` are the terminal, reward and timeout of every slot. Ids from `newest` on have no
    successor yet.
    """
    last, out = np.empty(len(ids), np.int64), np.empty((3, len(ids), 1), np.float32)
    _n_step_returns(ids.numpy(), *fields, envs, newest, n_steps, float(gamma), last, out)
    return [torch.from_numpy(array) for array in (last, *out)]


@kernel
def _dqn_errors(
    values: int,
    next_values: int,
    actions: int,
    rewards: int,
    dones: int,
    discounts: int,
    errors: int,
    rows: int,
    choices: int,
    gamma: float,
) -> None:
    for row in range(rows):
        best = -np.inf
        for at in range(row * choices, (row + 1) * choices):
            value = f32(next_values)[at]
            if value > best or value != value:  # a NaN wins, as in torch
                best = value
        discount = f32(discounts)[row] if discounts else gamma
        target = f32(rewards)[row] + (1 - f32(dones)[row]) * discount * best
        action = i64(actions)[row]
        taken = f32(values)[row * choices + action] if 0 <= action < choices else np.nan
        f32(errors)[row] = taken - target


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
