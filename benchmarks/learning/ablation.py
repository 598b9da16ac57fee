"""What is each technique worth? The default agent, less one technique at a time.

Runs get fewer steps than in classic_control.py, so that slower learning shows in the final score.

    python -m benchmarks.learning.ablation [--jobs 2] [--fresh] [--tasks Needles] [--rows "all on"]
"""

import itertools
from typing import Any

import numpy as np
from scipy import stats

from benchmarks.shared import harness
from benchmarks.shared.known_tasks import Distractor, Needles
from fox_agent import C51
from fox_agent.experiment import Task
from fox_callbacks import AtomWarmStart, RobustPopArt

# Each task, and the format of its scores.
TASKS = {
    "Acrobot": (Task("Acrobot-v1", steps=30_000), ".0f"),
    "MountainCar": (Task("MountainCar-v0", steps=60_000), ".0f"),
    "FoxRegime": (harness.regime(30_000), ".1%"),
    "FoxRegime, shaped": (harness.regime(30_000, reward="shaped"), ".1%"),
    "Needles": (Task(Needles, {"num_envs": 64}, 50_000, score=Needles.score), ".0%"),
    "Distractor": (Task(Distractor, steps=10_000, score=Distractor.score), ".0%"),
}
# The tasks that can tell one replay from another, with the settings that every row has there.
# Needles fills a buffer of 30,000 first, and then gets about 1,200 updates.
KNOWN: dict[str, dict[str, Any]] = {
    "Needles": {"learning_starts": 30_000, "updates_per_step": 4, "steps_per_epoch": 2_000},
    "Distractor": {},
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
    "Welford for median and IQR": {"callback": (RobustPopArt, "welford")},
    "reward for return quantiles": {"callback": (AtomWarmStart, "rewards")},
    "all off": dict.fromkeys(["use_per", "atom_warm_start", "popart", "curriculum"], False),
}


def agent_of(row: str, task: Task, shared: dict[str, Any]) -> Any:
    settings = ROWS[row] | shared
    if "callback" not in settings:
        return settings
    kind, option = settings.pop("callback")

    class WithCallback(C51):
        def configure_callbacks(self) -> list[Any]:
            usual = super().configure_callbacks()
            return [kind(option) if isinstance(each, kind) else each for each in usual]

    return lambda env, seed: WithCallback(
        task.env, env_kwargs=task.env_kwargs, seed=seed, **settings
    )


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
    for name, row in itertools.product(arguments.tasks, arguments.rows):
        task = TASKS[name][0]
        # More seeds for the main question, on the tasks that are cheap and can answer it.
        is_main = name in KNOWN and row in ("all on", "uniform replay")
        agents = {row: agent_of(row, task, KNOWN.get(name, {}))}
        seeds = 15 if is_main else len(harness.SEEDS)
        harness.compared("ablation", agents, {name: task}, seeds, arguments, evaluations=1)
    results = harness.stored("ablation")
    scores = {(r, t): harness.scores(results, agent=r, env=t) for r in ROWS for t in TASKS}
    rows = [
        [row] + [cell(scores[row, t], scores["all on", t], form) for t, (_, form) in TASKS.items()]
        for row in ROWS
    ]
    harness.publish("ablation", ["Agent", *TASKS], rows)


if __name__ == "__main__":
    main()
