"""Does the agent learn with no value range given, whatever the size of the rewards?

Trains the default agent with each env's rewards multiplied by 1e-6, 1 and 1e6. Beside it runs
the usual C51: the same agent on the fixed atoms [-50, 50] and raw rewards. Finished runs are
kept in the results file, so an interrupted benchmark goes on where it stopped.

    python benchmarks/value_range.py [--jobs 2] [--fresh]
"""

import argparse
import json
import logging
import multiprocessing
import statistics
import warnings
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).parent / "results" / "value_range.jsonl"
CARTPOLE, REGIME = "CartPole-v1", "fox_envs:FoxRegime-v0"
STEPS = {CARTPOLE: 50_000, REGIME: 100_000}
SEEDS = range(5)  # the defaults were tuned on seeds from 100 up
AGENTS: dict[str, dict[str, Any]] = {
    "default": {},
    "fixed range": {"atom_warm_start": False, "popart": False, "atom_learning_rate": 0},
}
ROWS = [("default", 1e-6), ("default", 1.0), ("default", 1e6), ("fixed range", 1.0)]


def train(env_id: str, scale: float, seed: int, steps: int, **settings: Any) -> dict[str, Any]:
    """The final agent's score, and the validation curve, in the env's unscaled units."""
    import gymnasium as gym
    import torch
    from pytorch_lightning import Callback, Trainer

    from fox_agent import C51

    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="pytorch_lightning")
    curve = []

    class Record(Callback):
        def on_train_epoch_end(self, trainer: Trainer, agent: Any) -> None:
            curve.append([agent.env_steps, float(trainer.callback_metrics["val/return"]) / scale])

    def make() -> Any:
        return gym.wrappers.vector.TransformReward(gym.make_vec(env_id, 8), lambda r: r * scale)

    callbacks = [Record(), *settings.pop("callbacks", [])]
    agent = C51(make, seed=seed, **settings)
    Trainer(
        max_epochs=steps // agent.settings.steps_per_epoch,
        accelerator="cpu",
        callbacks=callbacks,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(agent)
    if env_id == REGIME:
        market: Any = gym.make(REGIME).unwrapped
        score = market.expected_profit(agent.predict) / market.optimal_profit()
    else:
        score = agent.evaluate(env_id, episodes=20, seed=10_000).mean()
    return {"score": float(score), "curve": curve}


def run(job: dict[str, Any]) -> dict[str, Any]:
    env_id = job["env"]
    return job | train(env_id, job["scale"], job["seed"], STEPS[env_id], **AGENTS[job["agent"]])


def table(results: list[dict[str, Any]]) -> str:
    lines = [
        "| Agent | Rewards times | CartPole, final return | CartPole, steps to 475 "
        "| FoxRegime, share of the optimum |",
        "|---|---|---|---|---|",
    ]
    for agent, scale in ROWS:
        row = [r for r in results if (r["agent"], r["scale"]) == (agent, scale)]
        poles, markets = ([r for r in row if r["env"] == env] for env in (CARTPOLE, REGIME))
        reached = [
            next((steps for steps, value in r["curve"] if value >= 475), float("inf"))
            for r in poles
        ]
        cells = [
            _spread([r["score"] for r in poles], ".0f"),
            _spread(reached, ",.0f").replace("inf", "never"),
            _spread([r["score"] for r in markets], ".1%"),
        ]
        lines.append(f"| {agent} | {scale:g} | {' | '.join(cells)} |")
    return "\n".join(lines)


def _spread(values: list[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--fresh", action="store_true", help="discard the stored runs")
    arguments = parser.parse_args()
    RESULTS.parent.mkdir(exist_ok=True)
    if arguments.fresh or not RESULTS.exists():
        RESULTS.write_text("")
    results = [json.loads(line) for line in RESULTS.read_text().splitlines()]
    jobs = [
        {"env": env, "agent": agent, "scale": scale, "seed": seed}
        for agent, scale in ROWS
        for env in STEPS
        for seed in SEEDS
    ]
    jobs = [job for job in jobs if not any(job.items() <= done.items() for done in results)]
    with multiprocessing.get_context("spawn").Pool(arguments.jobs) as pool:
        for result in pool.imap_unordered(run, jobs):
            results.append(result)
            with RESULTS.open("a") as file:
                file.write(json.dumps(result) + "\n")
            print({name: value for name, value in result.items() if name != "curve"}, flush=True)
    print(table(results))


if __name__ == "__main__":
    main()
