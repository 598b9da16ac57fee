"""How actions are chosen in training. Any `Exploration` can replace the default."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fox_agent.agent.compiled import kernel
from fox_agent.agent.model.policy import Policy
from fox_agent.agent.spaces.layout import Fields

Integers = NDArray[np.int64]

# A random action lasts n steps with a chance proportional to n ** -_TAIL.
_TAIL = 1.5


class Decision:
    """One choice of actions for all the training envs. The network runs only if it is asked.

    Attributes:
        epsilon: The share of random actions that the agent's schedule asks for. 1 in the warm-up.
        random: A generator that is seeded, and saved in checkpoints.
    """

    def __init__(
        self, policy: Policy, obs: Fields, epsilon: float, random: np.random.Generator
    ) -> None:
        self.epsilon, self.random = epsilon, random
        self._policy, self._obs = policy, obs

    @property
    def obs(self) -> Any:
        """The batch of observations, in the structure of their space."""
        return self._policy.layout.observations.nest(self._obs)

    @functools.cached_property
    def greedy(self) -> Integers:
        """(envs, branches) best actions, counted from 0."""
        return self._policy.act(self._obs)

    @functools.cached_property
    def q_values(self) -> NDArray[np.float64]:
        """(envs, branches, actions) in reward units, with -inf for actions that a branch lacks."""
        policy = self._policy
        return policy.to_raw(policy.without_padding(policy.head.values(policy.outputs(self._obs))))


class Exploration:
    """Chooses the actions of training. A subclass defines `act`, and the rest if it has state."""

    def reset(self, envs: int, sizes: tuple[int, ...]) -> None:
        """All `envs` begin new episodes. `sizes` has the number of actions in each branch."""

    def act(self, decision: Decision) -> Integers:
        """(envs, branches) actions, counted from 0."""
        raise NotImplementedError(f"{type(self).__name__} must define act.")

    def observe(self, rewards: NDArray[np.float64], ended: NDArray[np.bool_]) -> None:
        """What each env paid for those actions, and whether its episode ended."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps: numbers, text, arrays, tensors, lists, tuples and dicts."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a `state_dict`. It is called after `reset`."""


class EpsilonGreedy(Exploration):
    """A share epsilon of each branch's actions are random, and last a while (Dabney et al. 2021).

    Args:
        longest: Most steps for which one random action is held.
    """

    def __init__(self, longest: int = 1) -> None:
        lengths = np.arange(1, longest + 1)
        chances = lengths**-_TAIL / np.sum(lengths**-_TAIL)
        self._thresholds = chances.cumsum()[:-1]
        self._mean_length = float(chances @ lengths)
        self.reset(0, ())

    def reset(self, envs: int, sizes: tuple[int, ...]) -> None:
        self._sizes = np.array(sizes, np.int64)
        # For each env and branch: the action that is being repeated, and for how many more steps.
        self._runs = np.zeros((envs, len(sizes), 2), np.int64)

    def act(self, decision: Decision) -> Integers:
        epsilon = decision.epsilon
        choices = decision.greedy.copy() if epsilon < 1 else np.zeros_like(self._runs[..., 0])
        # Runs start just often enough to fill that share of all steps.
        start = epsilon / (epsilon + (1 - epsilon) * self._mean_length)
        uniforms = decision.random.random((*choices.shape, 3))
        _perturb(choices, self._runs, self._sizes, start, self._thresholds, uniforms)
        return choices

    def observe(self, rewards: NDArray[np.float64], ended: NDArray[np.bool_]) -> None:
        self._runs[ended] = 0

    def state_dict(self) -> dict[str, Any]:
        return {"runs": self._runs.tolist()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._runs = np.array(state["runs"], np.int64)


@kernel
def _perturb(
    choices: Integers,
    runs: Integers,
    sizes: Integers,
    start: float,
    thresholds: NDArray[np.float64],
    uniforms: NDArray[np.float64],
) -> None:
    for env in range(len(choices)):
        for branch in range(len(sizes)):
            run, draws = runs[env, branch], uniforms[env, branch]
            if run[1] == 0 and draws[0] < start:
                run[0], run[1] = int(draws[1] * sizes[branch]), 1
                while run[1] <= len(thresholds) and thresholds[run[1] - 1] <= draws[2]:
                    run[1] += 1
            if run[1] > 0:
                choices[env, branch] = run[0]
                run[1] -= 1
