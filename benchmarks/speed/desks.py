"""Steps a second of each desk's vector env, with 4,096 envs on one core, resets included.

python -m benchmarks.speed.desks
"""

import time
from typing import Any

import gymnasium as gym

from benchmarks.shared import harness

ENVS, ROUNDS = 4_096, 7
CASES: list[tuple[str, dict[str, Any]]] = [
    ("FoxHedging-v0", {}),
    ("FoxHedging-v0", {"paths": "stochastic"}),
    ("FoxHedging-v0", {"bars": "demo"}),
    ("FoxMarketMaking-v0", {}),
    ("FoxExecution-v0", {}),
    ("FoxExecution-v0", {"bars": "demo"}),
]


def speed(env_id: str, terms: dict[str, Any]) -> list[float]:
    """Millions of steps a second in each round. A step that only resets does not count."""
    envs: Any = gym.make_vec(f"fox_envs:{env_id}", ENVS, **terms)
    envs.reset(seed=0)
    actions, length, found = envs.action_space.sample(), envs.model.steps, []
    episodes = max(200 // length, 1)
    for _ in range(ROUNDS):
        started = time.perf_counter()
        for _ in range(episodes * (length + 1)):
            envs.step(actions)
        found.append(ENVS * episodes * length / (time.perf_counter() - started) / 1e6)
    return found


def main() -> None:
    rows = [
        [
            env_id,
            ", ".join(f"`{n}={v!r}`" for n, v in terms.items()),
            harness.spread(speed(env_id, terms), ".1f"),
        ]
        for env_id, terms in CASES
    ]
    header = [f"Env, on {harness.cpu_name()}", "Terms", "Million steps a second"]
    harness.publish("desk-speed", header, rows, "desks.md")


if __name__ == "__main__":
    main()
