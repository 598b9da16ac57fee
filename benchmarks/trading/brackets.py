"""Bracket orders and the shaped reward, beside the default agent on the same series.

    python -m benchmarks.trading.brackets [--jobs 2]

The series are those of signals.py, with the highs and lows of a martingale, and three more on
which stops or take-profits pay. The defaults were tuned on seeds from 100 up.
"""

import statistics
import tempfile
import time
from typing import Any

import numpy as np
from scipy import stats

from benchmarks.shared import harness, known_series
from benchmarks.shared.harness import Run, matching
from benchmarks.shared.known_series import BP, MAIN, MORE, PATHS, Series
from benchmarks.trading.signals import KNOWN, PAGE, trained

AGENTS: dict[str, dict[str, Any]] = {
    "Default": {},
    "Shaped": {"reward": "shaped"},
    "Brackets": {"bracket": True},
    "Both": {"bracket": True, "reward": "shaped"},
}
BLOCKS = 40  # of the test, for the interval of a realised return


def series_of(kind: str, seed: int) -> Series:
    if kind in PATHS:
        return known_series.with_paths(kind, seed)
    return known_series.make(kind, seed, fair=True)


def expected_profit(run: Any, series: Series) -> float:
    """A bar, after the costs that were paid. A trade that a level ends earns half of that bar."""
    times = series.bars.index[KNOWN:]
    exposure, trades = run.positions["seed_0"].loc[times], run.trades
    exits = trades[trades["reason"] == "stop or target"]
    held = np.where(exits["side"] == "sell", 1, -1) * exits["value"] / exits["equity_at_close"]
    expected = series.expected[KNOWN - 1 : -1]
    earned = exposure.to_numpy() @ expected
    earned += held.to_numpy() @ expected[times.get_indexer(exits["time"])] / 2
    return float(earned - (trades["cost"] / trades["equity_at_close"]).sum()) / len(times)


def measure(job: Run, **settings: Any) -> Run:
    harness.one_quiet_thread()
    series, started = series_of(job["kind"], job["seed"]), time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        run = trained(series, folder, 1, **AGENTS[job["agent"]] | settings)
        returns = np.diff(np.log(run.equity["seed_0"].to_numpy()))
        blocks = [round(float(each.mean()), 7) for each in np.array_split(returns, BLOCKS)]
        found = {"profit": expected_profit(run, series), "curve": blocks}
    return job | found | {"cpu_seconds": round(time.process_time() - started, 1)}


def publish(results: list[Run]) -> None:
    def profit(kind: str, agent: str) -> float:
        return statistics.mean(row["profit"] for row in matching(results, kind=kind, agent=agent))

    others = list(AGENTS)[1:]
    shares = {k: [profit(k, agent) / profit(k, "Default") for agent in others] for k in MAIN | MORE}
    lines = [
        [kind.replace("_", " "), f"{profit(kind, 'Default') / BP:.2f}", *(f"{x:.0%}" for x in row)]
        for kind, row in shares.items()
    ]
    lines.append(["**Mean**", "", *(f"{x:.0%}" for x in np.mean([*shares.values()], 0))])
    losses = [f"{profit('noise', agent) / BP:.2f}" for agent in AGENTS]
    lines.append(["noise, in bp a bar", *losses])
    harness.publish("brackets", ["Signal", "Default, bp a bar", *others], lines, PAGE)

    lines, by_seed = [], sorted(results, key=lambda row: row["seed"])
    for kind in PATHS:
        default, both = (
            np.ravel([row["curve"] for row in matching(by_seed, kind=kind, agent=agent)]) / BP
            for agent in ("Default", "Both")
        )
        low, high = stats.ttest_rel(both, default).confidence_interval()
        gain = f"{(both - default).mean():+.1f} ({low:+.1f} to {high:+.1f})"
        lines.append([kind, f"{default.mean():.1f}", f"{both.mean():.1f}", gain])
    header = ["Series", "Default, bp a bar", "Brackets, shaped", "Gain, with its 95% interval"]
    harness.publish("paths", header, lines, PAGE)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--seeds", type=int, default=1, help="series of each kind")
    arguments = parser.parse_args()
    jobs = [
        {"kind": kind, "seed": seed, "agent": agent}
        for kind in (*MAIN, *MORE, "noise", *PATHS)
        for seed in range(arguments.seeds * (2 if kind == "noise" else 1))
        for agent in (("Default", "Both") if kind in PATHS else AGENTS)
    ]
    publish(harness.complete("brackets", jobs, measure, arguments))


if __name__ == "__main__":
    main()
