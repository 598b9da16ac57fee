"""Time `fox-agent predict` in a fresh process, beside an earlier release.

    python benchmarks/predict.py --earlier PATH

PATH is a checkout of that release. Each version trains on the demo's bars with its own defaults,
and then they take turns to predict from the last 1,000.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from agent_runs import RESULTS, cpu_name, publish

from fox_envs import demo_bars

ROOT = Path(__file__).resolve().parents[1]


def command(tree: Path, folder: Path, words: str) -> dict[str, float]:
    """The seconds that the command of the checkout at ``tree`` takes."""
    paths = os.pathsep.join(str(tree / part) for part in ("", "kernels", "callbacks", "envs"))
    before, started = cpu_seconds(), time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "fox_agent.cli", *words.split()],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise SystemExit(f"{tree}: {done.stderr}")
    return {"seconds": time.perf_counter() - started, "cpu_seconds": cpu_seconds() - before}


def cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--earlier", type=Path, required=True, metavar="PATH")
    parser.add_argument("--repeats", type=int, default=9)
    arguments = parser.parse_args()
    trees = {"earlier": arguments.earlier.resolve(), "now": ROOT}
    times: dict[str, list[dict[str, float]]] = {name: [] for name in trees}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        demo_bars().tail(1_000).to_csv(folder / "latest.csv")
        for name, tree in trees.items():
            command(tree, folder, f"train --demo --out {name}")
        for _ in range(1 + arguments.repeats):  # The first fills the caches.
            for name, tree in trees.items():
                times[name].append(command(tree, folder, f"predict {name} latest.csv --position 1"))
    medians = {
        name: {unit: round(statistics.median(row[unit] for row in rows[1:]), 2) for unit in rows[0]}
        for name, rows in times.items()
    }
    share = {unit: round(now / medians["earlier"][unit], 2) for unit, now in medians["now"].items()}
    text = json.dumps({**medians, "share": share, "cpu": cpu_name()}, indent=1)
    (RESULTS / "predict.json").write_text(text + "\n")
    rows = [
        [name.title(), *(f"{each:.1f}" for each in row.values())] for name, row in medians.items()
    ]
    publish("predict", [f"Version, on {cpu_name()}", "Seconds", "CPU seconds"], rows, "cli.md")


if __name__ == "__main__":
    main()
