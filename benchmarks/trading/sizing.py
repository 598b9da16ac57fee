"""Does the agent on prices size by risk, keep to a volatility target, and find a pair?

    python -m benchmarks.trading.sizing FOLDER

FOLDER holds btcusd_1h.csv. It can be stopped and started again. The defaults were tuned on
synthetic series with seeds from 100 up.
"""

import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.shared import harness, pair_series, regime_series
from benchmarks.shared.harness import Run, matching
from benchmarks.shared.known_series import BP
from fox_agent.evaluation.formatting import figure
from fox_agent.experiment import backtest, train, walk_forward
from fox_envs import demo_bars, load_bars

PAGE = "sizing.md"
KNOWN, PAIR_KNOWN, PAIR_TESTED, TARGET = 8_000, 3_000, 3_000, 0.15
REAL = ("NASDAQ, daily", "Bitcoin, hourly", "20 US stocks, daily")


def trained(bars: Any, out: str, known: int, **settings: Any) -> Any:
    times = (next(iter(bars.values())) if isinstance(bars, dict) else bars).index
    split = {"validation_start": str(times[known * 3 // 4]), "test_start": str(times[known])}
    return train(bars, **split, jobs=1, out=out, progress=False, **settings)


def regimes(out: str, kind: str, seed: int) -> Run:
    series, menu = regime_series.make(kind, seed), regime_series.POSITIONS
    extra = list(series.bars.columns[5:])
    run = trained(series.bars, out, KNOWN, fee=series.fee, positions=menu, extra=extra)
    taken = run.positions["agent"].loc[series.bars.index[KNOWN] :].to_numpy()
    best = series.best(KNOWN - 1)[:-1]
    # The best policy that cannot size: it holds nothing, or one size on either side.
    fixed = max(
        series.growth(series.best(KNOWN - 1, size * np.arange(-1, 2))[:-1], KNOWN - 1)
        for size in (0.5, 1, 2, 3)
    )
    growths = {"agent": taken, "best": best}
    return {name: series.growth(each, KNOWN - 1) for name, each in growths.items()} | {
        "fixed": fixed
    }


def pair(out: str, others: int, seed: int) -> Run:
    assets = pair_series.make(seed, PAIR_KNOWN + PAIR_TESTED, others)
    run = trained(assets, out, PAIR_KNOWN, portfolio=True)
    weights = pair_series.z_score_rule(assets)[PAIR_KNOWN - 1 :]
    legs = {name: assets[name] for name in weights}
    rule = backtest(legs, weights, portfolio=True, out=f"{out}-rule", progress=False)
    return {"agent": run.metrics["agent"]["sharpe"], "rule": rule.metrics["agent"]["sharpe"]}


def target(out: str, folder: str, prices: str, walk: bool) -> Run:
    bars: pd.DataFrame = demo_bars()
    if prices == REAL[1]:
        bars = load_bars(Path(folder) / "btcusd_1h.csv")
    elif prices == REAL[2]:
        from skfolio.datasets import load_sp500_dataset

        bars = load_sp500_dataset()
    settings: Run = {"target_volatility": TARGET, "seeds": 2 if walk else 3}
    if prices == REAL[2]:  # They are adjusted, and Apple's real halving in 2000 looks like a split.
        settings |= {"portfolio": True, "adjust": False, "seeds": 1}
    run = (walk_forward if walk else train)(bars, **settings, jobs=1, out=out, progress=False)
    metrics = run.metrics
    return {
        "seeds": [row["volatility"] for row in metrics["seeds"]],
        "holding": metrics["buy_and_hold"]["volatility"],
        "sharpe": metrics["agent"]["sharpe"],
        "holding_sharpe": metrics["buy_and_hold"]["sharpe"],
        "edge": metrics["verdict"]["edge"],
    }


def measure(folder: str, job: Run) -> Run:
    harness.one_quiet_thread()
    task = {"regimes": regimes, "pair": pair, "target": partial(target, folder=folder)}[job["task"]]
    with tempfile.TemporaryDirectory() as work:
        return job | task(f"{work}/run", **{k: v for k, v in job.items() if k != "task"})


def mean(rows: list[Run], name: str) -> float:
    return statistics.mean(row[name] for row in rows)


def publish(results: list[Run]) -> None:
    lines = []
    for kind in regime_series.KINDS:
        rows = matching(results, kind=kind)
        shares = ([row[name] / row["best"] for row in rows] for name in ("agent", "fixed"))
        figures = (harness.spread(each, ".0%") for each in shares)
        lines.append([kind, f"{mean(rows, 'best') / BP:.1f}", *figures])
    header = ["Signal", "Best growth, bp a bar", "Agent", "The oracle with one size"]
    harness.publish("regimes", header, lines, PAGE)

    lines = []
    for others in sorted({row["others"] for row in matching(results, task="pair")}):
        rows = matching(results, others=others)
        agent, rule = mean(rows, "agent"), mean(rows, "rule")
        shares = harness.spread([row["agent"] / row["rule"] for row in rows], ".0%")
        lines.append(
            [f"{2 + others}", f"{agent:.2f}", f"{rule:.2f}", f"{agent / rule:.0%}", shares]
        )
    header = ["Assets", "Agent's Sharpe", "The rule's", "Ratio", "By market"]
    harness.publish("pairs", header, lines, PAGE)

    lines = [
        [
            *(prices, "4 folds" if walk else "one split", harness.spread(row["seeds"], ".1%")),
            figure(row["holding"], "volatility"),
            *(figure(row[name], "sharpe") for name in ("sharpe", "holding_sharpe")),
            "yes" if row["edge"] else "no",
        ]
        for prices in REAL
        for walk in (False, True)
        for row in matching(results, prices=prices, walk=walk)
    ]
    header = ["Prices", "Test", "Volatility", "Buy-and-hold's", "Sharpe", "Buy-and-hold's", "Edge"]
    harness.publish("target", header, lines, PAGE)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("folder")
    arguments = parser.parse_args()
    jobs: list[Run] = [
        *(
            {"task": "target", "prices": each, "walk": walk}
            for walk in (False, True)
            for each in REAL
        ),
        *({"task": "regimes", "kind": k, "seed": n} for k in regime_series.KINDS for n in range(5)),
        *({"task": "pair", "others": 0, "seed": n} for n in range(10)),
        *({"task": "pair", "others": 6, "seed": n} for n in range(5)),
    ]
    publish(harness.complete("sizing", jobs, partial(measure, arguments.folder), arguments))


if __name__ == "__main__":
    main()
