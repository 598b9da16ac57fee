"""How actions are chosen in training. Any `Exploration` can replace the default."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fox_agent.agent.model.policy import Policy, sound
from fox_agent.agent.rollout.runner import Step
from fox_agent.agent.spaces.layout import Fields
from fox_agent.agent.spaces.masks import MASK, are_legal
from fox_kernels.nn.jit import kernel

Integers = NDArray[np.int64]

# A random action lasts n steps with a chance proportional to n ** -_TAIL.
_TAIL = 1.5
_FADE = 0.998  # at each run, of the counts that give their mean length


class Decision:
    """One choice of actions for all the training envs. The network runs only if it is asked.

    Attributes:
        epsilon: The share of random actions that the agent's schedule asks for. 1 in the warm-up.
        random: A generator that is seeded, and saved in checkpoints.
    """

    def __init__(
        self,
        policy: Policy,
        obs: Fields,
        epsilon: float,
        random: np.random.Generator,
        act: Callable[[Fields], Integers] | None = None,
    ) -> None:
        self.epsilon, self.random = epsilon, random
        self._policy, self._obs, self._act = policy, obs, act or policy.act

    @property
    def obs(self) -> Any:
        """The batch of observations, in the structure of their space."""
        return self._policy.layout.observations.nest(self._obs)

    @property
    def action_mask(self) -> NDArray[np.bool_] | None:
        """(envs, branches, actions) true where legal. None unless the agent has `action_mask`."""
        return self._obs.get(MASK)

    @functools.cached_property
    def greedy(self) -> Integers:
        """(envs, branches) best actions, counted from 0."""
        return self._act(self._obs)

    @functools.cached_property
    def q_values(self) -> NDArray[np.float64]:
        """(envs, branches, actions) in reward units, with -inf for those that cannot be taken."""
        policy = self._policy
        values = policy.only_legal(policy.head.values(policy.outputs(self._obs)), self.action_mask)
        return sound(policy.to_raw(values))


class Outcome:
    """What one step brought in each training env.

    Attributes:
        rewards: (envs,).
        ended: (envs,) whether the episode ended, for whatever reason.
    """

    def __init__(self, policy: Policy, step: Step) -> None:
        self.rewards, self.ended = step.reward, step.terminated | step.truncated
        self._policy, self._step = policy, step

    @property
    def next_obs(self) -> Any:
        """The observations that followed, so the final one at an episode's end."""
        return self._policy.layout.observations.nest(self._step.next_obs)

    @property
    def unchanged(self) -> NDArray[np.bool_]:
        """(envs,) whether the observation is just what it was."""
        before, after, envs = self._step.obs, self._step.next_obs, len(self.rewards)
        same = [(before[name] == after[name]).reshape(envs, -1).all(1) for name in before]
        return functools.reduce(np.logical_and, same)


class Exploration:
    """Chooses the actions of training. A subclass defines `act`, and the rest if it has state."""

    def reset(self, envs: int, sizes: tuple[int, ...]) -> None:
        """All `envs` begin new episodes. `sizes` has the number of actions in each branch."""

    def act(self, decision: Decision) -> Integers:
        """(envs, branches) actions, counted from 0."""
        raise NotImplementedError(f"{type(self).__name__} must define act.")

    def explored(self, decision: Decision, actions: Integers) -> NDArray[np.bool_]:
        """(envs,) which of those actions were exploratory. n-step returns stop before them."""
        return (actions != decision.greedy).any(1)

    def observe(self, outcome: Outcome) -> None:
        """What came of those actions."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps: numbers, text, arrays, tensors, lists, tuples and dicts."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a `state_dict`. It is called after `reset`."""


