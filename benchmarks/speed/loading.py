"""Time to load 5 million clean rows, beside `pandas.read_csv` with its dates parsed.

    python -m benchmarks.speed.loading

Rounds are interleaved, and each figure is the median round, in CPU time of all threads.
"""

import json
import statistics
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from benchmarks.shared.harness import cpu_name
from fox_envs import load_bars

ROWS, ROUNDS = 5_000_000, 3
RESULTS = Path(__file__).parents[1] / "results" / "loading.json"


def write_prices(path: Path) -> None:
    rng = np.random.default_rng(0)
    walk = 20_000 * np.exp(np.cumsum(rng.normal(0, 3e-4, ROWS + 1)))
    opening, close = walk[:-1], walk[1:]
    columns = {
        "date": np.datetime64("2012-01-01T00:00:00") + 60 * np.arange(ROWS),
        "open": opening.round(2),
        "high": (np.maximum(opening, close) * 1.0002).round(2),
        "low": (np.minimum(opening, close) * 0.9998).round(2),
        "close": close.round(2),
        "volume": rng.lognormal(2, 1, ROWS).round(4),
    }
    with path.open("wb") as file:
        file.write(",".join(columns).encode() + b"\n")
        pyarrow.csv.write_csv(
            pa.table(columns), file, pyarrow.csv.WriteOptions(include_header=False)
        )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "prices.csv"
        write_prices(path)
        readers = {
            "pandas.read_csv": lambda: pd.read_csv(path, index_col="date", parse_dates=True),
            "load_bars": lambda: load_bars(path),
        }
        seconds: dict[str, list[float]] = {name: [] for name in readers}
        for _ in range(ROUNDS):
            frames = []
            for name, read in readers.items():
                start = time.process_time()
                frames.append(read())
                seconds[name].append(time.process_time() - start)
            theirs, ours = frames
            if not (np.allclose(theirs, ours, rtol=1e-14) and (theirs.index == ours.index).all()):
                raise SystemExit("the two readers disagree")
        size = path.stat().st_size

    peer = statistics.median(seconds["pandas.read_csv"])
    print(f"| {ROWS:,} rows, {size / 1e6:.0f} MB | Seconds | Ratio to pandas |\n|---|---:|---:|")
    for name, each in seconds.items():
        print(f"| {name} | {statistics.median(each):.2f} | {statistics.median(each) / peer:.2f} |")
    versions = {name: version(name) for name in ("pandas", "pyarrow")}
    RESULTS.parent.mkdir(exist_ok=True)
    RESULTS.write_text(
        json.dumps(
            {"versions": versions, "cpu": cpu_name(), "rows": ROWS, "cpu_seconds": seconds},
            indent=1,
        )
    )


if __name__ == "__main__":
    main()
