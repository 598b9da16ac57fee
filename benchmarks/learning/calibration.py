"""Is the predicted return distribution right? The default agent, on three noisy envs.

python -m benchmarks.learning.calibration [--jobs 2] [--fresh]
"""

from benchmarks.shared import harness
from fox_agent.evaluation.calibration import calibrate_returns

ENVS = {
    "FoxRegime-v0": {},
    "FrozenLake-v1": {"max_episode_steps": 1_000},
    "CliffWalkingSlippery-v1": {"max_episode_steps": 1_000},
}
STEPS, SEEDS, EPISODES = 50_000, 3, 200


def run(job: harness.Run) -> harness.Run:
    agent = harness.trained(job["env"], job["seed"], STEPS, env_kwargs=ENVS[job["env"]])
    fit = calibrate_returns([agent.predicted_returns(episodes=EPISODES, seed=10_000)])
    return job | {f"{row['level']:.0%}": row["covered"] for row in fit["coverage"]}


def main() -> None:
    jobs = [{"env": env, "seed": seed} for env in ENVS for seed in range(SEEDS)]
    results = harness.complete("calibration", jobs, run, harness.parser(__doc__).parse_args())
    levels = ("50%", "80%", "90%")
    rows = [
        [
            env,
            *(
                harness.spread([r[n] for r in harness.matching(results, env=env)], ".0%")
                for n in levels
            ),
        ]
        for env in ENVS
    ]
    harness.publish("calibration", ["Env", *(f"Inside the {n} interval" for n in levels)], rows)


if __name__ == "__main__":
    main()
