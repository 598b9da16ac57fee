"""Does `fox-agent train` find an edge that is there, and claim none that is not?

    python -m benchmarks.trading.edge

Writes synthetic price files and runs the real command on each with its defaults. It can be
stopped and started again; delete runs/benchmarks/edge to start afresh.
"""

import argparse
import contextlib
import io
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.shared import harness
from fox_agent import cli

ROOT = Path(__file__).resolve().parents[2]
BARS, VOLATILITY = 10_000, 0.01
# Each kind's share of a bar's return that carries into the next bar, and its number of files.
KINDS = {"planted": (0.3, 5), "random-walk": (0.0, 20), "faint": (0.15, 5)}


def synthetic_bars(momentum: float, seed: list[int]) -> pd.DataFrame:
    """Daily bars whose log returns are autoregressive. Each bar opens at the last one's close."""
    generator = np.random.default_rng(seed)
    returns = generator.normal(0, VOLATILITY, BARS)
    for bar in range(1, BARS):
        returns[bar] += momentum * returns[bar - 1]
    close = 100 * np.exp(returns.cumsum())
    opening = np.r_[100, close[:-1]]
    wicks = np.abs(generator.normal(0, 0.3 * VOLATILITY, (2, BARS)))
    columns = {
        "open": opening,
        "high": np.maximum(opening, close) * (1 + wicks[0]),
        "low": np.minimum(opening, close) * (1 - wicks[1]),
        "close": close,
        "volume": generator.lognormal(10, 0.3, BARS).round(),
    }
    return pd.DataFrame(columns, pd.bdate_range("1985-01-01", periods=BARS, name="date"))


def run_case(work: Path, kind: str, seed: int) -> dict:
    folder, file = work / f"{kind}-{seed}", work / f"{kind}-{seed}.csv"
    if not (folder / "metrics.json").exists():
        synthetic_bars(KINDS[kind][0], [list(KINDS).index(kind), seed]).to_csv(file)
        command = ["train", str(file), "--seed", str(seed), "--out", str(folder), "--resume"]
        with contextlib.redirect_stdout(io.StringIO()):
            if cli.main([*command, "--accelerator", "cpu", "--quiet"]):
                raise SystemExit(f"the run in {folder} failed")
    metrics = json.loads((folder / "metrics.json").read_text())
    return {
        "kind": kind,
        "seed": seed,
        "edge": metrics["verdict"]["edge"],
        "against": metrics["verdict"]["against"],
        "annual_return": metrics["agent"]["annual_return"],
        "sharpe": metrics["agent"]["sharpe"],
        "buy_and_hold_annual_return": metrics["buy_and_hold"]["annual_return"],
        "cpu": harness.cpu_name(),
    }


def line(kind: str, cases: list[dict]) -> list[str]:
    rows = harness.matching(cases, kind=kind)
    claimed = f"{sum(row['edge'] for row in rows)} of {len(rows)}"
    returns = harness.spread([row["annual_return"] for row in rows], "+.1%")
    return [kind.replace("-", " "), f"{KINDS[kind][0]:g}", claimed, returns]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--work", type=Path, default=ROOT / "runs/benchmarks/edge")
    work = parser.parse_args().work
    work.mkdir(parents=True, exist_ok=True)
    cases = []
    for kind, (_, count) in KINDS.items():
        for seed in range(count):
            cases.append(run_case(work, kind, seed))
            print(f"{kind} {seed}: edge {cases[-1]['edge']}", file=sys.stderr)
    results = ROOT / "benchmarks/results/edge.json"
    results.parent.mkdir(exist_ok=True)
    results.write_text(json.dumps(cases, indent=1) + "\n")
    header = ["Prices", "Share carried", "Edge claimed", "Return a year, median (range)"]
    harness.publish("edge", header, [line(kind, cases) for kind in KINDS], "trading.md")


if __name__ == "__main__":
    main()
