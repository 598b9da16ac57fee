"""Train agents in this process, in several, or on an executor."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import queue
import signal
import sys
import threading
import warnings
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, Executor, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, Self

import cloudpickle
from joblib import cpu_count
from joblib.externals.loky.backend import get_context

from fox_agent.agent.lightning.signals import StopRequest
from fox_agent.errors import WorkerError
from fox_agent.experiment.execution.progress import Callback, Reporter
from fox_agent.experiment.execution.remote import train_on
from fox_agent.experiment.execution.work import Training, Work
from fox_agent.experiment.interrupts import Interrupted, Stopped
from fox_agent.experiment.messages import Message, describe, option, warn
from fox_agent.experiment.store.folder import RunFolder

_MAX_ON_WINDOWS = 61  # `ProcessPoolExecutor` refuses more

# A worker process's queue and pipe to its parent, which can be passed only at its start.
_worker: dict[str, Any] = {}


def train_all(run: RunFolder, reporter: Reporter, executor: Executor | None) -> None:
    """Finish every job that is unfinished, or raise `Interrupted` with their state saved."""
    if works := unfinished(run):
        run.delete_results()
        with JobRunner.of(run, reporter, executor) as workers:
            workers.train(works)


def unfinished(run: RunFolder) -> list[Work]:
    return [Training(run, job) for job in run.jobs if not run.is_finished(job)]


class JobRunner(contextlib.ExitStack):
    """Does batches of work for ``folder``, and reuses one process pool for them all.

    Args:
        jobs: Processes at once. None is one for each ``threads`` cores.
    """

    def __init__(
        self,
        folder: Path,
        how_to_resume: Message,
        reporter: Reporter,
        executor: Executor | None,
        jobs: int | None,
        threads: int = 1,
    ) -> None:
        super().__init__()
        self._folder, self._how_to_resume = folder, how_to_resume
        self._reporter, self._executor = reporter, executor
        self._count = _process_count(jobs or max(cpu_count() // threads, 1))
        self._pool: _Pool | None = None

    @classmethod
    def of(cls, run: RunFolder, reporter: Reporter, executor: Executor | None) -> JobRunner:
        settings = run.config.run
        return cls(run.path, run.how_to_resume, reporter, executor, settings.jobs, settings.threads)

    def train(self, works: Sequence[Work]) -> None:
        if not works:
            return
        resume, request = self._how_to_resume, StopRequest()
        budgets = {work.label: work.total_steps for work in works}
        try:
            with request.listening(), self._reporter.training(budgets) as show:
                if self._executor is not None:
                    train_on(self._executor, works, resume, show, request.is_set)
                elif self._pool or min(self._count, len(works)) > 1:
                    self._pool = self._pool or self.enter_context(_Pool(resume, self._count))
                    self._pool.train(works, show, request)
                else:
                    for work in works:
                        work.run(show, request.is_set)
            if request.is_set():
                raise Stopped
        except Stopped:
            message = Message("stopped. To resume: ", resume)
            raise Interrupted(message, self._folder, request.signal or signal.SIGTERM) from None


def _process_count(wanted: int) -> int:
    """``wanted``, limited to what this platform allows. The results do not depend on it."""
    if multiprocessing.current_process().daemon:  # such as a Dask worker, which may start none
        return 1
    return min(wanted, _MAX_ON_WINDOWS) if sys.platform == "win32" else wanted


class _Pool(contextlib.ExitStack):
    """Local worker processes, which report their progress and save when asked to stop."""

    def __init__(self, how_to_resume: Message, count: int) -> None:
        super().__init__()
        self._how_to_resume, self._count = how_to_resume, count

    def __enter__(self) -> Self:
        # A forked process can use neither CUDA nor the parent's thread pools, and a spawned one
        # runs the user's script again. Loky's processes do neither. Its pool is not used, since it
        # kills every worker when one dies, where this one lets them save.
        context = get_context("loky")
        self._messages = context.Queue()
        # Pipes, not Events: a killed worker could die holding an Event's lock.
        self._stop_reader, self._stop_writer = map(self.enter_context, context.Pipe(duplex=False))
        lifeline, self._lifeline_writer = map(self.enter_context, context.Pipe(duplex=False))
        start = self._messages, self._stop_reader, lifeline
        self._others = set(multiprocessing.active_children())
        self._pool = ProcessPoolExecutor(self._count, context, _start_worker, start)
        self.enter_context(self._pool)
        return self

    def train(self, works: Sequence[Work], show: Callback, request: StopRequest) -> None:
        labels = {work.label for work in works}
        try:
            futures = [self._pool.submit(_work, cloudpickle.dumps(work)) for work in works]
            processes = set(multiprocessing.active_children()) - self._others
            pending = set(futures)
            while pending:
                done, pending = wait(pending, timeout=0.1, return_when=FIRST_EXCEPTION)
                failed = any(future.exception() for future in done)
                if (request.is_set() or failed) and not self._stop_reader.poll():
                    self._stop_writer.send(True)
                _relay(self._messages, show, labels)
        except BaseException:
            self._lifeline_writer.close()
            raise
        if errors := [error for future in futures if (error := future.exception())]:
            self._pool.shutdown()
        _relay(self._messages, show, labels)
        # One job's failure stops the others: report the failure.
        for error in sorted(errors, key=lambda error: isinstance(error, Stopped)):
            if not isinstance(error, BrokenProcessPool):
                raise error
            if request.is_set():  # The signal reached a worker before it had a handler.
                raise Stopped
            death = _cause_of_death([process.exitcode for process in processes if process.exitcode])
            raise WorkerError(
                Message("a training process ", death, ". To resume: ", self._how_to_resume)
            ) from error


def _cause_of_death(codes: Sequence[int]) -> str:
    """Describe how a worker died. The pool then sends the rest SIGTERM, so that code is ignored."""
    code = next((code for code in codes if code != -signal.SIGTERM), -signal.SIGTERM)
    if code > 0:
        return f"exited with status {code}"
    cause = f"died of signal {-code} ({signal.strsignal(-code)})"
    if code != -9:
        return cause
    return Message(cause, ", perhaps for lack of memory: lower ", option("jobs"))


def _relay(messages: Any, show: Callback, labels: set[str]) -> None:
    """Pass on the workers' statuses and warnings."""
    while True:
        try:
            item = messages.get_nowait()
        except queue.Empty:
            return
        if isinstance(item, Warning):
            warn(item)
        elif item.label in labels:  # Skip late statuses from the previous batch.
            show(item)


