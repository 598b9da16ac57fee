"""Stock against prioritized replay in Stable-Baselines3, five seeds each.

    python -m benchmarks.learning.sb3_learning [--fresh]

It takes about 15 minutes on one core. Each finished run is saved, and a second call carries on
from there. The two arms differ only in the buffer and its callback, which keep their defaults.
"""

import argparse
import json
import statistics
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.shared.harness import cpu_name
from fox_agent.sb3 import PrioritizedReplayBuffer, PrioritizedReplayCallback

RESULTS = Path(__file__).parents[1] / "results" / "sb3_learning.json"
SEEDS, CHECKPOINTS, EPISODES = range(5), 10, 10
ARMS = ("stock", "prioritized")


class Chain(gym.Env[Any, Any]):
    """After the Blind Cliffwalk of Schaul et al. 2016: only ten right moves in a row pay.

    A wrong move ends the episode, so one random episode in 1,024 sees the reward.
    """

    RIGHT = (0, 1, 1, 0, 1, 0, 0, 0, 1, 1)
    observation_space = gym.spaces.Box(0, 1, (len(RIGHT),))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._at = 0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        right = bool(action == self.RIGHT[self._at])
        self._at += right
        won = self._at == len(self.RIGHT)
        return self._observe(), float(won), won or not right, False, {}

    def _observe(self) -> Any:
        return (np.arange(len(self.RIGHT)) == self._at).astype(np.float32)


class MountainCar(gym.Wrapper[Any, Any, Any, Any]):
    """Each action is held for ten steps, and observations are scaled to [-1, 1].

    A random policy then reaches the goal in 3% of episodes. Holding actions for one step or four,
    neither arm's greedy policy did within 120,000 steps, in trials on one seed.
    """

    def __init__(self) -> None:
        bound = np.ones(2, np.float32)
        super().__init__(gym.wrappers.RescaleObservation(gym.make("MountainCar-v0"), -bound, bound))

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        total = 0.0
        for _ in range(10):
            obs, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            if terminated or truncated:
                break
        return obs, total, terminated, truncated, info


class Task(NamedTuple):
    algorithm: Any
    env: Any
    envs: int
    steps: int
    width: int
    keywords: dict[str, Any]


# Sized to run in minutes, and tuned for neither arm.
# fmt: off
TASKS = {
    "DQN, sparse chain": Task(DQN, Chain, envs=4, steps=20_000, width=64, keywords={
        "learning_rate": 1e-3, "learning_starts": 10_000, "gamma": 0.9, "train_freq": 1,
        "target_update_interval": 250,
    }),
    "DQN, CartPole-v1": Task(DQN, "CartPole-v1", envs=4, steps=50_000, width=128, keywords={
        "learning_rate": 2.3e-3, "batch_size": 64, "buffer_size": 100_000, "learning_starts": 1_000,
        "target_update_interval": 10, "train_freq": 64, "gradient_steps": 64,
        "exploration_fraction": 0.16, "exploration_final_eps": 0.04,
    }),
    "DQN, MountainCar-v0": Task(DQN, MountainCar, envs=8, steps=20_000, width=64, keywords={
        "learning_rate": 4e-3, "batch_size": 128, "buffer_size": 20_000, "learning_starts": 4_000,
        "gamma": 0.98, "target_update_interval": 200, "train_freq": 1, "gradient_steps": 2,
        "exploration_fraction": 0.2, "exploration_final_eps": 0.07,
    }),
    "SAC, Pendulum-v1": Task(SAC, "Pendulum-v1", envs=1, steps=6_000, width=64, keywords={
        "learning_rate": 2e-3, "batch_size": 128,
    }),
}
# fmt: on


class Curve(BaseCallback):
    """The greedy policy's mean return at even intervals, always from the same starts."""

    def __init__(self, env: Any, interval: int) -> None:
        super().__init__()
        self._envs, self._interval = make_vec_env(env, EPISODES), interval
        self.returns: list[float] = []

    def _on_step(self) -> bool:
        if self.n_calls % self._interval == 0:
            self._envs.seed(10_000)
            self.returns.append(float(evaluate_policy(self.model, self._envs, EPISODES)[0]))
        return True


def run(task: str, arm: str, seed: int) -> dict[str, Any]:
    algorithm, env, envs, steps, width, keywords = TASKS[task]
    prioritized, start = arm == "prioritized", time.process_time()
    model = algorithm(
        "MlpPolicy",
        make_vec_env(env, envs),
        replay_buffer_class=PrioritizedReplayBuffer if prioritized else None,
        policy_kwargs={"net_arch": [width, width], "optimizer_kwargs": {"fused": True}},
        seed=seed,
        device="cpu",
        **keywords,
    )
    curve = Curve(env, steps // envs // CHECKPOINTS)
    model.learn(steps, callback=[curve, PrioritizedReplayCallback()] if prioritized else curve)
    seconds = round(time.process_time() - start, 1)
    return {"task": task, "arm": arm, "seed": seed, "returns": curve.returns, "cpu_s": seconds}


def table(runs: list[dict[str, Any]]) -> str:
    def cell(values: list[float]) -> str:
        digits = 2 if max(map(abs, values)) <= 1 else 0
        error = statistics.stdev(values) / len(values) ** 0.5
        return f"{statistics.mean(values):.{digits}f} ± {error:.{digits}f}"

    lines = [
        "| Task | Steps | Final, stock | Final, prioritized | Curve, stock | Curve, prioritized |",
        "|---|---|---|---|---|---|",
    ]
    for task in TASKS:
        arms = [[r["returns"] for r in runs if (r["task"], r["arm"]) == (task, a)] for a in ARMS]
        cells = [cell([curve[-1] for curve in curves]) for curves in arms]
        cells += [cell([statistics.mean(curve) for curve in curves]) for curves in arms]
        lines.append(f"| {task} | {TASKS[task].steps:,} | {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fresh", action="store_true", help="ignore the saved runs")
    resume = not parser.parse_args().fresh and RESULTS.exists()
    torch.set_num_threads(1)
    settings = {
        name: {"envs": task.envs, "steps": task.steps, "width": task.width, **task.keywords}
        for name, task in TASKS.items()
    }
    saved = json.loads(RESULTS.read_text()) if resume else {"runs": []}
    runs = [r for r in saved["runs"] if saved["settings"][r["task"]] == settings.get(r["task"])]
    versions = {name: version(name) for name in ("stable-baselines3", "torch", "gymnasium")}
    RESULTS.parent.mkdir(exist_ok=True)
    for key in [(task, arm, seed) for seed in SEEDS for task in TASKS for arm in ARMS]:
        if key not in {(r["task"], r["arm"], r["seed"]) for r in runs}:
            runs.append(run(*key))
            print(runs[-1], flush=True)
            partial = RESULTS.with_suffix(".partial")
            result = {"versions": versions, "cpu": cpu_name(), "settings": settings, "runs": runs}
            partial.write_text(json.dumps(result, indent=1) + "\n")
            partial.replace(RESULTS)
    print(table(runs))


if __name__ == "__main__":
    main()
