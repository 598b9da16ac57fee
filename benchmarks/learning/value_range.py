"""Does the agent learn with no value range given, whatever the size of the rewards?

Trains the default agent with each env's rewards multiplied by 1e-6 and 1e6. The runs on unscaled
rewards are classic_control.py's. Beside them runs the usual C51: the same agent on the fixed atoms
[-50, 50] and raw rewards.

    python -m benchmarks.learning.value_range [--jobs 2] [--fresh]
"""

import functools
from typing import Any

import gymnasium as gym

from benchmarks.learning import classic_control
from benchmarks.shared import harness
from fox_agent.experiment import Task

TASKS = {name: classic_control.TASKS[name][:2] for name in ("CartPole", "FoxRegime")}
AGENTS: dict[str, dict[str, Any]] = {
    "default": {},
    "fixed range": {"atom_warm_start": False, "popart": False},
}
ROWS = [("default", 1e-6), ("default", 1.0), ("default", 1e6), ("fixed range", 1.0)]


def scaled(env_id: str, scale: float) -> Any:
    envs = gym.make_vec(env_id, 8)
    return gym.wrappers.vector.TransformReward(envs, lambda rewards: rewards * scale)


def main() -> None:
    arguments, rows = harness.parser(__doc__).parse_args(), []
    for agent, scale in ROWS:
        rows.append([agent, f"{scale:g}"])
        for name, (task, form) in TASKS.items():
            results = harness.stored("learning")
            if (agent, scale) != ("default", 1.0):
                make, name = functools.partial(scaled, task.env), f"{name}, times {scale:g}"
                task = Task(make, {"scale": scale}, task.steps, {"scale": 1.0}, task.score)
                agents, seeds = {agent: AGENTS[agent]}, len(harness.SEEDS)
                harness.compared(
                    "value_range", agents, {name: task}, seeds, arguments, evaluations=1
                )
                results = harness.stored("value_range")
            rows[-1].append(harness.spread(harness.scores(results, agent=agent, env=name), form))
    harness.publish("value_range", ["Agent", "Rewards times", *TASKS], rows)


if __name__ == "__main__":
    main()
