"""The envs' speed beside an earlier release's, and how a portfolio's cost grows with its assets.

    python benchmarks/ledger.py --earlier PATH

Rounds are interleaved, and each figure is the median round in CPU time.
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import agent_runs

ROUNDS, SIZES, BARS = 15, (10, 30, 100), 2_000
ENVS = [(name, n) for name in ("FoxTrading-v0", "FoxBracketTrading-v0") for n in (1, 256)]


def use(tree: Path) -> None:
    sys.path.insert(0, str(tree / "envs"))


@cache
def round_of(name: str, copies: int) -> Callable[[], int]:
    import gymnasium as gym

    import envs

    if copies == 1:
        return envs.single(gym.make(name, bars=envs.random_walk()))
    return envs.vector(gym.make_vec(name, copies, bars=envs.random_walk()), 2_000)


def rate(name: str, copies: int) -> float:
    run, start = round_of(name, copies), time.process_time()
    return run() / (time.process_time() - start)


def against(earlier: Path) -> None:
    spawn, lines = multiprocessing.get_context("spawn"), []
    trees = earlier.resolve(), Path(__file__).parents[1]
    pools = [ProcessPoolExecutor(1, spawn, use, (tree,)) for tree in trees]
    for env in ENVS:
        rounds = [[pool.submit(rate, *env).result() for pool in pools] for _ in range(1 + ROUNDS)]
        before, now = map(statistics.median, zip(*rounds[1:], strict=True))
        lines.append(
            [f"{env[0]} x {env[1]}", f"{before:,.0f}", f"{now:,.0f}", f"{now / before:.0%}"]
        )
    for pool in pools:
        pool.shutdown()
    header = ["Env", "Steps a second without these terms", "Now", "Share kept"]
    agent_runs.publish("ledger", header, lines, "instruments.md")


def seconds(work: Callable[[], Any]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def jobs(count: int) -> dict[str, Callable[[], Any]]:
    import gymnasium as gym
    import numpy as np
    import pandas as pd

    import envs
    from fox_agent.experiment import backtest, train

    moves = np.random.default_rng(0).normal(0, 0.01, (BARS, count))
    closes = pd.DataFrame(100 * np.exp(moves.cumsum(0)), pd.bdate_range("2010-01-01", periods=BARS))
    assets = {f"asset_{n}": closes[n].rename("close").to_frame() for n in closes}
    weights = np.sign(closes.diff(5)).set_axis(list(assets), axis=1) / count

    def run(function: Callable[..., Any], *arguments: Any, **settings: Any) -> None:
        with tempfile.TemporaryDirectory() as folder:
            function(*arguments, portfolio=True, out=f"{folder}/run", progress=False, **settings)

    copies = gym.make_vec("FoxPortfolio-v0", 16, bars=assets, max_gross=0.8)
    return {
        "32,000 env steps": envs.vector(copies, 2_000),
        "`backtest`": partial(run, backtest, assets, weights),
        "`train`": partial(run, train, assets, jobs=1),
    }


def growth() -> None:
    agent_runs.one_quiet_thread()
    warnings.filterwarnings("ignore", ".*open, high and low")
    work = {count: jobs(count) for count in SIZES}
    lines = []
    for name, first in work[SIZES[0]].items():
        first()  # compiles
        repeats = range(1 if name == "`train`" else 3)
        rounds = [[seconds(work[count][name]) for count in SIZES] for _ in repeats]
        times = list(map(statistics.median, zip(*rounds, strict=True)))
        lines.append([name, *(f"{each:.2f}" for each in times), f"{times[-1] / times[0]:.1f}"])
    header = ["CPU seconds", *(f"{count} assets" for count in SIZES), "Ratio, 100 to 10"]
    agent_runs.publish("portfolio-cost", header, lines, "instruments.md")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--earlier", type=Path, metavar="PATH")
    if earlier := parser.parse_args().earlier:
        against(earlier)
    growth()
    print(agent_runs.cpu_name())


if __name__ == "__main__":
    main()
