"""Where the time of a default fit goes, with this CPU's own instructions and with AVX2 alone.

    python -m benchmarks.speed.loop_profile

The work is that of throughput.py. Each row has a process of its own, in which the agent takes turns
with the faster of two peers. It needs an x86 CPU, and the `bench` extra.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from collections import Counter
from typing import Any

from benchmarks.shared import harness
from benchmarks.speed import throughput

ROUNDS = 3
INSTRUCTIONS = {
    "The CPU's own": {},
    "AVX2": {
        "NUMBA_CPU_NAME": "haswell",
        "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+bmi,+bmi2",
        "ATEN_CPU_CAPABILITY": "avx2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
    },
}
spent: Counter[str] = Counter()


def time_method(part: str, owner: type, name: str) -> None:
    method = getattr(owner, name)

    def timed(*args: Any, **kwargs: Any) -> Any:
        started = time.perf_counter()
        result = method(*args, **kwargs)
        spent[part] += time.perf_counter() - started
        return result

    setattr(owner, name, timed)


def measure() -> dict[str, float]:
    from fox_agent.agent.dqn.loop import DQNLoop
    from fox_agent.agent.rollout.collector import Collector
    from fox_agent.agent.rollout.exploration import EpsilonGreedy
    from fox_agent.agent.rollout.runner import EnvRunner

    time_method("Updates", DQNLoop, "_update")
    time_method("The env", EnvRunner, "step")
    time_method("Acting", EpsilonGreedy, "act")
    time_method("Storing", Collector, "store")
    time_method("Atoms", DQNLoop, "_feed_callbacks")
    time_method("Atoms", DQNLoop, "_on_atoms_moved")
    ours, *peers = list(throughput.EQUAL_WORK)[:3]
    for name in (ours, *peers):
        throughput.warm_up(name)
    spent.clear()
    rounds = [
        {name: throughput.attempt(name, seed)["score"] for name in (ours, *peers)}
        for seed in range(ROUNDS)
    ]
    medians = {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}
    total = sum(throughput.STEPS / each[ours] for each in rounds)
    shares = {part: seconds / total for part, seconds in spent.most_common()}
    shares["The rest"] = 1 - sum(shares.values())
    return {"speed": medians[ours], "peer": max(medians[name] for name in peers), **shares}


def main() -> None:
    if sys.argv[1:] == ["--measure"]:
        print(json.dumps(measure()))
        return
    command, results = [sys.executable, "-m", __spec__.name, "--measure"], {}
    for name, variables in INSTRUCTIONS.items():
        output = subprocess.check_output(command, env=os.environ | variables, text=True)
        results[name] = json.loads(output.splitlines()[-1])
    text = json.dumps(results | {"cpu": harness.cpu_name()}, indent=1)
    (harness.RESULTS / "loop_profile.json").write_text(text + "\n")
    parts = list(next(iter(results.values())))[2:]
    rows = [
        [name, f"{row['speed']:,.0f}", f"{row['speed'] / row['peer']:.1f}x"]
        + [f"{row[part]:.0%}" for part in parts]
        for name, row in results.items()
    ]
    header = [f"Instructions, on {harness.cpu_name()}", "Env steps per second", "Over the peer"]
    harness.publish("loop profile", [*header, *parts], rows)


if __name__ == "__main__":
    main()
