"""How often `backtest` claims an edge for strategies that have none, and for those that have one.

    python -m benchmarks.trading.verdict

No agent is trained: the planted series are traded by a rule that knows the process, so a miss is
the verdict's. The peer is a one-sided t-test of the mean return at 5%. It rewrites its table in
docs/verdict.md.
"""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

from benchmarks.shared import known_series
from benchmarks.shared.harness import cpu_name, publish
from benchmarks.shared.random_walks import random_walk
from benchmarks.trading import edge
from fox_agent.experiment import backtest

RESULTS = Path(__file__).parents[1] / "results" / "verdict.json"
STRATEGIES, PLANTED, KNOWN_BARS = 200, 5, 20_000
Case = tuple[str, pd.DataFrame, pd.Series, float]


def random_strategy(close: pd.Series, rng: np.random.Generator) -> pd.Series:
    """Coin flips, a cross, a breakout or a stretch, at any speed and size, perhaps long only."""
    span = int(np.exp(rng.uniform(0.7, 4)))
    flips = np.repeat(rng.choice([-1, 0, 1], len(close)), span)[: len(close)]
    high, low = (close == close.rolling(span).max()), (close == close.rolling(span).min())
    rules = [
        pd.Series(flips, close.index),
        np.sign(close.rolling(span).mean() - close.rolling(3 * span).mean()),
        (1.0 * high - low).replace(0, np.nan).ffill(),
        ((close - close.rolling(span).mean()) / close.rolling(span).std()).clip(-1, 1),
    ]
    targets = rules[rng.integers(len(rules))] * rng.choice([-1, 1]) * rng.choice([0.1, 1, 2])
    return targets.fillna(0.0).clip(lower=rng.choice([0, -np.inf]))


def cases() -> Iterator[Case]:
    for seed in range(STRATEGIES):
        rng = np.random.default_rng([1, seed])
        bars = random_walk(int(rng.choice([250, 1_000, 4_000])), [0, seed])
        yield "Random strategies, no costs", bars, random_strategy(bars["close"], rng), 0.0
    for seed in range(PLANTED):
        bars = edge.synthetic_bars(edge.KINDS["planted"][0], [0, seed])[-2_000:]
        yield "`edge.py`, planted", bars, np.sign(bars["close"].diff()), 5e-4
    for kind in [kind for kind in known_series.KINDS if kind not in ("noise", "drift", "crashes")]:
        for seed in range(PLANTED):
            series = known_series.make(kind, seed, KNOWN_BARS)
            targets = pd.Series(series.best(0), series.bars.index)
            yield f"`{kind}`", series.bars, targets, series.fee


def main() -> None:
    rows = []
    for label, bars, targets, fee in cases():
        with tempfile.TemporaryDirectory() as folder:
            run = backtest(bars, targets, fee=fee, out=Path(folder) / "run", progress=False)
            verdict, returns = run.metrics["verdict"], run.equity["agent"].pct_change().dropna()
        naive = bool(stats.ttest_1samp(returns, 0, alternative="greater").pvalue < 0.05)
        rows.append(
            {"label": label, "t_test": naive, **{k: verdict[k] for k in ("edge", "headline")}}
        )
        print(rows[-1], flush=True)
    groups = pd.DataFrame(rows).groupby("label", sort=False)
    headlines = {label: own["headline"].value_counts().to_dict() for label, own in groups}
    RESULTS.write_text(json.dumps({"cpu": cpu_name(), "headlines": headlines}, indent=1) + "\n")
    table = [
        [label, *(f"{own[column].sum()} of {len(own)}" for column in ("edge", "t_test"))]
        for label, own in groups
    ]
    publish("verdict", ["Prices and strategy", "Edge claimed", "t-test"], table, "verdict.md")


if __name__ == "__main__":
    main()
