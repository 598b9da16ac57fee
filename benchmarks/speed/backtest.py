"""`backtest` beside backtesting.py: whether they agree on the same orders, and how long each takes.

    python -m benchmarks.speed.backtest

All trade a moving-average cross at half of equity, long and short, on 1,000,000 bars. The peer is
run as its tutorial writes that strategy, and as fast as it goes, on a list of ready-made targets.
It gives the equity, the trades and their figures, so that part of `backtest` is also timed alone.
Rounds are interleaved, after one on a few bars. It rewrites its table in docs/backtest.md.
"""

import json
import statistics
import tempfile
import time
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
from backtesting import Backtest, Strategy
from backtesting.lib import crossover

from benchmarks.shared.harness import cpu_name, publish
from benchmarks.shared.random_walks import random_walk
from fox_agent.evaluation.accounts import RECORDED, account_of, backtest_series
from fox_agent.evaluation.fills import DETAILS, round_trips_of
from fox_agent.evaluation.market import COSTS, Market
from fox_agent.evaluation.metrics import ReturnPeriods
from fox_agent.evaluation.splits import Period
from fox_agent.experiment import backtest
from fox_envs import load_bars

RESULTS = Path(__file__).parents[1] / "results" / "backtest.json"
BARS, ROUNDS, FEE, SIZE = 1_000_000, 3, 1e-4, 0.5
CAPITAL = 1e13  # The peer trades whole units, so this is enough for that not to show.
# Its size is a share of equity before the fee, and ours of what is left after it.
PEER_SIZE = SIZE * (1 + FEE) / (1 + FEE * SIZE)


def cross(bars: pd.DataFrame) -> pd.Series:
    """Flat until the averages first cross."""
    side = np.sign(bars["close"].rolling(20).mean() - bars["close"].rolling(100).mean())
    return SIZE * side.where(side.diff().abs() > 0).ffill().fillna(0.0)


def ours(bars: pd.DataFrame, targets: pd.Series, folder: Path):
    run = backtest(bars, targets, fee=FEE, initial_capital=CAPITAL, out=folder, progress=False)
    return lambda: (run.equity["agent"], run.round_trips["profit"].iloc[:-1])


def ours_without_verdict(bars: pd.DataFrame, targets: pd.Series, folder: Path):
    costs = dict.fromkeys(COSTS, 0.0) | {"fee": FEE}
    market = Market({"bars": load_bars(bars)}, costs, CAPITAL, {"positions": ()})
    period, orders = Period(bars.index[1], bars.index[-1]), targets.to_numpy()[:-1]
    record = backtest_series(market, "bars", period, orders, (*RECORDED, *DETAILS))
    ReturnPeriods.of(market.timeline(period), record).measure([account_of(record)])
    round_trips = round_trips_of(record)
    return lambda: (record["equity"], round_trips["profit"].iloc[:-1])


class Cross(Strategy):
    def init(self) -> None:
        close = pd.Series(self.data.Close)
        self.fast, self.slow = (self.I(close.rolling(span).mean) for span in (20, 100))

    def next(self) -> None:
        if crossover(self.fast, self.slow):
            self.buy(size=PEER_SIZE)
        elif crossover(self.slow, self.fast):
            self.sell(size=PEER_SIZE)


class Targets(Strategy):
    targets = None

    def init(self) -> None:
        self.bar, self.wanted = 0, self.targets.tolist()

    def next(self) -> None:
        self.bar += 1
        if (target := self.wanted[self.bar]) != self.wanted[self.bar - 1]:
            (self.buy if target > 0 else self.sell)(size=PEER_SIZE)


def theirs(strategy: type[Strategy], bars: pd.DataFrame, targets: pd.Series, folder: Path):
    titled = bars.rename(columns=str.title)
    test = Backtest(titled, strategy, cash=CAPITAL, commission=FEE, exclusive_orders=True)
    found = test.run(targets=targets) if strategy is Targets else test.run()
    return lambda: (found["_equity_curve"]["Equity"], found["_trades"]["PnL"])


def main() -> None:
    bars = random_walk(BARS, seed=0, volatility=5e-4, spacing="min")
    engines = {
        "backtesting.py, `crossover`": partial(theirs, Cross),
        "backtesting.py, ready-made targets": partial(theirs, Targets),
        "`backtest`, equity, trades and figures alone": ours_without_verdict,
        "`backtest`, with verdict, report and files": ours,
    }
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
    (equity, profits), *_, (own_equity, own_profits) = results.values()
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
