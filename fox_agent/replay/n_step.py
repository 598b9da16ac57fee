"""Each env's open n-step window, kept on the host.

An observation gets a row when it is first seen. The row's outcome (action, return, discount, and
the id of the row to bootstrap from) is known up to n steps later. Links only point to newer rows,
so the ring never overwrites a row that another still needs.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fox_kernels.cpu.jit import kernel
from fox_kernels.cpu.memory import f32, i64

LINK, REWARD, DISCOUNT, ACTION = 0, 8, 12, 16
"""Byte offsets in an outcome: int64, float32, float32, and then the action."""


class Step(NamedTuple):
    """What to store after a step. The arrays are only good until the next one.

    New rows are the observations of the envs in `starting`, then the next observations of those in
    `continuing`. The rows `ids` are complete, with the bytes in `outcomes`.
    """

    starting: NDArray[np.int64]
    continuing: NDArray[np.int64]
    ids: NDArray[np.int64]
    outcomes: NDArray[np.uint8]


class Windows:
    """The steps of each env whose n-step return is not yet known, oldest first."""

    def __init__(self, num_envs: int, n_steps: int, gamma: float, action_bytes: int) -> None:
        self.outcome_bytes = ACTION + -(-action_bytes // 4) * 4
        self._gamma = gamma
        # Per env: the rows of its open steps and then of its latest observation; -1 after those.
        self._rows = np.full((num_envs, n_steps + 1), -1, np.int64)
        self._rewards = np.zeros((num_envs, n_steps))
        self._actions = np.zeros((num_envs, n_steps, action_bytes), np.uint8)
        self._indices = np.zeros((3, num_envs * n_steps), np.int64)
        self._outcomes = np.zeros((num_envs * n_steps, self.outcome_bytes), np.uint8)

    def advance(
        self,
        head: int,
        capacity: int,
        actions: NDArray[np.uint8],
        rewards: NDArray[np.float64],
        flags: NDArray[np.bool_],
    ) -> Step:
        """Take one step. The rows of `flags` say which envs are valid, terminated and truncated."""
        state = self._rows, self._rewards, self._actions, self._indices, self._outcomes
        starting, continuing, complete = _advance(
            *state, self._gamma, head, capacity, actions, rewards, flags
        )
        return Step(
            self._indices[0, :starting],
            self._indices[1, :continuing],
            self._indices[2, :complete],
            self._outcomes[:complete],
        )

    def cut(self, head: int, capacity: int) -> Step:
        """Close every window, as if each env had been truncated at its last step."""
        envs, _, action_bytes = self._actions.shape
        flags = np.zeros((3, envs), bool)
        flags[2] = True
        actions = np.zeros((envs, action_bytes), np.uint8)
        return self.advance(head, capacity, actions, np.zeros(envs), flags)

    def clear(self) -> None:
        self._rows.fill(-1)

    def keep_sound(self, head: int, drawable: NDArray[np.bool_]) -> None:
        """Drop the windows that disagree with the rows, as after an `add` that was interrupted."""
        stored = self._rows >= max(0, head - len(drawable))
        unsound = (self._rows >= head) | (stored & drawable[self._rows % len(drawable)])
        self._rows[unsound.any(axis=1)] = -1

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {name: torch.tensor(array) for name, array in self._saved().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, array in self._saved().items():
            if state[name].shape != array.shape:
                raise ValueError(f"The saved replay is damaged: its open {name} do not fit.")
            array[:] = state[name].cpu().numpy()
        self._rows[:, -1] = -1  # always so between steps, and the kernel relies on it

    def _saved(self) -> dict[str, NDArray[Any]]:
        return {"rows": self._rows, "rewards": self._rewards, "actions": self._actions}


@kernel
def _advance(
    rows: Any,
    rewards: Any,
    actions: Any,
    indices: Any,
    outcomes: Any,
    gamma: float,
    head: int,
    capacity: int,
    action: Any,
    reward: Any,
    flags: Any,
) -> tuple[int, int, int]:
    """An env that is truncated but not valid takes no step, and only has its window closed."""
    envs, n_steps = rewards.shape
    starting = continuing = complete = 0
    for env in range(envs):
        if flags[0, env] and rows[env, 0] < 0:
            rows[env, 0], indices[0, starting] = head + starting, env
            starting += 1
        if flags[0, env] and not flags[1, env]:
            indices[1, continuing] = env
            continuing += 1
    head += starting
    oldest = head + continuing - capacity

    for env in range(envs):
        valid, terminal = flags[0, env], flags[0, env] and flags[1, env]
        steps = 0
        while rows[env, steps + 1] >= 0:
            steps += 1
        if valid:
            rewards[env, steps] = reward[env]
            for byte in range(action.shape[1]):
                actions[env, steps, byte] = action[env, byte]
            steps += 1
            if not terminal:
                rows[env, steps] = head
                head += 1

        ended = terminal or flags[2, env]
        for first in range(steps if ended else int(steps == n_steps)):
            if rows[env, first] < oldest:  # overwritten while its env stood still
                continue
            total, discount = 0.0, 1.0
            for k in range(first, steps):
                total += discount * rewards[env, k]
                discount *= gamma
            out = np.int64(outcomes[complete].ctypes.data)
            i64(out + LINK)[0] = rows[env, first] if terminal else rows[env, steps]
            f32(out + REWARD)[0] = total
            f32(out + DISCOUNT)[0] = 0.0 if terminal else discount
            for byte in range(action.shape[1]):
                outcomes[complete, ACTION + byte] = actions[env, first, byte]
            indices[2, complete] = rows[env, first]
            complete += 1

        if ended:
            for k in range(n_steps + 1):
                rows[env, k] = -1
        elif steps == n_steps:
            for k in range(n_steps):
                rows[env, k] = rows[env, k + 1]
            rows[env, n_steps] = -1
            for k in range(n_steps - 1):
                rewards[env, k] = rewards[env, k + 1]
                for byte in range(action.shape[1]):
                    actions[env, k, byte] = actions[env, k + 1, byte]
    return starting, continuing, complete
