"""The default price agent beside ridge regression and boosted trees, where the truth is known.

    python -m benchmarks.trading.signals

Each series has 8,000 hourly bars to learn from and 40,000 to test on. Positions are scored on
expected profit after costs, so the test's own luck does not count. It can be stopped and started
again. The defaults were tuned on seeds from 100 up.
"""

import re
import statistics
import tempfile
from typing import Any

import numpy as np

from benchmarks.shared import baselines, harness, known_series
from benchmarks.shared.harness import Run, matching
from benchmarks.shared.known_series import BP, MAIN, MORE, Series

KNOWN, VALIDATION = 8_000, 2_000
FIRST = KNOWN - 1  # the bar at whose close the test's first order is decided
LEVELS = (0.5, 0.25, 0.1, 0.05)
PAGE = "counterfactuals.md"
# What an effect must be of, to count as the planted one. A trend shows at several horizons.
_TRENDS = r"(trend|stretch)_\w+|close_in_channel"
TRUE_FEATURES = {
    "reversal": "return",
    "trend": _TRENDS,
    "switching": r"return \* volatility\w*",
    "hour": r"time_of_day\w*",
    "drift": r"\(drift\)",
    "weekday": "weekday",
    "big_moves": r"return( \* \w+)?",
    "volume": r"return \* relative_volume",
    "overnight": "overnight_gap",
    "one_column": "x7",
    "many_columns": r"x\d+",
    "two_columns": r"x1 \* x3",
    "pull_back": _TRENDS,
}


def trained(series: Series, folder: str, seeds: int, **settings: Any) -> Any:
    from fox_agent.experiment import train

    times = series.bars.index
    return train(
        series.bars,
        fee=series.fee,
        extra=list(series.bars.columns[5:]),
        validation_start=str(times[KNOWN - VALIDATION]),
        test_start=str(times[KNOWN]),
        seeds=seeds,
        jobs=1,
        out=folder,
        progress=False,
        **settings,
    )


def decided(results: Any, series: Series, seed: int = 0) -> np.ndarray:
    """What is held at a close was decided at the one before."""
    return results.positions[f"seed_{seed}"].loc[series.bars.index[KNOWN] :].to_numpy()


def calibration(run: Any, series: Series) -> Run:
    """Of the long position's return over the next bar, which no choice of action can flatter."""
    from fox_agent.evaluation.calibration import quantile_of
    from fox_envs import Features

    rows = Features.load(next(run.path.rglob("features.json"))).transform(series.bars)[FIRST:-2]
    atoms, masses = (each[:, 2] for each in run.agent(0).forecast(np.pad(rows, [(0, 0), (0, 1)])))
    realised = np.diff(np.log(series.bars["open"].to_numpy()))[KNOWN:]
    predicted, true = (np.expm1(atoms) * masses).sum(1), series.expected[FIRST:-2]
    return {
        "breached": float(np.mean(realised < quantile_of(atoms, masses))),
        # Through the origin, since drift alone leaves nothing to vary.
        "slope_through_0": float(predicted @ true / (predicted @ predicted)),
        "slope": float(np.polyfit(predicted, true, 1)[0]),
    }


