"""How a portfolio's cost grows with its assets.

    python -m benchmarks.speed.portfolio_cost

Rounds are interleaved, and each figure is the median round in CPU time.
"""

import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks.shared import harness

SIZES, BARS = (10, 30, 100), 2_000


def seconds(work: Callable[[], Any]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def jobs(count: int) -> dict[str, Callable[[], Any]]:
    import gymnasium as gym
    import numpy as np
    import pandas as pd

    from benchmarks.speed import envs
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


def main() -> None:
    harness.one_quiet_thread()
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
    harness.publish("portfolio-cost", header, lines, "instruments.md")
    print(harness.cpu_name())


if __name__ == "__main__":
    main()
