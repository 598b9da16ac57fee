"""The one owner of run folders: every command creates, resumes and replaces them through here.

A run that can answer is never changed in place. What is to replace it is built in a staging
folder, and swapped in once it is whole.
"""

from __future__ import annotations

import dataclasses
import itertools
import re
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fox_agent.errors import InvalidInputError, MissingFileError, OccupiedError
from fox_agent.experiment.config.resolution import Config
from fox_agent.experiment.interrupts import Interrupted
from fox_agent.experiment.messages import Message, option
from fox_agent.experiment.store import multiple_testing, staging, trust
from fox_agent.experiment.store.folder import RUNS, RunFolder, is_run
from fox_agent.experiment.store.layout import CONFIG, EVALUATIONS, METRICS, RESULTS, run_entries
from fox_agent.experiment.store.staging import NEXT_RESULTS, NEXT_RUN
from fox_agent.io import checksums, files

if TYPE_CHECKING:
    import pandas as pd

_OVERWRITE, _ELSEWHERE = option("overwrite", True), Message("choose another ", option("out"))


@contextmanager
def creating(
    home: Path, config: Config, overwrite: bool, fill: Callable[[RunFolder], None]
) -> Iterator[RunFolder]:
    """A new run to work on, under the lock. It replaces any old one when the block ends.

    Args:
        fill: Writes the files without which the run could not be resumed.
    """
    with staging.locked(home):
        check_unused(home, overwrite)
        stage, signatures = staging.empty(home / NEXT_RUN), trust.sign_settings(config.values())
        run = RunFolder(stage, config, id=secrets.token_hex(8), signatures=signatures)
        fill(run)
        run.write_config()
        if not is_run(home):
            staging.swap_in(stage)
            run = dataclasses.replace(run, path=home)
        with _finishing(run):
            yield run


def to_resume(path: Path) -> RunFolder:
    """The run that was interrupted on its way to replacing the one in ``path``, or that one."""
    home = staging.home_of(path)
    if is_run(home / NEXT_RUN):
        staged = RunFolder.open(home / NEXT_RUN)
        if not staged.config.run.strategy:  # A backtest is only ever run again.
            return staged
    return RunFolder.open(home).with_agents()


@contextmanager
def resuming(old: RunFolder) -> Iterator[RunFolder]:
    """Lock what `to_resume` gave, and give it as it is now. `amending` then changes it."""
    with old.locked():
        if not (now := to_resume(old.home)).is_same(old):
            raise InvalidInputError(f"another fox-agent has just changed {old.home}: try again")
        yield now


@contextmanager
def amending(
    old: RunFolder, config: Config, fill: Callable[[RunFolder], None]
) -> Iterator[RunFolder]:
    """``old`` with ``config``, to work on. If it has all its agents, that is a staged copy."""
    run = dataclasses.replace(old, config=config)
    if old.path == old.home and all(map(old.is_finished, old.jobs)):
        run = dataclasses.replace(run, path=staging.empty(old.home / NEXT_RUN))
        names = (n for n in run_entries(old.home) if not n.startswith((CONFIG, EVALUATIONS)))
        staging.link(old.home, run.path, names)
    fill(run)
    run.write_config()
    with _finishing(run):
        yield run


@contextmanager
def _finishing(run: RunFolder) -> Iterator[None]:
    home = run.home
    try:
        yield
    except Interrupted as stop:
        stop.folder = home
        raise
    if run.path == home:
        return
    is_amended = False
    with suppress(InvalidInputError):  # A damaged run can be replaced.
        is_amended = checksums.recorded_id(home) == run.id
    if is_amended:  # Its evaluations stay.
        staging.link(home, run.path, (n for n in run_entries(home) if n.startswith(EVALUATIONS)))
    else:
        multiple_testing.keep_those_of_evaluations(home)
    staging.swap_in(run.path)


def write_results(outcome: Outcome, folder: Path) -> None:
    with checksums.rewriting(folder, RESULTS):
        outcome.write(folder)


def check_can_publish(run: RunFolder, out: Path | None, overwrite: bool) -> None:
    """Refuse before a test what `publish` would refuse after it."""
    if out is None or is_run(out):
        with staging.locked(run.home, briefly=True):
            pass
    else:
        _check_no_results(out, overwrite)


