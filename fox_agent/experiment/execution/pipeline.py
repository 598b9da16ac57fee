"""The stages that `train`, `search` and `refit` share.

A `Request` holds a call's parsed arguments. `new_run` or `resumed_run` opens and locks its folder,
`announce` prints the plan, and `train_and_test` does the work.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from fox_agent.agent.settings import changed_dqn_only_settings
from fox_agent.errors import InvalidInputError
from fox_agent.experiment.config.resolution import Config, merge, resolve
from fox_agent.experiment.config.schema import SETTINGS, convert, parse_settings
from fox_agent.experiment.data.sources import PathLike, RunSource, SourceLike, merge_arguments
from fox_agent.experiment.execution.parallel import train_all
from fox_agent.experiment.execution.progress import Callback, Reporter
from fox_agent.experiment.messages import Message, option, warn
from fox_agent.experiment.store import owner, staging
from fox_agent.experiment.store.folder import Job, RunFolder, is_run
from fox_agent.experiment.store.layout import RECIPE, RESULTS
from fox_agent.io import checksums
from fox_agent.io.atomic import replacing

if TYPE_CHECKING:
    from fox_agent.experiment.data.dataset import Dataset
    from fox_agent.experiment.data.desk_bars import DeskBars

OpenRun: TypeAlias = "Iterator[tuple[RunFolder, Dataset | None]]"

# Settings that may differ when a run is resumed: they leave what has been learned valid.
_RESUMABLE = {
    *("steps", "epochs", "seeds", "jobs", "threads", "accelerator", "out"),
    *("checkpoint_seconds", "episodes", "confidence"),
}


@dataclasses.dataclass(frozen=True)
class Request:
    """The parsed arguments of a call that trains.

    Attributes:
        given: The settings that the caller chose.
        old: The run to resume, if any.
        walk_forward: Whether the split has a walk forward's defaults.
        suffix: Ends the name of a new run's folder.
    """

    source: RunSource
    given: dict[str, Any]
    old: RunFolder | None
    overwrite: bool
    reporter: Reporter
    walk_forward: bool
    suffix: str

    @classmethod
    def of(
        cls,
        given_source: SourceLike,
        files: PathLike | Sequence[PathLike] | None,
        resume: bool | PathLike | None,
        overwrite: bool,
        trust: bool,
        progress: bool | Callback | None,
        settings: Mapping[str, Any],
        *,
        walk_forward: bool = False,
        suffix: str = "",
    ) -> Request:
        reporter = Reporter(progress)
        source, settings = RunSource.of(given_source).extract_objects(settings)
        source = dataclasses.replace(source, trust=convert("trust", bool, trust))
        given = merge_arguments(files, parse_settings(settings), source)
        if resume and overwrite:
            raise InvalidInputError("resume continues a run and overwrite replaces it: choose one")
        if given.get("strategy"):
            raise InvalidInputError("strategy is a setting of backtest, which trains nothing")
        path = Path(resume) if resume and isinstance(resume, str | os.PathLike) else None
        if resume and path is None:
            if not given.get("out"):
                config = resolve(given, walk_forward=walk_forward)
                path = owner.latest_run(owner.stem_of(config, source.names.get(0)) + suffix)
            elif is_run(Path(given["out"])):
                path = Path(given["out"])
        old = owner.to_resume(path) if path else None
        return cls(source, given, old, overwrite, reporter, walk_forward, suffix)


@contextmanager
def new_run(request: Request, mark: Callable[[RunFolder], None] = lambda run: None) -> OpenRun:
    """Create and lock a new run. ``mark`` writes any files that must precede its config.yaml."""
    given, source = request.given, request.source
    config = resolve(given, walk_forward=request.walk_forward)
    out = Path(config.run.out) if config.run.out else None
    if out is not None:
        owner.check_unused(out, request.overwrite, resumable=True)
    # Validate everything before a folder is created or changed.
    bars = _desk_bars(config, source, None)
    dataset = _load_and_check(config, source, bars, replaces=out is not None and is_run(out))
    if dataset and not any(given.get(name) for name in ("steps", "epochs", "total_steps")):
        chosen = {name: value for name, value in given.items() if value is not None}
        budget = dataset.budget(config) | chosen | {"seed": config.agent.seed}
        config = resolve(given | budget, walk_forward=request.walk_forward)
    home = out or owner.new_folder(owner.stem_of(config, source.names.get(0)) + request.suffix)
    config = source.with_stored_paths(home, config, len(dataset.market.series) if dataset else 0)
    with owner.creating(home, config, request.overwrite, _writer(dataset, mark, bars)) as run:
        yield run, dataset


def _writer(
    dataset: Dataset | None, mark: Callable[[RunFolder], None], bars: DeskBars | None = None
) -> Callable[[RunFolder], None]:
    def fill(run: RunFolder) -> None:
        if dataset is not None and not dataset.is_saved(run):
            dataset.save(run)
        if bars is not None:
            bars.save(run)
        mark(run)

    return fill


@contextmanager
def resumed_run(
    request: Request, may_grow: bool, mark: Callable[[RunFolder], None] = lambda run: None
) -> OpenRun:
    """Lock the run to resume, and apply those of the request's settings that may change."""
    old, source = request.old, request.source
    assert old is not None
    saved = old.config.values()
    changed = {n: value for n, value in request.given.items() if n != "seed" or value is not None}
    is_panel = saved.get("portfolio") and len(source.frames) == 1
    if source.frames and (is_panel or len(changed["prices"]) == len(saved.get("prices", ()))):
        changed["prices"] = saved["prices"]  # A DataFrame has no path: its bars are compared.
    if changed.get("features", {}).keys() == saved.get("features", {}).keys():
        changed.pop("features", None)  # The run has their values, and their code.
    asked = resolve(merge(saved, changed))
    changeable = _RESUMABLE if may_grow else _RESUMABLE - {"steps", "seeds"}
    for name, value in asked.values().items():
        if name not in changeable and value != saved.get(name, SETTINGS[name].default):
            other = f". To resume the run that it would replace, delete {old.path}"
            raise InvalidInputError(
                f"{old.path} was started with {name} {saved.get(name)!r}, not {value!r}, and a "
                "resumed run keeps its settings: leave that one out, or start a new run"
                + other
                * (old.path.name == staging.NEXT_RUN)
            )
    if asked.epochs < old.config.epochs or asked.run.seeds < old.config.run.seeds:
        raise InvalidInputError("a resumed run can take more steps and more seeds, but not fewer")
    with owner.resuming(old) as old:
        if not source.trust:
            old.check_trusted({"env", "env_kwargs"} - request.given.keys())
        run = dataclasses.replace(old, config=asked)
        dataset = _load_and_check(asked, source, _desk_bars(asked, source, run), run)
        for job in old.jobs if asked.epochs > old.config.epochs else ():
            if old.is_finished(job):
                from fox_agent.experiment.execution.fit import check_resumable

                check_resumable(run, job)
        where = ", on the bars as they were first read" if dataset else ""
        request.reporter.note(f"Resuming{where}")
        with owner.amending(old, asked, _writer(dataset, mark)) as run:
            yield run, dataset


