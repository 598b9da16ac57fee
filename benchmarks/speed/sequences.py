"""`TransitionReplay.sample_sequences` beside TorchRL's prioritized slice sampler.

    pip install -e '.[bench]'
    python -m benchmarks.speed.sequences

A cycle draws 256 sequences of 32 steps and updates the priority of every step. Both buffers hold
the same million steps, in episodes of 100 to 900, start from the same log-normal priorities and run
on one thread. TorchRL runs with each of its ways to treat an episode's end, with its cache on, and
the ratios are to the faster. Rounds are interleaved and timed in CPU time.
"""

import json
import logging
import platform
import statistics
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchrl.data
from tensordict import TensorDict

from benchmarks.shared.harness import cpu_name, publish
from fox_agent.replay import TransitionReplay

ENVS, STEPS, WIDTH, ALPHA, BETA = 64, 2**14, 32, 0.6, 0.4
BATCH, LENGTH = 256, 32
ROUNDS, ROUND_SECONDS = 7, 0.3
RESULTS = Path(__file__).parents[1] / "results" / "sequences.json"
MODES: dict[str, dict[str, Any]] = {
    "Diversity and top-K off": {"cooldown": 0, "topk_fraction": 0},
    "`cooldown=50`": {"cooldown": 50},
    "Defaults": {},
}
PEERS = {"TorchRL, whole slices": True, "TorchRL, short slices allowed": False}

Steps = dict[str, np.ndarray]
Cycle = Callable[[], int]
RNG = np.random.default_rng(0)
ERRORS = torch.from_numpy(RNG.lognormal(0, 1, (101, BATCH * LENGTH)).astype(np.float32))


def played() -> Steps:
    """Each array is (envs, steps, ...)."""
    seen = RNG.random((ENVS, STEPS + 1, WIDTH), np.float32)
    done = np.zeros((ENVS, STEPS), bool)
    for env in range(ENVS):
        ends = RNG.integers(100, 901, STEPS // 100).cumsum() - 1
        done[env, [*ends[ends < STEPS - 100], STEPS - 1]] = True
    return {
        "obs": seen[:, :-1],
        "action": RNG.integers(0, 4, (ENVS, STEPS)),
        "reward": RNG.random((ENVS, STEPS), np.float32),
        "next_obs": seen[:, 1:],
        "done": done,
    }


def fox(steps: Steps, priorities: np.ndarray, options: dict[str, Any]) -> Cycle:
    replay = TransitionReplay(
        ENVS * STEPS, num_envs=ENVS, alpha=ALPHA, beta=BETA, seed=0, **options
    )
    for step in range(STEPS):
        replay.add(*(values[:, step] for values in steps.values()), np.zeros(ENVS, bool))
    assert len(replay) == ENVS * STEPS
    replay.update_priorities(np.arange(ENVS * STEPS), priorities)

    def cycle() -> int:
        batch = replay.sample_sequences(BATCH, LENGTH)
        replay.update_priorities(batch.indices, ERRORS[RNG.integers(len(ERRORS))])
        return int(batch.mask.sum())

    return cycle


def torch_rl(steps: Steps, priorities: np.ndarray, strict: bool) -> Cycle:
    size = ENVS * STEPS
    flat = {name: values.reshape(size, *values.shape[2:]) for name, values in steps.items()}
    after = {"obs": flat.pop("next_obs"), "done": flat.pop("done")[:, None]}
    sampler = torchrl.data.PrioritizedSliceSampler(
        size,
        ALPHA,
        BETA,
        slice_len=LENGTH,
        end_key=("next", "done"),
        strict_length=strict,
        cache_values=True,
    )
    buffer = torchrl.data.ReplayBuffer(
        storage=torchrl.data.LazyTensorStorage(size), sampler=sampler
    )
    indices = buffer.extend(TensorDict(flat | {"next": after}, [size]))
    buffer.update_priority(indices, torch.from_numpy(priorities))

    def cycle() -> int:
        batch, info = buffer.sample(BATCH * LENGTH, return_info=True)
        index = info["index"][0] if isinstance(info["index"], tuple) else info["index"]
        buffer.update_priority(index, ERRORS[RNG.integers(len(ERRORS)), : len(batch)])
        return len(batch)

    return cycle


def race(cycles: dict[str, Cycle]) -> dict[str, dict[str, float]]:
    def timed(cycle: Cycle, count: int) -> tuple[float, float]:
        start = time.process_time()
        real = sum(cycle() for _ in range(count))
        return (time.process_time() - start) / count, real / count / (BATCH * LENGTH)

    for cycle in cycles.values():
        cycle()  # compiles and fills caches
    counts = {n: max(2, round(ROUND_SECONDS / timed(c, 2)[0])) for n, c in cycles.items()}
    counts |= {mode: 50 * max(1, counts[mode] // 50) for mode in MODES}  # whole refreshes
    rounds = [{n: timed(cycle, counts[n]) for n, cycle in cycles.items()} for _ in range(ROUNDS)]
    return {
        name: {
            "cycle_ms": round(1e3 * statistics.median(r[name][0] for r in rounds), 3),
            "real_steps": round(statistics.mean(r[name][1] for r in rounds), 3),
        }
        for name in cycles
    }


def main() -> None:
    torch.set_num_threads(1)
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    steps, priorities = played(), RNG.lognormal(0, 1, ENVS * STEPS).astype(np.float32)
    cycles = {name: torch_rl(steps, priorities, strict) for name, strict in PEERS.items()}
    cycles |= {name: fox(steps, priorities, options) for name, options in MODES.items()}
    result = race(cycles)
    versions = {name: version(name) for name in ("torchrl", "torch", "numpy", "numba")}
    about = {"cpu": cpu_name(), "versions": {"python": platform.python_version()} | versions}
    RESULTS.write_text(json.dumps(about | {"cycles": result}, indent=1) + "\n")
    fastest = min(result[peer]["cycle_ms"] for peer in PEERS)
    lines = []
    for name, row in result.items():
        ratio = f" ({fastest / row['cycle_ms']:.1f}x)" * (name in MODES)
        label = name.replace("TorchRL", f"TorchRL {versions['torchrl']}")
        lines.append([label, f"{row['cycle_ms']:.2f} ms{ratio}", f"{row['real_steps']:.0%}"])
    header = [f"Buffer, on {about['cpu']}", "Sample and update", "Real steps"]
    publish("sequences", header, lines, "replay.md")


if __name__ == "__main__":
    main()