class EpsilonGreedy(Exploration):
    """A share epsilon of each branch's actions are random, and last a while (Dabney et al. 2021).

    Args:
        longest: Most steps for which one random action is held.
        adaptive: Let go once the action changes nothing, or pays less than on the step before.
    """

    def __init__(self, longest: int = 1, adaptive: bool = False) -> None:
        lengths = np.arange(1, longest + 1)
        chances = lengths**-_TAIL / np.sum(lengths**-_TAIL)
        self._thresholds = chances.cumsum()[:-1]
        self._planned_length = float(chances @ lengths)
        self._adaptive = adaptive
        self.reset(0, ())

    def reset(self, envs: int, sizes: tuple[int, ...]) -> None:
        self._sizes = np.array(sizes, np.int64)
        # For each env and branch: the action that is being repeated, and for how many more steps.
        self._runs = np.zeros((envs, len(sizes), 2), np.int64)
        self._paid = np.full(envs, -np.inf)  # on the step before, if an action was held into this
        self._counts = np.array([1.0, self._planned_length])  # of runs and their steps, fading

    def act(self, decision: Decision) -> Integers:
        epsilon = decision.epsilon
        choices = decision.greedy.copy() if epsilon < 1 else np.zeros_like(self._runs[..., 0])
        start, uniforms = self._start_chance(epsilon), decision.random.random((*choices.shape, 3))
        self._random = _perturb(
            choices, self._runs, self._sizes, start, self._thresholds, uniforms, self._counts
        )
        if (mask := decision.action_mask) is not None:
            # Drawn again among the legal ones, which leaves each of those as likely as the next.
            illegal = ~are_legal(mask, choices)
            draws = decision.random.random(mask.shape) + mask
            choices[illegal], self._runs[illegal] = draws.argmax(-1)[illegal], 0
        return choices

    def explored(self, decision: Decision, actions: Integers) -> NDArray[np.bool_]:
        """Every random action, even one that matches the greedy one: that may soon change."""
        return self._random

    def observe(self, outcome: Outcome) -> None:
        over = outcome.ended
        if self._adaptive and (held := self._runs[..., 1].any(1)).any():
            over = over | outcome.unchanged | (outcome.rewards < self._paid)
            self._paid = np.where(held & ~over, outcome.rewards, -np.inf)
        else:
            self._paid.fill(-np.inf)
        self._runs[over] = 0

    def state_dict(self) -> dict[str, Any]:
        return {"runs": self._runs, "paid": self._paid, "counts": self._counts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._runs = np.array(state["runs"], np.int64)
        self._paid, self._counts = state.get("paid", self._paid), state.get("counts", self._counts)

    def _start_chance(self, epsilon: float) -> float:
        """Runs start just often enough to fill that share of all steps."""
        length = self._counts[1] / self._counts[0] if self._adaptive else self._planned_length
        return float(epsilon / (epsilon + (1 - epsilon) * length))

    def _count(self, runs: int, steps: int) -> None:
        """What `_perturb` does to the counts, if the random steps lie evenly among the new runs."""
        fade = _FADE**runs
        kept = (1 - fade) / (runs * (1 - _FADE)) if runs else 1.0
        self._counts = fade * self._counts + kept * np.array([runs, steps])


@kernel
def _perturb(
    choices: Integers,
    runs: Integers,
    sizes: Integers,
    start: float,
    thresholds: NDArray[np.float64],
    uniforms: NDArray[np.float64],
    counts: NDArray[np.float64],
) -> NDArray[np.bool_]:
    """Tells in which envs an action is random."""
    random = np.zeros(len(choices), np.bool_)
    for env in range(len(choices)):
        for branch in range(len(sizes)):
            run, draws = runs[env, branch], uniforms[env, branch]
            if run[1] == 0 and draws[0] < start:
                counts[0], counts[1] = _FADE * counts[0] + 1, _FADE * counts[1]
                run[0], run[1] = int(draws[1] * sizes[branch]), 1
                while run[1] <= len(thresholds) and thresholds[run[1] - 1] <= draws[2]:
                    run[1] += 1
            if run[1] > 0:
                choices[env, branch] = run[0]
                run[1] -= 1
                counts[1] += 1
                random[env] = True
    return random
