"""What an encoder of one's own costs, beside the default network and the plain update.

    python -m benchmarks.speed.encoders

The work is that of throughput.py. The agents take turns in one process, on one thread.
"""

import json
import statistics
import time
from collections.abc import Callable
from typing import Any

from torch import nn

from benchmarks.shared import harness

STEPS, ROUNDS = 10_000, 3
AGENTS: dict[str, Callable[[], dict[str, Any]]] = {
    "The default network": dict,
    "`encoder=nn.Identity()`": lambda: {"encoder": nn.Identity()},
    "`encoder=nn.Linear(4, 32)`": lambda: {"encoder": nn.Linear(4, 32)},
    "The default network, `fused=False`": lambda: {"fused": False},
}


def seconds(name: str, seed: int, steps: int) -> float:
    started = time.process_time()
    harness.trained("CartPole-v1", seed, steps, updates_per_step=1, **AGENTS[name]())
    return time.process_time() - started


def main() -> None:
    for name in AGENTS:
        seconds(name, 100, 2_000)
    rounds = [{name: seconds(name, seed, STEPS) for name in AGENTS} for seed in range(ROUNDS)]
    medians = {name: round(statistics.median(each[name] for each in rounds), 2) for name in AGENTS}
    text = json.dumps({"seconds": medians, "cpu": harness.cpu_name()}, indent=1)
    (harness.RESULTS / "encoders.json").write_text(text + "\n")
    default = next(iter(medians.values()))
    rows = [[name, f"{each:.1f}", f"{each / default:.1f}"] for name, each in medians.items()]
    header = [f"{STEPS:,} steps, on {harness.cpu_name()}", "Seconds", "Times as long"]
    harness.publish("encoders", header, rows)


if __name__ == "__main__":
    main()