def _desk_bars(config: Config, source: RunSource, saved: RunFolder | None) -> DeskBars | None:
    """Load the bars of a run at a desk, if it has any, and check its terms."""
    if not config.desk:
        if source.desk_frame is not None:
            raise InvalidInputError(
                "only a desk takes bars in env_kwargs. To trade them: train(bars)"
            )
        return None
    from fox_agent.experiment.data.desk_bars import DeskBars, check_desk

    bars = DeskBars.load(saved) if saved else None
    if config.desk_bars is not None and (bars is None or source.desk_frame is not None):
        stored, bars = bars, DeskBars.read(config, source.desk_frame)
        if saved and stored and not stored.frame.equals(bars.frame):
            raise _other_bars(saved)
    check_desk(config, bars)
    return bars


def _other_bars(saved: RunFolder) -> InvalidInputError:
    return InvalidInputError(
        f"{saved.home} was started on other bars than these. Start a new run, or resume on its "
        f"own: {saved.how_to_resume}"
    )


def _load_and_check(
    config: Config,
    source: RunSource,
    bars: DeskBars | None,
    saved: RunFolder | None = None,
    *,
    replaces: bool = False,
) -> Dataset | None:
    """Load the dataset of a run on prices, and check that the agent can be built."""
    dataset = None
    if config.trades:
        from fox_agent.experiment.data.dataset import Dataset

        if saved is None or not Dataset.is_saved(saved):
            if saved is not None and not source.trust:
                saved.check_trusted({"features"})
            dataset = Dataset.read(config, source)
        else:
            dataset = Dataset.load(saved)
            if source.functions:
                dataset.functions.load(dataset.market.series, source)
            if source.frames and not dataset.has_same_bars(
                resolve(config.values() | source.settings), source
            ):
                raise _other_bars(saved)
    # Otherwise skip the check, so that the workers need not wait for torch to import here.
    if replaces or not config.trades or config.run.accelerator not in ("auto", "cpu"):
        from fox_agent.experiment.execution.agents import check_agent

        check_agent(config, Job(0, config.seeds[0]), dataset or bars)
    return dataset


def announce(run: RunFolder, dataset: Dataset | None, reporter: Reporter) -> None:
    """Issue the data's warnings, and print the split and the run folder."""
    if dataset is not None:
        dataset.warn()
    staged = f" (the run there stays until the one in {run.path.name} is complete)"
    where = f"Run folder: {run.home}" + staged * (run.path != run.home)
    reporter.note(*(dataset.describe() if dataset else []), where)


def train_and_test(
    run: RunFolder, dataset: Dataset | None, reporter: Reporter, executor: Executor | None
) -> None:
    """Train the unfinished jobs and test them. A refit copies its recipe's results instead."""
    config = run.config
    if config.counterfactual and (idle := changed_dqn_only_settings(config.agent)):
        text = f"learning from counterfactuals has no use for {', '.join(idle)}. To explore, add "
        advice = Message("counterfactual=False", command="--no-counterfactual")
        warn(UserWarning(Message(text, advice)))
    if not config.counterfactual and config.total_steps <= config.agent.learning_starts:
        text = (
            f"the agent will learn nothing in {config.total_steps:,} steps, since "
            f"learning_starts is {config.agent.learning_starts:,}: raise "
        )
        warn(UserWarning(Message(text, option("steps"))))
    train_all(run, reporter, executor)
    if run.is_refit:
        with checksums.rewriting(run.path, RESULTS):
            for result in filter(Path.exists, (run.path / RECIPE / name for name in RESULTS)):
                with replacing(run.path / result.name) as file:
                    file.write(checksums.verified(result).read_bytes())
    else:
        from fox_agent.experiment.execution.holdout import evaluate_new_run

        evaluate_new_run(run, dataset)
