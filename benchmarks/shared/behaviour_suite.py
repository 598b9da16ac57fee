"""Runs bsuite's experiments (Osband and others 2020), and scores them by its own formulas."""

import dataclasses
import importlib
import inspect
from collections import Counter
from typing import Any

import gymnasium as gym
import numpy as np
import pandas as pd
from pytorch_lightning import Callback, Trainer

from benchmarks.shared import harness
from fox_agent import C51

# The schedules span this many steps of each episode, where episodes can be longer.
PLANNED_LENGTH = 200


class Tally:
    """The totals that bsuite logs, over the episodes of all envs in the order that they end."""

    def __init__(self, episodes: int) -> None:
        self.episodes, self.totals, self.rows = episodes, Counter[str](), []

    def add(self, changes: dict[str, float], best: float) -> None:
        if len(self.rows) < self.episodes:
            self.totals.update(changes | {"episode": 1})
            self.totals["best_episode"] = max(self.totals["best_episode"], best)
            self.rows.append(dict(self.totals))


class Adapter(gym.Env):
    def __init__(self, experiment: str, setting: dict[str, Any], tally: Tally | None) -> None:
        from bsuite.bsuite import EXPERIMENT_NAME_TO_ENVIRONMENT

        self._load, self._setting = EXPERIMENT_NAME_TO_ENVIRONMENT[experiment], setting
        self._tally, self._env = tally, self._load(**setting)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self._env.observation_spec().shape)
        self.action_space = gym.spaces.Discrete(self._env.action_spec().num_values)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None and "seed" in inspect.signature(self._load).parameters:
            self._env = self._load(**self._setting | {"seed": seed})
        self._before, self._return = self._env.bsuite_info(), 0.0
        return self._env.reset().observation, {}

    def step(self, action: Any) -> Any:
        result = self._env.step(int(action))
        self._return += result.reward
        if result.last() and self._tally is not None:
            now = self._env.bsuite_info()
            changes = {
                name: now[name] - self._before[name] for name in now.keys() - {"best_episode"}
            }
            self._tally.add(changes | {"total_return": self._return}, now.get("best_episode", 0))
        return result.observation, result.reward, result.last(), False, {}


def analysis(experiment: str) -> Any:
    return importlib.import_module(f"bsuite.experiments.{experiment}.analysis")


def solved_at(experiment: str, size: int, rows: list[dict[str, Any]]) -> int | None:
    """bsuite's rule for Deep Sea, whose own code needs an older pandas."""
    first, share = (100, 0.8) if "stochastic" in experiment else (1, 0.9)
    for row in rows[first - 1 : 2**size + 99]:
        if row["total_bad_episodes"] < share * row["episode"]:
            return int(row["episode"])
    return None


def run(experiment: str, setting: dict[str, Any], seed: int, **settings: Any) -> dict[str, Any]:
    """The last row of totals, and the greedy return of the final agent.

    It ends early where the score is settled: once a Deep Sea is solved and the greedy policy
    crosses it, or once a memory task has had all the successes that it needs.
    """
    harness.one_quiet_thread()
    tally, probe = Tally(analysis(experiment).NUM_EPISODES), Adapter(experiment, setting, None)
    probe.reset()
    length = next((n for n in range(1, PLANNED_LENGTH) if probe.step(0)[2]), PLANNED_LENGTH)
    length = PLANNED_LENGTH if "cartpole" in experiment else length
    agent = C51(
        lambda: Adapter(experiment, setting, tally),
        eval_env=lambda: Adapter(experiment, setting, None),
        total_steps=tally.episodes * length,
        seed=seed,
        **settings,
    )

    def crosses() -> bool:
        """Whether the greedy policy always moves right, with no wind."""
        return agent.evaluate(lambda: Adapter("deep_sea", setting, None), 1).item() > 0.9

    class Stop(Callback):
        def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
            trainer.should_stop = len(tally.rows) == tally.episodes

        def on_train_epoch_end(self, trainer: Any, _: Any) -> None:
            if experiment.startswith("deep_sea"):
                trainer.should_stop |= (
                    bool(solved_at(experiment, setting["size"], tally.rows)) and crosses()
                )
            elif experiment.startswith("memory"):
                trainer.should_stop |= tally.totals["total_perfect"] > 0.625 * tally.episodes
            if agent.env_steps >= agent.settings.total_steps:  # The learning rate has decayed.
                agent.settings = dataclasses.replace(agent.settings, updates_per_step=0.25)

    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    Trainer(max_epochs=-1, accelerator="cpu", callbacks=[Stop()], limit_val_batches=0, **quiet).fit(
        agent
    )
    found = {
        "totals": tally.rows[-1],
        "steps": agent.env_steps,
        "greedy": agent.evaluate(episodes=16).mean(),
    }
    if experiment.startswith("deep_sea"):
        found |= {
            "solved_at": solved_at(experiment, setting["size"], tally.rows),
            "crosses": crosses(),
        }
    return found


def score(experiment: str, runs: list[dict[str, Any]]) -> float:
    """Each run has its `setting`, and what `run` returned."""
    if experiment.startswith("deep_sea"):
        return float(np.mean([each["solved_at"] is not None for each in runs]))
    # A run that ended early counts every episode that it did not play as a failure.
    whole = {"episode": analysis(experiment).NUM_EPISODES}
    rows = [
        each["setting"] | each["totals"] | whole | {"bsuite_id": n} for n, each in enumerate(runs)
    ]
    return float(analysis(experiment).score(pd.DataFrame(rows)))
