"""Read a run folder: its settings, its jobs, and their progress."""

from __future__ import annotations

import dataclasses
import os
import re
import shlex
import shutil
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fox_agent.agent.settings import REMOVED_SETTINGS
from fox_agent.errors import InvalidInputError, MissingFileError
from fox_agent.experiment.config.resolution import Config, read_config, resolve
from fox_agent.experiment.config.schema import INCIDENTAL, convert
from fox_agent.experiment.messages import Message, message_of
from fox_agent.experiment.store import staging, trust
from fox_agent.experiment.store.layout import (
    CONFIG,
    FUNCTIONS,
    METRICS,
    RECIPE,
    RESULTS,
    SEARCH,
    TARGETS,
    bars_file,
)
from fox_agent.io import checksums, files
from fox_agent.io.files import write_text

RUNS = Path("runs")
# Signatures are a YAML comment in config.yaml, so they are copied and written atomically with it.
_SIGNATURES = "# signatures:"


@dataclass(frozen=True)
class Job:
    """One agent to train. Folds count from 0 here, and from 1 wherever a user sees them."""

    fold: int
    seed: int


@dataclass(frozen=True)
class RunFolder:
    """A run's folder and its settings.

    Attributes:
        path: Where its files are, which may be a staging folder inside its `home`.
        title: The prefix of its jobs' labels, such as "trial 3, ".
        id: A random id that tells it from a run that replaces it. None for version 0.1.0.
        signatures: The creator's signatures of the code that its config names.
    """

    path: Path
    config: Config
    title: str = ""
    id: str | None = None
    signatures: tuple[str, ...] = ()

    @classmethod
    def open(cls, path: Path) -> RunFolder:
        """Read the run in ``path``, and refuse it if its config has been edited."""
        return staging.consistently(path, lambda: cls.read(path).unedited())

    @classmethod
    def read(cls, path: Path) -> RunFolder:
        """Read the run in ``path``, without checking its config against the recorded settings."""
        if not is_run(path):
            near = [*sorted(path.glob("[!.]*"), reverse=True), *path.parents]
            advice = next((f". Did you mean {each}?" for each in near if is_run(each)), "")
            problem = f"it has no {CONFIG} of a run" if path.exists() else "it does not exist"
            raise MissingFileError(f"{path} is not a run folder: {problem}{advice}")
        home, path = staging.home_of(path), staging.current(path)

        def in_home(name: str) -> str:
            relative = name.removeprefix(f"{path}{os.sep}")
            is_there = relative != name or (home / name.rpartition(":")[0]).is_file()
            return str(home / relative) if is_there else name

        values = read_config(path / CONFIG)
        try:
            config = resolve(values if path == home else values | _paths(values, in_home))
        except InvalidInputError as error:
            raise InvalidInputError(Message(f"{path / CONFIG}: ", message_of(error))) from None
        return cls(
            path, config, "", checksums.recorded_id(path), signatures_in(path / CONFIG) or ()
        )

    @property
    def home(self) -> Path:
        """The run's folder as the user knows it, even while its files are staged."""
        return staging.home_of(self.path)

    def is_same(self, other: RunFolder) -> bool:
        return (self.id, self.config.values()) == (other.id, other.config.values())

    def reopened(self) -> RunFolder:
        """Read this run again, and refuse if another has replaced it."""
        if not (now := RunFolder.read(self.home)).is_same(self):
            raise self.replaced_error()
        return now.unedited()

    def replaced_error(self) -> InvalidInputError:
        """The error for a run that has been replaced since it was opened."""
        advice = f"Use the Run that train returned, or Run.open({str(self.home)!r})"
        when = Message(f"since this Run was made. {advice}", command="meanwhile: try again")
        return InvalidInputError(Message(f"{self.home} has been trained again ", when))

    def locked(self) -> AbstractContextManager[None]:
        return staging.locked(self.home)

    def check_trusted(self, names: Collection[str]) -> None:
        """Refuse code that the settings in ``names`` refer to, unless this user signed it."""
        values = {name: value for name, value in self.config.values().items() if name in names}
        trust.check_settings(values, self.signatures, self.path / CONFIG)

    def unedited(self) -> RunFolder:
        """Return this run, unless config.yaml differs from its recorded settings."""
        values = checksums.as_stored(self._result_settings())
        for name, recorded in checksums.recorded_settings(self.path).items():
            # Reading a config of format 1 fills in which algorithm its None stood for.
            is_migrated = name in REMOVED_SETTINGS or (name, recorded, values.get(name)) == (
                "counterfactual",
                None,
                False,
            )
            if values.get(name) != recorded and not is_migrated:
                raise InvalidInputError(
                    f"{self.path / CONFIG} has {name} {values.get(name)!r}, but the run was made "
                    f"with {recorded!r}: put that back. Give other settings to evaluate, or to "
                    "train as it resumes, or start a new run from a copy of the file"
                )
        return self

    def _result_settings(self) -> dict[str, Any]:
        """The settings that determine the run's results, which checksums.json records."""
        values = {n: v for n, v in self.config.values().items() if n not in INCIDENTAL}
        values.pop("strategy", None)  # A path, like each feature's value, so it may change.
        return values | {"features": list(self.config.trading.features)}

    @property
    def is_refit(self) -> bool:
        return (self.path / RECIPE / METRICS).exists()

    @property
    def is_searching(self) -> bool:
        """Whether it holds a search that has yet to choose its winner."""
        path = self.path / SEARCH
        return path.exists() and checksums.read_with_checksum(path)["winner"] is None

    def with_agents(self) -> RunFolder:
        """Return this run, unless it is a backtest, which has no agents."""
        if self.config.run.strategy:
            raise InvalidInputError(
                f"{self.home} is a backtest, which has results and no agent: for other settings "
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
        path = str(self.home)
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
                Message(f"{self.home} has not finished training: ", self.how_to_resume)
            )
        return _read_training(self.job_folder(job) / "training.json")

    def metrics(self) -> dict[str, Any]:
        if not (self.path / METRICS).exists():
            raise MissingFileError(self.why_no_results)
        return read_metrics(self.path)

    @property
    def why_no_results(self) -> str:
        return f"{self.home} has no results yet. To get them: {self.how_to_resume}"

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
                raise InvalidInputError(f"{self.home} has no {name} {value}: it has {listed}")
        index = (fold or folds[-1]) - 1
        return Job(index, self.best_seed(index) if seed is None else seed)

    def write_config(self) -> None:
        """Write config.yaml. Paths inside the run are relative, so that the folder can move."""
        folder = f"{self.home.absolute()}{os.sep}"
        own = {*map(bars_file, range(len(self.config.run.prices))), TARGETS}
        features = self.config.trading.features.values()

        def relative(path: str) -> str:
            name = path.removeprefix(folder)
            return name if name in own or path in features else path

        paths = _paths(self.config.values(), relative)
        trading = dataclasses.replace(self.config.trading, features=paths.pop("features", {}))
        run = dataclasses.replace(self.config.run, **paths)
        text = dataclasses.replace(self.config, run=run, trading=trading).to_yaml()
        if self.signatures:
            text += " ".join([_SIGNATURES, *self.signatures]) + "\n"
        if checksums.recorded_settings(self.path) != checksums.as_stored(self._result_settings()):
            checksums.record_run(self.path, self.id, {})
        write_text(self.path / CONFIG, text)
        checksums.record_run(self.path, self.id, self._result_settings())

    def delete_results(self) -> None:
        for name in reversed(RESULTS):
            (self.path / name).unlink(missing_ok=True)

    def delete_agents(self) -> None:
        self.delete_results()
        for folder in map(self.job_folder, self.jobs):
            if folder.exists():
                shutil.rmtree(folder)


