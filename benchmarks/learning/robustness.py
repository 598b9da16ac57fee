"""Do rare losses keep their weight, and do outliers cost nothing? The default agent throughout.

python -m benchmarks.learning.robustness [--jobs 2] [--fresh]
"""

import warnings
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks.shared import harness
from benchmarks.shared.known_tasks import RareLoss, Signs

# A share of steps that lose 50, and a share that end the episode.
GAMBLES = {"one step": (0.05, 1.0), "episodes of 50": (0.04, 0.02)}
GLITCHES = (1.0, 1e6, 1e12)  # the first is none
GLITCH_AT, BUFFER, AFTER = 5_000, 10_000, 20_000


class OneWildObservation(gym.vector.VectorObservationWrapper):
    """Multiplies one env's observation by 1e6, once."""

    def __init__(self, env: gym.vector.VectorEnv, at: int) -> None:
        super().__init__(env)
        self.left = at // env.num_envs

    def observations(self, observations: np.ndarray) -> np.ndarray:
        self.left -= 1
        if self.left == 0:
            observations = observations.copy()
            observations[0] *= 1e6
        return observations


def rare_loss(job: harness.Run) -> harness.Run:
    env = RareLoss(*GAMBLES[job["case"]])
    safe, gamble = harness.trained(env, job["seed"], 50_000).q_values(np.zeros(4))
    return {"advantage": gamble - safe, "truth": env.advantage, "seen": np.mean(env.gambles)}


def wild_observation(job: harness.Run) -> harness.Run:
    env = OneWildObservation(gym.make_vec("CartPole-v1", 8), GLITCH_AT)
    agent = harness.trained(env, job["seed"], 50_000)
    return {"score": agent.evaluate("CartPole-v1", 20, 10_000 + 100 * job["seed"]).mean()}


def wild_reward(job: harness.Run) -> harness.Run:
    from pytorch_lightning import Callback

    right = []

    class Watch(Callback):
        def on_train_epoch_end(self, trainer: Any, agent: Any) -> None:
            if agent.env_steps > GLITCH_AT:
                right.append(Signs.score(agent))

    env, steps = Signs(job["case"], GLITCH_AT), GLITCH_AT + BUFFER + AFTER
    with warnings.catch_warnings(record=True) as caught:
        agent = harness.trained(env, job["seed"], steps, [Watch()], buffer_size=BUFFER)
    named = any(f"{job['case']:g} is an outlier" in str(each.message) for each in caught)
    return {
        "lowest": min(right),
        "last": right[-1],
        "error": Signs.value_error(agent),
        "named": named,
    }


CHECKS = {
    "rare loss": (rare_loss, list(GAMBLES)),
    "observation": (wild_observation, [1e6]),
    "reward": (wild_reward, GLITCHES),
}


def run(job: harness.Run) -> harness.Run:
    return job | CHECKS[job["check"]][0](job)


def main() -> None:
    jobs = [
        {"check": check, "case": case, "seed": seed}
        for check, (_, cases) in CHECKS.items()
        for case in cases
        for seed in harness.SEEDS
    ]
    results = harness.complete("robustness", jobs, run, harness.parser(__doc__).parse_args())

    def cell(check: str, case: Any, name: str, form: str) -> str:
        return harness.spread(
            [each[name] for each in harness.matching(results, check=check, case=case)], form
        )

    rows = [
        [f"{risk:.0%} of steps, {case}", f"{1 - 51 * risk:.2f}"]
        + [cell("rare loss", case, name, ".2f") for name in ("seen", "advantage")]
        for case, (risk, _) in GAMBLES.items()
    ]
    harness.publish(
        "rare_loss", ["The loss comes on", "Truth", "Mean of the gambles taken", "Learned"], rows
    )
    rows = [
        [f"{glitch:g}" if glitch > 1 else "none"]
        + [cell("reward", glitch, name, ".1%") for name in ("lowest", "last", "error")]
        + [str(len(harness.matching(results, check="reward", case=glitch, named=True)))]
        for glitch in GLITCHES
    ]
    header = ["Outlier", "Right actions, worst epoch", "At the end", "Error of Q", "Seeds warned"]
    harness.publish("wild_reward", header, rows)
    harness.publish(
        "wild_observation",
        ["Env", "Score"],
        [["CartPole-v1", cell("observation", 1e6, "score", ".0f")]],
    )


if __name__ == "__main__":
    main()
