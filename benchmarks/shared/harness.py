"""What the benchmarks share: seeded runs, resumable results files, and tables for the docs."""

import argparse
import json
import logging
import multiprocessing
import os
import re
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

Run = dict[str, Any]

RESULTS = Path(__file__).parents[1] / "results"
DOCS = Path(__file__).parents[2] / "docs"
SEEDS = range(5)  # the defaults were tuned on seeds from 100 up

# A task's env id, its keyword arguments, and the env steps that it gets.
TASKS: dict[str, tuple[str, dict[str, Any], int]] = {
    "CartPole": ("CartPole-v1", {}, 50_000),
    "Acrobot": ("Acrobot-v1", {}, 100_000),
    "MountainCar": ("MountainCar-v0", {}, 120_000),
    "LunarLander": ("LunarLander-v3", {}, 200_000),
    "FoxRegime": ("fox_envs:FoxRegime-v0", {}, 100_000),
    "FoxRegime, shaped": ("fox_envs:FoxRegime-v0", {"reward": "shaped"}, 100_000),
    "CliffWalking": ("CliffWalking-v1", {}, 50_000),
    "Taxi": ("Taxi-v4", {}, 150_000),
}


def one_quiet_thread() -> None:
    import torch

    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="pytorch_lightning")


def fit(
    agent: Any, steps: int, callbacks: Sequence[Any] = (), accelerator: str = "cpu", **options: Any
) -> None:
    from pytorch_lightning import Trainer

    Trainer(
        max_epochs=steps // agent.settings.steps_per_epoch,
        accelerator=accelerator,
        callbacks=list(callbacks),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    ).fit(agent)


def trained(env: Any, seed: int, steps: int, callbacks: Sequence[Any] = (), **settings: Any) -> Any:
    from fox_agent import C51

    one_quiet_thread()
    agent = C51(env, seed=seed, eval_episodes=0, **settings)
    fit(agent, steps, callbacks)
    return agent


def train(
    task: str,
    seed: int,
    scale: float = 1.0,
    steps: int | None = None,
    callbacks: Sequence[Any] = (),
    **settings: Any,
) -> Run:
    """The final agent's score, and the curve of its training returns, in unscaled units.

    The score is the mean greedy return over 20 episodes, or on FoxRegime the share of the optimum.
    """
    import gymnasium as gym
    from pytorch_lightning import Callback

    env_id, kwargs, budget = TASKS[task]
    curve = []

    class Record(Callback):
        def on_train_epoch_end(self, trainer: Any, agent: Any) -> None:
            if (value := trainer.callback_metrics.get("train/return")) is not None:
                curve.append([agent.env_steps, float(f"{float(value) / scale:.4g}")])

    def scaled(**kwargs: Any) -> Any:
        envs = gym.make_vec(env_id, 8, **kwargs)
        return gym.wrappers.vector.TransformReward(envs, lambda rewards: rewards * scale)

    started = time.process_time()
    env = env_id if scale == 1 else scaled
    agent = trained(
        env, seed, steps or budget, [Record(), *callbacks], env_kwargs=kwargs, **settings
    )
    seconds = time.process_time() - started
    if task.startswith("FoxRegime"):
        market: Any = gym.make(env_id, **kwargs).unwrapped
        score = market.expected_profit(agent.predict) / market.optimal_profit()
    else:
        score = agent.evaluate(env_id, episodes=20, seed=10_000 + 100 * seed).mean()
    # State 35 is just above the goal, and action 2 goes down.
    extra = {"goal_value": float(agent.q_values(35)[2])} if task == "CliffWalking" else {}
    return {"score": float(score), **extra, "cpu_seconds": round(seconds, 1), "curve": curve}


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=(description or "").splitlines()[0])
    made.add_argument("--jobs", type=int, default=1, help="runs at a time")
    made.add_argument("--fresh", action="store_true", help="discard the stored runs")
    return made


def cpu_name() -> str:
    from llvmlite import binding

    return f"{binding.get_host_cpu_name()}, {os.cpu_count()} cores"


def complete(
    name: str, jobs: list[Run], run: Callable[[Run], Run], arguments: argparse.Namespace
) -> list[Run]:
    """Every run in the results file, after making those of `jobs` that it lacked."""
    path = RESULTS / f"{name}.jsonl"
    RESULTS.mkdir(exist_ok=True)
    if arguments.fresh or not path.exists():
        path.write_text("")
    results = [json.loads(line) for line in path.read_text().splitlines()]
    jobs = [job for job in jobs if not any(job.items() <= done.items() for done in results)]
    if jobs:
        cpu = cpu_name()
        with multiprocessing.get_context("spawn").Pool(arguments.jobs) as pool:
            for result in pool.imap_unordered(run, jobs):
                results.append(result := result | {"cpu": cpu})
                with path.open("a") as file:
                    file.write(json.dumps(result, separators=(",", ":")) + "\n")
                print({key: value for key, value in result.items() if key != "curve"}, flush=True)
    return results


def matching(results: list[Run], **wanted: Any) -> list[Run]:
    return [result for result in results if wanted.items() <= result.items()]


def scores(results: list[Run], **wanted: Any) -> list[float]:
    return [result["score"] for result in matching(results, **wanted)]


def spread(values: Sequence[float], form: str) -> str:
    """The median, then the lowest and highest."""
    extremes = f" ({min(values):{form}} to {max(values):{form}})" if len(values) > 1 else ""
    return f"{statistics.median(values):{form}}{extremes}"


def publish(
    name: str, header: Sequence[str], rows: Sequence[Sequence[str]], page: str = "benchmarks.md"
) -> None:
    """Print a table, and put it after the comment `<!-- name -->` in a page of the docs."""
    table = "".join(f"| {' | '.join(line)} |\n" for line in [header, ["---"] * len(header), *rows])
    print(table)
    path, mark = DOCS / page, f"<!-- {name} -->\n"
    path.write_text(re.sub(rf"{mark}(\|.*\n)*", mark + table, path.read_text()))
