"""Times the CUDA back end beside plain torch. `make gpu-check` runs it; see docs/cuda.md.

A figure is wall time per call, Python included: the median of several rounds of calls made back to
back, with the two sides taking turns. `device_ms` is the same work replayed as a CUDA graph, which
leaves only the GPU's share.
"""

import argparse
import importlib.util
import json
import statistics
import time
import traceback
import warnings
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch

from fox_agent.replay import PrioritizedReplay
from fox_kernels import sort, sort_by_key
from fox_kernels.dispatch import backend_for


class TorchBuffer:
    """Prioritized replay as it is usually written in torch, with the same stratified draws."""

    def __init__(self, fields, errors, alpha=0.6, beta=0.4):
        self.fields, self.alpha, self.beta = fields, alpha, beta
        self.mass = (errors + 1e-6) ** alpha

    def sample(self, size):
        device, ends = self.mass.device, self.mass.cumsum(0)
        points = torch.arange(size, device=device) + torch.rand(size, device=device)
        ids = torch.searchsorted(ends, points * (ends[-1] / size)).clamp_(max=len(ends) - 1)
        mass = self.mass[ids]
        weights = (mass.min() / mass) ** self.beta
        return {name: field[ids] for name, field in self.fields.items()}, ids, weights

    def update_priorities(self, ids, errors):
        self.mass[ids] = (errors.abs() + 1e-6) ** self.alpha


class TorchRlBuffer:
    """TorchRL's prioritized buffer, with its storage and its trees on the GPU."""

    def __init__(self, fields, errors):
        from tensordict import TensorDict
        from torchrl.data import LazyTensorStorage, PrioritizedReplayBuffer

        storage = LazyTensorStorage(len(errors), device=errors.device)
        self.buffer = PrioritizedReplayBuffer(
            alpha=0.6, beta=0.4, storage=storage, sampler_device=errors.device
        )
        self.buffer.update_priority(self.buffer.extend(TensorDict(fields, [len(errors)])), errors)

    def sample(self, size):
        batch, info = self.buffer.sample(size, return_info=True)
        return batch, info["index"]

    def update_priorities(self, ids, errors):
        self.buffer.update_priority(ids, errors)


