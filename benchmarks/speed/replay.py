"""`PrioritizedReplay` beside the prioritized buffers of cpprb, Tianshou and TorchRL.

    pip install -e '.[bench]'
    python -m benchmarks.speed.replay

A cycle is one sample, as torch tensors, and one priority update from a torch tensor. Each buffer is
full, starts from the same log-normal priorities and runs on one thread. Rounds are interleaved and
timed in CPU time, and each figure is the median round. A round is a multiple of 50 cycles, so
top-K pays for its share of refreshes.
"""

import itertools
import json
import logging
import platform
import statistics
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import cpprb
import numpy as np
import tianshou.data
import torch
import torchrl.data
from tensordict import TensorDict

from benchmarks.shared.harness import cpu_name
from fox_agent.replay import PrioritizedReplay

CAPACITY, WIDTH, ALPHA, BETA = 2**20, 32, 0.6, 0.4
BATCHES, ADDS = (32, 256, 16_384), (1, 64)
ROUNDS, ROUND_SECONDS = 7, 0.1
RESULTS = Path(__file__).parents[1] / "results" / "replay.json"
MODES: dict[str, dict[str, Any]] = {
    "off": {"cooldown": 0, "topk_fraction": 0},
    "fixed": {"cooldown": 50},
    "defaults": {},
}

Fields = dict[str, np.ndarray]
Call = Callable[[], object]
RNG = np.random.default_rng(0)


def transitions(count: int) -> Fields:
    return {
        "obs": RNG.random((count, WIDTH), np.float32),
        "obs_next": RNG.random((count, WIDTH), np.float32),
        "act": RNG.integers(0, 4, count),
        "rew": RNG.random(count, np.float32),
        "done": RNG.random(count) < 0.01,
    }


def td_errors(count: int) -> np.ndarray:
    return RNG.lognormal(0, 1, count).astype(np.float32)


class Fox:
    def __init__(self, items: Fields, errors: np.ndarray, mode: str, copies: int = 1) -> None:
        self.buffer = PrioritizedReplay(copies * CAPACITY, ALPHA, BETA, seed=0, **MODES[mode])
        for copy in range(copies):
            self.buffer.add(**items, priorities=td_errors(CAPACITY) if copy else errors)

    def cycle(self, size: int, errors: torch.Tensor) -> object:
        batch = self.buffer.sample(size)
        self.buffer.update_priorities(batch.indices, errors)
        return batch

    def adder(self, items: Fields) -> Call:
        return lambda: self.buffer.add(**items)


class Cpprb:
    def __init__(self, items: Fields, errors: np.ndarray) -> None:
        layout = {k: {"shape": v.shape[1:] or 1, "dtype": v.dtype} for k, v in items.items()}
        self.buffer = cpprb.PrioritizedReplayBuffer(CAPACITY, layout, alpha=ALPHA)
        self.buffer.add(**items, priorities=errors)

    def cycle(self, size: int, errors: torch.Tensor) -> object:
        batch = self.buffer.sample(size, BETA)
        self.buffer.update_priorities(batch.pop("indexes"), errors.numpy())
        return {name: torch.from_numpy(values) for name, values in batch.items()}

    def adder(self, items: Fields) -> Call:
        return lambda: self.buffer.add(**items)


class Tianshou:
    def __init__(self, items: Fields, errors: np.ndarray) -> None:
        self.buffer = tianshou.data.PrioritizedReplayBuffer(CAPACITY, ALPHA, BETA)
        # It adds one item at a time, which would take minutes.
        self.buffer.set_batch(self._batch({name: v.copy() for name, v in items.items()}))
        self.buffer._size = CAPACITY
        self.buffer.update_weight(np.arange(CAPACITY), errors)

    def cycle(self, size: int, errors: torch.Tensor) -> object:
        batch, indices = self.buffer.sample(size)
        self.buffer.update_weight(indices, errors)
        names = ("obs", "obs_next", "act", "rew", "done", "weight")
        return {name: torch.from_numpy(batch[name]) for name in names}

    def adder(self, items: Fields) -> Call:
        count, batch = len(items["act"]), self._batch(items)
        if count == 1:
            single = batch[0]
            return lambda: self.buffer.add(single)
        vector = tianshou.data.PrioritizedVectorReplayBuffer(
            CAPACITY, count, alpha=ALPHA, beta=BETA
        )
        return lambda: vector.add(batch)

    @staticmethod
    def _batch(items: Fields) -> Any:
        ends = {"terminated": items["done"].copy(), "truncated": np.zeros_like(items["done"])}
        return tianshou.data.Batch(**items, **ends)


