"""Greedy episodes, for validation and evaluation."""

import warnings

import numpy as np
from numpy.typing import NDArray

from fox_agent.agent.model.policy import Policy
from fox_agent.agent.rollout.exploration import Decision, EpsilonGreedy
from fox_agent.agent.rollout.runner import EnvRunner


def greedy_returns(
    policy: Policy,
    runner: EnvRunner,
    episodes: int,
    seed: int,
    max_steps: int,
    epsilon: float = 0.0,
    *,
    warn: bool = True,
) -> NDArray[np.float64]:
    """The returns of `episodes` greedy episodes, each cut at `max_steps`.

    A share `epsilon` of the actions are random, which gets a deterministic game out of a loop.
    Each env plays one episode after each reset. Taking the first to finish would favour short ones.
    """
    returns: list[float] = []
    exploration, random = EpsilonGreedy(), np.random.default_rng(seed)
    exploration.reset(runner.count, policy.layout.actions.sizes)
    while len(returns) < episodes:
        count = min(runner.count, episodes - len(returns))
        runner.reset(seed + len(returns), count)
        totals, running = np.zeros(runner.count), np.arange(runner.count) < count
        for _ in range(max_steps):
            decision = Decision(policy, policy.only_tried(runner.obs), epsilon, random)
            step = runner.step(exploration.act(decision) if epsilon else decision.greedy)
            totals += np.where(running, step.reward, 0.0)
            running &= ~(step.terminated | step.truncated)
            if not running.any():
                break
        if warn and running.any():
            warnings.warn(
                f"An evaluation episode had not ended after {max_steps} steps, and was cut there. "
                "Set eval_max_steps to change this limit.",
                stacklevel=2,
            )
        returns += totals[:count].tolist()
    return np.array(returns)
