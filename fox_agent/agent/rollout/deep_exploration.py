"""`exploration="deep"`: optimistic planning over counts (MBIE-EB, Strehl and Littman 2008).

The plan is made on a table of `Cells`, where a bonus reaches the first state in one sweep. It only
chooses actions in training. The network never sees a bonus, and learns from them off-policy.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fox_agent.agent.rollout.cells import Cells
from fox_agent.agent.rollout.exploration import (
    Decision,
    EpsilonGreedy,
    Exploration,
    Integers,
    Outcome,
)
from fox_agent.agent.spaces.layout import Layout
from fox_agent.agent.spaces.masks import valid_actions
from fox_agent.agent.spaces.sketch import Sketch
from fox_kernels.nn.jit import kernel

Floats = NDArray[np.float64]

_SKETCH_WIDTH = 128
_MAX_CELLS, _MAX_PAIRS = 4_096, 2**20
_SUCCESSORS = 8  # An action's latest outcomes in a cell stand for its distribution.
_DISCOUNT = 0.99
_BONUS = 0.3  # of the largest reward, over the square root of the count
# The two values of an action that has not been tried: the most that either could be.
_UNTRIED = 1 / (1 - _DISCOUNT), _BONUS / (1 - _DISCOUNT)
_BACKUPS = 2_048  # of cell and action, in each step
_MAX_EPSILON = 0.1  # in the episodes that the network plays
# An observation that recurs within this many steps, with no gain between, shows a loop. Values
# differ little along a loop, so a greedy policy would fill replay with it.
_LOOP_STEPS, _LOOP_EPSILON = 16, 0.3
_MEAN_SPELL = 1_000  # steps, after which an env that has not ended draws its policy again
_REWARD, _NOVELTY = range(2)


class DeepExploration(Exploration):
    """A share epsilon of the episodes follows the plan, and the rest are epsilon-greedy.

    The plan has two values. That of the rewards ends with the episode. That of the bonuses goes on
    into the next one, or else the plan would avoid every goal that ends an episode.
    """

    def __init__(self, layout: Layout, longest: int) -> None:
        self._sketch = Sketch(layout.observations, _SKETCH_WIDTH, _SKETCH_WIDTH)
        self._dither = EpsilonGreedy(longest, adaptive=True)
        valid = valid_actions(layout.actions.sizes)
        capacity = min(_MAX_CELLS, max(_MAX_PAIRS // valid.size, 16))
        self._cells, shape = Cells(self._sketch.widths, capacity), (capacity, *valid.shape)
        self._table = {
            "legal": np.tile(valid, (capacity, 1, 1)),
            "counts": np.zeros(shape, np.int64),
            "rewards": np.zeros(shape),  # their sums
            "successors": np.zeros((*shape, _SUCCESSORS), np.int16),  # -1 after an episode's end
            "values": np.tile(_UNTRIED, (capacity + 1, 1)),  # The last row is that of -1.
        }
        self._largest_reward, self._cursor = 0.0, 0
        self.reset(0, ())

    def reset(self, envs: int, sizes: tuple[int, ...]) -> None:
        self._dither.reset(envs, sizes)
        self._envs = {
            "cells": np.full(envs, -1),  # -1 unless the latest step's outcome was observed
            "choices": np.zeros((envs, len(sizes)), np.int64),
            "is_first": np.ones(envs, bool),
            "recent": np.full((envs, _LOOP_STEPS), np.nan),  # a key for each observation
            "follows_plan": np.ones(envs, bool),
        }

    def act(self, decision: Decision) -> Integers:
        envs, table, random, epsilon = self._envs, self._table, decision.random, decision.epsilon
        cells, is_first = envs["cells"], envs["is_first"]
        if (unknown := cells < 0).any():
            cells[unknown] = self._cells(self._sketch(decision.fields)[unknown])
        if decision.action_mask is not None:
            table["legal"][cells] = decision.action_mask
        if is_first.any():
            table["values"][-1] = 0.0, table["values"][cells[is_first], _NOVELTY].mean()
        draws = random.random((3, len(cells)))
        is_due = is_first | (draws[0] < 1 / _MEAN_SPELL) | (epsilon >= 1)
        envs["follows_plan"][is_due] = draws[1, is_due] < epsilon

        noise = random.random((len(cells), *table["legal"].shape[1:]))
        allowed = table["legal"][cells] if decision.action_mask is None else decision.action_mask
        noise[~allowed] = -np.inf  # Envs in one cell may have different masks.
        gain = 1 / self._largest_reward if self._largest_reward else 0.0
        self._cursor, choices = _plan(
            cells, noise, self._cursor, self._cells.count, gain, *table.values()
        )
        if not envs["follows_plan"].all():
            own = self._dither.dithered(decision, min(epsilon, _MAX_EPSILON))
            is_looping = (envs["recent"][:, 1:] == envs["recent"][:, :1]).any(1)
            own = np.where((is_looping & (draws[2] < _LOOP_EPSILON))[:, None], noise.argmax(2), own)
            choices = np.where(envs["follows_plan"][:, None], choices, own)
        envs["choices"] = choices
        return choices

    def explored(self, decision: Decision, actions: Integers) -> NDArray[np.bool_]:
        return (
            super().explored(decision, actions)
            if decision.epsilon < 1
            else np.ones(len(actions), bool)
        )

    def observe(self, outcome: Outcome) -> None:
        self._dither.observe(outcome)
        envs, table, step = self._envs, self._table, outcome.step
        following, points = np.full(len(step.valid), -1), self._sketch(step.next_obs)
        if (continues := step.valid & ~step.terminated).any():
            following[continues] = self._cells(points[continues])
        taken = envs["cells"], envs["choices"], step.valid, step.reward, following
        _record(*taken, table["counts"], table["rewards"], table["successors"])
        self._largest_reward = max(self._largest_reward, float(np.abs(step.reward).max()))
        envs["is_first"] = outcome.ended | ~step.valid
        envs["recent"][:, 1:] = envs["recent"][:, :-1]
        envs["recent"][envs["is_first"] | (step.reward > 0)] = np.nan
        envs["recent"][:, 0] = points @ np.sqrt(np.arange(2, 2 + points.shape[1]))
        envs["cells"] = np.where(envs["is_first"], -1, following)

    def state_dict(self) -> dict[str, Any]:
        parts = {"dither": self._dither.state_dict(), "cells": self._cells.state_dict()}
        scalars = {"largest_reward": self._largest_reward, "cursor": self._cursor}
        return parts | scalars | {"table": self._table, "envs": self._envs}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._dither.load_state_dict(state["dither"])
        self._cells.load_state_dict(state["cells"])
        self._table, self._envs = state["table"], state["envs"]
        self._largest_reward, self._cursor = state["largest_reward"], state["cursor"]


@kernel
def _record(
    cells: Integers,
    choices: Integers,
    valid: NDArray[np.bool_],
    earned: Floats,
    following: Integers,
    counts: Integers,
    rewards: Floats,
    successors: NDArray[np.int16],
) -> None:
    for env in range(len(cells)):
        for branch in range(choices.shape[1] if valid[env] else 0):
            cell, action = cells[env], choices[env, branch]
            successors[cell, branch, action, counts[cell, branch, action] % _SUCCESSORS] = (
                following[env]
            )
            counts[cell, branch, action] += 1
            rewards[cell, branch, action] += earned[env]


@kernel
def _plan(
    cells: Integers,
    noise: Floats,
    cursor: int,
    known: int,
    gain: float,
    legal: NDArray[np.bool_],
    counts: Integers,
    rewards: Floats,
    successors: NDArray[np.int16],
    values: Floats,
) -> tuple[int, Integers]:
    """Go on with the sweep, and choose the actions in `cells`. Return the cursor and those.

    The sweep runs from the newest cell to the oldest, which is mostly from deep to shallow.
    """
    _, branches, actions = legal.shape
    swept = min(known, max(_BACKUPS // (branches * actions), 1))
    choices = np.zeros((len(cells), branches), np.int64)
    for item in range(-swept, len(cells)):
        if item < 0:
            cursor = (cursor - 1) % known
        cell = cursor if item < 0 else cells[item]
        total_reward = total_novelty = 0.0
        for branch in range(branches):
            best, best_reward, best_novelty = -np.inf, 0.0, 0.0
            for action in range(actions):
                count, (reward, novelty) = counts[cell, branch, action], _UNTRIED
                if count:
                    kept = min(count, _SUCCESSORS)
                    reward = novelty = 0.0
                    for successor in successors[cell, branch, action, :kept]:
                        reward += values[successor, _REWARD]
                        novelty += values[successor, _NOVELTY]
                    reward = (
                        gain * rewards[cell, branch, action] / count + _DISCOUNT * reward / kept
                    )
                    novelty = _BONUS / np.sqrt(count) + _DISCOUNT * novelty / kept
                score = reward + novelty
                if item >= 0:  # Noise of the bonus's size spreads the envs over close actions.
                    score += noise[item, branch, action] * _BONUS / np.sqrt(count + 1)
                if score > best and (item >= 0 or legal[cell, branch, action]):
                    best, best_reward, best_novelty = score, reward, novelty
                    if item >= 0:
                        choices[item, branch] = action
            total_reward += best_reward
            total_novelty += best_novelty
        values[cell, _REWARD], values[cell, _NOVELTY] = (
            total_reward / branches,
            total_novelty / branches,
        )
    return cursor, choices
