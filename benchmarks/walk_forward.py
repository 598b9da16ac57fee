"""`fox-agent walk-forward` on a real price file, with its defaults, 5 seeds and a fee of 5 bp.

    python benchmarks/walk_forward.py btcusd_1h.csv

It can be stopped and started again; delete runs/benchmarks/walk-forward-* to start afresh.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from fox_agent.evaluation import wording

ROOT = Path(__file__).resolve().parents[1]


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def summary(metrics: dict) -> str:
    folds = [
        [
            wording.dates(fold["test"]),
            wording.figure(fold["agent_return"]),
            wording.interval([pick(row["return"] for row in fold["seeds"]) for pick in (min, max)]),
            wording.figure(fold["buy_and_hold_return"]),
        ]
        for fold in metrics["folds"]
    ]
    findings = [": ".join(finding) for finding in wording.findings(metrics["verdict"])]
    return "\n\n".join(
        [
            metrics["verdict"]["headline"],
            "\n".join(f"- {line}" for line in [*findings, *metrics["flags"].values()]),
            table(*wording.summary_table(metrics)),
            table(["Test period", "Agent", "Range over seeds", "Buy-and-hold"], folds),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--jobs", default="none", help="agents trained at once")
    arguments = parser.parse_args()
    name = arguments.file.name.split(".")[0]
    folder = ROOT / f"runs/benchmarks/walk-forward-{name}"
    command = ["walk-forward", str(arguments.file), "--fee", "0.0005", "--seeds", "5"]
    command += ["--jobs", arguments.jobs, "--out", str(folder), "--resume"]
    subprocess.run(
        [sys.executable, "-m", "fox_agent.cli", *command], check=True, stdout=subprocess.DEVNULL
    )
    raw = (folder / "metrics.json").read_text()
    results = ROOT / f"benchmarks/results/walk_forward_{name}.json"
    results.parent.mkdir(exist_ok=True)
    results.write_text(raw)
    print(summary(json.loads(raw)))


if __name__ == "__main__":
    main()
