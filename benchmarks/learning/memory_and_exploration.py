"""`memory=True` and `exploration="deep"` on bsuite, POPGym and MiniGrid.

    python -m benchmarks.learning.memory_and_exploration [--jobs 2] [--fresh] [--tables deep-sea]

Each keyword has one configuration, which was tuned on seeds from 100 up.
"""

import functools
import time
from collections import defaultdict
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks.shared import behaviour_suite, harness
from benchmarks.shared.harness import Run, matching, spread

SEEDS = range(3)
# With 32 envs a run makes a quarter of the default's updates for each env step, and is cheaper.
MEMORY = {"memory": True, "num_envs": 32}
DEEP = {"exploration": "deep"}
BOTH = {"memory": True, "exploration": "deep"}
POPGYM = {
    f"{task}{level}": 200_000
    for task in ("RepeatFirst", "RepeatPrevious", "PositionOnlyCartPole")
    for level in ("Easy", "Medium")
} | {"CountRecallEasy": 1_000_000}
MINIGRID = {"DoorKey-5x5": 100_000, "LavaGapS5": 100_000, "KeyCorridorS3R1": 300_000}
SEAS = {"deep_sea": (10, 20, 30), "deep_sea_stochastic": (10, 20)}
# The numbers of the settings that are run, in each experiment's sweep of about twenty.
SAMPLE = {
    **dict.fromkeys(["bandit", "catch", "cartpole", "mountain_car"], (0,)),
    **dict.fromkeys(["bandit_noise", "bandit_scale"], (0, 4, 8, 12, 16)),
    **dict.fromkeys(["catch_noise", "cartpole_noise", "mountain_car_noise"], (8,)),
    **dict.fromkeys(["catch_scale", "cartpole_scale", "mountain_car_scale"], (16,)),
    **dict.fromkeys(["deep_sea", "deep_sea_stochastic", "memory_size"], (3, 10)),
    **dict.fromkeys(["cartpole_swingup", "umbrella_distract"], (10,)),
    **dict.fromkeys(["memory_len", "umbrella_length"], (5, 13)),
    "discounting_chain": (3,),
}


def jobs_of(table: str) -> list[Run]:
    cases: list[Run] = []
    if table == "memory":
        cases = [{"task": "memory_len", "setting": {"memory_length": n}} for n in (10, 30, 100)]
        cases += [{"task": f"popgym-{name}-v0", "steps": steps} for name, steps in POPGYM.items()]
    elif table == "deep-sea":
        cases = [
            {"task": task, "setting": {"size": size, "mapping_seed": 42}}
            for task, sizes in SEAS.items()
            for size in sizes
        ]
    elif table == "minigrid":
        cases = [
            {"task": f"MiniGrid-{name}-v0", "steps": steps} for name, steps in MINIGRID.items()
        ]
    jobs = [case | {"seed": seed} for case in cases for seed in SEEDS]
    if table == "minigrid":
        jobs.append({"task": "MiniGrid-MultiRoom-N4-S5-v0", "steps": 100_000, "seed": 0})
    elif table == "bsuite":
        from bsuite import sweep

        jobs = [
            {"task": task, "setting": dict(sweep.SETTINGS[f"{task}/{number}"]), "seed": 0}
            for task, numbers in SAMPLE.items()
            for number in numbers
        ]
    elif table == "cost":
        jobs = [{"task": "CartPole-v1", "steps": 20_000, "seed": seed} for seed in SEEDS]
    return [{"table": table} | job for job in jobs]


def measure(job: Run) -> Run:
    table, task, seed = job["table"], job["task"], job["seed"]
    if table == "cost":
        return job | {"seconds": cost(task, seed, job["steps"])}
    settings = {"memory": MEMORY, "deep-sea": DEEP, "bsuite": BOTH | {"num_envs": 16}}.get(
        table, BOTH
    )
    if "setting" in job:
        return job | behaviour_suite.run(task, job["setting"], seed, **settings)
    make = functools.partial(
        gym.make, f"{task.partition('-')[0].lower()}:{task}", disable_env_checker=True
    )
    agent = harness.trained(make, seed, job["steps"], **settings)
    return job | {"score": agent.evaluate(episodes=100, seed=10_000).mean()}


