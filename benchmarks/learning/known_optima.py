"""CVaR, many envs and many branches, on tasks whose optimum is known.

    python -m benchmarks.learning.known_optima [--jobs 2] [--tables cvar scale branches]

The tasks are in benchmarks/shared/solved_tasks.py. The defaults were tuned on seeds from 100 up.
"""

import time
from typing import Any

import numpy as np

from benchmarks.shared import harness
from benchmarks.shared.harness import Run, matching, spread
from benchmarks.shared.solved_tasks import Bets, Climbing, Liquidation, Weather, cvar_of

LEVEL, EPISODES, EPOCHS = 0.1, 20_000, 25
SEEDS = {"cvar": 3, "scale": 2, "branches": 2}
# Each table's rows, with their settings.
CVAR: dict[str, dict[str, Any]] = {"Twenty bets": {}, "Weather": {}}
SCALE: dict[str, dict[str, Any]] = {
    "8 envs, defaults": {"envs": 8},
    "1,024 envs, defaults": {"envs": 1_024},
    "1,024 envs, batches of 2,048 set by hand": {
        "envs": 1_024,
        "batch_size": 2_048,
        "updates_per_step": 1,
        "buffer_size": 1_000_000,
        "steps_per_epoch": 160_000,
    },
}
BRANCHES: dict[str, dict[str, Any]] = {
    f"{count} branches{label}": {"branches": count, "joint_actions": joint}
    for count in (4, 20)
    for label, joint in (("", None), (", `joint_actions=False`", False))
}
TABLES = {"cvar": CVAR, "scale": SCALE, "branches": BRANCHES}


def totals(agent: Any, env: Any) -> np.ndarray:
    """Each env's total over one greedy episode."""
    actor, found = agent.actor(), np.zeros(env.num_envs)
    actions = actor.reset(env.reset(seed=1)[0])
    for _ in range(env.STEPS):
        obs, rewards, *_ = env.step(actions)
        found += rewards
        actions = actor.step(obs, rewards)
    return found


def measure(job: Run) -> Run:
    from fox_agent import C51

    harness.one_quiet_thread()
    seed, settings = job["seed"], dict(TABLES[job["table"]][job["row"]])
    env: Any
    if job["table"] == "cvar":
        env, test = (Bets(n) if "bets" in job["row"] else Weather(n, seed) for n in (8, EPISODES))
        settings["cvar"] = LEVEL
    elif job["table"] == "scale":
        env = Liquidation(settings.pop("envs"))
    else:
        env = Climbing(settings.pop("branches"))
    agent = C51(env, seed=seed, eval_episodes=0, **settings)
    started = time.process_time()
    harness.fit(agent, EPOCHS * agent.settings.steps_per_epoch)
    found = {"steps": agent.env_steps, "cpu_seconds": round(time.process_time() - started, 1)}
    if job["table"] != "cvar":
        return job | found | {"score": env.score(agent)}
    reached, (by_mean, best) = cvar_of(totals(agent, test), LEVEL), env.cvars(LEVEL)
    figures = {"cvar": reached, "by_mean": by_mean, "best": best}
    return job | found | figures | {"score": (reached - by_mean) / (best - by_mean)}


def publish(results: list[Run]) -> None:
    def column(row: str, name: str, form: str) -> str:
        return spread([each[name] for each in matching(results, row=row)], form)

    figures = [("by_mean", ".2f"), ("cvar", ".2f"), ("best", ".2f"), ("score", ".0%")]
    header = ["Task", "Policy with the best mean", "`cvar=0.1`", "Optimum", "Share of the way"]
    harness.publish("cvar", header, [[row, *(column(row, *x) for x in figures)] for row in CVAR])
    for each in results:
        each["speed"] = each["steps"] / each["cpu_seconds"]
    figures = [("steps", ",.0f"), ("score", ".0%"), ("speed", ",.0f")]
    for name in ("scale", "branches"):
        lines = [[row, *(column(row, *x) for x in figures)] for row in TABLES[name]]
        for line in lines:
            line[1] = line[1].partition(" ")[0]
        harness.publish(name, ["Agent", "Env steps", "Score", "Env steps per CPU second"], lines)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES, help="those to run")
    arguments = parser.parse_args()
    jobs = [
        {"table": table, "row": row, "seed": seed}
        for table in arguments.tables
        for seed in range(SEEDS[table])
        for row in TABLES[table]
    ]
    results = harness.complete("known_optima", jobs, measure, arguments)
    if {each["table"] for each in results} == TABLES.keys():
        publish(results)


if __name__ == "__main__":
    main()
