"""`train`, and `walk_forward`, which is `train` with several folds."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Executor
from typing import Any

from fox_agent.errors import InvalidInputError
from fox_agent.experiment.data.sources import PathLike, SourceLike
from fox_agent.experiment.execution.pipeline import (
    Request,
    announce,
    new_run,
    resumed_run,
    train_and_test,
)
from fox_agent.experiment.execution.progress import Callback
from fox_agent.experiment.execution.remote import connected
from fox_agent.experiment.isolation import filtered_warnings
from fox_agent.experiment.messages import Message, public_call
from fox_agent.experiment.run import Run


@public_call
def train(
    source: SourceLike = None,
    *,
    config: PathLike | Sequence[PathLike] | None = None,
    resume: bool | PathLike | None = False,
    overwrite: bool = False,
    trust: bool = False,
    progress: bool | Callback | None = True,
    executor: Executor | None = None,
    **settings: Any,
) -> Run:
    """Train, keep the checkpoint that is best on validation, and test it once.

    Args:
        source: A DataFrame of bars, a price file, a list or dict of them, or an env id.
        config: A TOML or YAML file of settings, or several. Later ones win, and keywords over all.
        resume: The folder of a run to resume. True takes the run in ``out``, which it starts if
            there is none, or else the source's latest run.
        overwrite: Replace the run in ``out``, which stays usable until the new one is complete.
        trust: Run code that a run's config or a resumed run names, though you did not store it.
        progress: Whether to show progress, or a function to call with each `Status` instead.
        executor: Trains each seed and fold, in place of this machine's processes. Its workers need
            fox-agent, and none of this machine's files.
        settings: Those of ``fox-agent train --help``, with underscores: ``fee=5e-4, seeds=5``.
            Without ``out``, the run gets a new folder under runs/. ``features`` also takes
            functions of the bars: ``features={"rsi": rsi}``.

    Raises:
        Interrupted: On Ctrl-C or SIGTERM, once training has been saved.
    """
    request = Request.of(source, config, resume, overwrite, trust, progress, settings)
    return _train(request, executor)


@public_call
def walk_forward(
    source: SourceLike = None,
    *,
    config: PathLike | Sequence[PathLike] | None = None,
    resume: bool | PathLike | None = False,
    overwrite: bool = False,
    trust: bool = False,
    progress: bool | Callback | None = True,
    executor: Executor | None = None,
    **settings: Any,
) -> Run:
    """`train` on prices, with new agents for each of ``folds`` (4) consecutive test periods."""
    request = Request.of(
        source, config, resume, overwrite, trust, progress, settings, walk_forward=True
    )
    return _train(request, executor)


def _train(request: Request, executor: Executor | None) -> Run:
    old = request.old
    if old and old.is_searching:
        raise InvalidInputError(Message(f"{old.home} is still searching: ", old.how_to_resume))
    opened = resumed_run(request, may_grow=not old.is_refit) if old else new_run(request)
    cluster = request.given.get("cluster")
    with filtered_warnings, connected(executor, cluster) as executor, opened as (run, dataset):
        announce(run, dataset, request.reporter)
        train_and_test(run, dataset, request.reporter, executor)
        return Run(run)
