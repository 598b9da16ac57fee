"""Make a job's agent, or load the one that it ended with."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from fox_agent.agent.c51 import C51
from fox_agent.experiment.config import Config
from fox_agent.experiment.folder import Job, RunFolder

if TYPE_CHECKING:
    from fox_agent.experiment.dataset import Dataset


def check_accelerator(name: str) -> None:
    if name in ("auto", "cpu"):
        return
    found = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    if not found.get(name, any(found.values())):
        raise ValueError(
            f"accelerator is {name}, but torch finds no such device: use --accelerator cpu, or "
            "see fox-agent doctor"
        )


def make_agent(config: Config, job: Job, prices: Dataset | None) -> C51:
    env, keywords = config.run.env or "", config.run.env_kwargs
    if prices is not None:
        env, keywords = prices.market.training_env(
            prices.folds[job.fold].train, prices.features[job.fold], config.trading.episode_length
        )
    settings = dataclasses.asdict(dataclasses.replace(config.agent, seed=job.seed))
    return C51(env, env_kwargs=keywords, **settings)


def load_agent(run: RunFolder, job: Job, config: Config, **overrides: Any) -> C51:
    """The checkpoint that validation chose, acting as ``config`` says."""
    run.training(job)  # Refuses a job that is unfinished.
    torch.set_num_threads(config.run.threads)
    path = run.job_folder(job) / "best.ckpt"
    with naming(path):
        return C51.load_from_checkpoint(path, cvar=config.agent.cvar, **overrides)


@contextmanager
def naming(checkpoint: Path) -> Iterator[None]:
    """Say which of a run's checkpoints was refused, and how to go on without it."""
    try:
        yield
    except (ValueError, FileNotFoundError) as error:
        cause = str(error) if str(checkpoint) in str(error) else f"{checkpoint}: {error}"
        cause = cause.removesuffix(" Use an earlier checkpoint.")  # A run keeps none.
        raise ValueError(
            f"{cause} To train this agent afresh, delete {checkpoint.parent} and resume the run."
        ) from error
