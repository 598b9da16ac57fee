"""One agent on 20 assets: planted signals between them, random walks, and 20 real stocks.

    python -m benchmarks.trading.portfolio

A synthetic market has 2,500 daily bars to learn from and 1,500 to test on, at 5 bp, and is scored
on expected profit after costs. The stocks are skfolio's. It can be stopped and started again.
"""

import statistics
import tempfile
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.shared import baselines, harness
from benchmarks.shared.harness import Run, matching
from benchmarks.shared.known_series import BP, Series, best_positions
from fox_agent.evaluation import formatting
from fox_agent.experiment import train, walk_forward
from fox_envs import Features, with_peers, with_standing

ASSETS, BARS, KNOWN, VALIDATION, FEE = 20, 4_000, 2_500, 500, 5 * BP
PLANTED = {
    "reversal": "The last 3 bars' losers gain on the winners",
    "momentum": "The last 30 bars' winners go on winning",
    "score": "A column's rank among the assets tells the next return",
}
PAGE = "instruments.md"


def market(kind: str, seed: int) -> dict[str, Series]:
    """Assets that share a market factor. A signal's expected returns add up to 0 at each bar."""
    random = np.random.default_rng([seed, *kind.encode()])
    shape, strength = (BARS, ASSETS), random.uniform(10, 20) * BP
    factor = random.standard_t(5, (BARS, 1)) * 0.007 * random.uniform(0.7, 1.3, ASSETS)
    returns = factor + random.standard_t(5, shape) * random.uniform(0.008, 0.016, ASSETS)
    scores = pd.DataFrame(random.normal(size=shape)).ewm(span=10).mean().to_numpy()
    scores = scores + random.normal(size=(BARS, 1)).cumsum(0)  # so that a level tells nothing
    expected = np.zeros(shape)
    for t in range(30, BARS - 1) if kind in PLANTED else ():
        past = {"reversal": -returns[t - 2 : t + 1], "momentum": returns[t - 29 : t + 1]}
        ranks = (past[kind].sum(0) if kind in past else scores[t]).argsort().argsort()
        expected[t] = strength * (ranks - ranks.mean()) / ranks.std()
        returns[t + 1] += expected[t]
    # Each bar's return runs from its open to the next one, and a night takes a little of it.
    opens = 100 * np.cumprod(np.vstack([np.ones(ASSETS), 1 + returns]), 0)
    closes = opens[1:] / (1 + random.normal(0, 0.001, shape))
    wicks = 1 + np.abs(random.normal(0, 0.004, (2, *shape)))
    columns = {
        "open": opens[:-1],
        "high": np.maximum(opens[:-1], closes) * wicks[0],
        "low": np.minimum(opens[:-1], closes) / wicks[1],
        "close": closes,
        "volume": random.lognormal(13, 0.5, shape),
    } | ({"score": scores} if kind == "score" else {})
    times, series = pd.bdate_range("2005-01-03", periods=BARS), {}
    for i in range(ASSETS):
        bars = pd.DataFrame({name: values[:, i] for name, values in columns.items()}, times)
        series[f"asset_{i}"] = Series(bars, expected[:, i], np.zeros(BARS, int), FEE)
    return series


