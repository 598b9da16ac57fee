"""A memory-mapped `PrioritizedReplay` of twice the memory that its process is allowed. Linux only.

    python -m benchmarks.speed.mapped [folder]

The cap is `ulimit -d` on the whole process, torch included. The system does not count a file's
pages towards it, so the peak resident size while filling and sampling is reported too. Every row
that is drawn is checked. Times are CPU time, without waits for the disk. The folder needs 4 GiB.
"""

import json
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.shared.harness import cpu_name, publish
from fox_agent.replay import PrioritizedReplay

CAP, ROW, BATCH, CHUNK, CYCLES = 2**30, 2**13, 256, 1_024, 200
CAPACITY = 2 * CAP // ROW
RESULTS = Path(__file__).parents[1] / "results" / "mapped.json"
LINES = {
    "cap_mib": ("Memory allowed", "MiB"),
    "buffer_mib": ("Rows", "MiB"),
    "peak_resident_mib": ("Peak resident size", "MiB"),
    "add_mib_per_s": ("Filling", "MiB/s"),
    "cycle_ms": (f"Sample and update {BATCH}", "ms"),
}


def rows(ids: np.ndarray) -> np.ndarray:
    return ids[:, None] * 1_000_003 + np.arange(ROW // 8)


def cycle_seconds(replay: PrioritizedReplay, count: int) -> float:
    seconds = 0.0
    for _ in range(count):
        errors, start = torch.rand(BATCH), time.process_time()
        batch = replay.sample(BATCH)
        replay.update_priorities(batch.indices, errors)
        seconds += time.process_time() - start
        if not np.array_equal(batch.data["x"], rows(batch.indices.numpy())):
            raise SystemExit("A row that was drawn differs from the one added.")
    return seconds / count


def measure(folder: Path) -> dict[str, float]:
    try:
        PrioritizedReplay(CAPACITY).add(x=rows(np.arange(1)))
    except MemoryError:
        pass
    else:
        raise SystemExit("The cap does not bind: the buffer fitted in memory.")
    replay, start = PrioritizedReplay(CAPACITY, seed=0, directory=folder), time.process_time()
    added = CAPACITY + CAPACITY // 8
    for first in range(0, added, CHUNK):
        replay.add(x=rows(np.arange(first, first + CHUNK)))
    filling = time.process_time() - start
    cycle_seconds(replay, 1)
    result = {
        "cap_mib": CAP >> 20,
        "buffer_mib": replay.nbytes >> 20,
        "add_mib_per_s": round(added * ROW / 2**20 / filling),
        "cycle_ms": round(1e3 * cycle_seconds(replay, CYCLES), 2),
        "peak_resident_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10,
    }
    replay.save(folder / "replay.pt")
    del replay
    cycle_seconds(PrioritizedReplay.load(folder / "replay.pt", directory=folder), 20)
    return result


def main() -> None:
    torch.set_num_threads(1)
    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else ".") as folder:
        result = {"cpu": cpu_name(), **measure(Path(folder))}
    RESULTS.write_text(json.dumps(result, indent=1) + "\n")
    lines = [[label, f"{result[key]:,} {unit}"] for key, (label, unit) in LINES.items()]
    publish("mapped", [f"On {result['cpu']}", "Measured"], lines, "replay.md")


if __name__ == "__main__":
    main()
