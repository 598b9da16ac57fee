"""Creates, locks, resumes and replaces run folders, for every command.

A finished run is never changed in place. Its replacement is built in a staging folder, and swapped
in once it is complete.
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


@dataclass(frozen=True)
class ResultFiles:
    """The results of a test, not yet written: its metrics, its report, and on prices tables."""

    metrics: Mapping[str, Any]
    report: str = ""
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)

    def write(self, folder: Path) -> None:
        with checksums.rewriting(folder, RESULTS):
            paths = [folder / f"{name}.csv" for name in self.tables]
            with ThreadPoolExecutor() as writers:
                list(writers.map(files.write_table, paths, self.tables.values()))
            if self.report:
                files.write_text(folder / "report.html", self.report)
            # Written last, so it marks the others as complete.
            files.write_json(folder / METRICS, dict(self.metrics))


@contextmanager
def creating(
    home: Path, config: Config, overwrite: bool, fill: Callable[[RunFolder], None]
) -> Iterator[RunFolder]:
    """Lock ``home`` and yield a new run. It replaces any old run when the block ends.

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
        with _committing(run):
            yield run


def to_resume(path: Path) -> RunFolder:
    """The run to resume in ``path``: an unfinished staged replacement, or else the run itself."""
    home = staging.home_of(path)
    if is_run(home / NEXT_RUN):
        staged = RunFolder.open(home / NEXT_RUN)
        if not staged.config.run.strategy:  # A backtest is rerun, never resumed.
            return staged
    return RunFolder.open(home).with_agents()


@contextmanager
def resuming(old: RunFolder) -> Iterator[RunFolder]:
    """Lock the run that `to_resume` found, and yield it as it is now. `amending` changes it."""
    with old.locked():
        if not (now := to_resume(old.home)).is_same(old):
            raise InvalidInputError(f"another fox-agent has just changed {old.home}: try again")
        yield now


@contextmanager
def amending(
    old: RunFolder, config: Config, fill: Callable[[RunFolder], None]
) -> Iterator[RunFolder]:
    """Yield ``old`` with a new ``config``. If it had finished, that is a staged copy."""
    run = dataclasses.replace(old, config=config)
    if old.path == old.home and all(map(old.is_finished, old.jobs)):
        run = dataclasses.replace(run, path=staging.empty(old.home / NEXT_RUN))
        names = (n for n in run_entries(old.home) if not n.startswith((CONFIG, EVALUATIONS)))
        staging.link(old.home, run.path, names)
    fill(run)
    run.write_config()
    with _committing(run):
        yield run


@contextmanager
def _committing(run: RunFolder) -> Iterator[None]:
    """Swap a staged run in once the block has succeeded."""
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
        multiple_testing.keep_evaluation_trials(home)
    staging.swap_in(run.path)


def check_can_publish(run: RunFolder, out: Path | None, overwrite: bool) -> None:
    """Refuse, before the work of a test, what `publish` would refuse after it."""
    if out is None or is_run(out):
        with staging.locked(run.home, briefly=True):
            pass
    else:
        _check_no_results(out, overwrite)


def publish(
    run: RunFolder,
    results: ResultFiles,
    trial: multiple_testing.Trial | None,
    out: Path | None,
    overwrite: bool,
) -> Path:
    """Store the results of another test of ``run`` atomically, and return their folder.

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
        results.write(stage)
        if trial is not None:
            trial.record(out or stage)
        if out is None:
            (home / EVALUATIONS).mkdir(exist_ok=True)
            return stage.rename(
                next(p for p in _timestamped_paths(home / EVALUATIONS) if not p.exists())
            )
        staging.swap_in(stage)
        return out


def check_unused(path: Path, overwrite: bool, resumable: bool = False) -> None:
    """Refuse a folder in which a new run would destroy files without ``overwrite``."""
    if is_run(path):
        if not overwrite:
            resume = Message(option("resume", True), " to continue it or ")
            raise OccupiedError(
                Message(
                    f"{path} already holds a run: add ",
                    resume if resumable else "",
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
    return Message(". It is unfinished. To resume it: ", RunFolder.read(path).how_to_resume)


def _check_no_results(path: Path, overwrite: bool) -> None:
    """Refuse a folder in which an evaluation would destroy files without ``overwrite``."""
    if path.is_file():
        raise _not_a_folder(path)
    if is_run(path):
        raise OccupiedError(Message(f"{path} holds another run: ", _ELSEWHERE))
    checksums.recorded_settings(path)  # Refuses a checksums.json that is the user's own file.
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
    paths = _timestamped_paths(RUNS, stem)
    while True:
        try:
            (path := next(paths)).mkdir()
        except FileExistsError:
            continue
        return path


def _timestamped_paths(parent: Path, stem: str = "") -> Iterator[Path]:
    name = f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}".lstrip("-")
    return (parent / (f"{name}-{count}" if count > 1 else name) for count in itertools.count(1))


def stem_of(config: Config, series: str | None = None) -> str:
    """The prefix of a new run's folder name. ``series`` is the first series' name, if given."""
    run = config.run
    source = series or run.env or ("demo" if run.demo else Path(run.prices[0]).name.split(".")[0])
    name = re.sub(r"[^\w-]+", "_", source)[:60].strip("-_") or "prices"
    if run.strategy:
        return f"{name}-backtest"
    return name + ("-walk-forward" if (config.evaluation.folds or 1) > 1 else "")


def latest_run(stem: str) -> Path:
    """The newest run under runs/ whose name is ``stem`` and a time."""
    named = re.compile(re.escape(stem) + r"-\d{8}-\d{6}(-\d+)?")
    runs = [path for path in RUNS.glob("*") if named.fullmatch(path.name) and is_run(path)]
    if not runs:
        named_run = Message("resume=folder", command="--resume RUN")
        raise MissingFileError(Message(f"{RUNS}/ has no run of {stem} to resume: give ", named_run))
    return max(runs)
