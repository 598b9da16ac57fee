"""Does the agent learn with no value range given, whatever the size of the rewards?

Trains the default agent with each env's rewards multiplied by 1e-6 and 1e6. The runs on unscaled
rewards are classic_control.py's. Beside them runs the usual C51: the same agent on the fixed atoms
[-50, 50] and raw rewards.

    python -m benchmarks.learning.value_range [--jobs 2] [--fresh]
"""

from typing import Any

from benchmarks.learning import classic_control
from benchmarks.shared import harness

TASKS = {"CartPole": ".0f", "FoxRegime": ".1%"}
AGENTS: dict[str, dict[str, Any]] = {
    "default": {},
    "fixed range": {"atom_warm_start": False, "popart": False},
}
ROWS = [("default", 1e-6), ("default", 1.0), ("default", 1e6), ("fixed range", 1.0)]


def run(job: harness.Run) -> harness.Run:
    result = harness.train(job["task"], job["seed"], job["scale"], **AGENTS[job["agent"]])
    return job | {"score": result["score"]}


def main() -> None:
    jobs = [
        {"task": task, "agent": agent, "scale": scale, "seed": seed}
        for agent, scale in ROWS
        if (agent, scale) != ("default", 1.0)
        for task in TASKS
        for seed in harness.SEEDS
    ]
    arguments = harness.parser(__doc__).parse_args()
    results = harness.complete("value_range", jobs, run, arguments)
    arguments.fresh = False
    jobs = [{"task": task, "seed": seed} for task in TASKS for seed in harness.SEEDS]
    for result in harness.complete("learning", jobs, classic_control.run, arguments):
        results.append(result | {"agent": "default", "scale": 1.0})
    rows = [
        [agent, f"{scale:g}"]
        + [
            harness.spread(harness.scores(results, task=task, agent=agent, scale=scale), form)
            for task, form in TASKS.items()
        ]
        for agent, scale in ROWS
    ]
    harness.publish("value_range", ["Agent", "Rewards times", *TASKS], rows)


if __name__ == "__main__":
    main()
