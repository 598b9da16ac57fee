"""Time a default `fox-agent train` on 10,000 bars in a fresh process, beside an earlier release.

python benchmarks/run_time.py --earlier PATH
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import known_series
from agent_runs import RESULTS, cpu_name
from predict import ROOT, command

REPEATS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--earlier", type=Path, required=True, metavar="PATH")
    trees = {"earlier": parser.parse_args().earlier.resolve(), "now": ROOT}
    times: dict[str, list[dict[str, float]]] = {name: [] for name in trees}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        known_series.make("trend", 0, 10_000).bars.to_csv(folder / "bars.csv")
        for _ in range(1 + REPEATS):  # The first fills the caches.
            for name, tree in trees.items():
                times[name].append(command(tree, folder, "train bars.csv"))
    medians = {
        name: {unit: round(statistics.median(row[unit] for row in rows[1:]), 2) for unit in rows[0]}
        for name, rows in times.items()
    }
    text = json.dumps({**medians, "cpu": cpu_name()}, indent=1)
    (RESULTS / "run_time.json").write_text(text + "\n")
    print(text)


if __name__ == "__main__":
    main()