def publish(
    run: RunFolder,
    outcome: Outcome,
    test: multiple_testing.Try | None,
    out: Path | None,
    overwrite: bool,
) -> Path:
    """Store the results of another test of ``run``, all or none, and return their folder.

    Args:
        out: The run's own folder, another, or None for a new one among its evaluations.
    """
    home = out or run.home
    with staging.locked(home, briefly=True):
        stage = staging.empty(home / NEXT_RESULTS)
        if not home.samefile(run.home):
            _check_no_results(home, overwrite)
        else:
            run.reopened()  # Refuses a run that has replaced the one that was tested.
            staging.link(home, stage, run_entries(home) if out else ())
        write_results(outcome, stage)
        if test is not None:
            test.record(out or stage)
        if out is None:
            (home / EVALUATIONS).mkdir(exist_ok=True)
            return stage.rename(next(p for p in _names(home / EVALUATIONS) if not p.exists()))
        staging.swap_in(stage)
        return out


def check_unused(path: Path, overwrite: bool, resumable: bool = False) -> None:
    """Refuse a folder in which a new run would destroy something that was not given up."""
    if is_run(path):
        if not overwrite:
            go_on = Message(option("resume", True), " to go on with it or ")
            raise OccupiedError(
                Message(
                    f"{path} already holds a run: add ",
                    go_on if resumable else "",
                    _OVERWRITE,
                    " to replace it, or ",
                    _ELSEWHERE,
                    "" if resumable else _how_to_finish(path),
                )
            )
    elif path.is_file():
        raise _not_a_folder(path)
    elif path.exists() and (name := next(run_entries(path), None)):
        raise OccupiedError(
            Message(f"{path} is not a run, and its {name} would be overwritten: ", _ELSEWHERE)
        )


def _how_to_finish(path: Path) -> str:
    if (staging.current(path) / METRICS).exists():
        return ""
    return Message(". It is unfinished. To go on with it: ", RunFolder.read(path).how_to_resume)


def _check_no_results(path: Path, overwrite: bool) -> None:
    """Refuse a folder in which an evaluation would replace a file that was not given up."""
    if path.is_file():
        raise _not_a_folder(path)
    if is_run(path):
        raise OccupiedError(Message(f"{path} holds another run: ", _ELSEWHERE))
    checksums.recorded_settings(path)  # Refuses a list of checksums that is the user's own.
    for name in () if overwrite else RESULTS:
        if (path / name).exists():
            raise OccupiedError(
                Message(
                    f"{path / name} exists: add ", _OVERWRITE, " to replace it, or ", _ELSEWHERE
                )
            )


def _not_a_folder(path: Path) -> OccupiedError:
    return OccupiedError(Message(f"{path} is a file: ", option("out"), " needs a folder"))


def new_folder(stem: str) -> Path:
    """Make a folder under runs/ that did not exist, named after ``stem`` and the time."""
    RUNS.mkdir(parents=True, exist_ok=True)
    paths = _names(RUNS, stem)
    while True:
        try:
            (path := next(paths)).mkdir()
        except FileExistsError:
            continue
        return path


def _names(parent: Path, stem: str = "") -> Iterator[Path]:
    name = f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}".lstrip("-")
    return (parent / (f"{name}-{count}" if count > 1 else name) for count in itertools.count(1))


def stem_of(config: Config, series: str | None = None) -> str:
    """What a run's folder is named after. ``series`` is a name given to the first series."""
    run = config.run
    source = series or run.env or ("demo" if run.demo else Path(run.prices[0]).name.split(".")[0])
    name = re.sub(r"[^\w-]+", "_", source)[:60].strip("-_") or "prices"
    if run.strategy:
        return f"{name}-backtest"
    return name + ("-walk-forward" if (config.evaluation.folds or 1) > 1 else "")


def latest_run(stem: str) -> Path:
    named = re.compile(re.escape(stem) + r"-\d{8}-\d{6}(-\d+)?")
    runs = [path for path in RUNS.glob("*") if named.fullmatch(path.name) and is_run(path)]
    if not runs:
        named_run = Message("resume=folder", command="--resume RUN")
        raise MissingFileError(Message(f"{RUNS}/ has no run of {stem} to resume: give ", named_run))
    return max(runs)


@dataclass(frozen=True)
class Outcome:
    """A test's figures, and on prices its report and its tables by name."""

    metrics: dict[str, Any]
    report: str = ""
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)

    def write(self, folder: Path) -> None:
        paths = [folder / f"{name}.csv" for name in self.tables]
        with ThreadPoolExecutor() as writers:
            list(writers.map(files.write_table, paths, self.tables.values()))
        if self.report:
            files.write_text(folder / "report.html", self.report)
        files.write_json(folder / "metrics.json", self.metrics)  # Last: it marks them as whole.