class TorchRl:
    def __init__(self, items: Fields, errors: np.ndarray) -> None:
        storage = torchrl.data.LazyTensorStorage(CAPACITY)
        self.buffer = torchrl.data.PrioritizedReplayBuffer(alpha=ALPHA, beta=BETA, storage=storage)
        indices = self.buffer.extend(TensorDict(items, [CAPACITY]))
        self.buffer.update_priority(indices, torch.from_numpy(errors))

    def cycle(self, size: int, errors: torch.Tensor) -> object:
        batch, info = self.buffer.sample(size, return_info=True)
        self.buffer.update_priority(info["index"], errors)
        return batch

    def adder(self, items: Fields) -> Call:
        batch = TensorDict(items, [len(items["act"])])
        return lambda: self.buffer.extend(batch)


PEERS = {"cpprb": Cpprb, "Tianshou": Tianshou, "TorchRL": TorchRl}


def cycler(contender: Any, size: int) -> Call:
    errors = itertools.cycle([torch.from_numpy(td_errors(size)) for _ in range(101)])
    return lambda: contender.cycle(size, next(errors))


def race(calls: dict[str, Call]) -> dict[str, float]:
    """Microseconds per call."""

    def seconds(call: Call, count: int) -> float:
        start = time.process_time()
        for _ in range(count):
            call()
        return (time.process_time() - start) / count

    for call in calls.values():
        call()  # compiles and allocates
    counts = {n: 50 * max(1, round(ROUND_SECONDS / seconds(c, 50) / 50)) for n, c in calls.items()}
    rounds = [{n: seconds(call, counts[n]) for n, call in calls.items()} for _ in range(ROUNDS)]
    return {name: round(1e6 * statistics.median(r[name] for r in rounds), 2) for name in calls}


def measure() -> dict[str, dict[int, dict[str, float]]]:
    items, errors = transitions(CAPACITY), td_errors(CAPACITY)
    contenders: dict[str, Any] = {name: peer(items, errors) for name, peer in PEERS.items()}
    contenders |= {mode: Fox(items, errors, mode) for mode in MODES}
    larger = {f"{mode}, 10x": Fox(items, errors, mode, 10) for mode in MODES}
    cycles = {
        size: race({name: cycler(each, size) for name, each in (contenders | larger).items()})
        for size in BATCHES
    }
    adds = {
        count: race({name: each.adder(transitions(count)) for name, each in contenders.items()})
        for count in ADDS
    }
    return {"cycle_us": cycles, "add_us": adds}


def tables(result: dict[str, dict[int, dict[str, float]]]) -> str:
    def shown(micro: float) -> str:
        return f"{micro / 1000:.2f} ms" if micro >= 1000 else f"{micro:.1f} µs"

    modes = "Diversity and top-K off | `cooldown=50` | Defaults |"
    lines = [f"| Work | {' | '.join(PEERS)} | {modes}", "|---" * 7 + "|"]
    for key, label in (("cycle_us", "Sample and update {:,}"), ("add_us", "Add {}")):
        for size, times in result[key].items():
            fastest = min(times[peer] for peer in PEERS)
            cells = [shown(times[peer]) for peer in PEERS]
            cells += [f"{shown(times[mode])} ({fastest / times[mode]:.1f}x)" for mode in MODES]
            lines.append(f"| {label.format(size)} | {' | '.join(cells)} |")
    lines += ["", "| Rows | The defaults' time over plain sampling's |", "|---|---|"]
    for size, times in result["cycle_us"].items():
        lines.append(f"| {size:,} | {times['defaults'] / times['off']:.2f} |")
    lines += ["", f"| At ten times the capacity | {modes}", "|---" * 4 + "|"]
    for size, times in result["cycle_us"].items():
        pairs = [(times[f"{mode}, 10x"], times[mode]) for mode in MODES]
        cells = [f"{shown(large)} ({large / small:.2f} times as long)" for large, small in pairs]
        lines.append(f"| Sample and update {size:,} | {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    torch.set_num_threads(1)
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    result = measure()
    packages = ("cpprb", "tianshou", "torchrl", "torch", "numpy", "numba")
    versions = {"python": platform.python_version()} | {name: version(name) for name in packages}
    RESULTS.parent.mkdir(exist_ok=True)
    RESULTS.write_text(
        json.dumps({"versions": versions, "cpu": cpu_name(), **result}, indent=1) + "\n"
    )
    print(tables(result))


if __name__ == "__main__":
    main()
