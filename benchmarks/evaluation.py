"""Time to validate and to test an agent on 3,000,000 bars, beside an earlier checkout.

    git worktree add ../earlier COMMIT
    python benchmarks/evaluation.py ../earlier

Each agent trains for 40,000 steps in a process of its own, and every validation of that run is
timed. So is the test, with its report and files. It rewrites its table in docs/trading.md.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from agent_runs import cpu_name, publish
from random_walks import random_walk

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks/results/evaluation.json"
BARS, STEPS = 3_000_000, 40_000


def measure(settings: dict) -> dict[str, float]:
    """CPU seconds, with whichever fox-agent is on the path."""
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
    run = train(bars, steps=STEPS, fee=1e-5, out="run", progress=False, **settings)
    start = time.process_time()
    results = run.evaluate(progress=False)
    return {
        "validation": sum(validations),
        "test": time.process_time() - start,
        "validations": len(validations),
        "trades": results.metrics["agent"]["trades"],
    }


def in_checkout(root: Path, **settings: bool) -> dict[str, float]:
    paths = os.pathsep.join(str(root / part) for part in ("", "kernels", "callbacks", "envs"))
    with tempfile.TemporaryDirectory() as work:
        output = subprocess.check_output(
            [sys.executable, Path(__file__).resolve(), "--measure", json.dumps(settings)],
            cwd=work,
            env=os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"},
        )
    return json.loads(output)


def main(earlier: Path) -> None:
    found = {
        "The earlier release": in_checkout(earlier.resolve()),
        "The default agent": in_checkout(ROOT),
        "`--no-counterfactual`": in_checkout(ROOT, counterfactual=False),
    }
    RESULTS.write_text(json.dumps({"cpu": cpu_name(), **found}, indent=1) + "\n")
    seconds = [np.r_[own["validation"], own["test"]] for own in found.values()]
    seconds = [np.r_[each, each.sum()] for each in seconds]
    rows = [
        [
            name,
            *(f"{now:.1f} ({then / now:.1f}x)" for then, now in zip(seconds[0], each, strict=True)),
            f"{own['trades']:,.0f}",
        ]
        for (name, own), each in zip(found.items(), seconds, strict=True)
    ]
    header = ["Agent", "All validations", "The test", "Both", "Trades in the test"]
    publish("evaluation", header, rows, "trading.md")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(measure(json.loads(sys.argv[2]))))
    elif len(sys.argv) == 2:
        main(Path(sys.argv[1]))
    else:
        raise SystemExit(__doc__)
