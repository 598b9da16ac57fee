"""Accumulate n-step returns as steps arrive, on the host.

An observation gets a row when it is first seen. The row's outcome (action, return, discount, and
the id of the row to bootstrap from) is known up to n steps later. Links only point to newer rows,
so the ring never overwrites a row that another still needs.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fox_agent.errors import InvalidInputError
from fox_agent.replay.fields import shaped_array, typed_array
from fox_agent.replay.memory import require_memory
from fox_agent.replay.storage import host_dtype
from fox_kernels.cpu.jit import internal, kernel
from fox_kernels.cpu.memory import f32, i32, i64
from fox_kernels.interface import Column

LINK, REWARD, DISCOUNT, ACTION = 0, 8, 12, 16
"""Byte offsets in an outcome: the int64 id to bootstrap from, two float32s, and the action."""

GAP_BYTES = 4
"""An outcome ends in an int32: how many ids later its episode's next row comes, or else 0."""

LARGEST_RETURN = float(np.finfo(np.float32).max)

StepFlags = tuple[Any, Any, Any, Any]
"""Which envs are terminated, truncated, valid and exploratory. The last two may be None."""


class StepRows(NamedTuple):
    """The rows to write after a step. The arrays are valid only until the next step.

    New rows are the observations of the envs in `starting`, then the next observations of those in
    `continuing`. The rows `ids`, in `slots`, are now complete, and `outcomes` holds their bytes.
    `id_array` is `ids` in NumPy.
    """

    starting: NDArray[np.int64]
    continuing: NDArray[np.int64]
    ids: torch.Tensor
    slots: NDArray[np.int64]
    outcomes: NDArray[np.uint8]
    id_array: NDArray[np.int64]


