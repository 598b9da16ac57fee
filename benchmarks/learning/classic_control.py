"""How well does one default configuration learn, on envs that it was not given settings for?

python -m benchmarks.learning.classic_control [--jobs 2] [--fresh] [--tasks CartPole Acrobot]
"""

import numpy as np

from benchmarks.shared import harness

# A task's seeds, the format of its scores, and the score that we set out to reach.
TASKS = {
    "CartPole": (range(10), ".0f", "500"),
    "Acrobot": (harness.SEEDS, ".1f", "-76"),
    "MountainCar": (harness.SEEDS, ".1f", "-105"),
    "LunarLander": (harness.SEEDS, ".0f", "200"),
    "FoxRegime": (harness.SEEDS, ".1%", "95%"),
    "CliffWalking": (harness.SEEDS, ".0f", "-15"),
    "Taxi": (harness.SEEDS, ".1f", "5"),
}


def run(job: harness.Run) -> harness.Run:
    return job | harness.train(job["task"], job["seed"])


def plot(results: list[harness.Run]) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    figure = Figure(figsize=(13, 5.5), layout="constrained")
    for place, task in enumerate(TASKS, 1):
        axes = figure.add_subplot(2, 4, place)
        for result in harness.matching(results, task=task):
            axes.plot(*np.transpose(result["curve"]), color="tab:orange", alpha=0.6, linewidth=1)
        axes.set_title(task)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("env steps")
    figure.supylabel("training return, one line a seed")
    figure.savefig(harness.DOCS / "images" / "learning.png", dpi=90)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS, help="those to run")
    arguments = parser.parse_args()
    jobs = [{"task": task, "seed": seed} for task in arguments.tasks for seed in TASKS[task][0]]
    results = harness.complete("learning", jobs, run, arguments)
    rows = []
    for task, (_, form, target) in TASKS.items():
        if scores := harness.scores(results, task=task):
            env_id, _, steps = harness.TASKS[task]
            name = env_id.rpartition(":")[2]
            rows.append(
                [name, f"{steps:,}", str(len(scores)), harness.spread(scores, form), target]
            )
    harness.publish("learning", ["Env", "Steps", "Seeds", "Score", "Target"], rows)
    plot(results)


if __name__ == "__main__":
    main()
