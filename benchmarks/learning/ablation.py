"""What is each technique worth? The default agent, less one technique at a time.

Runs get fewer steps than in learning.py, so that slower learning shows in the final score.

    python -m benchmarks.learning.ablation [--jobs 2] [--fresh] [--tasks Needles] [--rows "all on"]
"""

from typing import Any

import numpy as np
from scipy import stats

from benchmarks.shared import harness
from benchmarks.shared.known_tasks import Distractor, Needles

TASKS = {"Acrobot": ".0f", "MountainCar": ".0f", "FoxRegime": ".1%", "FoxRegime, shaped": ".1%"}
TASKS |= {"Needles": ".0%", "Distractor": ".0%"}
STEPS = dict.fromkeys(TASKS, 30_000) | {
    "MountainCar": 60_000,
    "Needles": 50_000,
    "Distractor": 10_000,
}
# Tasks that can tell one replay from another: the env, how many of it, and every row's settings.
# Needles fills a buffer of 30,000 first, and then gets about 1,200 updates.
KNOWN: dict[str, tuple[Any, int, dict[str, Any]]] = {
    "Needles": (
        Needles,
        64,
        {"learning_starts": 30_000, "updates_per_step": 4, "steps_per_epoch": 2_000},
    ),
    "Distractor": (Distractor, 8, {}),
}
ROWS: dict[str, dict[str, Any]] = {
    "all on": {},
    "uniform replay": {"use_per": False},
    "no priorities": {"per_alpha": 0},
    "priorities by td": {"per_signal": "td"},
    "no diversity": {"per_cooldown": 0},
    "no top-K": {"per_topk_fraction": 0},
    "no warm start": {"atom_warm_start": False},
    "no PopArt": {"popart": False},
    "with atom SGD": {"atom_learning_rate": 0.01},
    "no curriculum": {"curriculum": False},
    "Welford for median and IQR": {"callback": ("RobustPopArt", "welford")},
    "reward for return quantiles": {"callback": ("AtomWarmStart", "rewards")},
    "all off": dict.fromkeys(["use_per", "atom_warm_start", "popart", "curriculum"], False),
}


def seeds_of(task: str, row: str) -> range:
    """More for the main question, on the tasks that are cheap and can answer it."""
    return range(15) if task in KNOWN and row in ("all on", "uniform replay") else harness.SEEDS


def run(job: harness.Run) -> harness.Run:
    import fox_callbacks

    settings = dict(ROWS[job["row"]])
    if "callback" in settings:
        name, option = settings.pop("callback")
        settings["callbacks"] = [getattr(fox_callbacks, name)(option)]
    steps = STEPS[job["task"]]
    if job["task"] in KNOWN:
        kind, envs, shared = KNOWN[job["task"]]
        agent = harness.trained(kind(envs), job["seed"], steps, **shared, **settings)
        return job | {"score": kind.score(agent)}
    return job | {
        "score": harness.train(job["task"], job["seed"], steps=steps, **settings)["score"]
    }


def cell(scores: list[float], reference: list[float], form: str) -> str:
    """The mean and its 95% t interval. Bold if Welch's test at 5% tells it from the reference."""
    if len(scores) < len(harness.SEEDS):
        return "not run"
    reach = stats.t.ppf(0.975, len(scores) - 1) * stats.sem(scores)
    text = f"{np.mean(scores):{form}} ± {reach:{form}}"
    differs = stats.ttest_ind(scores, reference, equal_var=False).pvalue < 0.05
    return f"**{text}**" if differs else text


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS, help="those to run")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS, help="those to run")
    arguments = parser.parse_args()
    jobs = [
        {"task": task, "row": row, "seed": seed}
        for row in arguments.rows
        for task in arguments.tasks
        for seed in seeds_of(task, row)
    ]
    results = harness.complete("ablation", jobs, run, arguments)
    scores = {(r, t): harness.scores(results, row=r, task=t) for r in ROWS for t in TASKS}
    rows = [
        [row] + [cell(scores[row, t], scores["all on", t], form) for t, form in TASKS.items()]
        for row in ROWS
    ]
    harness.publish("ablation", ["Agent", *TASKS], rows)


if __name__ == "__main__":
    main()
