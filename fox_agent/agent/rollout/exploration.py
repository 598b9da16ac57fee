"""Action selection in training. Any `Exploration` can replace the default, `EpsilonGreedy`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fox_agent.agent.model.policy import Policy, check_finite
from fox_agent.agent.rollout.runner import Step
from fox_agent.agent.spaces.layout import MEMORY, Fields
from fox_agent.agent.spaces.masks import MASK, are_legal
from fox_kernels.nn.jit import kernel

Integers = NDArray[np.int64]

# A random action is repeated n times, with probability proportional to n ** -_ZETA_EXPONENT.
_ZETA_EXPONENT = 1.5
_COUNT_DECAY = 0.998  # per run, of the moving counts that estimate the runs' mean length


class Decision:
    """The input of `Exploration.act`, for all training envs. The network runs only on demand.

    Attributes:
        epsilon: The scheduled fraction of random actions. It is 1 during the warm-up.
        random: A generator that is seeded, and saved in checkpoints.
        fields: The observations as the agent keeps them. Their names are not public.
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
        self._policy, self.fields, self._act = policy, obs, act

    @property
    def obs(self) -> Any:
        """The batch of observations, in the structure of their space."""
        return self._policy.layout.observations.nest(self.fields)

    @property
    def action_mask(self) -> NDArray[np.bool_] | None:
        """(envs, branches, actions) true where legal. None unless the agent has `action_mask`."""
        return self.fields.get(MASK)

    @functools.cached_property
    def greedy(self) -> Integers:
        """(envs, branches) best actions, counted from 0."""
        return self._policy.act(self.fields, self._act)

    @functools.cached_property
    def q_values(self) -> NDArray[np.float64]:
        """(envs, branches, actions) in reward units, with -inf for those that cannot be taken."""
        policy = self._policy
        values = policy.mask_branches(
            policy.head.values(policy.outputs(self.fields)), self.action_mask
        )
        return check_finite(policy.branches_to_raw(values))


class Outcome:
    """The result of one step in each training env.

    Attributes:
        rewards: (envs,).
        ended: (envs,) whether the episode terminated or was truncated.
        step: The step as the agent keeps it, which is not public.
    """

    def __init__(self, policy: Policy, step: Step) -> None:
        self.rewards, self.ended = step.reward, step.terminated | step.truncated
        self._policy, self.step = policy, step

    @property
    def next_obs(self) -> Any:
        """The next observations. At an episode's end, that is its final observation."""
        return self._policy.layout.observations.nest(self.step.next_obs)

    @property
    def unchanged(self) -> NDArray[np.bool_]:
        """(envs,) whether the step left the observation unchanged."""
        before, after, envs = self.step.obs, self.step.next_obs, len(self.rewards)
        same = [
            (before[name] == after[name]).reshape(envs, -1).all(1)
            for name in before
            if name != MEMORY
        ]
        return functools.reduce(np.logical_and, same)


class Exploration:
    """Chooses the actions in training. A subclass defines `act`, and the rest if it has state."""

    def reset(self, envs: int, sizes: tuple[int, ...]) -> None:
        """Called when all `envs` begin new episodes. `sizes` is each branch's number of actions."""

    def act(self, decision: Decision) -> Integers:
        """Return (envs, branches) actions, counted from 0."""
        raise NotImplementedError(f"{type(self).__name__} must define act.")

    def explored(self, decision: Decision, actions: Integers) -> NDArray[np.bool_]:
        """Return (envs,) which `actions` are exploratory. n-step returns are cut before them."""
        return (actions != decision.greedy).any(1)

    def observe(self, outcome: Outcome) -> None:
        """Called with the result of the actions."""

    def state_dict(self) -> dict[str, Any]:
        """Return the state to checkpoint: numbers, text, arrays, tensors, lists, tuples, dicts."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a `state_dict`. It is called after `reset`."""


