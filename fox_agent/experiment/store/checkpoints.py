"""Load a job's selected checkpoint, and check it against its run. Does not import Lightning."""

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

# The settings that must match between a run's config and its checkpoints.
_MUST_MATCH = ("head", "gamma", "hidden_sizes", "num_atoms", "risk_aversion")


def load_best(
    load: Callable[..., Agent], run: RunFolder, job: Job, config: Config, **overrides: Any
) -> Agent:
    """Call ``load`` on the job's best.ckpt, and verify its checksum and settings."""
    run.training(job)  # Refuses a job that is unfinished.
    path = run.job_folder(job) / "best.ckpt"
    with checkpoint_errors(path):
        agent = load(path, cvar=config.agent.cvar, **overrides)
        verify_checkpoint(path)
    _check_matches_config(agent, run, path)
    return agent


def verify_checkpoint(path: Path) -> None:
    try:
        checksums.verified(path)
    except DamagedFileError as error:
        if error.path != path:
            raise
        raise CheckpointError("is damaged, or is not the one that this run wrote") from None


@contextmanager
def checkpoint_errors(checkpoint: Path) -> Iterator[None]:
    """Add the checkpoint's path, and how to recover, to any error in reading it."""
    retrain = f"To train this agent afresh, delete {checkpoint.parent} and resume the run."
    try:
        yield
    except MissingCheckpointError as error:
        raise MissingFileError(f"{error} {retrain}") from None
    # Its advice is an earlier checkpoint, and a run keeps none.
    except DamagedCheckpointError as error:
        raise CheckpointError(error.problem, retrain, checkpoint) from error
    except CheckpointError as error:
        advice = f"{error.advice} {retrain}" if error.advice else retrain
        raise CheckpointError(error.problem, advice, checkpoint) from error


def _check_matches_config(agent: Any, run: RunFolder, path: Path) -> None:
    """Refuse a config that disagrees with the checkpoint, even in a run with no checksums.json."""
    config = run.config
    pairs = {n: (getattr(config.agent, n), getattr(agent.settings, n)) for n in _MUST_MATCH}
    if config.trades:
        choices = (
            ("sizes", "stop_losses", "take_profits") if config.trading.bracket else ("positions",)
        )
        trained = agent._policy.layout.actions.sizes[-len(choices) :]
        counts = tuple(len(getattr(config.trading, name)) for name in choices)
        configured, stored = (", ".join(map(str, each)) for each in (counts, trained))
        pairs[f"this many {', '.join(choices)}:"] = configured, stored
    for name, (configured, stored) in pairs.items():
        if configured != stored:
            raise InvalidInputError(
                f"{run.path / 'config.yaml'} has {name} {configured}, but {path} was trained with "
                f"{stored}: put the setting back"
            )