class NStepAccumulator:
    """Each env's open steps: those whose n-step return is not yet known, oldest first.

    Call `set_step`, and then `advance`. An env marked in `restarted` has an observation that does
    not follow from its last step, so its episode is first truncated there.

    `advance` and `cut` take the next of `call_ids`. Given the same id again, they only repeat their
    result, which makes a retry safe.
    """

    def __init__(self, num_envs: int, n_steps: int, gamma: float, action: Column) -> None:
        self.outcome_bytes = ACTION + -(-action.nbytes // 4) * 4 + GAP_BYTES
        self.action_column, self._gamma = action, gamma
        require_memory(
            f"Keeping {n_steps:,} steps of each of {num_envs:,} envs",
            num_envs * n_steps * (48 + action.nbytes + self.outcome_bytes),
            torch.device("cpu"),
            "Lower n_steps or num_envs.",
        )
        self._last_call = np.zeros(4, np.int64)  # the last call's id, and its three counts
        self.call_ids = itertools.count(1)
        # Per env: the rows of its open steps and then of its latest observation; -1 after those.
        self._rows = np.full((num_envs, n_steps + 1), -1, np.int64)
        self._rewards = np.zeros((num_envs, n_steps))
        self._actions = np.zeros((num_envs, n_steps, action.nbytes), np.uint8)
        # The kernel's results: starting envs, continuing envs, and complete rows' ids and slots.
        self._indices = np.zeros((4, num_envs * n_steps), np.int64)
        self._outcomes = np.zeros((num_envs * n_steps, self.outcome_bytes), np.uint8)

        self.action = np.zeros((num_envs, *action.shape), host_dtype(action.dtype))
        self.reward = np.zeros(num_envs)
        flags = np.zeros((5, num_envs), bool)
        self.valid, self.terminated, self.truncated, self.exploratory, self.restarted = flags
        action_bytes = self.action.reshape(num_envs, -1).view(np.uint8)
        state = self._rows, self._rewards, self._actions, self._indices, self._outcomes
        self._arrays = (*state, action_bytes, self.reward, flags, self._last_call)  # for `_advance`
        # Cache the views, since slicing costs more than the kernel and a few counts recur.
        self._step = functools.lru_cache(256)(
            functools.partial(_step_rows, self._indices, self._outcomes)
        )

    def set_step(self, action: Any, reward: Any, flags: StepFlags) -> None:
        """Validate one step of every env, and copy it in for `advance`."""
        terminated, truncated, valid, exploratory = flags
        envs, actions = self.reward.shape, self.action
        actions[...] = typed_array("action", action, actions.shape, actions.dtype)
        self.reward[...] = shaped_array("reward", reward, envs)
        self.terminated[...] = shaped_array("terminated", terminated, envs)
        self.truncated[...] = shaped_array("truncated", truncated, envs)
        if valid is None:
            self.valid.fill(True)
        else:
            self.valid[...] = shaped_array("valid", valid, envs)
        if exploratory is None:
            self.exploratory.fill(False)
        else:
            self.exploratory[...] = shaped_array("exploratory", exploratory, envs)

    def outcome_columns(self, offset: int) -> list[Column]:
        """Return the link, action, reward and discount of an outcome at that offset in a row."""
        return [
            Column(offset + LINK, (), torch.int64),
            self.action_column._replace(offset=offset + ACTION),
            Column(offset + REWARD, (), torch.float32),
            Column(offset + DISCOUNT, (), torch.float32),
        ]

    def advance(self, call_id: int, head: int, capacity: int) -> StepRows | None:
        """Take the step. Return None, and change nothing, if a return could overflow float32."""
        counts = _advance(*self._arrays, self._gamma, call_id, head, capacity, False)
        return self._step(*counts) if counts[0] >= 0 else None

    def cut(self, call_id: int, head: int, capacity: int) -> StepRows:
        """Complete every open step, as if each env had been truncated at its last one."""
        self.valid.fill(False)
        return self._step(*_advance(*self._arrays, self._gamma, call_id, head, capacity, True))

    def latest_rows(self) -> NDArray[np.int64]:
        """Return the id of each env's latest observation, or -1 between episodes."""
        return self._rows.max(axis=1)

    def clear(self) -> None:
        self._rows.fill(-1)

    def drop_inconsistent(self, head: int, drawable: NDArray[np.bool_]) -> None:
        """Drop open steps that disagree with the rows, as in a state saved during an `add`."""
        stored = self._rows >= max(0, head - len(drawable))
        inconsistent = (self._rows >= head) | (stored & drawable[self._rows % len(drawable)])
        self._rows[inconsistent.any(axis=1)] = -1

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {name: torch.tensor(array) for name, array in self._saved().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, array in self._saved().items():
            if state[name].shape != array.shape:
                raise InvalidInputError(f"The saved replay is damaged: its open {name} do not fit.")
            array[:] = state[name].cpu().numpy()
        self._rows[:, -1] = -1  # always so between steps, and the kernel relies on it

    def _saved(self) -> dict[str, NDArray[Any]]:
        return {"rows": self._rows, "rewards": self._rewards, "actions": self._actions}


def _step_rows(
    indices: NDArray[np.int64],
    outcomes: NDArray[np.uint8],
    starting: int,
    continuing: int,
    complete: int,
) -> StepRows:
    envs = indices[0, :starting], indices[1, :continuing]
    id_array, slots = indices[2:, :complete]
    return StepRows(*envs, torch.from_numpy(id_array), slots, outcomes[:complete], id_array)


@kernel
def update_drawable(drawable: Any, head: int, added: int, complete: Any) -> int:
    """Mark the rows added from `head` on as held, and then the `complete` slots as drawable.

    Returns the change in the number of drawable rows.
    """
    change = len(complete)
    for item in range(head, head + added):
        change -= drawable[item % len(drawable)]
        drawable[item % len(drawable)] = False
    for slot in complete:
        drawable[slot] = True
    return change


@kernel
def _advance(
    rows: Any,
    rewards: Any,
    actions: Any,
    indices: Any,
    outcomes: Any,
    action: Any,
    reward: Any,
    flags: Any,
    last_call: Any,
    gamma: float,
    call_id: int,
    head: int,
    capacity: int,
    cut: bool,
) -> tuple[int, int, int]:
    """Return how many envs start and continue an episode, and how many rows are complete.

    The rows of `flags` say which envs are valid, terminated, truncated, exploratory and restarted.
    """
    envs, n_steps = rewards.shape
    if last_call[0] == call_id:
        return last_call[1], last_call[2], last_call[3]
    for env in range(envs):
        if flags[0, env] and LARGEST_RETURN / n_steps < abs(reward[env]) < np.inf:
            return -1, -1, -1
    starting = continuing = complete = np.int64(0)
    for env in range(envs):
        if flags[0, env] and (rows[env, 0] < 0 or flags[4, env]):
            indices[0, starting] = env
            starting += 1
        if flags[0, env] and not flags[1, env]:
            indices[1, continuing] = env
            continuing += 1
    oldest = head + starting + continuing - capacity
    arrays = rows, rewards, actions, indices, outcomes

    for env in indices[0, :starting]:
        steps = _open_steps(rows, env)
        for first in range(steps):
            if rows[env, first] >= oldest:
                _complete(arrays, complete, env, first, steps, gamma, capacity)
                complete += 1
        for k in range(n_steps + 1):
            rows[env, k] = -1
        rows[env, 0] = head
        head += 1

    for env in range(envs):
        valid, terminal = flags[0, env], flags[0, env] and flags[1, env]
        steps = _open_steps(rows, env)
        explored = steps if valid and flags[3, env] else 0  # the steps before an exploratory one
        if valid:
            rewards[env, steps] = reward[env]
            for byte in range(action.shape[1]):
                actions[env, steps, byte] = action[env, byte]
            steps += 1
            if not terminal:
                rows[env, steps] = head
                head += 1

        ended = cut or terminal or (valid and flags[2, env])
        closed = steps if ended else max(explored, int(steps == n_steps))
        for first in range(closed):
            if rows[env, first] >= oldest:  # or else it was overwritten while its env stood still
                last = explored if first < explored else steps
                _complete(arrays, complete, env, first, last, gamma, capacity)
                complete += 1

        if ended:
            for k in range(n_steps + 1):
                rows[env, k] = -1
        elif closed:
            for k in range(n_steps + 1):
                rows[env, k] = rows[env, k + closed] if k + closed <= n_steps else -1
            for k in range(n_steps - closed):
                rewards[env, k] = rewards[env, k + closed]
                for byte in range(action.shape[1]):
                    actions[env, k, byte] = actions[env, k + closed, byte]
    last_call[0], last_call[1], last_call[2], last_call[3] = call_id, starting, continuing, complete
    return last_call[1], last_call[2], last_call[3]


@internal
def _open_steps(rows: Any, env: int) -> int:
    steps = 0
    while rows[env, steps + 1] >= 0:
        steps += 1
    return steps


@internal
def _complete(
    arrays: Any, place: int, env: int, first: int, last: int, gamma: float, capacity: int
) -> None:
    """Write the outcome of the steps `first:last`. After a terminal one, `last` has no row."""
    rows, rewards, actions, indices, outcomes = arrays
    item, final = rows[env, first], rows[env, last] < 0
    total, discount = 0.0, 1.0
    for k in range(first, last):
        total += discount * rewards[env, k]
        discount *= gamma
    out = np.int64(outcomes[place].ctypes.data)
    i64(out + LINK)[0] = item if final else rows[env, last]
    f32(out + REWARD)[0] = total
    f32(out + DISCOUNT)[0] = 0.0 if final else discount
    for byte in range(actions.shape[2]):
        outcomes[place, ACTION + byte] = actions[env, first, byte]
    i32(out + outcomes.shape[1] - GAP_BYTES)[0] = max(0, rows[env, first + 1] - item)
    indices[2, place], indices[3, place] = item, item % capacity
