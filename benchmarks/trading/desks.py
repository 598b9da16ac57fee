"""The default agent at each desk, beside the textbook rules.

    python -m benchmarks.trading.desks [--jobs 2] [--fresh] [--tables hedging] [--bitcoin FILE]

Each case is one call of `train`, with five seeds unless it says otherwise. `--bitcoin` names a file
of hourly bars. The defaults and the scalar head's penalties were tuned on seeds from 100 up, and on
no bar of a test period.
"""

import tempfile
from pathlib import Path
from typing import Any

from benchmarks.shared import harness
from benchmarks.shared.harness import Run
from fox_agent.evaluation import formatting

HEDGING, QUOTING, EXECUTION = "FoxHedging-v0", "FoxMarketMaking-v0", "FoxExecution-v0"
# By fee. The middle one was tuned, and the others scale with 1 over the deviation of the profit.
PENALTIES = {0.001: 2.2, 0.005: 1.5, 0.01: 1.15}
SCALAR = {"head": "scalar", "scalar_loss": "squared"}
ONE = {"seeds": 1}
# Each table's cases: the env, its terms, and the run's settings.
TABLES: dict[str, list[tuple[str, dict[str, Any], dict[str, Any]]]] = {
    "hedging": [
        *((HEDGING, {"fee": fee}, {}) for fee in PENALTIES),
        (HEDGING, {"paths": "stochastic", "option": "put", "strike": 0.97}, ONE),
        (HEDGING, {"steps": 63, "maturity": 0.25, "fee": 0.002}, ONE),
    ],
    "scalar": [(HEDGING, {"fee": fee, "penalty": each}, SCALAR) for fee, each in PENALTIES.items()],
    "optimum": [
        (QUOTING, {}, {}),
        (QUOTING, {"penalty": 2.0}, ONE),
        (QUOTING, {"penalty": 0.02}, ONE),
        (QUOTING, {"adverse_selection": 0.3, "max_inventory": 5}, ONE),
        (QUOTING, {"reward": "realised"}, ONE),
        (EXECUTION, {}, {}),
        (EXECUTION, {"risk_aversion": 0.01}, ONE),
        (EXECUTION, {"steps": 50, "volume_noise": 0.3}, ONE),
        (EXECUTION, {"reward": "realised"}, ONE),
    ],
    "real": [
        (HEDGING, {"bars": "demo"}, {}),
        (HEDGING, {"bars": "bitcoin", "fee": 0.001}, {}),
        (EXECUTION, {"bars": "bitcoin"}, {}),
    ],
}


def measure(job: Run) -> Run:
    from fox_agent.experiment import train

    job, terms = dict(job), dict(job["terms"])
    if (bitcoin := job.pop("bitcoin", None)) is not None:
        terms["bars"] = bitcoin
    with tempfile.TemporaryDirectory() as folder:
        options = {"seeds": 5, "jobs": 1, "out": Path(folder, "run"), "progress": False}
        run = train(job["env"], env_kwargs=terms, **options | job["settings"])
        desk, seconds = run.metrics["desk"], [round(each["seconds"]) for each in run.trainings]
        figures = {name: desk[name] for name in ("headline", "agent", "rules", "exact", "test")}
        return job | figures | {"seeds": run.metrics["seeds"], "seconds": max(seconds)}


def described(case: Run) -> str:
    terms = ", ".join(f"`{name}={value!r}`" for name, value in case["terms"].items())
    return terms or "defaults"


def gain(case: Run, rule: str, figure: str) -> str:
    each = case["rules"][rule]["difference"][figure]
    form = "{:+.3f}".format if abs(case["agent"][figure]) < 10 else "{:+.1f}".format
    return f"{form(each['estimate'])} ({formatting.span(each['low'], each['high'], form)})"


def publish(results: list[Run]) -> None:
    def cases(table: str) -> list[Run]:
        wanted = ({"env": env, "terms": t, "settings": s} for env, t, s in TABLES[table])
        return [case for each in wanted for case in harness.matching(results, **each)]

    scalar = {case["terms"]["fee"]: f"{case['agent']['cvar']:.3f}" for case in cases("scalar")}
    rows = [
        [
            described(case),
            str(len(case["seeds"])),
            *(f"{case['rules'][rule]['cvar']:.3f}" for rule in ("delta", "whalley_wilmott")),
            harness.spread([seed["cvar"] for seed in case["seeds"]], ".3f"),
            gain(case, "whalley_wilmott", "cvar"),
            scalar.get(case["terms"]["fee"], "") if len(case["terms"]) == 1 else "",
        ]
        for case in cases("hedging")
    ]
    header = ["Terms", "Seeds", "Delta", "Tuned band", "Agent", "Agent less band", "Scalar head"]
    harness.publish("hedging", header, rows, "desks.md")

    rows = []
    for case in cases("optimum"):
        exact = case["exact"]
        (plain, *others), optimum = exact["rules"].values(), exact["optimum"]
        figures = (
            f"{plain:.2f}",
            f"{optimum:.2f}",
            f"{(max(others) - plain) / (optimum - plain):.0%}",
        )
        shares = harness.spread(exact["shares"], ".1%")
        rows.append([case["env"], described(case), *figures, shares])
    header = ["Env", "Terms", "Plain rule", "Optimum", "Best other rule", "Agent"]
    harness.publish("optimum", header, rows, "desks.md")

    rows = []
    for case in cases("real"):
        figure = "cvar" if case["env"] == HEDGING else "reward"
        rules = ", ".join(f"{name} {rule[figure]:.1f}" for name, rule in case["rules"].items())
        best = max(case["rules"], key=lambda name: case["rules"][name][figure])
        cells = formatting.dates(case["test"]), rules, f"{case['agent'][figure]:.1f}"
        rows.append([f"{case['env']}, {described(case)}", *cells, gain(case, best, figure)])
    header = ["Case", "Test", "Rules", "Agent", "Agent less the best rule"]
    harness.publish("real-desks", header, rows, "desks.md")


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--tables", nargs="*", choices=TABLES, default=TABLES, help="those to run")
    parser.add_argument("--bitcoin", help="a file of hourly bars")
    arguments = parser.parse_args()
    done, jobs = [] if arguments.fresh else harness.stored("desks"), []
    for env, terms, settings in (case for table in arguments.tables for case in TABLES[table]):
        job = {"env": env, "terms": terms, "settings": settings}
        if terms.get("bars") != "bitcoin":
            jobs.append(job)
        elif arguments.bitcoin and not harness.matching(done, **job):
            jobs.append(job | {"bitcoin": arguments.bitcoin})
    publish(harness.complete("desks", jobs, measure, arguments))


if __name__ == "__main__":
    main()
