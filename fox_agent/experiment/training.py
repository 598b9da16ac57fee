"""`train`, and `walk_forward`, which is `train` with several folds."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from fox_agent.errors import InvalidInputError
from fox_agent.experiment import folder as folders
from fox_agent.experiment.config import SETTINGS, Config, checked, merge, read_config, resolve
from fox_agent.experiment.folder import Job, RunFolder
from fox_agent.experiment.messages import Message, caution, option
from fox_agent.experiment.parallel import train_all
from fox_agent.experiment.progress import Callback, Reporter
from fox_agent.experiment.run import Run
from fox_agent.experiment.sources import Source, SourceLike

if TYPE_CHECKING:
    from fox_agent.experiment.dataset import Dataset

PathLike: TypeAlias = str | os.PathLike[str]

# Settings that may differ when a run is resumed: they leave what has been learned valid.
_RESUMABLE = {
    *("steps", "epochs", "seeds", "jobs", "threads", "accelerator", "out"),
    *("checkpoint_seconds", "episodes", "confidence"),
}


def train(
    source: SourceLike = None,
    *,
    config: PathLike | Sequence[PathLike] | None = None,
    resume: bool | PathLike | None = False,
    overwrite: bool = False,
    progress: bool | Callback | None = True,
    **settings: Any,
) -> Run:
    """Train, keep the checkpoint that is best on validation, and test it once.

    Args:
        source: A DataFrame of bars, a price file, a list or dict of them, or an env id.
        config: A TOML or YAML file of settings, or several. Later ones win, and keywords over all.
        resume: The folder of a run to go on with. True takes the run in ``out``, which it starts
            if there is none, or else the source's latest run.
        overwrite: Replace the run in ``out``.
        progress: Whether to show progress, or a function to call with each `Status` instead.
        settings: Those of ``fox-agent train --help``, with underscores: ``fee=5e-4, seeds=5``.
            Without ``out``, the run gets a new folder under runs/.

    Raises:
        Interrupted: On Ctrl-C or SIGTERM, once training has been saved.
    """
    return _train(source, config, resume, overwrite, progress, settings, walking=False)


def walk_forward(
    source: SourceLike = None,
    *,
    config: PathLike | Sequence[PathLike] | None = None,
    resume: bool | PathLike | None = False,
    overwrite: bool = False,
    progress: bool | Callback | None = True,
    **settings: Any,
) -> Run:
    """`train` on prices, with new agents for each of ``folds`` (4) consecutive test periods."""
    return _train(source, config, resume, overwrite, progress, settings, walking=True)


def _train(
    given_source: SourceLike,
    files: PathLike | Sequence[PathLike] | None,
    resume: bool | PathLike | None,
    overwrite: bool,
    progress: bool | Callback | None,
    settings: Mapping[str, Any],
    *,
    walking: bool,
) -> Run:
    reporter, source, keywords = Reporter(progress), Source.of(given_source), checked(settings)
    if source.settings.keys() & keywords.keys():
        other = Message("keyword", command="flag")
        raise InvalidInputError(
            Message("the source is given twice: as an argument and as a ", other)
        )
    if resume and overwrite:
        raise InvalidInputError("resume goes on with a run and overwrite replaces it: choose one")
    files = [files] if isinstance(files, str | os.PathLike) else files or []
    given = merge(*(read_config(Path(file)) for file in files), keywords | source.settings)

    path = Path(resume) if resume and isinstance(resume, str | os.PathLike) else None
    if resume and path is None:
        if not given.get("out"):
            config = resolve(given, walk_forward=walking)
            path = folders.latest_run(folders.stem_of(config, source.names.get(0)))
        elif folders.is_run(Path(given["out"])):
            path = Path(given["out"])
    if path is None:
        return _start(resolve(given, walk_forward=walking), source, overwrite, reporter)
    return _resume(RunFolder.open(path), given, source, reporter)


def _start(config: Config, source: Source, overwrite: bool, reporter: Reporter) -> Run:
    out = Path(config.run.out) if config.run.out else None
    if out is not None:
        folders.check_unused(out, overwrite)
    # Whatever can be refused is refused before a folder is made or an old run is removed.
    dataset = _checked_source(config, source)
    path = out or folders.new_folder(folders.RUNS, folders.stem_of(config, source.names.get(0)))
    if source.frames:
        config = resolve(config.values() | source.kept_in(path))
    new = RunFolder(path, config)
    with new.locked():
        folders.check_unused(new.path, overwrite)
        new.clear()
        new.write_config()
        return _finish(new, dataset, reporter)


def _resume(old: RunFolder, given: dict[str, Any], source: Source, reporter: Reporter) -> Run:
    saved = old.config.values()
    changed = {name: value for name, value in given.items() if name != "seed" or value is not None}
    if source.frames and len(changed["prices"]) == len(saved.get("prices", ())):
        changed["prices"] = saved["prices"]  # A DataFrame has no path: its bars are compared.
    asked = resolve(merge(saved, changed))
    for name, value in asked.values().items():
        if name not in _RESUMABLE and value != saved.get(name, SETTINGS[name].default):
            raise InvalidInputError(
                f"{old.path} was started with {name} {saved.get(name)!r}, not {value!r}, and a "
                "resumed run keeps its settings: leave that one out, or start a new run"
            )
    if asked.epochs < old.config.epochs or asked.run.seeds < old.config.run.seeds:
        raise InvalidInputError("a resumed run can take more steps and more seeds, but not fewer")
    resumed = dataclasses.replace(old, config=asked)
    with resumed.locked():
        dataset = _checked_source(asked, source, resumed)
        # A larger budget unmakes the run's results, so first see that training can go on.
        for job in old.jobs if asked.epochs > old.config.epochs else ():
            if old.is_finished(job):
                from fox_agent.experiment.fit import check_can_go_on

                check_can_go_on(resumed, job)
        resumed.write_config()
        reporter.note("Resuming" + (", on the bars as they were first read" if dataset else ""))
        return _finish(resumed, dataset, reporter)


def _checked_source(
    config: Config, source: Source, saved: RunFolder | None = None
) -> Dataset | None:
    dataset = None
    if config.trades:
        from fox_agent.experiment.dataset import Dataset

        if saved is None or not Dataset.is_saved(saved):
            dataset = Dataset.read(config, source)
        else:
            dataset = Dataset.load(saved)
            if source.frames and not dataset.holds(
                resolve(config.values() | source.settings), source
            ):
                raise InvalidInputError(
                    f"{saved.path} was started on other bars than these. Start a new run, or go "
                    f"on with its own: {saved.how_to_resume}"
                )
    # Otherwise torch is left for the workers to import first.
    if not config.trades or config.run.accelerator not in ("auto", "cpu"):
        from fox_agent.experiment.agents import check_agent

        check_agent(config, Job(0, config.seeds[0]), dataset)
    return dataset


def _finish(run: RunFolder, dataset: Dataset | None, reporter: Reporter) -> Run:
    config = run.config
    if dataset is not None:
        if not dataset.is_saved(run):
            dataset.save(run)
        dataset.warn()
    if config.total_steps <= config.agent.learning_starts:
        text = (
            f"the agent will learn nothing in {config.total_steps:,} steps, since "
            f"learning_starts is {config.agent.learning_starts:,}: raise "
        )
        caution(UserWarning(Message(text, option("steps"))))
    reporter.note(*(dataset.describe() if dataset else []), f"Run folder: {run.path}")
    train_all(run, reporter)

    from fox_agent.experiment.holdout import judge_on_env, judge_on_prices

    outcome = judge_on_prices(run, config, dataset) if dataset else judge_on_env(run, config)
    outcome.write(run.path)
    return Run(run)
