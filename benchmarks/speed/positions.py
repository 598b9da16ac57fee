"""Time and memory of `train` on the demo's bars, as the list of positions grows.

python -m benchmarks.speed.positions
"""

import multiprocessing
import resource
import tempfile
import time

import numpy as np

from benchmarks.shared import harness

COUNTS = (3, 21, 201, 301, 1_000)


def measure(count: int) -> list[str]:
    """In a process of its own, after a short run that pays for imports and compilation."""
    from fox_agent.experiment import train

    harness.one_quiet_thread()
    with tempfile.TemporaryDirectory() as folder:
        train(demo=True, steps=128, jobs=1, out=f"{folder}/first", progress=False)
        start, positions = time.process_time(), np.linspace(-2, 2, count)
        train(demo=True, positions=positions, jobs=1, out=f"{folder}/run", progress=False)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    return [f"{count:,}", f"{time.process_time() - start:.1f}", f"{peak:,.0f}"]


def main() -> None:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rows = pool.map(measure, COUNTS, chunksize=1)
    header = [f"Positions, on {harness.cpu_name()}", "CPU seconds", "Peak memory, MiB"]
    harness.publish("positions", header, rows, "sizing.md")


if __name__ == "__main__":
    main()
