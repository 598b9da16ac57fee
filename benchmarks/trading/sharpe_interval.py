"""How often the 95% interval of the Sharpe ratio covers the true ratio.

    python -m benchmarks.trading.sharpe_interval

Each kind's true ratio is that of 2,000,000 bars. The peer is the textbook interval for independent
normal returns (Lo 2002). It rewrites its table in docs/verdict.md.
"""

import json
from pathlib import Path

import numpy as np
from scipy import signal

from benchmarks.shared.harness import cpu_name, publish
from fox_agent.evaluation.bootstrap import metric_intervals

RESULTS = Path(__file__).parents[1] / "results" / "sharpe_interval.json"
SAMPLES, LENGTHS, LONG, PER_YEAR = 1_000, (60, 250), 2_000_000, 252


def heavy(rng: np.random.Generator, count: int) -> np.ndarray:
    return rng.standard_t(4, count) / 2**0.5


def clustered(rng: np.random.Generator, count: int) -> np.ndarray:
    mood = signal.lfilter([0.31], [1, -0.95], rng.normal(size=count))
    return heavy(rng, count) * np.exp(0.4 * mood - 0.16)


def mostly_flat(rng: np.random.Generator, count: int) -> np.ndarray:
    """In the market on a third of the bars, in stays of 5."""
    return heavy(rng, count) * np.repeat(rng.random(count // 5) < 1 / 3, 5)


KINDS = {
    "Normal": lambda rng, count: rng.normal(size=count),
    "Heavy tails": heavy,
    "Heavy tails, clustered": clustered,
    "Skewed to losses": lambda rng, count: (2 - rng.gamma(2, size=count)) / 2**0.5,
    "Autocorrelated at 0.2": lambda rng, n: signal.lfilter([1], [1, -0.2], rng.normal(size=n)),
    "Mostly flat": mostly_flat,
}


def coverage(returns: np.ndarray, bars: int) -> dict[str, float]:
    truth = returns.mean() / returns.std()
    ours, textbook = [], []
    for sample in returns[: SAMPLES * bars].reshape(SAMPLES, bars):
        if bounds := metric_intervals(np.log1p(sample)[None], PER_YEAR, 0.95).get("sharpe"):
            ours.append(bounds[0] <= truth * PER_YEAR**0.5 <= bounds[1])
        ratio = sample.mean() / sample.std(ddof=1) if sample.any() else 0.0
        textbook.append(abs(ratio - truth) <= 1.96 * np.sqrt((1 + ratio**2 / 2) / bars))
    return {"given": len(ours), "covered": np.mean(ours), "textbook": np.mean(textbook)}


def main() -> None:
    found = {}
    for seed, (kind, draw) in enumerate(KINDS.items()):
        shocks = draw(np.random.default_rng(seed), LONG)
        returns = (0.01 * shocks + 6e-4 * (shocks != 0)).clip(-0.5, 0.5)
        found[kind] = {bars: coverage(returns, bars) for bars in LENGTHS}
    RESULTS.write_text(json.dumps({"cpu": cpu_name(), "coverage": found}, indent=1) + "\n")
    header = ["Returns", *(f"{bars} bars{peer}" for bars in LENGTHS for peer in ("", ", textbook"))]
    rows = [
        [kind, *(f"{own[bars][key]:.1%}" for bars in LENGTHS for key in ("covered", "textbook"))]
        for kind, own in found.items()
    ]
    publish("sharpe_interval", header, rows, "verdict.md")


if __name__ == "__main__":
    main()
