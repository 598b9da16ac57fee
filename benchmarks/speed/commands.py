"""Time a default `fox-agent train`, and `fox-agent predict`, each in a fresh process.

python -m benchmarks.speed.commands
"""

import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.shared import known_series
from benchmarks.shared.harness import RESULTS, cpu_name, publish
from fox_envs import demo_bars

# Each command, and how often it is timed.
COMMANDS = {
    "`train` on 10,000 bars": ("train bars.csv", 3),
    "`predict` from 1,000 bars": ("predict demo latest.csv --position 1", 9),
}


def timed(folder: Path, words: str) -> dict[str, float]:
    before, started = cpu_seconds(), time.perf_counter()
    command = [sys.executable, "-m", "fox_agent.cli", *words.split()]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return {"seconds": time.perf_counter() - started, "cpu_seconds": cpu_seconds() - before}


def cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def main() -> None:
    medians = {}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        known_series.make("trend", 0, 10_000).bars.to_csv(folder / "bars.csv")
        demo_bars().tail(1_000).to_csv(folder / "latest.csv")
        timed(folder, "train --demo --out demo")  # It also fills the caches.
        for name, (words, repeats) in COMMANDS.items():
            runs = [timed(folder, words) for _ in range(repeats)]
            medians[name] = {
                u: round(statistics.median(run[u] for run in runs), 2) for u in runs[0]
            }
    text = json.dumps({**medians, "cpu": cpu_name()}, indent=1)
    (RESULTS / "commands.json").write_text(text + "\n")
    rows = [[name, *(f"{each:.1f}" for each in row.values())] for name, row in medians.items()]
    publish("commands", [f"Command, on {cpu_name()}", "Seconds", "CPU seconds"], rows, "cli.md")


if __name__ == "__main__":
    main()
