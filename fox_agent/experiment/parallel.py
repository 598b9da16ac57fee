"""Train a run's agents, in this process or in several, and show how far they are."""

from __future__ import annotations

import multiprocessing
import os
import queue
import signal
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from fox_agent.agent.lightning.signals import StopRequest
from fox_agent.experiment.failures import Failure, describe
from fox_agent.experiment.folder import Job, RunFolder
from fox_agent.experiment.progress import Status, progress_display
from fox_agent.experiment.stopping import Stopped

# A worker's ends of the channels to its parent, which can be handed over only at its start.
_worker: dict[str, Any] = {}


def train_all(run: RunFolder, quiet: bool, prepare: Callable[[], None]) -> None:
    """Finish every job that is unfinished, or raise `Stopped` with their state saved."""
    jobs = [job for job in run.jobs if not run.is_finished(job)]
    if not jobs:
        return
    run.forget_results()
    settings = run.config.run
    workers = min(settings.jobs or max(_cores() // settings.threads, 1), len(jobs))
    request = StopRequest()
    try:
        with request.listening(), progress_display(run, jobs, quiet) as show:
            if workers > 1:
                _in_processes(run, jobs, workers, show, request, prepare)
            else:
                from fox_agent.experiment.fit import fit

                for job in jobs:
                    fit(run, job, show, request.is_set)
        if request.is_set():
            raise Stopped
    except Stopped:
        message = f"stopped. To go on: {run.resume_command}"
        raise Stopped(message, request.signal or signal.SIGTERM) from None


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _in_processes(
    run: RunFolder,
    jobs: Sequence[Job],
    workers: int,
    show: Callable[[Status], None],
    request: StopRequest,
    prepare: Callable[[], None],
) -> None:
    # Spawned, since a forked process can use neither CUDA nor the parent's thread pools.
    context = multiprocessing.get_context("spawn")
    statuses = context.Queue()
    # No lock guards this flag, so a worker that is killed cannot take one with it.
    stop = context.RawValue("b", False)
    with ProcessPoolExecutor(workers, context, _start_worker, (statuses, stop, prepare)) as pool:
        futures = [pool.submit(_work, run, job) for job in jobs]
        processes, pending = multiprocessing.active_children(), set(futures)
        try:
            while pending:
                done, pending = wait(pending, timeout=0.1, return_when=FIRST_EXCEPTION)
                if request.is_set() or any(future.exception() for future in done):
                    stop.value = True
                _drain(statuses, show)
        except BaseException:
            for process in processes:
                process.kill()
            raise
    errors = [error for future in futures if (error := future.exception())]
    # One job's failure stops the others: report the failure.
    for error in sorted(errors, key=lambda error: isinstance(error, Stopped)):
        if not isinstance(error, BrokenProcessPool):
            raise error
        if request.is_set():  # The signal reached a worker that was not yet listening.
            raise Stopped
        codes = [process.exitcode for process in processes if process.exitcode]
        raise Failure(
            f"a training process {_death(codes)}. To go on: {run.resume_command}"
        ) from error


def _death(codes: Sequence[int]) -> str:
    """Once one worker has died, the pool sends SIGTERM to the rest."""
    code = next((code for code in codes if code != -signal.SIGTERM), -signal.SIGTERM)
    if code > 0:
        return f"exited with status {code}"
    cause = f"died of signal {-code} ({signal.strsignal(-code)})"
    return cause + (", perhaps for lack of memory: lower --jobs" if code == -9 else "")


def _drain(statuses: Any, show: Callable[[Status], None]) -> None:
    try:
        while True:
            show(statuses.get_nowait())
    except queue.Empty:
        pass


def _start_worker(statuses: Any, stop: Any, prepare: Callable[[], None]) -> None:
    prepare()
    statuses.cancel_join_thread()
    _worker.update(statuses=statuses, stop=stop)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers for the terminal.
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """A worker that outlived a killed parent would write into a run that is being resumed."""
    parent = multiprocessing.parent_process()
    if parent is not None:
        parent.join()
        os._exit(1)


def _work(run: RunFolder, job: Job) -> None:
    if _worker["stop"].value:
        raise Stopped
    from fox_agent.experiment.fit import fit

    # A scheduler sends SIGTERM to the workers too, and each should save before it goes.
    request = StopRequest()

    def must_stop() -> bool:
        return _worker["stop"].value or request.is_set()

    try:
        with request.listening([signal.SIGTERM]):
            fit(run, job, _worker["statuses"].put, must_stop)
    except Stopped:
        raise
    except Exception as error:
        raise Failure(f"{run.label(job)}: {describe(error)}") from error
