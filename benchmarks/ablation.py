"""What is each technique worth? The default agent, less one technique at a time.

Runs get fewer steps than in learning.py, so that slower learning shows in the final score.

    python benchmarks/ablation.py [--jobs 2] [--fresh]
"""

from typing import Any

import agent_runs as runs
import numpy as np
from scipy import stats

TASKS = {"Acrobot": ".0f", "MountainCar": ".0f", "FoxRegime": ".1%", "FoxRegime, shaped": ".1%"}
STEPS = dict.fromkeys(TASKS, 30_000) | {"MountainCar": 60_000}
ROWS: dict[str, dict[str, Any]] = {
    "all on": {},
    "no priorities": {"per_alpha": 0},
    "no diversity": {"per_cooldown": 0},
    "no top-K": {"per_topk_fraction": 0},
    "no warm start": {"atom_warm_start": False},
    "no atom SGD": {"atom_learning_rate": 0},
    "no curriculum": {"curriculum": False},
    "Welford for median and IQR": {"callback": ("RobustPopArt", "welford")},
    "reward for return quantiles": {"callback": ("AtomWarmStart", "rewards")},
    "all off": dict.fromkeys(["use_per", "atom_warm_start", "popart", "curriculum"], False)
    | {"atom_learning_rate": 0},
}


def run(job: runs.Run) -> runs.Run:
    import fox_callbacks

    settings = dict(ROWS[job["row"]])
    if "callback" in settings:
        name, option = settings.pop("callback")
        settings["callbacks"] = [getattr(fox_callbacks, name)(option)]
    steps = STEPS[job["task"]]
    return job | {"score": runs.train(job["task"], job["seed"], steps=steps, **settings)["score"]}


def cell(scores: list[float], reference: list[float], form: str) -> str:
    """The mean and its 95% t interval. Bold if Welch's test at 5% tells it from the reference."""
    reach = stats.t.ppf(0.975, len(scores) - 1) * stats.sem(scores)
    text = f"{np.mean(scores):{form}} ± {reach:{form}}"
    differs = stats.ttest_ind(scores, reference, equal_var=False).pvalue < 0.05
    return f"**{text}**" if differs else text


def main() -> None:
    jobs = [
        {"task": task, "row": row, "seed": seed}
        for seed in runs.SEEDS
        for row in ROWS
        for task in TASKS
    ]
    results = runs.complete("ablation", jobs, run, runs.parser(__doc__).parse_args())
    scores = {(r, t): runs.scores(results, row=r, task=t) for r in ROWS for t in TASKS}
    rows = [
        [row] + [cell(scores[row, t], scores["all on", t], form) for t, form in TASKS.items()]
        for row in ROWS
    ]
    runs.publish("ablation", ["Agent", *TASKS], rows)


if __name__ == "__main__":
    main()
