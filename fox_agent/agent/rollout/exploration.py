"""Epsilon-greedy exploration whose random actions last a while (Dabney et al. 2021)."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fox_agent.agent.compiled import kernel

Integers = NDArray[np.int64]

# A random action lasts n steps with a chance proportional to n ** -_TAIL.
_TAIL = 1.5


class Explorer:
    """Replaces a share `epsilon` of each branch's choices with random ones.

    `runs` is (envs, branches, 2): the action that is being repeated, and for how many more steps.
    """

    def __init__(self, sizes: Sequence[int], longest: int) -> None:
        self._sizes = np.array(sizes, np.int64)
        lengths = np.arange(1, longest + 1)
        chances = lengths**-_TAIL / np.sum(lengths**-_TAIL)
        self._thresholds = chances.cumsum()[:-1]
        self._mean_length = float(chances @ lengths)
        self.reset(0)

    def reset(self, envs: int) -> None:
        self.runs = np.zeros((envs, len(self._sizes), 2), np.int64)

    def perturb(self, choices: Integers, epsilon: float, random: np.random.Generator) -> None:
        """Change (envs, branches) `choices` in place."""
        # Runs start just often enough to fill that share of all steps.
        start = epsilon / (epsilon + (1 - epsilon) * self._mean_length)
        uniforms = random.random((*choices.shape, 3))
        _perturb(choices, self.runs, self._sizes, start, self._thresholds, uniforms)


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
