"""The folder in which a run keeps everything needed to resume it, test it and predict with it.

config.yaml                 every setting, written first: it is what marks a folder as a run
bars-0.parquet ...          the prices as they were read
functions.pkl               the code of features that were given as functions
[fold-1/]features.json      what was fitted on the training period
data.json                   series, periods and the loader's notes, written after those
[fold-1/]seed-0/            best.ckpt, last.ckpt, TensorBoard's events and training.json
metrics.json, equity.csv, positions.csv, trades.csv, report.html, evaluations/
search.json, trials/        a search's scores, and the trials that are training
recipe/                     for a refit, the results of the run whose recipe it follows
targets.parquet             for a backtest, the positions that it was given from Python
checksums.json, tested.json
"""

from __future__ import annotations

import dataclasses
import itertools
import os
import re
import shlex
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fox_agent.errors import InvalidInputError, MissingFileError, OccupiedError
from fox_agent.evaluation.files import write_text
from fox_agent.experiment import checksums
from fox_agent.experiment.config import INCIDENTAL, Config, read_config, resolve
from fox_agent.experiment.messages import Message, message_of, option
from fox_agent.experiment.values import convert

RUNS = Path("runs")
_CONFIG, _LOCK = "config.yaml", ".lock"
SEARCH, TRIALS, RECIPE, TARGETS = "search.json", "trials", "recipe", "targets.parquet"
RESULTS = (
    *("equity.csv", "positions.csv", "trades.csv", "round_trips.csv", "report.html"),
    "metrics.json",  # Written last: it marks the others as whole.
)
JOB_FILES = ("best.ckpt", "last.ckpt", "training.json")
_WRITTEN = re.compile(
    r"(seed|fold)-\d+|bars-\d+\.parquet|(data|features)\.json|evaluations|functions\.pkl|"
    + "|".join([*RESULTS, SEARCH, TRIALS, RECIPE, TARGETS, checksums.LIST])
)
_OVERWRITE, _ELSEWHERE = option("overwrite", True), Message("choose another ", option("out"))


@dataclass(frozen=True)
class Job:
    """One agent to train. Folds count from 0 here, and from 1 wherever a user sees them."""

    fold: int
    seed: int