def pooled_ridge(assets: dict[str, pd.DataFrame], extra: list[str]) -> list[np.ndarray]:
    """One regression for all assets on the agent's features, with its penalty from validation."""
    frames = list(with_peers(with_standing(assets, extra)).values())
    features = Features.fit(frames[0][:KNOWN], list(frames[0].columns[5:]), extended=True)
    x = np.stack([features.transform(bars) for bars in frames], 1).astype(float)
    x = ((x - x[:KNOWN].mean((0, 1))) / x[:KNOWN].std((0, 1)).clip(1e-9)).clip(-4, 4)
    y = np.stack([bars["open"].pct_change().shift(-2) for bars in frames], 1)
    y -= y.mean(1, keepdims=True)  # the market's move is noise to a signal between assets

    def pooled(first: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        return np.concatenate(x[first:stop]), y[first:stop].ravel()

    def fitted(stop: int) -> baselines.Forecasts:
        inputs, targets = pooled(baselines.LOOKBACK, stop)
        return baselines.ridge(inputs, targets, np.ones(len(targets)))

    inputs, targets = pooled(KNOWN - VALIDATION, KNOWN - 2)
    size = ((fitted(KNOWN - VALIDATION)(inputs) - targets) ** 2).sum(1).argmin()
    model, context = fitted(KNOWN - 2), np.zeros(BARS, int)
    forecasts = (model(x[:, i])[size] for i in range(ASSETS))
    return [best_positions(each, context, FEE, KNOWN - 1, KNOWN)[:-1] for each in forecasts]


def synthetic(kind: str, seed: int, folder: str) -> Run:
    series, extra = market(kind, seed), ["score"] * (kind == "score")
    assets = {name: each.bars for name, each in series.items()}
    times = assets["asset_0"].index
    split = {"validation_start": str(times[KNOWN - VALIDATION]), "test_start": str(times[KNOWN])}
    run = train(
        assets, portfolio=True, fee=FEE, extra=extra, **split, jobs=1, out=folder, progress=False
    )
    held = run.positions.loc[times[KNOWN] :]
    decided = {
        "best": [each.best(KNOWN - 1) for each in series.values()],
        "agent": [ASSETS * held[name]["agent"].to_numpy() for name in series],
        "ridge": pooled_ridge(assets, extra),
    }
    profits = {
        name: statistics.mean(
            each.profit(own, KNOWN - 1) for each, own in zip(series.values(), taken, strict=True)
        )
        for name, taken in decided.items()
    }
    return profits | {"edge": run.metrics["verdict"]["edge"]}


def stocks(positions: list[int], folder: str) -> Run:
    from skfolio.datasets import load_sp500_dataset

    metrics = walk_forward(
        load_sp500_dataset(),
        adjust=False,  # They are adjusted, and Apple's real halving in 2000 looks like a split.
        portfolio=True,
        positions=positions,
        fee=FEE,
        jobs=1,
        out=folder,
        progress=False,
    ).metrics
    shown = ("annual_return", "sharpe", "max_drawdown", "exposure")
    return {
        "test": formatting.dates(metrics["test"]),
        "headline": metrics["verdict"]["headline"],
        **{who: {name: metrics[who][name] for name in shown} for who in ("agent", "buy_and_hold")},
    }


def measure(job: Run) -> Run:
    harness.one_quiet_thread()
    with tempfile.TemporaryDirectory() as folder:
        if job["kind"] == "stocks":
            return job | stocks(job["positions"], f"{folder}/run")
        return job | synthetic(job["kind"], job["seed"], f"{folder}/run")


def publish(results: list[Run]) -> None:
    lines = []
    for kind, label in (PLANTED | {"walk": "Random walks, in bp a bar"}).items():
        rows = matching(results, kind=kind)
        shares = [
            harness.spread([row[name] / row["best"] for row in rows], ".0%")
            if kind in PLANTED
            else harness.spread([row[name] / BP for row in rows], ".2f")
            for name in ("agent", "ridge")
        ]
        lines.append([label, *shares, f"{sum(row['edge'] for row in rows)} of {len(rows)}"])
    harness.publish("portfolio", ["Signal", "Agent", "Pooled ridge", "Edge shown"], lines, PAGE)

    def figures(own: dict[str, Any]) -> list[str]:
        return [formatting.figure(value, name) for name, value in own.items()]

    runs = matching(results, kind="stocks")
    lines = [
        [f"Agent, positions {run['positions']}", *figures(run["agent"]), run["headline"]]
        for run in runs
    ]
    lines.append(["Equal weight", *figures(runs[0]["buy_and_hold"]), ""])
    header = [runs[0]["test"], "Return a year", "Sharpe", "Drawdown", "Exposure", "Verdict"]
    harness.publish("stocks", header, lines, PAGE)


def main() -> None:
    arguments = harness.parser(__doc__).parse_args()
    counts = dict.fromkeys(PLANTED, 3) | {"walk": 5}
    jobs: list[Run] = [{"kind": kind, "seed": n} for kind in counts for n in range(counts[kind])]
    jobs += [{"kind": "stocks", "positions": menu} for menu in ([-1, 0, 1], [0, 1])]
    publish(harness.complete("portfolio", jobs, measure, arguments))


if __name__ == "__main__":
    main()
