"""Does the agent learn with no value range given, whatever the size of the rewards?

Trains the default agent with each env's rewards multiplied by 1e-6 and 1e6. The runs on unscaled
rewards are learning.py's. Beside them runs the usual C51: the same agent on the fixed atoms
[-50, 50] and raw rewards.

    python benchmarks/value_range.py [--jobs 2] [--fresh]
"""

from typing import Any

import agent_runs as runs
import learning

TASKS = {"CartPole": ".0f", "FoxRegime": ".1%"}
AGENTS: dict[str, dict[str, Any]] = {
    "default": {},
    "fixed range": {"atom_warm_start": False, "popart": False},
}
ROWS = [("default", 1e-6), ("default", 1.0), ("default", 1e6), ("fixed range", 1.0)]


def run(job: runs.Run) -> runs.Run:
    result = runs.train(job["task"], job["seed"], job["scale"], **AGENTS[job["agent"]])
    return job | {"score": result["score"]}


def main() -> None:
    jobs = [
        {"task": task, "agent": agent, "scale": scale, "seed": seed}
        for agent, scale in ROWS
        if (agent, scale) != ("default", 1.0)
        for task in TASKS
        for seed in runs.SEEDS
    ]
    arguments = runs.parser(__doc__).parse_args()
    results = runs.complete("value_range", jobs, run, arguments)
    arguments.fresh = False
    jobs = [{"task": task, "seed": seed} for task in TASKS for seed in runs.SEEDS]
    for result in runs.complete("learning", jobs, learning.run, arguments):
        results.append(result | {"agent": "default", "scale": 1.0})
    rows = [
        [agent, f"{scale:g}"]
        + [
            runs.spread(runs.scores(results, task=task, agent=agent, scale=scale), form)
            for task, form in TASKS.items()
        ]
        for agent, scale in ROWS
    ]
    runs.publish("value_range", ["Agent", "Rewards times", *TASKS], rows)


if __name__ == "__main__":
    main()