@dataclass(frozen=True)
class RunFolder:
    path: Path
    config: Config
    title: str = ""  # What its agents' labels begin with.

    @classmethod
    def open(cls, path: Path) -> RunFolder:
        return cls.read(path).unedited()

    @classmethod
    def read(cls, path: Path) -> RunFolder:
        """With config.yaml as it stands, though it may have been edited."""
        if not is_run(path):
            near = [*sorted(path.glob("*"), reverse=True), *path.parents]
            advice = next((f". Did you mean {each}?" for each in near if is_run(each)), "")
            problem = f"it has no {_CONFIG} of a run" if path.exists() else "it does not exist"
            raise MissingFileError(f"{path} is not a run folder: {problem}{advice}")
        values = read_config(path / _CONFIG)
        try:
            return cls(path, resolve(values))
        except InvalidInputError as error:
            raise InvalidInputError(Message(f"{path / _CONFIG}: ", message_of(error))) from None

    def unedited(self) -> RunFolder:
        """Refuse a config that no longer says how the run was made."""
        values = checksums.as_stored(self._defining())
        for name, then in checksums.recorded_settings(self.path).items():
            if values.get(name) != then:
                raise InvalidInputError(
                    f"{self.path / _CONFIG} has {name} {values.get(name)!r}, but the run was made "
                    f"with {then!r}: put that back. Give other settings to evaluate, or to train "
                    "as it resumes, or start a new run from a copy of the file"
                )
        return self

    def _defining(self) -> dict[str, Any]:
        values = {n: v for n, v in self.config.values().items() if n not in INCIDENTAL}
        values.pop("strategy", None)  # A path, as each of the features is.
        return values | {"features": list(self.config.trading.features)}

    @property
    def is_refit(self) -> bool:
        return (self.path / RECIPE / "metrics.json").exists()

    @property
    def is_searching(self) -> bool:
        """Whether it holds a search that has yet to choose its winner."""
        path = self.path / SEARCH
        return path.exists() and checksums.read_signed(path)["winner"] is None

    def with_agents(self) -> RunFolder:
        if self.config.run.strategy:
            raise InvalidInputError(
                f"{self.path} is a backtest, which has results and no agent: for other settings "
                "or bars, run backtest again"
            )
        return self

    @property
    def folds(self) -> range:
        return range(self.config.evaluation.folds or 1)

    @property
    def jobs(self) -> list[Job]:
        return [Job(fold, seed) for fold in self.folds for seed in self.config.seeds]

    @property
    def how_to_resume(self) -> Message:
        path = str(self.path)
        verb = "search" if self.is_searching else "train"
        command = f"fox-agent {verb} --resume {shlex.quote(path)}"
        return Message(f"{verb}(resume={path!r})", command=command)

    def fold_folder(self, fold: int) -> Path:
        return self.path / f"fold-{fold + 1}" if len(self.folds) > 1 else self.path

    def job_folder(self, job: Job) -> Path:
        return self.fold_folder(job.fold) / f"seed-{job.seed}"

    def label(self, job: Job) -> str:
        fold = f"fold {job.fold + 1}, " if len(self.folds) > 1 else ""
        return f"{self.title}{fold}seed {job.seed}"

    def is_finished(self, job: Job) -> bool:
        path = self.job_folder(job) / "training.json"
        return path.exists() and _read_training(path)["epochs"] >= self.config.epochs

    def training(self, job: Job) -> dict[str, Any]:
        """A finished job's learning curve, and the checkpoint that was chosen on it."""
        if not self.is_finished(job):
            raise InvalidInputError(
                Message(f"{self.path} has not finished training: ", self.how_to_resume)
            )
        return _read_training(self.job_folder(job) / "training.json")

    def best_seed(self, fold: int) -> int:
        """The seed that did best on validation. The test period has no say."""
        scores = {seed: self.training(Job(fold, seed))["best"] for seed in self.config.seeds}
        return max(scores, key=lambda seed: scores[seed]["validation_return"] or 0.0)

    def choose(self, seed: int | None, fold: int | None = None) -> Job:
        """The job that a user names. By default, the last fold's best seed on validation."""
        seed, fold = convert("seed", int | None, seed), convert("fold", int | None, fold)
        folds = range(1, len(self.folds) + 1)
        for name, value, known in (("fold", fold, folds), ("seed", seed, self.config.seeds)):
            if value is not None and value not in known:
                listed = ", ".join(map(str, known))
                raise InvalidInputError(f"{self.path} has no {name} {value}: it has {listed}")
        index = (fold or folds[-1]) - 1
        return Job(index, self.best_seed(index) if seed is None else seed)

    def write_config(self) -> None:
        """The run's own files are named without their folder, so that it can be moved."""
        config, folder = self.config, f"{self.path.absolute()}{os.sep}"
        prices = tuple(
            bars_file(place) if path == folder + bars_file(place) else path
            for place, path in enumerate(config.run.prices)
        )
        features = {n: spec.removeprefix(folder) for n, spec in config.trading.features.items()}
        strategy = TARGETS if config.run.strategy == folder + TARGETS else config.run.strategy
        config = dataclasses.replace(
            config,
            run=dataclasses.replace(config.run, prices=prices, strategy=strategy),
            trading=dataclasses.replace(config.trading, features=features),
        )
        before = checksums.recorded_settings(self.path)
        if before != checksums.as_stored(self._defining()):
            checksums.record_settings(self.path, {})
        write_text(self.path / _CONFIG, config.to_yaml())
        checksums.record_settings(self.path, self._defining())

    def forget_results(self) -> None:
        for name in reversed(RESULTS):
            (self.path / name).unlink(missing_ok=True)

    def forget_agents(self) -> None:
        self.forget_results()
        for folder in map(self.job_folder, self.jobs):
            if folder.exists():
                shutil.rmtree(folder)

    def clear(self) -> None:
        """Remove what a run writes, and nothing that a user has put beside it."""
        for entry in self.path.iterdir():
            if _WRITTEN.fullmatch(entry.name):
                if entry.is_dir() and not entry.is_symlink():
                    shutil.rmtree(entry)
                else:
                    entry.unlink()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes from training here. The lock ends with the process."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / _LOCK)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise InvalidInputError(f"another fox-agent is training in {self.path}") from None
        try:
            yield
        finally:
            lock.release()


def _read_training(path: Path) -> dict[str, Any]:
    with checksums.reading(path) as saved:
        for point in (saved["best"], *saved["curve"]):
            int(point["steps"]), float(point.get("validation_return") or 0)
        float(saved["best"]["validation_return"] or 0)
        return saved | {"epochs": int(saved["epochs"])}


def bars_file(place: int | str) -> str:
    """The name of a run's copy of the series at ``place``."""
    return f"bars-{place}.parquet"


def is_run(path: Path) -> bool:
    config = path / _CONFIG
    return config.is_file() and b"fox_agent_format" in config.read_bytes()


def check_unused(path: Path, overwrite: bool, resumable: bool = True) -> None:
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
                )
            )
    elif path.is_file():
        raise _not_a_folder(path)
    elif path.exists():
        for entry in path.iterdir():
            if entry.name == _CONFIG or _WRITTEN.fullmatch(entry.name):
                raise OccupiedError(
                    Message(
                        f"{path} is not a run, and its {entry.name} would be overwritten: ",
                        _ELSEWHERE,
                    )
                )


def check_no_results(path: Path, overwrite: bool) -> None:
    """Refuse a folder in which an evaluation would replace a file that was not given up."""
    if path.is_file():
        raise _not_a_folder(path)
    for name in () if overwrite else RESULTS:
        if (path / name).exists():
            raise OccupiedError(
                Message(
                    f"{path / name} exists: add ", _OVERWRITE, " to replace it, or ", _ELSEWHERE
                )
            )


def _not_a_folder(path: Path) -> OccupiedError:
    return OccupiedError(Message(f"{path} is a file: ", option("out"), " needs a folder"))


def new_folder(parent: Path, stem: str = "") -> Path:
    """Make a folder that did not exist, named after ``stem`` and the time."""
    name = f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}".lstrip("-")
    paths = (parent / (f"{name}-{count}" if count > 1 else name) for count in itertools.count(1))
    parent.mkdir(parents=True, exist_ok=True)
    while True:
        try:
            (path := next(paths)).mkdir()
        except FileExistsError:
            continue
        return path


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
