"""A unit of work for a process or an executor, and the one that trains a run's agent."""

from __future__ import annotations

import os
import pickle
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from fox_agent.experiment.execution.progress import Callback, Status
from fox_agent.experiment.store.folder import Job, RunFolder
from fox_agent.experiment.store.layout import JOB_FILES, bars_file
from fox_agent.io import checksums
from fox_agent.io.atomic import replacing

Files: TypeAlias = dict[str, bytes]


class Work(ABC):
    """Trains one agent. It travels by cloudpickle.

    Attributes:
        label: Its name in progress and in errors.
        total_steps: Its budget of env steps.
    """

    def __init__(self, label: str, total_steps: int, env_ids: Sequence[str]) -> None:
        self.label, self.total_steps, self._env_specs = label, total_steps, []
        if env_ids:  # A script or a notebook may have registered them, and a worker has not.
            import gymnasium

            self._env_specs = [gymnasium.registry[i] for i in env_ids if i in gymnasium.registry]

    def register_envs(self) -> None:
        for spec in self._env_specs:
            import gymnasium

            gymnasium.registry.setdefault(spec.id, spec)

    @abstractmethod
    def run(self, report: Callback, must_stop: Callable[[], bool]) -> None:
        """Do the work on this machine, and write its files."""

    def inputs(self, cache: dict[Path, bytes]) -> tuple[bytes, ...]:
        """The arguments of `run_remotely`. Those that several works share are kept in ``cache``."""
        return ()

    @abstractmethod
    def run_remotely(self, *inputs: bytes) -> tuple[Any, Status]:
        """Do the work without this machine's files. Returns what `store` takes, and its status."""

    @abstractmethod
    def store(self, outputs: Any) -> None:
        """Write the files that `run` would have."""


class Training(Work):
    """One job of a run."""

    def __init__(self, run: RunFolder, job: Job) -> None:
        env = run.config.run.env
        super().__init__(run.label(job), run.config.total_steps, [env] if env else [])
        self._run, self._job = run, job

    def run(self, report: Callback, must_stop: Callable[[], bool]) -> None:
        from fox_agent.experiment.execution.fit import fit

        fit(self._run, self._job, report, must_stop)

    def inputs(self, cache: dict[Path, bytes]) -> tuple[bytes, ...]:
        """The files that `Dataset.load` reads, and the job's own. None of them holds code."""
        run = self._run
        if run.path not in cache:
            features = [run.fold_folder(fold) / "features.json" for fold in run.folds]
            bars = run.path.glob(bars_file("*"))
            cache[run.path] = self._read([run.path / "data.json", *bars, *features])
        return cache[run.path], self._read([run.job_folder(self._job) / n for n in JOB_FILES])

    def run_remotely(self, *inputs: bytes) -> tuple[Files, Status]:
        job, steps = self._job, self.total_steps
        statuses = [Status(self.label, job.fold + 1, job.seed, steps, steps, 0.0, None, None)]
        with tempfile.TemporaryDirectory(prefix="fox-agent-") as folder:
            run = RunFolder(Path(folder), self._run.config, self._run.title)
            for files in inputs:
                for name, content in pickle.loads(files).items():
                    (run.path / name).parent.mkdir(parents=True, exist_ok=True)
                    (run.path / name).write_bytes(content)
            Training(run, job).run(statuses.append, lambda: False)
            written = (p for p in run.job_folder(job).iterdir() if p.name != checksums.MANIFEST)
            return {path.name: path.read_bytes() for path in written}, statuses[-1]

    def store(self, outputs: Files) -> None:
        folder = self._run.job_folder(self._job)
        with checksums.rewriting(folder, JOB_FILES):
            # training.json marks the job as finished.
            for name in sorted(outputs, key=lambda name: name == "training.json"):
                with replacing(folder / os.path.basename(name)) as file:
                    file.write(outputs[name])

    def _read(self, paths: Sequence[Path]) -> bytes:
        files = {
            path.relative_to(self._run.path).as_posix(): checksums.verified(path).read_bytes()
            for path in paths
            if path.exists()
        }
        return pickle.dumps(files)
