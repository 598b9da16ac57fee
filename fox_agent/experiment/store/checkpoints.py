"""Load the checkpoint that a job ended with, and check it against its run. Needs no Lightning."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from fox_agent.errors import (
    CheckpointError,
    DamagedCheckpointError,
    DamagedFileError,
    InvalidInputError,
    MissingCheckpointError,
    MissingFileError,
)
from fox_agent.experiment.config.resolution import Config
from fox_agent.experiment.store.folder import Job, RunFolder
from fox_agent.io import checksums

Agent = TypeVar("Agent")

# The settings that give an agent's answers their meaning.
_TELLING = ("head", "gamma", "hidden_sizes", "num_atoms")


def load_best(
    load: Callable[..., Agent], run: RunFolder, job: Job, config: Config, **overrides: Any
) -> Agent:
    run.training(job)  # Refuses a job that is unfinished.
    path = run.job_folder(job) / "best.ckpt"
    with naming(path):
        agent = load(path, cvar=config.agent.cvar, **overrides)
        verify_checkpoint(path)
    _check_fits(agent, run, path)
    return agent


def verify_checkpoint(path: Path) -> None:
    try:
        checksums.verified(path)
    except DamagedFileError as error:
        if error.path != path:
            raise
        raise CheckpointError("is damaged, or is not the one that this run wrote") from None


@contextmanager
def naming(checkpoint: Path) -> Iterator[None]:
    """Say which of a run's checkpoints was refused, and how to go on without it."""
    afresh = f"To train this agent afresh, delete {checkpoint.parent} and resume the run."
    try:
        yield
    except MissingCheckpointError as error:
        raise MissingFileError(f"{error} {afresh}") from None
    except DamagedCheckpointError as error:  # It advises an earlier one, and a run keeps none.
        raise CheckpointError(error.problem, afresh, checkpoint) from error
    except CheckpointError as error:
        advice = f"{error.advice} {afresh}" if error.advice else afresh
        raise CheckpointError(error.problem, advice, checkpoint) from error


def _check_fits(agent: Any, run: RunFolder, path: Path) -> None:
    """What shows an edited config even in a folder that has no record of its settings."""
    config = run.config
    pairs = {n: (getattr(config.agent, n), getattr(agent.settings, n)) for n in _TELLING}
    if config.trades:
        menu = (
            ("sizes", "stop_losses", "take_profits") if config.trading.bracket else ("positions",)
        )
        trained = agent._policy.layout.actions.sizes[-len(menu) :]
        counts = tuple(len(getattr(config.trading, name)) for name in menu)
        now, then = (", ".join(map(str, each)) for each in (counts, trained))
        pairs[f"this many {', '.join(menu)}:"] = now, then
    for name, (now, then) in pairs.items():
        if now != then:
            raise InvalidInputError(
                f"{run.path / 'config.yaml'} has {name} {now}, but {path} was trained with "
                f"{then}: put the setting back"
            )
