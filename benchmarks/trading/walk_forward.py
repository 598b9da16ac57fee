"""The default agent, 5 seeds, beside ridge regression on real prices. Nothing was tuned on them.

    python -m benchmarks.trading.walk_forward FOLDER

FOLDER holds btcusd_1h.csv and eurusd_1h.csv. It can be stopped and started again.
"""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.shared import baselines, harness
from benchmarks.shared.harness import Run, matching
from fox_agent.evaluation import formatting
from fox_agent.experiment import backtest, train, walk_forward
from fox_envs import demo_bars, load_bars

# The file, the fee, and whether it is walked forward.
CASES = {
    "Bitcoin, hourly, 5 bp": ("btcusd_1h.csv", 5e-4, True),
    "EURUSD, hourly, 0.5 bp": ("eurusd_1h.csv", 5e-5, True),
    "NASDAQ, daily, 5 bp": (None, 5e-4, True),
    "The same, one split (the demo)": (None, 5e-4, False),
}


def ridge_positions(bars: pd.DataFrame, folds: list[Any], fee: float) -> pd.Series:
    """Fitted for each test period on all the bars before it, as the agent is."""
    parts = []
    for fold in folds:
        first, last = (bars.index.get_loc(pd.Timestamp(each)) for each in fold["test"].values())
        decided = baselines.positions(baselines.ridge, bars[:last], first, fee)
        parts.append(pd.Series(decided, bars.index[first - 1 : last]))
    # A backtest ends with its positions' last bar.
    return pd.concat(parts).reindex(bars.index[bars.index >= parts[0].index[0]], method="ffill")


def figures(metrics: Run) -> Run:
    kept = {name: metrics["agent"][name] for name in ("return", "sharpe", "exposure", "trades")}
    return kept | {"edge": metrics["verdict"]["edge"]}


def measure(folder: str, job: Run) -> Run:
    file, fee, is_walked = CASES[job["case"]]
    bars = load_bars(Path(folder) / file) if file else demo_bars()
    with tempfile.TemporaryDirectory() as work, tempfile.TemporaryDirectory() as other:
        ours = (walk_forward if is_walked else train)(
            bars, fee=fee, seeds=5, jobs=1, out=f"{work}/run", progress=False
        ).metrics
        positions = ridge_positions(bars, ours["folds"], fee)
        theirs = backtest(bars, positions, fee=fee, out=f"{other}/run", progress=False).metrics
    assert formatting.dates(ours["test"]) == formatting.dates(theirs["test"])
    return {
        "case": job["case"],
        "test": formatting.dates(ours["test"]),
        "agent": figures(ours),
        "seeds": [row["return"] for row in ours["seeds"]],
        "calibration": {name: ours["calibration"][name] for name in ("slope", "breached")},
        "ridge": figures(theirs),
        "buy_and_hold": {name: ours["buy_and_hold"][name] for name in ("return", "sharpe")},
    }


def line(result: Run) -> list[str]:
    def shown(name: str) -> str:
        own = result[name]
        return f"{formatting.figure(own['return'])}, {formatting.figure(own['sharpe'], 'sharpe')}"

    edges = [name for name in ("agent", "ridge") if result[name]["edge"]]
    return [
        *(result["case"], result["test"], shown("agent")),
        formatting.interval([min(result["seeds"]), max(result["seeds"])]),
        *(shown("ridge"), shown("buy_and_hold"), ", ".join(edges) or "none"),
        f"{result['calibration']['breached']:.1%}",
    ]


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("folder")
    arguments = parser.parse_args()
    jobs = [{"case": case} for case in CASES]
    results = harness.complete("walk_forward", jobs, partial(measure, arguments.folder), arguments)
    header = ["Prices", "Tested on", "Agent", "Range over seeds", "Ridge", "Buy-and-hold"]
    lines = [line(matching(results, case=case)[0]) for case in CASES]
    header += ["Edge shown", "5% quantile breached"]
    harness.publish("walk-forward", header, lines, "counterfactuals.md")


if __name__ == "__main__":
    main()
