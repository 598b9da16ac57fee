"""Train agents on an executor whose workers may share no files with this process."""

from __future__ import annotations

import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Executor, wait
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fox_agent import __version__
from fox_agent.errors import InvalidInputError, SettingTypeError, WorkerError
from fox_agent.experiment.execution.progress import Callback, Status
from fox_agent.experiment.execution.work import Work
from fox_agent.experiment.interrupts import Stopped
from fox_agent.experiment.messages import Message, describe, option, warn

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
    works: Sequence[Work],
    how_to_resume: Message,
    show: Callback,
    must_stop: Callable[[], bool],
) -> None:
    """Submit each work with its inputs, and store its outputs here when it finishes."""
    import cloudpickle

    futures = {}
    cache: dict[Path, bytes] = {}  # One copy of the bars, however many jobs wait.
    try:
        for work in works:
            pickled = cloudpickle.dumps(work)
            futures[executor.submit(_work, __version__, pickled, *work.inputs(cache))] = work
        monitor = _ClusterMonitor(executor)
        while futures:
            if must_stop():
                raise Stopped
            monitor.check()
            done, _ = wait(futures, timeout=0.1, return_when=FIRST_COMPLETED)
            for future in sorted(done, key=lambda f: f.cancelled() or bool(f.exception())):
                work = futures.pop(future)
                try:
                    outputs, status = future.result()
                except Exception as error:
                    cause = _CANCELLED if future.cancelled() else describe(error)
                    stop = "" if cause.endswith(".") else "."
                    lost = Message(f"{work.label}: ", cause, stop, " To resume: ")
                    raise WorkerError(Message(lost, how_to_resume)) from error
                work.store(outputs)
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


def _work(version: str, pickled: bytes, *inputs: bytes) -> tuple[Any, Status]:
    """Runs on a worker. The arguments are bytes, which every executor passes on unchanged."""
    if version != __version__:
        raise WorkerError(f"a worker has fox-agent {__version__}: install {version} there")
    try:
        work: Work = pickle.loads(pickled)
        work.register_envs()
        return work.run_remotely(*inputs)
    except Exception as error:  # Described here, since not every error can be pickled.
        raise WorkerError(describe(error)) from None
