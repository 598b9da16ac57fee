"""What the benchmarks share: seeded runs, resumable results files, and tables for the docs."""

import argparse
import json
import logging
import multiprocessing
import os
import re
import shutil
import statistics
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

Run = dict[str, Any]

RESULTS = Path(__file__).parents[1] / "results"
DOCS = Path(__file__).parents[2] / "docs"
SEEDS = range(5)  # the defaults were tuned on seeds from 100 up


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


def regime(steps: int, **kwargs: Any) -> Any:
    """FoxRegime-v0 as a task of `compare`, scored exactly as a share of the optimum."""
    from fox_agent.experiment import Task
    from fox_envs import RegimeEnv

    def share(policy: Any) -> float:
        market = RegimeEnv(**kwargs)
        return market.expected_profit(policy) / market.optimal_profit()

    return Task("fox_envs:FoxRegime-v0", kwargs, steps, score=share)


def compared(
    name: str, agents: Any, tasks: Any, seeds: int, arguments: argparse.Namespace, **options: Any
) -> Any:
    """Call `compare` in runs/benchmarks/, and merge its scores into the results file."""
    from fox_agent.experiment import compare

    out = RESULTS.parents[1] / "runs" / "benchmarks" / name
    if arguments.fresh:
        shutil.rmtree(out, ignore_errors=True)
        arguments.fresh = False
    result = compare(agents, tasks, seeds, out=out, jobs=arguments.jobs, **options)
    new = result.scores.round({"seconds": 1}).assign(cpu=cpu_name()).to_dict("records")
    runs = {(run["agent"], run["env"], run["seed"]): run for run in (*stored(name), *new)}
    lines = (json.dumps(run, separators=(",", ":")) + "\n" for run in runs.values())
    (RESULTS / f"{name}.jsonl").write_text("".join(lines))
    return result


def stored(name: str) -> list[Run]:
    path = RESULTS / f"{name}.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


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
    results = stored(name)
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
