"""The folder in which a run keeps everything needed to resume it, test it and predict with it.

config.yaml                 every setting, written first: it is what marks a folder as a run
bars-0.parquet ...          the prices as they were read
[fold-1/]features.json      what was fitted on the training period
data.json                   series, periods and the loader's notes, written after those
[fold-1/]seed-0/            best.ckpt, last.ckpt, TensorBoard's events and training.json
metrics.json, trades.csv, report.html, evaluations/
"""

from __future__ import annotations

import itertools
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

from fox_agent.evaluation.files import read_json, write_text
from fox_agent.experiment.config import Config, read_config, resolve

RUNS = Path("runs")
_CONFIG, _LOCK = "config.yaml", ".lock"
_RESULTS = ("metrics.json", "trades.csv", "report.html")
_WRITTEN = re.compile(
    r"(seed|fold)-\d+|bars-\d+\.parquet|(data|features)\.json|evaluations|" + "|".join(_RESULTS)
)


@dataclass(frozen=True)
class Job:
    """One agent to train. Folds count from 0 here, and from 1 wherever a user sees them."""

    fold: int
    seed: int


@dataclass(frozen=True)
class RunFolder:
    path: Path
    config: Config

    @classmethod
    def open(cls, path: Path) -> RunFolder:
        if not is_run(path):
            near = [*sorted(path.glob("*"), reverse=True), *path.parents]
            advice = next((f". Did you mean {each}?" for each in near if is_run(each)), "")
            problem = f"it has no {_CONFIG} of a run" if path.exists() else "it does not exist"
            raise FileNotFoundError(f"{path} is not a run folder: {problem}{advice}")
        return cls(path, resolve(read_config(path / _CONFIG)))

    @property
    def folds(self) -> range:
        return range(self.config.evaluation.folds or 1)

    @property
    def jobs(self) -> list[Job]:
        return [Job(fold, seed) for fold in self.folds for seed in self.config.seeds]

    @property
    def resume_command(self) -> str:
        return f"fox-agent train --resume {shlex.quote(str(self.path))}"

    def fold_folder(self, fold: int) -> Path:
        return self.path / f"fold-{fold + 1}" if len(self.folds) > 1 else self.path

    def job_folder(self, job: Job) -> Path:
        return self.fold_folder(job.fold) / f"seed-{job.seed}"

    def label(self, job: Job) -> str:
        return (f"fold {job.fold + 1}, " if len(self.folds) > 1 else "") + f"seed {job.seed}"

    def is_finished(self, job: Job) -> bool:
        path = self.job_folder(job) / "training.json"
        return path.exists() and read_json(path)["epochs"] >= self.config.epochs

    def training(self, job: Job) -> dict[str, Any]:
        """A finished job's learning curve, and the checkpoint that was chosen on it."""
        if not self.is_finished(job):
            raise ValueError(f"{self.path} has not finished training: {self.resume_command}")
        return read_json(self.job_folder(job) / "training.json")

    def best_seed(self, fold: int) -> int:
        """The seed that did best on validation. The test period has no say."""
        scores = {seed: self.training(Job(fold, seed))["best"] for seed in self.config.seeds}
        return max(scores, key=lambda seed: scores[seed]["validation_return"] or 0.0)

    def write_config(self) -> None:
        write_text(self.path / _CONFIG, self.config.to_yaml())

    def forget_results(self) -> None:
        for name in _RESULTS:
            (self.path / name).unlink(missing_ok=True)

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
            raise ValueError(f"another fox-agent is training in {self.path}") from None
        try:
            yield
        finally:
            lock.release()


def is_run(path: Path) -> bool:
    config = path / _CONFIG
    return config.is_file() and b"fox_agent_format" in config.read_bytes()


def check_unused(path: Path, overwrite: bool) -> None:
    """Refuse a folder in which a new run would destroy something that was not given up."""
    if is_run(path):
        if not overwrite:
            raise FileExistsError(
                f"{path} already holds a run: add --resume to go on with it or --overwrite to "
                "replace it, or choose another --out"
            )
    elif path.is_file():
        raise FileExistsError(f"{path} is a file: --out needs a folder")
    elif path.exists():
        for entry in path.iterdir():
            if entry.name == _CONFIG or _WRITTEN.fullmatch(entry.name):
                raise FileExistsError(
                    f"{path} is not a run, and its {entry.name} would be overwritten: "
                    "choose another --out"
                )


def check_no_results(path: Path, overwrite: bool) -> None:
    """Refuse a folder in which an evaluation would replace a file that was not given up."""
    if path.is_file():
        raise FileExistsError(f"{path} is a file: --out needs a folder")
    for name in () if overwrite else _RESULTS:
        if (path / name).exists():
            raise FileExistsError(
                f"{path / name} exists: add --overwrite to replace it, or choose another --out"
            )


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


def stem_of(config: Config) -> str:
    """What a run's folder is named after."""
    run = config.run
    source = run.env or ("demo" if run.demo else Path(run.prices[0]).name.split(".")[0])
    name = re.sub(r"[^\w-]+", "_", source)[:60].strip("-_") or "prices"
    return name + ("-walk-forward" if (config.evaluation.folds or 1) > 1 else "")


def latest_run(stem: str) -> Path:
    named = re.compile(re.escape(stem) + r"-\d{8}-\d{6}(-\d+)?")
    runs = [path for path in RUNS.glob("*") if named.fullmatch(path.name) and is_run(path)]
    if not runs:
        raise FileNotFoundError(f"{RUNS}/ has no run of {stem} to resume: give --resume RUN")
    return max(runs)
