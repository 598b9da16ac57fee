"""Time to validate and to test an agent on 3,000,000 bars, beside an earlier checkout.

    git worktree add ../earlier COMMIT
    python benchmarks/evaluation.py ../earlier

Each checkout trains its own default agent briefly, in a process of its own. Then 25 passes over
the validation period are timed, and the test with its report and files. It rewrites
its table in docs/trading.md.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from agent_runs import cpu_name, publish
from random_walks import random_walk

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks/results/evaluation.json"
BARS, STEPS, VALIDATIONS = 3_000_000, 40_000, 25


def measure(work: Path, count: int) -> dict[str, float]:
    """CPU seconds, with whichever fox-agent is on the path."""
    from fox_agent.evaluation.backtest import Segment, log_return_of
    from fox_agent.experiment import train
    from fox_agent.experiment.dataset import Dataset
    from fox_agent.experiment.folder import RunFolder

    bars = random_walk(count, seed=0, volatility=5e-4, spacing="min")
    run = train(bars, steps=STEPS, validations=1, fee=1e-5, out=work / "run", progress=False)
    agent, dataset = run.agent(), Dataset.load(RunFolder.open(run.path))
    segment = Segment(dataset.folds[0].validation, dataset.features[0], agent.predict)
    start = time.process_time()
    for _ in range(VALIDATIONS):
        log_return_of(dataset.market, segment)
    validated = time.process_time()
    results = run.evaluate(progress=False)
    seconds = {"validation": validated - start, "test": time.process_time() - validated}
    return seconds | {"trades": results.metrics["agent"]["trades"]}


def in_checkout(root: Path) -> dict[str, float]:
    paths = os.pathsep.join(str(root / part) for part in ("", "kernels", "callbacks", "envs"))
    with tempfile.TemporaryDirectory() as work:
        output = subprocess.check_output(
            [sys.executable, __file__, "--measure", str(BARS)],
            cwd=work,
            env=os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"},
        )
    return json.loads(output)


def main(earlier: Path) -> None:
    found = {"Earlier": in_checkout(earlier.resolve()), "This version": in_checkout(ROOT)}
    RESULTS.write_text(json.dumps({"cpu": cpu_name(), **found}, indent=1) + "\n")
    for own in found.values():
        own["both"] = own["validation"] + own["test"]
    parts, (before, now) = ("validation", "test", "both"), found.values()
    rows = [
        *(
            [n, *(f"{own[p]:.1f}" for p in parts), f"{own['trades']:,.0f}"]
            for n, own in found.items()
        ),
        ["Times faster", *(f"{before[part] / now[part]:.1f}" for part in parts), ""],
    ]
    header = ["", f"{VALIDATIONS} validations", "The test", "Both", "Trades in the test"]
    publish("evaluation", header, rows, "trading.md")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(measure(Path(), int(sys.argv[2]))))
    elif len(sys.argv) == 2:
        main(Path(sys.argv[1]))
    else:
        raise SystemExit(__doc__)
