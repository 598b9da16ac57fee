"""`backtest` beside backtesting.py: whether they agree on the same orders, and how long each takes.

    python benchmarks/backtest.py

Both trade a moving-average cross at half of equity, long and short, on 1,000,000 bars. Ours also
checks the positions, reaches the verdict and writes the run folder with its report. Rounds are
interleaved, after one on a few bars that loads both. It rewrites its table in docs/backtest.md.
"""

import json
import statistics
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
from agent_runs import cpu_name, publish
from backtesting import Backtest, Strategy
from random_walks import random_walk

from fox_agent.experiment import backtest

RESULTS = Path(__file__).parent / "results" / "backtest.json"
BARS, ROUNDS, FEE, SIZE = 1_000_000, 3, 1e-4, 0.5
CAPITAL = 1e13  # The peer trades whole units, so this is enough for that not to show.


def cross(bars: pd.DataFrame) -> pd.Series:
    close = bars["close"]
    return SIZE * np.sign(close.rolling(20).mean() - close.rolling(100).mean()).fillna(0.0)


def ours(bars: pd.DataFrame, targets: pd.Series, folder: Path):
    run = backtest(bars, targets, fee=FEE, initial_capital=CAPITAL, out=folder, progress=False)
    return lambda: (run.equity["agent"], run.round_trips["profit"].iloc[:-1])


def theirs(bars: pd.DataFrame, targets: pd.Series, folder: Path):
    wanted = targets.tolist()
    # Its size is a share of equity before the fee, and ours of what is left after it.
    size = SIZE * (1 + FEE) / (1 + FEE * SIZE)

    class Targets(Strategy):
        def init(self) -> None:
            self.bar = 0

        def next(self) -> None:
            self.bar += 1
            if (target := wanted[self.bar]) != wanted[self.bar - 1]:
                (self.buy if target > 0 else self.sell)(size=size)

    titled = bars.rename(columns=str.title)
    found = Backtest(titled, Targets, cash=CAPITAL, commission=FEE, exclusive_orders=True).run()
    return lambda: (found["_equity_curve"]["Equity"], found["_trades"]["PnL"])


def main() -> None:
    bars = random_walk(BARS, seed=0, volatility=5e-4, spacing="min")
    engines = {"backtesting.py": theirs, "fox-agent": ours}
    times = {name: {"wall": [], "cpu": []} for name in engines}
    results = {}
    for size in [2_000, *[BARS] * ROUNDS]:
        with tempfile.TemporaryDirectory() as folder:
            for name, engine in engines.items():
                part, targets = bars[:size], cross(bars[:size])
                wall, cpu = time.perf_counter(), time.process_time()
                read = engine(part, targets, Path(folder) / "run")
                if size == BARS:
                    times[name]["wall"].append(time.perf_counter() - wall)
                    times[name]["cpu"].append(time.process_time() - cpu)
                results[name] = [np.asarray(each) for each in read()]
    (equity, profits), (own_equity, own_profits) = results.values()
    found = {
        "cpu": cpu_name(),
        "backtesting": version("backtesting"),
        "seconds": times,
        "round_trips": [len(profits), len(own_profits)],
        "largest_relative_difference_in_equity": float(np.abs(own_equity / equity - 1).max()),
        "largest_difference_in_a_profit": float(np.abs(own_profits - profits).max() / CAPITAL),
    }
    RESULTS.write_text(json.dumps(found, indent=1) + "\n")
    print(json.dumps(found, indent=1))
    rows = [
        [
            name,
            f"{len(results[name][1]):,}",
            f"{results[name][0][-1] / CAPITAL - 1:+.6%}",
            *(f"{statistics.median(times[name][clock]):.2f}" for clock in ("wall", "cpu")),
        ]
        for name in engines
    ]
    header = ["Engine", "Closed round trips", "Return", "Seconds", "CPU seconds"]
    publish("backtest", header, rows, "backtest.md")


if __name__ == "__main__":
    main()
