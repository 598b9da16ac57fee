"""Does a search claim an edge on prices that have none?

    python -m benchmarks.trading.search --jobs 2

Searches the default space on each of 10 random walks, and on one series with an edge, which shows
that the verdict could have found one. It can be stopped and started again.
"""

import contextlib
import tempfile
import time

import numpy as np
import pandas as pd

from benchmarks.shared.harness import (
    Run,
    complete,
    matching,
    one_quiet_thread,
    parser,
    publish,
    spread,
)
from fox_agent.experiment import search

# The share of a bar's return that carries into the next.
MOMENTUM = {"random walk": 0.0, "planted": 0.3}


def hourly_bars(momentum: float, count: int, seed: int) -> pd.DataFrame:
    """Each open is a traded price of its own, so no gain is doubted for the want of one."""
    generator = np.random.default_rng([seed, round(100 * momentum)])
    bodies, gaps = generator.normal(0, [[0.01], [0.002]], (2, count))
    for bar in range(1, count):
        bodies[bar] += momentum * bodies[bar - 1]
    close = 100 * np.cumprod((1 + gaps) * (1 + bodies))
    opening, wicks = close / (1 + bodies), generator.exponential(0.003, (2, count))
    columns = {
        "open": opening,
        "high": np.maximum(opening, close) * (1 + wicks[0]),
        "low": np.minimum(opening, close) * (1 - wicks[1]),
        "close": close,
        "volume": generator.lognormal(10, 0.3, count).round(),
    }
    return pd.DataFrame(columns, pd.date_range("2020-01-01", periods=count, freq="h"))


def run(job: Run) -> Run:
    one_quiet_thread()
    bars, started = hourly_bars(MOMENTUM[job["kind"]], job["bars"], job["seed"]), time.monotonic()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        made = search(bars, trials=job["trials"], seed=job["seed"], jobs=1, progress=False)
        return job | {
            "edge": made.metrics["verdict"]["edge"],
            "headline": made.metrics["verdict"]["headline"],
            "validation": float(made.trials["validation_return"].max()),
            "test": float(np.log1p(made.metrics["agent"]["return"])),
            "seconds": round(time.monotonic() - started),
        }


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--walks", type=int, default=10)
    options.add_argument("--trials", type=int, default=20)
    options.add_argument("--bars", type=int, default=10_000)
    arguments = options.parse_args()
    size = {"trials": arguments.trials, "bars": arguments.bars}
    jobs = [{"kind": "random walk", "seed": seed, **size} for seed in range(arguments.walks)]
    results = complete("search", [*jobs, {"kind": "planted", "seed": 0, **size}], run, arguments)

    table = []
    for kind in MOMENTUM:
        rows = matching(results, kind=kind, **size)
        returns = [spread([row[name] for row in rows], "+.2f") for name in ("validation", "test")]
        table.append([kind, f"{sum(row['edge'] for row in rows)} of {len(rows)}", *returns])
    header = ["Prices", "Edge claimed", "Winner's log return on validation", "On the test"]
    if size == {name: options.get_default(name) for name in size}:
        publish("search", header, table, "cli.md")
    else:
        print(*(" | ".join(line) for line in [header, *table]), sep="\n")
    if sum(row["edge"] for row in matching(results, kind="random walk", **size)) > 1:
        raise SystemExit("more than one edge was claimed on the random walks")


if __name__ == "__main__":
    main()