def _start_worker(messages: Any, stop: Any, lifeline: Any) -> None:
    def send_warning(message: Warning | str, category: type[Warning], *where: Any) -> None:
        built_in = next(kind for kind in category.__mro__ if kind.__module__ == "builtins")
        messages.put(built_in(str(message)))  # A library's own class may not unpickle.

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    threading.Thread(target=_exit_with_parent, args=[lifeline], daemon=True).start()
    # Async envs share memory with their subprocesses, which loky's start method cannot do.
    multiprocessing.set_start_method("spawn", force=True)
    messages.cancel_join_thread()
    _worker.update(messages=messages, stop=stop)
    warnings.showwarning = send_warning  # type: ignore[assignment]


def _exit_with_parent(lifeline: Any) -> None:
    """Exit when the parent dies. An orphan would write into a run that is being resumed."""
    with contextlib.suppress(EOFError, OSError):
        lifeline.recv()
    os._exit(1)


def _work(pickled: bytes) -> None:
    if _worker["stop"].poll():
        raise Stopped
    work: Work = pickle.loads(pickled)
    work.register_envs()
    # A cluster scheduler sends SIGTERM to the workers too, and each should save first.
    request = StopRequest()

    def must_stop() -> bool:
        return _worker["stop"].poll() or request.is_set()

    try:
        with request.listening([signal.SIGTERM]):
            work.run(_worker["messages"].put, must_stop)
    except Stopped:
        raise
    except Exception as error:  # Described here, since not every error can be pickled.
        raise WorkerError(Message(f"{work.label}: ", describe(error))) from error
