"""Train agents on an executor whose workers may share no files with this process."""

from __future__ import annotations

import os
import pickle
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Executor, wait
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

from fox_agent import __version__
from fox_agent.errors import InvalidInputError, SettingTypeError, WorkerError
from fox_agent.experiment.execution.progress import Callback, Status
from fox_agent.experiment.interrupts import Stopped
from fox_agent.experiment.messages import Message, describe, option, warn
from fox_agent.experiment.store.folder import Job, RunFolder
from fox_agent.experiment.store.layout import JOB_FILES, bars_file
from fox_agent.io import checksums
from fox_agent.io.atomic import replacing

Task: TypeAlias = tuple[RunFolder, Job]
Files: TypeAlias = dict[str, bytes]

_CONNECT_SECONDS, _WATCH_SECONDS = 10, 1
_CANCELLED = "its job was cancelled, as it is when the executor or its scheduler has gone"


@contextmanager
def connected(executor: Executor | None, cluster: str | None) -> Iterator[Executor | None]:
    """The user's executor, which is left open, or that of a Dask cluster."""
    if executor is not None and not isinstance(executor, Executor):
        wanted = "a concurrent.futures.Executor, such as a Dask client's get_executor()"
        raise SettingTypeError("executor", executor, wanted)
    if cluster is None:
        yield executor
        return
    if executor is not None:
        raise InvalidInputError("give an executor or a cluster, not both")
    try:
        from distributed import Client
    except ImportError:
        raise InvalidInputError(
            Message(option("cluster"), " needs Dask: install fox-agent[dask]")
        ) from None
    try:
        client = Client(cluster, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InvalidInputError(
            f"no Dask scheduler answers at {cluster} ({error}): start one with `dask scheduler`, "
            "and give the address that it prints"
        ) from error
    with client:
        yield client.get_executor(pure=False)


def train_on(
    executor: Executor,
    home: RunFolder,
    tasks: Sequence[Task],
    show: Callback,
    must_stop: Callable[[], bool],
) -> None:
    """Submit each job with its input files, and write its output files here when it finishes."""
    import cloudpickle

    env, futures = cloudpickle.dumps(registration(home.config.run.env)), {}
    inputs: dict[Path, bytes] = {}  # One copy of the bars, however many jobs wait.
    try:
        for run, job in tasks:
            if run.path not in inputs:
                inputs[run.path] = pickle.dumps(_read(run, _input_paths(run)))
            checkpoints = _read(run, [run.job_folder(job) / name for name in JOB_FILES])
            payload = pickle.dumps((run.config, run.title, job, checkpoints))
            futures[executor.submit(_work, __version__, env, inputs[run.path], payload)] = run, job
        monitor = _ClusterMonitor(executor)
        while futures:
            if must_stop():
                raise Stopped
            monitor.check()
            done, _ = wait(futures, timeout=0.1, return_when=FIRST_COMPLETED)
            for future in sorted(done, key=lambda f: f.cancelled() or bool(f.exception())):
                run, job = futures.pop(future)
                try:
                    files, status = future.result()
                except Exception as error:
                    cause = _CANCELLED if future.cancelled() else describe(error)
                    stop = "" if cause.endswith(".") else "."
                    lost = Message(f"{run.label(job)}: ", cause, stop, " To resume: ")
                    raise WorkerError(Message(lost, home.how_to_resume)) from error
                _write_job_files(run.job_folder(job), files)
                show(status)
    finally:
        for future in futures:
            future.cancel()


class _ClusterMonitor:
    """Warns each time that a Dask cluster has no workers, since its jobs then only wait."""

    def __init__(self, executor: Executor) -> None:
        # Dask's executor has no public way back to its client.
        is_dask = type(executor).__module__.startswith("distributed.")
        self._client: Any = getattr(executor, "_client", None) if is_dask else None
        self._next_check, self._is_waiting = 0.0, False

    def check(self) -> None:
        client = self._client
        if client is None or client.status != "running" or time.monotonic() < self._next_check:
            return
        try:
            has_workers = bool(client.nthreads(callback_timeout=_CONNECT_SECONDS))
        except (OSError, CancelledError):  # If the scheduler has gone, the jobs will say so.
            return
        self._next_check = time.monotonic() + _WATCH_SECONDS
        if not (has_workers or self._is_waiting):
            address = client.scheduler.address
            warn(
                UserWarning(
                    f"{address} has no workers as of {time.strftime('%X')}, and training waits "
                    f"for one: start it with `dask worker {address}`"
                )
            )
        self._is_waiting = not has_workers


def registration(env_id: str | None) -> Any:
    """The env's entry in Gymnasium's registry, which a script or a notebook may have made."""
    if env_id is None:
        return None
    import gymnasium

    return gymnasium.registry.get(env_id)


def register(env_spec: Any) -> None:
    if env_spec is not None:
        import gymnasium

        gymnasium.registry.setdefault(env_spec.id, env_spec)


def _input_paths(run: RunFolder) -> list[Path]:
    """The files that `Dataset.load` reads. The features' values are in the bars, so no code."""
    features = [run.fold_folder(fold) / "features.json" for fold in run.folds]
    return [run.path / "data.json", *run.path.glob(bars_file("*")), *features]


def _read(run: RunFolder, paths: Sequence[Path]) -> Files:
    return {
        path.relative_to(run.path).as_posix(): checksums.verified(path).read_bytes()
        for path in paths
        if path.exists()
    }


def _write_job_files(folder: Path, files: Files) -> None:
    """Write the files that a worker returned into the job's folder."""
    with checksums.rewriting(folder, JOB_FILES):
        # It marks the job as finished.
        for name in sorted(files, key=lambda name: name == "training.json"):
            with replacing(folder / os.path.basename(name)) as file:
                file.write(files[name])


def _work(version: str, env: bytes, inputs: bytes, payload: bytes) -> tuple[Files, Status]:
    """Train one job in a temporary folder on a worker.

    The arguments are pickled bytes, which every executor passes on unchanged.
    """
    if version != __version__:
        raise WorkerError(f"a worker has fox-agent {__version__}: install {version} there")
    from fox_agent.experiment.execution.fit import fit

    config, title, job, checkpoints = pickle.loads(payload)
    statuses: list[Status] = []
    with tempfile.TemporaryDirectory(prefix="fox-agent-") as folder:
        run = RunFolder(Path(folder), config, title)
        for name, content in (pickle.loads(inputs) | checkpoints).items():
            (run.path / name).parent.mkdir(parents=True, exist_ok=True)
            (run.path / name).write_bytes(content)
        try:
            register(pickle.loads(env))
            fit(run, job, statuses.append, lambda: False)
        except Exception as error:  # Described here, since not every error can be pickled.
            raise WorkerError(describe(error)) from None
        written = (
            path for path in run.job_folder(job).iterdir() if path.name != checksums.MANIFEST
        )
        steps = config.total_steps
        finished = Status(run.label(job), job.fold + 1, job.seed, steps, steps, 0.0, None, None)
        return {path.name: path.read_bytes() for path in written}, [finished, *statuses][-1]
