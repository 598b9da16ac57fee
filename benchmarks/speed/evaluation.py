"""Time to validate and to test an agent on 3,000,000 bars.

    python -m benchmarks.speed.evaluation

Each agent trains for 40,000 steps in a process of its own, and every validation of that run is
timed. So is the test, with its report and files. It rewrites its table in docs/trading.md.
"""

import json
import multiprocessing
import tempfile
import time

import numpy as np
import pandas as pd

from benchmarks.shared.harness import RESULTS, cpu_name, publish
from benchmarks.shared.random_walks import random_walk

AGENTS = {"The default agent": {}, "`--no-counterfactual`": {"counterfactual": False}}
BARS, STEPS = 3_000_000, 40_000


def measure(settings: dict) -> dict[str, float]:
    """CPU seconds."""
    from fox_agent import C51
    from fox_agent.experiment import train

    def timed(agent: C51, validate=C51.validate) -> float | None:
        start = time.process_time()
        score = validate(agent)
        validations.append(time.process_time() - start)
        return score

    validations: list[float] = []
    C51.validate = timed
    bars = random_walk(BARS, seed=0, volatility=5e-4, spacing="min")
    # A reversal, so that every agent has something to trade.
    undone = np.exp(-0.1 * np.log(bars["close"]).diff().shift().fillna(0.0).cumsum())
    prices = {"close": bars["close"] * undone, "open": bars["open"] * undone.shift(fill_value=1)}
    ends = pd.DataFrame(prices)
    bars = bars.assign(**prices, high=ends.max(axis=1) * 1.0001, low=ends.min(axis=1) / 1.0001)
    with tempfile.TemporaryDirectory() as folder:
        run = train(bars, steps=STEPS, fee=1e-5, out=f"{folder}/run", progress=False, **settings)
        start = time.process_time()
        results = run.evaluate(progress=False)
        return {
            "validation": sum(validations),
            "test": time.process_time() - start,
            "validations": len(validations),
            "trades": results.metrics["agent"]["trades"],
        }


def main() -> None:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        found = dict(zip(AGENTS, pool.map(measure, AGENTS.values(), 1), strict=True))
    text = json.dumps({"cpu": cpu_name(), **found}, indent=1)
    (RESULTS / "evaluation.json").write_text(text + "\n")
    rows = [
        [name, f"{own['validation']:.1f}", f"{own['test']:.1f}", f"{own['trades']:,.0f}"]
        for name, own in found.items()
    ]
    header = [f"Agent, on {cpu_name()}", "All validations", "The test", "Trades in the test"]
    publish("evaluation", header, rows, "trading.md")


if __name__ == "__main__":
    main()
