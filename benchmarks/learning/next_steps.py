"""Masks, history and logged data, each beside the same agent without them.

python -m benchmarks.learning.next_steps
"""

from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks.shared import harness
from benchmarks.shared.harness import Run, matching, scores, spread
from fox_agent import Logs

LOGGED = 50_000


class CountsIllegal(gym.Wrapper):
    illegal = 0

    def reset(self, **options: Any) -> Any:
        result = self.env.reset(**options)
        self.mask = result[1]["action_mask"]
        return result

    def step(self, action: int) -> Any:
        CountsIllegal.illegal += not self.mask[action]
        result = self.env.step(action)
        self.mask = result[4]["action_mask"]
        return result


def taxi() -> gym.Env:
    return CountsIllegal(gym.make("Taxi-v4"))


def blind_pole() -> gym.Env:
    """CartPole with its two positions, and neither velocity."""
    env = gym.make("CartPole-v1")
    space = gym.spaces.Box(env.observation_space.low[::2], env.observation_space.high[::2])
    return gym.wrappers.TransformObservation(env, lambda obs: obs[::2], space)


def pole_logs(seed: int) -> tuple[Logs, float]:
    """A balancing rule, with from 30% to all of each episode's actions random; and their mean."""
    env, random, rows, episodes = gym.make("CartPole-v1"), np.random.default_rng(seed), [], 0
    while len(rows) < LOGGED:
        obs, over = env.reset(seed=int(random.integers(2**31)))[0], False
        noise, episodes = random.uniform(0.3, 1), episodes + 1
        while not over:
            rule = int(obs @ [0.1, 0.5, 10, 2] > 0)
            action = random.integers(2) if random.random() < noise else rule
            following, reward, terminated, truncated, _ = env.step(action)
            rows.append((obs, action, reward, following, terminated, truncated))
            obs, over = following, terminated or truncated
    return Logs(*map(np.array, zip(*rows[:LOGGED], strict=True))), len(rows) / episodes


def measure(job: Run) -> Run:
    task, seed, uses = job["task"], job["seed"], job["uses"]
    found: Run = {}
    if task == "Taxi":
        CountsIllegal.illegal = 0
        env: Any = taxi
        agent = harness.trained(env, seed, 100_000, action_mask=uses)
    elif task == "blind":
        agent = harness.trained(env := blind_pole, seed, 100_000, history=4 if uses else 1)
    else:
        logs, found["logged"] = pole_logs(seed)
        agent, env = harness.trained(logs, seed, 50_000), "CartPole-v1"
    found["score"] = float(agent.evaluate(env, episodes=100, seed=10_000 + 100 * seed).mean())
    return job | found | ({"illegal": CountsIllegal.illegal} if task == "Taxi" else {})


def main() -> None:
    arguments = harness.parser(__doc__).parse_args()
    cases = [(task, uses) for task in ("Taxi", "blind") for uses in (True, False)]
    jobs = [
        {"task": task, "uses": uses, "seed": seed}
        for task, uses in [*cases, ("logs", True)]
        for seed in harness.SEEDS
    ]
    results = harness.complete("next_steps", jobs, measure, arguments)

    def both(task: str, form: str) -> list[str]:
        return [spread(scores(results, task=task, uses=uses), form) for uses in (True, False)]

    illegal = [
        spread([row["illegal"] for row in matching(results, task="Taxi", uses=uses)], ",.0f")
        for uses in (True, False)
    ]
    logged = spread([row["logged"] for row in matching(results, task="logs")], ".0f")
    rows = [
        ["Taxi, 100,000 steps", "`action_mask=True`", *both("Taxi", ".1f")],
        ["Its illegal actions", "", *illegal],
        ["CartPole without velocities, 100,000 steps", "`history=4`", *both("blind", ".0f")],
        [
            "50,000 logged CartPole transitions, no env",
            "`C51(logs)`",
            spread(scores(results, task="logs"), ".0f"),
            f"the logs' own: {logged}",
        ],
    ]
    harness.publish("next-steps", ["Task", "Using", "With it", "Without"], rows)


if __name__ == "__main__":
    main()