def cost(task: str, seed: int, steps: int) -> dict[str, float]:
    harness.trained(task, seed, 2_000, **BOTH)  # loads the kernels
    seconds = {}
    for name, settings in {
        "neither": {},
        "memory": {"memory": True},
        "deep": DEEP,
        "both": BOTH,
    }.items():
        started = time.process_time()
        harness.trained(task, seed, steps, **settings)
        seconds[name] = time.process_time() - started
    return seconds


def grouped(runs: list[Run]) -> dict[tuple[str, Any], list[Run]]:
    """The runs by task, and by its first setting or its steps."""
    groups = defaultdict(list)
    for run in sorted(runs, key=lambda run: run["seed"]):
        size = next(iter(run["setting"].values())) if "setting" in run else run["steps"]
        groups[run["task"].removesuffix("-v0").split("-", 1)[-1], size].append(run)
    return dict(sorted(groups.items()))


def publish(results: list[Run]) -> None:
    def table(name: str, header: list[str], rows: list[list[str]]) -> None:
        harness.publish(name, header, rows, "memory-and-exploration.md")

    def each(runs: list[Run], form: Any) -> str:
        return ", ".join(map(form, runs))

    for name in ("memory", "minigrid"):
        rows = []
        for (task, size), runs in grouped(matching(results, table=name)).items():
            if task == "memory_len":
                solved = sum(behaviour_suite.score(task, [run]) for run in runs)
                verdict = f"solved on {solved:.0f} of {len(runs)}"
                rows.append([f"`{task}` {size}", verdict, each(runs, "{0[greedy]:.2f}".format)])
            else:
                rows.append([task, f"{size:,} steps", each(runs, "{0[score]:.2f}".format)])
        table(f"{name}-results", ["Task", "Budget", "Greedy return of each seed"], rows)

    rows = [
        [
            f"`{task}` {size}",
            each(runs, lambda run: f"{run['solved_at']:,}" if run["solved_at"] else "never"),
            each(runs, lambda run: f"{run['totals']['episode']:,}" if run["crosses"] else "never"),
        ]
        for (task, size), runs in grouped(matching(results, table="deep-sea")).items()
    ]
    table("deep-sea", ["Task", "Solved at episode", "The greedy policy crosses by episode"], rows)

    scores = {
        task: behaviour_suite.score(task, runs)
        for task in SAMPLE
        if (runs := matching(results, table="bsuite", task=task))
    }
    tags = defaultdict(list)
    for task in scores:
        for tag in behaviour_suite.analysis(task).TAGS:
            tags[tag].append(task)
    rows = [
        [
            tag,
            f"{np.mean([scores[task] for task in tasks]):.0%}",
            each(tasks, lambda t: f"{t} {scores[t]:.2f}"),
        ]
        for tag, tasks in sorted(tags.items())
    ]
    rows.append(
        [f"Mean of {len(scores)} experiments", f"{np.mean([*scores.values()] or 0):.0%}", ""]
    )
    table("bsuite", ["Category", "Score", "Experiments"], rows)

    if runs := matching(results, table="cost"):
        ratios = (
            [r["seconds"][n] / r["seconds"]["neither"] for r in runs]
            for n in ("memory", "deep", "both")
        )
        table(
            "cost",
            ["`memory=True`", '`exploration="deep"`', "Both"],
            [[spread(x, ".2f") for x in ratios]],
        )


def main() -> None:
    tables = ("cost", "deep-sea", "memory", "minigrid", "bsuite")
    parser = harness.parser(__doc__)
    parser.add_argument("--tables", nargs="*", choices=tables, default=tables, help="those to run")
    arguments = parser.parse_args()
    jobs = [job for table in arguments.tables for job in jobs_of(table)]
    publish(harness.complete("memory_and_exploration", jobs, measure, arguments))


if __name__ == "__main__":
    main()
