"""How well does one default configuration learn, on envs that it was not given settings for?

python -m benchmarks.learning.classic_control [--jobs 2] [--fresh] [--tasks CartPole Acrobot]
"""

from benchmarks.shared import harness
from fox_agent import plots
from fox_agent.experiment import Task

# Each task, the format of its scores, and the score that we set out to reach.
TASKS = {
    "CartPole": (Task("CartPole-v1", steps=50_000), ".0f", "500"),
    "Acrobot": (Task("Acrobot-v1", steps=100_000), ".1f", "-76"),
    "MountainCar": (Task("MountainCar-v0", steps=120_000), ".1f", "-105"),
    "LunarLander": (Task("LunarLander-v3", steps=200_000), ".0f", "200"),
    "FoxRegime": (harness.regime(100_000), ".1%", "95%"),
    "CliffWalking": (Task("CliffWalking-v1", steps=50_000), ".0f", "-15"),
    "Taxi": (Task("Taxi-v4", steps=150_000), ".1f", "5"),
}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS, help="those to run")
    arguments = parser.parse_args()
    agents, tasks = {"default": {}}, {name: TASKS[name][0] for name in arguments.tasks}
    result = harness.compared("learning", agents, tasks, len(harness.SEEDS), arguments)
    if "CartPole" in tasks:
        harness.compared("learning", agents, {"CartPole": tasks["CartPole"]}, 10, arguments)
    rows = []
    for name, (task, form, target) in TASKS.items():
        scores = harness.scores(harness.stored("learning"), env=name)
        figures = f"{task.steps:,}", str(len(scores)), harness.spread(scores, form)
        rows.append([task.env.rpartition(":")[2], *figures, target])
    harness.publish("learning", ["Env", "Steps", "Seeds", "Score", "Target"], rows)
    if tasks.keys() == TASKS.keys():
        plots.learning_curves(result).savefig(harness.DOCS / "images" / "learning.png", dpi=80)


if __name__ == "__main__":
    main()
