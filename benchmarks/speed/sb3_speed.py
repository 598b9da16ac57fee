"""Steps per second of Stable-Baselines3, stock and with the prioritized buffer and its callback.

    python -m benchmarks.speed.sb3_speed

Both models keep SB3's default settings. They take turns at short stretches of `learn` on one
thread, timed in CPU time, and the share kept is the median over those pairs of stretches.
"""

import json
import statistics
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from stable_baselines3 import DQN, SAC

from benchmarks.shared.harness import cpu_name
from fox_agent.sb3 import PrioritizedReplayBuffer, PrioritizedReplayCallback

RESULTS = Path(__file__).parents[1] / "results" / "sb3_speed.json"
# (algorithm, env, steps in a stretch, pairs of stretches, keywords)
CASES: dict[str, tuple[Any, str, int, int, dict[str, Any]]] = {
    "DQN, CartPole-v1": (DQN, "CartPole-v1", 2_000, 21, {}),
    "DQN, CartPole-v1, 3-step": (DQN, "CartPole-v1", 2_000, 11, {"n_steps": 3}),
    "SAC, Pendulum-v1": (SAC, "Pendulum-v1", 128, 9, {}),
}


def measure(algorithm: Any, env: str, steps: int, pairs: int, returns: dict[str, Any]) -> Any:
    shared = {"policy": "MlpPolicy", "env": env, "seed": 0, "device": "cpu"}
    stock = algorithm(**shared, **returns)
    ours = algorithm(
        **shared, replay_buffer_class=PrioritizedReplayBuffer, replay_buffer_kwargs=dict(returns)
    )

    def rate(model: Any, count: int) -> float:
        callback = PrioritizedReplayCallback() if model is ours else None
        start = time.process_time()
        model.learn(count, callback=callback, reset_num_timesteps=False)
        return count / (time.process_time() - start)

    for model in (stock, ours):
        rate(model, max(steps, 400))  # past learning_starts, with the kernels loaded
    rates = [(rate(stock, steps), rate(ours, steps)) for _ in range(pairs)]
    return {
        "stock": round(statistics.median(first for first, _ in rates), 1),
        "prioritized": round(statistics.median(second for _, second in rates), 1),
        "kept": round(statistics.median(second / first for first, second in rates), 3),
    }


def main() -> None:
    torch.set_num_threads(1)
    result = {name: measure(*case) for name, case in CASES.items()}
    versions = {name: version(name) for name in ("stable-baselines3", "torch")}
    RESULTS.parent.mkdir(exist_ok=True)
    RESULTS.write_text(
        json.dumps({"versions": versions, "cpu": cpu_name(), "steps_per_s": result}, indent=1)
        + "\n"
    )
    print("| Case | Stock, steps/s | Prioritized, steps/s | Kept |\n|---|---|---|---|")
    for name, row in result.items():
        print(f"| {name} | {row['stock']:,.0f} | {row['prioritized']:,.0f} | {row['kept']:.0%} |")


if __name__ == "__main__":
    main()
