"""What each way of extending the agent costs, beside the default and the plain update.

    python -m benchmarks.speed.update_paths

The work is that of throughput.py. The agents take turns in one process, on one thread.
"""

import json
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from benchmarks.shared import harness
from benchmarks.speed.throughput import ENV, STEPS, WORK
from examples.munchausen import Munchausen
from examples.quantile_head import QuantileHead
from fox_agent import C51, Loss

ROUNDS = 3


class Overridden(C51):
    def compute_loss(self, batch: Any) -> Loss:
        return super().compute_loss(batch)


AGENTS: dict[str, Callable[..., Any]] = {
    "The default": partial(C51, ENV),
    '`head="scalar"`': partial(C51, ENV, head="scalar"),
    "`encoder=nn.Linear(4, 32)`": lambda **work: C51(ENV, encoder=nn.Linear(4, 32), **work),
    "`compute_loss` overridden, with the same loss": partial(Overridden, ENV),
    "The Munchausen example's `compute_loss`": partial(Munchausen, ENV),
    "The example's quantile head": lambda **work: C51(ENV, head=QuantileHead(), **work),
    "`fused=False`": partial(C51, ENV, fused=False),
}


def fit(name: str, seed: int, steps: int) -> tuple[float, str]:
    started = time.process_time()
    harness.fit(agent := AGENTS[name](seed=seed, **WORK), steps)
    return time.process_time() - started, agent.update_path


def main() -> None:
    harness.one_quiet_thread()
    paths = {name: fit(name, 100, 2_000)[1] for name in AGENTS}
    rounds = [{name: fit(name, seed, STEPS)[0] for name in AGENTS} for seed in range(ROUNDS)]
    medians = {name: round(statistics.median(each[name] for each in rounds), 2) for name in AGENTS}
    text = json.dumps({"seconds": medians, "cpu": harness.cpu_name()}, indent=1)
    (harness.RESULTS / "update_paths.json").write_text(text + "\n")
    default = medians["The default"]
    rows = [[n, f"`{paths[n]}`", f"{s:.1f}", f"{s / default:.1f}"] for n, s in medians.items()]
    header = [f"{STEPS:,} steps, on {harness.cpu_name()}", "Path", "Seconds", "Times as long"]
    harness.publish("update paths", header, rows)


if __name__ == "__main__":
    main()
