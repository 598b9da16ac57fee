"""MinAtar v1: five games, one configuration, a million steps, beside published scores.

    python -m benchmarks.learning.minatar_games

A score is the final agent's mean over 50 greedy episodes. It can be stopped and started again.
The configuration was chosen on seed 100.
"""

import time
from typing import Any

from benchmarks.shared import harness
from benchmarks.shared.harness import Run

STEPS, SEEDS = 1_000_000, (0, 1)
# The suite's own DQN at five million steps, and the best greedy score known at ten million.
GAMES = {
    "Asterix": (17, 56),
    "Breakout": (10, 54),
    "Freeway": (50, 63),
    "Seaquest": (20, 132),
    "SpaceInvaders": (45, 282),
}
SETTINGS: dict[str, Any] = {
    "grid_reach": 5,
    "learning_rate": 1.5e-3,
    "num_envs": 32,
    "updates_per_step": 1,
    "steps_per_epoch": 10_000,
    "buffer_size": 250_000,
    "learning_starts": 5_000,
    "epsilon_end": 0.01,
    "exploration_fraction": 0.1,
}


def measure(job: Run, callbacks: tuple[Any, ...] = ()) -> Run:
    import gymnasium as gym
    import minatar.gym

    env = f"MinAtar/{job['game']}-v1"
    if env not in gym.registry:
        minatar.gym.register_envs()
    started = time.process_time()
    agent = harness.trained(env, job["seed"], STEPS, callbacks, **job["settings"])
    seconds = time.process_time() - started
    score = agent.evaluate(env, episodes=50, seed=10_000 + 100 * job["seed"]).mean()
    return job | {"score": float(score), "cpu_seconds": round(seconds)}


def main() -> None:
    arguments = harness.parser(__doc__).parse_args()
    jobs = [{"game": game, "seed": seed, "settings": SETTINGS} for seed in SEEDS for game in GAMES]
    results = harness.complete("minatar_games", jobs, measure, arguments)
    lines = []
    for game, (theirs, best) in GAMES.items():
        runs = harness.matching(results, game=game, settings=SETTINGS)
        scores = ", ".join(f"{run['score']:.1f}" for run in runs)
        minutes = sum(run["cpu_seconds"] for run in runs) / len(runs) / 60
        lines.append([game, scores, str(theirs), str(best), f"{minutes:.0f}"])
    header = ["Game", "Each seed, 1M steps", "The suite's DQN, 5M", "Best known, 10M"]
    harness.publish("minatar", [*header, "Minutes on one core"], lines)


if __name__ == "__main__":
    main()