def tails(positions: np.ndarray, series: Series) -> Run:
    moves = series.bars["open"].pct_change().to_numpy()[KNOWN + 1 :]
    returns = np.sort(positions[: len(moves)] * moves)
    return {
        "profit": series.profit(positions, FIRST),
        "exposure": float(np.abs(positions).mean()),
        "worst": float(returns[: len(returns) // 100].mean()),
    }


def measure(job: Run) -> Run:
    harness.one_quiet_thread()
    kind, has_gap = job["kind"], job["gap"]
    series = known_series.make(kind, job["seed"], gap_at=KNOWN // 2 if has_gap else None)
    found: Run = {"best": series.profit(series.best(FIRST), FIRST)}
    with tempfile.TemporaryDirectory() as folder:
        is_paired = kind in MAIN and not has_gap
        run = trained(series, folder, 1 + is_paired)
        positions = decided(run, series)
        found |= {"agent": series.profit(positions, FIRST), **calibration(run, series)}
        found["effects"] = run.explain()[["feature", "held"]][:3].to_numpy().tolist()
        if is_paired:
            found["agreement"] = float(np.mean(positions == decided(run, series, 1)))
        if kind == "crashes":
            found["levels"] = [tails(positions, series)] + [
                tails(decided(run.evaluate(cvar=level, progress=False), series), series)
                for level in LEVELS
            ]
    for model in () if has_gap or kind == "crashes" else (baselines.ridge, baselines.trees):
        theirs = baselines.positions(model, series.bars, KNOWN, series.fee)[:-1]
        found[model.__name__] = series.profit(theirs, FIRST)
    return job | found


def mean(rows: list[Run], name: str) -> float:
    return statistics.mean(row[name] for row in rows)


def share(rows: list[Run], name: str) -> float:
    return statistics.mean(row[name] / row["best"] for row in rows)


def publish(results: list[Run]) -> None:
    plain, names = matching(results, gap=False), ("agent", "ridge", "trees")

    def line(label: str, rows: list[Run], alone: bool = True) -> list[str]:
        shares = [f"{share(rows, name):.0%}" for name in names]
        slope = "slope_through_0" if label == "drift" else "slope"
        believed = [f"{mean(rows, slope):.2f}" if alone else "", f"{mean(rows, 'breached'):.1%}"]
        return [label, *shares, *believed]

    lines = []
    for label, kinds in (("**Mean of those five**", MAIN), ("**Mean of those eight**", MORE)):
        lines += [line(kind.replace("_", " "), matching(plain, kind=kind)) for kind in kinds]
        lines.append(line(label, [row for row in plain if row["kind"] in kinds], alone=False))
    noise = matching(plain, kind="noise")
    losses = [f"{mean(noise, name) / BP:.2f}" for name in names]
    lines.append(["noise, in bp a bar", *losses, "", f"{mean(noise, 'breached'):.1%}"])
    header = ["Signal", "Agent", "Ridge", "Trees", "Slope", "5% quantile breached"]
    harness.publish("signals", header, lines, PAGE)

    lines = []
    for kind in MAIN:
        rows, gapped = (matching(results, kind=kind, gap=gap) for gap in (False, True))
        agreements = [row["agreement"] for row in rows]
        change = f"{mean(gapped, 'agent') / mean(rows, 'agent') - 1:+.1%}"
        lines.append([kind, f"{mean(rows, 'agreement'):.0%} ({min(agreements):.0%})", change])
    header = ["Signal", "Bars on which two seeds agree (least)", "Profit's change from one gap"]
    harness.publish("steadiness", header, lines, PAGE)

    lines = []
    for kind, pattern in TRUE_FEATURES.items():
        lists = [row["effects"] for row in matching(plain, kind=kind)]
        found = [[held for name, held in each if re.fullmatch(pattern, name)] for each in lists]
        first = statistics.mode(each[0][0] for each in lists if each)
        counts = sum(map(bool, found)), sum("yes" in each for each in found)
        lines.append(
            [kind.replace("_", " "), f"`{first}`", *(f"{n} of {len(lists)}" for n in counts)]
        )
    empty = sum(not row["effects"] for row in noise)
    lines.append(["noise", f"nothing, in {empty} of {len(noise)}", "", ""])
    header = ["Signal", "Usually first", "True feature in the first three", "And held in the test"]
    harness.publish("explained", header, lines, "sizing.md")

    by_level = list(zip(*(row["levels"] for row in matching(plain, kind="crashes")), strict=True))
    lines = []
    for level, rows in zip(("the mean", *LEVELS), map(list, by_level), strict=True):
        profit, on_mean = mean(rows, "profit"), list(by_level[0])
        smaller = mean(on_mean, "worst") * profit / mean(on_mean, "profit")
        figures = (f"{each:.2%}" for each in (mean(rows, "worst"), smaller))
        lines.append([str(level), f"{profit / BP:.1f}", f"{mean(rows, 'exposure'):.0%}", *figures])
    header = ["Acting on", "Profit, bp a bar", "In the market", "Mean of the worst 1% of bars"]
    harness.publish("crashes", [*header, "The same, by trading smaller"], lines, PAGE)


def main() -> None:
    arguments = harness.parser(__doc__).parse_args()
    counts = dict.fromkeys(MAIN, 5) | {"noise": 10, "crashes": 3} | dict.fromkeys(MORE, 3)
    jobs = [
        {"kind": kind, "seed": seed, "gap": gap}
        for kind, count in counts.items()
        for seed in range(count)
        for gap in (False, True)[: 1 + (kind in MAIN)]
    ]
    publish(harness.complete("signals", jobs, measure, arguments))


if __name__ == "__main__":
    main()