class EpsilonGreedy(Exploration):
    """Temporally extended epsilon-greedy (Dabney et al. 2021), in each action branch.

    A random action is repeated for a run of steps, whose length is heavy-tailed. Runs start often
    enough that a fraction epsilon of all steps is random.

    Args:
        longest: Most steps in a run. 1 is plain epsilon-greedy.
        adaptive: End a run once a step leaves the observation unchanged, or its reward falls.
    """

    def __init__(self, longest: int = 1, adaptive: bool = False) -> None:
        lengths = np.arange(1, longest + 1)
        probs = lengths**-_ZETA_EXPONENT / np.sum(lengths**-_ZETA_EXPONENT)
        self.length_cdf = probs.cumsum()[:-1]
        self._mean_length = float(probs @ lengths)
        self.adaptive = adaptive
        self.reset(0, ())

    def reset(self, envs: int, sizes: tuple[int, ...]) -> None:
        self._sizes = np.array(sizes, np.int64)
        # For each env and branch: the action that is being repeated, and for how many more steps.
        self._runs = np.zeros((envs, len(sizes), 2), np.int64)
        self._last_rewards = np.full(envs, -np.inf)  # -inf unless a run continues into this step
        # Decaying counts of the runs and of their steps.
        self._counts = np.array([1.0, self._mean_length])

    def act(self, decision: Decision) -> Integers:
        return self.dithered(decision, decision.epsilon)

    def dithered(self, decision: Decision, epsilon: float) -> Integers:
        """`act`, with `epsilon` in place of the schedule's."""
        choices = decision.greedy.copy() if epsilon < 1 else np.zeros_like(self._runs[..., 0])
        start = self.start_probability(epsilon)
        uniforms = decision.random.random((*choices.shape, 3))
        self._is_random = _perturb(
            choices, self._runs, self._sizes, start, self.length_cdf, uniforms, self._counts
        )
        if (mask := decision.action_mask) is not None:
            # Resample an illegal action uniformly among the legal ones.
            illegal = ~are_legal(mask, choices)
            draws = decision.random.random(mask.shape) + mask
            choices[illegal], self._runs[illegal] = draws.argmax(-1)[illegal], 0
        return choices

    def explored(self, decision: Decision, actions: Integers) -> NDArray[np.bool_]:
        """Mark every random action, even one that equals the greedy one, which may soon change."""
        return self._is_random

    def observe(self, outcome: Outcome) -> None:
        should_stop = outcome.ended
        if self.adaptive and (held := self._runs[..., 1].any(1)).any():
            should_stop = should_stop | outcome.unchanged | (outcome.rewards < self._last_rewards)
            self._last_rewards = np.where(held & ~should_stop, outcome.rewards, -np.inf)
        else:
            self._last_rewards.fill(-np.inf)
        self._runs[should_stop] = 0

    def state_dict(self) -> dict[str, Any]:
        return {"runs": self._runs, "paid": self._last_rewards, "counts": self._counts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._runs = np.array(state["runs"], np.int64)
        self._last_rewards = state.get("paid", self._last_rewards)
        self._counts = state.get("counts", self._counts)

    def start_probability(self, epsilon: float) -> float:
        """Return the probability of starting a run that makes `epsilon` of all steps random."""
        length = self._counts[1] / self._counts[0] if self.adaptive else self._mean_length
        return float(epsilon / (epsilon + (1 - epsilon) * length))

    def count_runs(self, runs: int, steps: int) -> None:
        """Update the counts as `_perturb` would, if `steps` were spread evenly over `runs`."""
        decay = _COUNT_DECAY**runs
        kept = (1 - decay) / (runs * (1 - _COUNT_DECAY)) if runs else 1.0
        self._counts = decay * self._counts + kept * np.array([runs, steps])


@kernel
def _perturb(
    choices: Integers,
    runs: Integers,
    sizes: Integers,
    start: float,
    length_cdf: NDArray[np.float64],
    uniforms: NDArray[np.float64],
    counts: NDArray[np.float64],
) -> NDArray[np.bool_]:
    """Start and continue runs, overwriting `choices`. Return which envs act at random."""
    random = np.zeros(len(choices), np.bool_)
    for env in range(len(choices)):
        for branch in range(len(sizes)):
            run, draws = runs[env, branch], uniforms[env, branch]
            if run[1] == 0 and draws[0] < start:
                counts[0], counts[1] = _COUNT_DECAY * counts[0] + 1, _COUNT_DECAY * counts[1]
                run[0], run[1] = int(draws[1] * sizes[branch]), 1
                while run[1] <= len(length_cdf) and length_cdf[run[1] - 1] <= draws[2]:
                    run[1] += 1
            if run[1] > 0:
                choices[env, branch] = run[0]
                run[1] -= 1
                counts[1] += 1
                random[env] = True
    return random