class Bench:
    """An emulated run takes every step at a small size, on the emulator, and reports no time."""

    def __init__(self, backend, emulated):
        self.backend, self.device, self.emulated = backend, backend.device, emulated
        # The calls span four of replay's windows and refreshes, so that their cost is included.
        self.rounds, self.calls, self.warm_up = (1, 2, 6) if emulated else (7, 200, 60)

    def scaled(self, size):
        return max(size // 128, 16) if self.emulated else size

    def time(self, *sides):
        for side in sides:
            for _ in range(self.warm_up):
                side()
        rounds = [[self._round(side) for side in sides] for _ in range(self.rounds)]
        return [statistics.median(times) for times in zip(*rounds, strict=True)]

    def _round(self, side):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(self.calls):
            side()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / self.calls * 1e3

    def compare(self, ours, peer, before_replay=lambda: None):
        times = self.time(ours, peer)
        graphs = [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()]
        for graph, side in zip(graphs, (ours, peer), strict=True):
            with torch.cuda.graph(graph):
                side()
        times += self.time(lambda: (before_replay(), graphs[0].replay()), graphs[1].replay)
        return dict(zip(("ms", "peer_ms", "device_ms", "peer_device_ms"), times, strict=True))

    def sort(self, length):
        keys = torch.randn(self.scaled(length), device=self.device)
        assert torch.equal(sort(keys), torch.sort(keys).values)
        return self.compare(partial(sort, keys), partial(torch.sort, keys))

    def sort_with_values(self, length):
        """torch.sort's own positions serve as its values, which spares it a gather."""
        keys = torch.randn(self.scaled(length), device=self.device)
        values = torch.arange(len(keys), device=self.device)
        assert torch.equal(sort_by_key(keys, values)[1], torch.sort(keys, stable=True).indices)
        return self.compare(partial(sort_by_key, keys, values), partial(torch.sort, keys))

    def replay_cycle(self, size, rival=TorchBuffer, **options):
        capacity, size = self.scaled(2**20), self.scaled(size)
        normal = partial(torch.randn, device=self.device)
        fields = {
            "obs": normal(capacity, 32),
            "next_obs": normal(capacity, 32),
            "action": torch.randint(4, (capacity,), device=self.device),
            "reward": normal(capacity),
            "done": normal(capacity) > 2,
        }
        first_errors, errors = (1.5 * normal(capacity)).exp(), (1.5 * normal(size)).exp()
        ours = PrioritizedReplay(capacity, seed=0, backend=self.backend, **options)
        ours.add(priorities=first_errors, **fields)
        batch = ours.sample(size)
        assert all(torch.equal(batch.data[name], fields[name][batch.indices]) for name in fields)

        def cycle(buffer):
            buffer.update_priorities(buffer.sample(size)[1], errors)

        sides = partial(cycle, ours), partial(cycle, rival(fields, first_errors))
        if rival is TorchRlBuffer:  # which a graph cannot capture
            return dict(zip(("ms", "peer_ms"), self.time(*sides), strict=True))
        return self.compare(*sides, ours.before_replay)

    def whole_update(self, size):
        from tests.gpu.rig import Rig  # Needs Lightning, which the other cases do without.

        stored = self.scaled(100_000)
        settings = {"stored": stored, "buffer_size": stored, "batch_size": self.scaled(size)}
        rigs = [Rig(self.backend, graph=graph, **settings) for graph in (True, False)]
        times = self.time(*(rig.update for rig in rigs))
        assert all(rig.update().loss.isfinite() for rig in rigs)
        return dict(zip(("ms", "peer_ms"), times, strict=True))

    def whole_fit(self, **peer):
        """A default agent's second and third epochs, with the env, acting and the callbacks."""
        with self._accelerator() as gpu:
            sides = [{"accelerator": gpu}, {"accelerator": gpu} | peer]
            rounds = [[self._fit(**side) for side in sides] for _ in range(min(self.rounds, 3))]
        times = [statistics.median(times) for times in zip(*rounds, strict=True)]
        return dict(zip(("ms", "peer_ms"), times, strict=True))

    def original_scale(self):
        """Per 1,000 env steps. The CPU gets an eighth of an epoch."""
        from benchmarks.trading.original_scale import stepping_speed

        small = {"num_envs": 8, "batch_size": 16, "learning_starts": 32, "steps_per_epoch": 160}
        with self._accelerator() as gpu:
            sizes = (
                [small] * 3 if self.emulated else [{"steps_per_epoch": 2**n} for n in (19, 22, 19)]
            )
            speeds = [
                stepping_speed(where, **size)
                for where, size in zip((gpu, gpu, "cpu"), sizes, strict=True)
            ]
        return {"ms": 1e6 / speeds[1], "peer_ms": 1e6 / speeds[2]}

    def desk(self):
        """Per 1,000 env steps of a fit on a desk: with its envs on the GPU, and on the host."""
        envs = 4 if self.emulated else 2**16
        sizes = {"num_envs": envs, "steps_per_epoch": 32 * envs, "learning_starts": 8 * envs}
        sizes |= {"batch_size": 16} if self.emulated else {}
        with self._accelerator() as gpu:
            times = [
                1e3 * self._fit(gpu, "fox_envs:FoxHedging-v0", env_kwargs=terms, **sizes)
                for terms in ({"device": str(self.device)}, {})
            ]
        return dict(zip(("ms", "peer_ms"), times, strict=True))

    def _accelerator(self):
        if not self.emulated:
            return nullcontext("gpu")
        from tests.emulator.machine import emulated_accelerator

        return emulated_accelerator()

    def _fit(self, accelerator, env="CartPole-v1", **settings):
        from pytorch_lightning.callbacks import LambdaCallback

        from fox_agent import C51
        from tests.trainers import quiet_trainer

        def mark(*_):
            torch.cuda.synchronize()
            marks.append((time.perf_counter(), agent.env_steps))

        lengths = {"steps_per_epoch": self.scaled(4_000), "learning_starts": self.scaled(1_000)}
        agent, marks = C51(env, seed=0, eval_episodes=0, **lengths | settings), []
        clock = LambdaCallback(on_train_epoch_end=mark)
        quiet_trainer(accelerator=accelerator, devices=1, max_epochs=3, callbacks=clock).fit(agent)
        (start, steps_before), _, (end, steps) = marks
        return (end - start) * 1e3 / (steps - steps_before)


def needing(package, measure):
    """The package's name stands in for the measure if it is missing."""
    return measure if importlib.util.find_spec(package) else package


def cases(bench):
    """Each is the work, its peer, how to measure it, and the H100 targets: most ms, least ratio."""
    yield "Sort 4M floats", "torch.sort", partial(bench.sort, 2**22), 1.0, 0.5
    for length, limit in ((500_000, 0.25), (16_384, 0.05)):
        measure = partial(bench.sort_with_values, length)
        yield f"Sort {length:,} with values", "torch.sort", measure, limit, None
    for name, options in (
        ("no diversity or top-K", {"cooldown": 0, "topk_fraction": 0}),
        ("defaults", {}),
    ):
        for size in (256, 16_384):
            measure = partial(bench.replay_cycle, size, **options)
            yield f"Sample and update, batch {size:,}, {name}", "cumsum buffer", measure, None, 3.0
    measure = partial(bench.whole_update, 256)
    yield "Whole update as a graph, batch 256", "no graph", measure, None, 3.0
    for size in (256, 16_384):
        measure = needing("torchrl", partial(bench.replay_cycle, size, TorchRlBuffer))
        yield f"Sample and update, batch {size:,}, defaults", "TorchRL", measure, None, None
    measure = needing("gymnasium", bench.original_scale)
    yield "The original scale, per 1,000 env steps", "one CPU core", measure, 1.0, None
    measure = needing("gymnasium", bench.desk)
    yield "Fit C51 on a desk, per 1,000 env steps", "envs on the host", measure, 0.2, None
    for peer, settings in (("no graph", {"cuda_graph": False}), ("CPU", {"accelerator": "cpu"})):
        measure = needing("gymnasium", partial(bench.whole_fit, **settings))
        yield "Fit C51 on CartPole, per env step", peer, measure, None, None


def run(bench, output):
    """Writes after every case, so that a crash loses only the rest."""
    results = []
    for work, peer, measure, most_ms, least_ratio in cases(bench):
        result = {"work": work, "peer": peer, "most_ms": most_ms, "least_ratio": least_ratio}
        if isinstance(measure, str):
            result |= {"skipped": f"{work} needs {measure}", "optional": peer == "TorchRL"}
        else:
            try:
                times = strictly(measure)
                result |= {} if bench.emulated else judged(times, most_ms, least_ratio)
            except Exception:
                result["error"] = traceback.format_exc()
        results.append(result)
        output.write_text(json.dumps(results, indent=1))
    return results


def strictly(measure):
    torch.manual_seed(0)
    with warnings.catch_warnings():
        # Either would time something other than what the row says.
        warnings.filterwarnings("error", ".*(without a CUDA graph|stays on the host)")
        return measure()


def judged(times, most_ms, least_ratio):
    ratio = times["peer_ms"] / times["ms"]
    met = times["ms"] < (most_ms or float("inf")) and ratio >= (least_ratio or 0)
    return times | {"ratio": ratio, "target_met": met if most_ms or least_ratio else None}


def table(results):
    lines = ["| Work | ms | Peer | Peer's ms | Ratio | H100 target |", "|---|---|---|---|---|---|"]
    for row in results:
        if "ms" in row:
            verdict = {True: "met", False: "missed", None: "none"}[row["target_met"]]
            cells = f"{row['ms']:.3f}", row["peer"], f"{row['peer_ms']:.3f}", f"{row['ratio']:.1f}x"
        else:
            verdict, cells = "FAILED" if "error" in row else "not timed", ("", row["peer"], "", "")
        lines.append(f"| {' | '.join((row['work'], *cells, verdict))} |")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--emulate", action="store_true")
    arguments = parser.parse_args()
    if arguments.emulate:
        from tests.emulator.machine import emulated_machine

        machine = emulated_machine()
    else:
        machine = nullcontext(backend_for("cuda"))
    with machine as backend:
        results = run(Bench(backend, arguments.emulate), arguments.output)
    print(table(results))
    return int(any("error" in result for result in results))


if __name__ == "__main__":
    raise SystemExit(main())