def read_metrics(folder: Path) -> dict[str, Any]:
    return {"format": files.FORMAT_VERSION, **files.read_json(checksums.verified(folder / METRICS))}


def _read_training(path: Path) -> dict[str, Any]:
    """Read training.json. The conversions make a wrong type count as a damaged file."""
    with checksums.reading(path) as saved:
        for point in (saved["best"], *saved["curve"]):
            int(point["steps"]), float(point.get("validation_return") or 0)
        float(saved["best"]["validation_return"] or 0)
        return saved | {"epochs": int(saved["epochs"])}


def _paths(values: dict[str, Any], move: Callable[[str], str]) -> dict[str, Any]:
    """The settings that name files, with ``move`` applied to each name."""
    moved = {
        "prices": tuple(map(move, values.get("prices", ()))),
        "features": {name: move(spec) for name, spec in values.get("features", {}).items()},
        "strategy": values.get("strategy") and move(values["strategy"]),
    }
    return {name: value for name, value in moved.items() if value}


def is_run(path: Path) -> bool:
    config = staging.current(path) / CONFIG
    return config.is_file() and b"fox_agent_format" in config.read_bytes()


def signatures_in(config: Path) -> tuple[str, ...] | None:
    """The signatures in a run's config.yaml or a copy of it. None for a user's own config file."""
    text = config.read_text(encoding="utf-8", errors="replace")
    beside = (FUNCTIONS, bars_file(0), "seed-[0-9]*", "fold-[0-9]*")
    is_in_a_run = config.name.lower() == CONFIG and any(any(config.parent.glob(n)) for n in beside)
    if "fox_agent_format" not in text and not is_in_a_run:
        return None
    return tuple(" ".join(re.findall(rf"^{_SIGNATURES}(.*)", text, re.MULTILINE)).split())
