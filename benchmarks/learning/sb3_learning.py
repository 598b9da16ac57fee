"""Stable-Baselines3's DQN with its own buffer and with ours, on ten seeds.

    python -m benchmarks.learning.sb3_learning [--jobs 2] [--fresh] [--tasks Needles]

The two differ only in the buffer and its callback, which keep their defaults.
"""

import functools
from typing import Any

import numpy as np
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.shared import harness
from benchmarks.shared.known_tasks import Distractor, Haystack, Needles, Single
from fox_agent.evaluation import formatting
from fox_agent.evaluation.aggregates import compare_pairs, iqm, iqm_interval
from fox_agent.experiment import Task
from fox_agent.sb3 import PrioritizedReplayBuffer

BUFFERS = {"stock": None, "prioritized": PrioritizedReplayBuffer}
# Each task, how many envs step at once, and DQN's keywords. CartPole's and Acrobot's follow RL
# Zoo's, which are tuned for the stock buffer, with narrower networks and fewer updates.
# fmt: off
TASKS: dict[str, tuple[Task, int, dict[str, Any]]] = {
    "Haystack": (Task(Single, {"kind": Haystack}, 30_000, score=Haystack.score), 4, {
        "learning_rate": 1e-3, "learning_starts": 10_000, "train_freq": 1,
    }),
    "Needles": (Task(Single, {"kind": Needles}, 50_000, score=Needles.score), 16, {
        "learning_rate": 1e-3, "batch_size": 128, "learning_starts": 30_000, "train_freq": 4,
        "exploration_fraction": 1.0,
    }),
    "CartPole-v1": (Task("CartPole-v1", steps=50_000), 4, {
        "learning_rate": 2.3e-3, "batch_size": 64, "buffer_size": 100_000, "learning_starts": 1_000,
        "target_update_interval": 10, "train_freq": 64, "gradient_steps": 64,
        "exploration_fraction": 0.16, "exploration_final_eps": 0.04,
    }),
    "Acrobot-v1": (Task("Acrobot-v1", steps=50_000), 4, {
        "learning_rate": 6.3e-4, "batch_size": 128, "buffer_size": 50_000, "learning_starts": 0,
        "target_update_interval": 250, "train_freq": 1,
        "exploration_fraction": 0.12, "exploration_final_eps": 0.1,
    }),
    "Distractor": (Task(Single, {"kind": Distractor}, 20_000, score=Distractor.score), 4, {
        "learning_rate": 1e-3, "batch_size": 128, "learning_starts": 1_000, "train_freq": 1,
    }),
}
# fmt: on


def dqn(name: str, buffer: Any, env: Any, seed: int) -> DQN:
    task, count, keywords = TASKS[name]
    return DQN(
        "MlpPolicy",
        make_vec_env(task.make, count),
        replay_buffer_class=buffer,
        policy_kwargs={"net_arch": [128, 128], "optimizer_kwargs": {"fused": True}},
        seed=seed,
        device="cpu",
        **keywords,
    )


def row(name: str) -> list[str]:
    task, results = TASKS[name][0], harness.stored("sb3_learning")
    scores = {each: np.array([harness.scores(results, env=name, agent=each)]) for each in BUFFERS}
    form = "{:.0%}".format if task.score else "{:.0f}".format
    cells = [
        f"{form(iqm(own))} ({formatting.span(*iqm_interval(own, 0.95), form)})"
        for own in scores.values()
    ]
    (pair,) = compare_pairs(scores, 0.95)
    verdict = f"{pair['verdict']} (p = {pair['p_value']:.1g})"
    return [name, f"{task.steps:,}", *cells, f"{pair['probability']:.0%}", verdict]


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--tasks", nargs="*", choices=TASKS, default=TASKS, help="those to run")
    arguments = parser.parse_args()
    for name in arguments.tasks:
        agents = {label: functools.partial(dqn, name, buffer) for label, buffer in BUFFERS.items()}
        tasks = {name: TASKS[name][0]}
        harness.compared("sb3_learning", agents, tasks, 10, arguments, evaluations=5)
    header = ["Task", "Steps", "Stock", "Prioritized", "P(improvement)", "Prioritized is"]
    harness.publish("sb3-learning", header, [*map(row, TASKS)], "sb3.md")


if __name__ == "__main__":
    main()
