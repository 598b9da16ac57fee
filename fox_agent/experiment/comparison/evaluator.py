"""The one evaluator that scores every agent of a comparison."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from fox_agent.agent.rollout.training_options import without_training_options
from fox_agent.agent.rollout.wrappers import set_shaping_gamma
from fox_agent.agent.seeding import derived_seed
from fox_agent.errors import InvalidInputError
from fox_agent.experiment.comparison.tasks import Task

# From a batch of observations, the last rewards (None at the start) and the envs' info, to actions.
Act = Callable[[Any, np.ndarray | None, dict[str, Any]], Any]

MAX_STEPS = 10_000
_MAX_ENVS = 32


class Evaluator:
    """Plays the episodes of one seed. They are the same for every agent, and at every call.

    Each seed has its own, so that the spread over seeds includes the luck of the episodes.
    """

    def __init__(self, task: Task, episodes: int, seed: int) -> None:
        self._task, self._episodes, self._seed = task, episodes, derived_seed(seed, "comparison")

        def make() -> Any:
            return without_training_options(task.make(**task.eval_env_kwargs))

        self.envs = first = make()
        if not isinstance(first, VectorEnv):
            count = 1 if task.score else math.ceil(episodes / math.ceil(episodes / _MAX_ENVS))
            makers = [lambda: first, *[make] * (count - 1)]
            self.envs = SyncVectorEnv(makers, autoreset_mode=AutoresetMode.SAME_STEP)
        set_shaping_gamma(self.envs, 1.0)

    def __call__(self, act: Act) -> float:
        if self._task.score is not None:
            score = float(self._task.score(lambda obs: act(obs, None, {})))
        else:
            firsts = range(0, self._episodes, self.envs.num_envs)
            returns = np.concatenate([self._returns(act, self._seed + first) for first in firsts])
            score = float(returns[: self._episodes].mean())
        if not math.isfinite(score):
            raise InvalidInputError(f"the score is {score}: rewards and scores must be finite")
        return score

    def close(self) -> None:
        self.envs.close()

    def _returns(self, act: Act, seed: int) -> np.ndarray:
        """Each env's first episode. Taking the first to finish would favour short ones."""
        envs, rewards = self.envs, None
        obs, info = envs.reset(seed=seed)
        totals, running = np.zeros(envs.num_envs), np.ones(envs.num_envs, bool)
        for _ in range(MAX_STEPS):
            obs, rewards, terminated, truncated, info = envs.step(act(obs, rewards, info))
            totals += np.where(running, rewards, 0.0)
            running &= ~(ended := terminated | truncated)
            if not running.any():
                break
            if ended.any() and envs.metadata.get("autoreset_mode") is AutoresetMode.DISABLED:
                obs, info = envs.reset(options={"reset_mask": ended})
        return totals
