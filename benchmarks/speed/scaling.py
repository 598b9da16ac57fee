"""Env steps per second in one process and in two, with a thread each.

Each run is launched with torchrun, and timed from its second epoch on.

    python -m benchmarks.speed.scaling [--fresh]
"""

import os
import statistics
import subprocess
import sys
import time
from typing import Any

from benchmarks.shared import harness

# An env, the agent's settings, and the env steps of a run.
CASES: dict[str, tuple[str, dict[str, Any], int]] = {
    "CartPole, defaults": ("CartPole-v1", {}, 16_000),
    "CartPole, two layers of 512": ("CartPole-v1", {"hidden_sizes": (512, 512)}, 6_000),
}


def measure() -> None:
    """Prints the speed of each case, on rank 0."""
    from pytorch_lightning import Callback

    from fox_agent import C51

    harness.one_quiet_thread()
    ends: list[tuple[int, float]] = []

    class Clock(Callback):
        def on_train_epoch_end(self, trainer: Any, agent: Any) -> None:
            ends.append((agent.env_steps, time.perf_counter()))

    size = int(os.environ["WORLD_SIZE"])
    for env, settings, steps in CASES.values():
        ends.clear()
        agent = C51(env, seed=0, eval_episodes=0, **settings)
        harness.fit(agent, steps, [Clock()], devices=size, strategy="ddp" if size > 1 else "auto")
        if agent.global_rank == 0:
            print("speed", (ends[-1][0] - ends[0][0]) / (ends[-1][1] - ends[0][1]))


def run(job: harness.Run) -> harness.Run:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    command = [*torchrun, f"--nproc-per-node={job['processes']}", "-m", __spec__.name]
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    speeds = [float(line.split()[1]) for line in lines.splitlines() if line.startswith("speed")]
    return job | dict(zip(CASES, speeds, strict=True))


def main() -> None:
    jobs = [{"processes": size, "repeat": repeat} for repeat in range(3) for size in (1, 2)]
    results = harness.complete("scaling", jobs, run, harness.parser(__doc__).parse_args())
    rows = []
    for case in CASES:
        one, two = ([r[case] for r in harness.matching(results, processes=size)] for size in (1, 2))
        gain = statistics.median(two) / statistics.median(one)
        rows.append(
            [case, harness.spread(one, ",.0f"), harness.spread(two, ",.0f"), f"{gain:.2f}x"]
        )
    harness.publish("scaling", ["Env steps per second", "One process", "Two", "Gain"], rows)


if __name__ == "__main__":
    measure() if "LOCAL_RANK" in os.environ else main()
