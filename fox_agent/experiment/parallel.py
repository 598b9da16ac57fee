"""Train a run's agents, in this process or in several."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import queue
import signal
import threading
import warnings
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from joblib import cpu_count
from joblib.externals.loky.backend import get_context

from fox_agent.agent.lightning.signals import StopRequest
from fox_agent.errors import WorkerError
from fox_agent.experiment.failures import describe
from fox_agent.experiment.folder import Job, RunFolder
from fox_agent.experiment.messages import Message, caution, option
from fox_agent.experiment.progress import Callback, Reporter
from fox_agent.experiment.stopping import Interrupted, Stopped

# A worker's ends of the channels to its parent, which can be handed over only at its start.
_worker: dict[str, Any] = {}


def train_all(run: RunFolder, reporter: Reporter) -> None:
    """Finish every job that is unfinished, or raise `Interrupted` with their state saved."""
    jobs = [job for job in run.jobs if not run.is_finished(job)]
    if not jobs:
        return
    run.forget_results()
    settings, labels = run.config.run, [run.label(job) for job in jobs]
    workers = min(settings.jobs or max(cpu_count() // settings.threads, 1), len(jobs))
    request = StopRequest()
    try:
        with request.listening(), reporter.training(labels, run.config.total_steps) as show:
            if workers > 1:
                _in_processes(run, jobs, workers, show, request)
            else:
                from fox_agent.experiment.fit import fit

                for job in jobs:
                    fit(run, job, show, request.is_set)
        if request.is_set():
            raise Stopped
    except Stopped:
        message = Message("stopped. To go on: ", run.how_to_resume)
        raise Interrupted(message, run.path, request.signal or signal.SIGTERM) from None


def _in_processes(
    run: RunFolder, jobs: Sequence[Job], workers: int, show: Callback, request: StopRequest
) -> None:
    # A forked process can use neither CUDA nor the parent's thread pools, and a spawned one runs
    # the user's script again. Loky's processes do neither. Its pool is not used, since it kills
    # every worker when one dies, where this one lets them save.
    context = get_context("loky")
    news = context.Queue()
    # No lock guards a pipe, so a worker that is killed cannot take one with it.
    stop_heard, stop = context.Pipe(duplex=False)
    lifeline, held = context.Pipe(duplex=False)
    start = (news, stop_heard, lifeline, _registration(run.config.run.env))
    others = set(multiprocessing.active_children())
    with stop_heard, stop, lifeline, held:
        with ProcessPoolExecutor(workers, context, _start_worker, start) as pool:
            try:
                futures = [pool.submit(_work, run, job) for job in jobs]
                processes, pending = set(multiprocessing.active_children()) - others, set(futures)
                while pending:
                    done, pending = wait(pending, timeout=0.1, return_when=FIRST_EXCEPTION)
                    failed = any(future.exception() for future in done)
                    if (request.is_set() or failed) and not stop_heard.poll():
                        stop.send(True)
                    _relay(news, show)
            except BaseException:
                held.close()
                raise
        _relay(news, show)
    errors = [error for future in futures if (error := future.exception())]
    # One job's failure stops the others: report the failure.
    for error in sorted(errors, key=lambda error: isinstance(error, Stopped)):
        if not isinstance(error, BrokenProcessPool):
            raise error
        if request.is_set():  # The signal reached a worker that was not yet listening.
            raise Stopped
        codes = [process.exitcode for process in processes if process.exitcode]
        raise WorkerError(
            Message("a training process ", _death(codes), ". To go on: ", run.how_to_resume)
        ) from error


def _registration(env_id: str | None) -> Any:
    """The env's entry in Gymnasium's registry, which a script or a notebook may have made."""
    if env_id is None:
        return None
    import gymnasium

    return gymnasium.registry.get(env_id)


def _death(codes: Sequence[int]) -> str:
    """Once one worker has died, the pool sends SIGTERM to the rest."""
    code = next((code for code in codes if code != -signal.SIGTERM), -signal.SIGTERM)
    if code > 0:
        return f"exited with status {code}"
    cause = f"died of signal {-code} ({signal.strsignal(-code)})"
    if code != -9:
        return cause
    return Message(cause, ", perhaps for lack of memory: lower ", option("jobs"))


def _relay(news: Any, show: Callback) -> None:
    """Pass on the workers' statuses and warnings."""
    while True:
        try:
            item = news.get_nowait()
        except queue.Empty:
            return
        if isinstance(item, Warning):
            caution(item)
        else:
            show(item)


def _start_worker(news: Any, stop: Any, lifeline: Any, env_spec: Any) -> None:
    def send_warning(message: Warning | str, category: type[Warning], *where: Any) -> None:
        built_in = next(kind for kind in category.__mro__ if kind.__module__ == "builtins")
        news.put(built_in(str(message)))  # A library's own class may not unpickle.

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers for the terminal.
    threading.Thread(target=_end_with, args=[lifeline], daemon=True).start()
    # Async envs share memory with their processes, which loky's way of starting them cannot do.
    multiprocessing.set_start_method("spawn", force=True)
    news.cancel_join_thread()
    _worker.update(news=news, stop=stop)
    warnings.showwarning = send_warning  # type: ignore[assignment]
    if env_spec is not None:
        import gymnasium

        gymnasium.registry.setdefault(env_spec.id, env_spec)


def _end_with(lifeline: Any) -> None:
    """A worker that outlived a killed parent would write into a run that is being resumed."""
    with contextlib.suppress(EOFError, OSError):
        lifeline.recv()
    os._exit(1)


def _work(run: RunFolder, job: Job) -> None:
    if _worker["stop"].poll():
        raise Stopped
    from fox_agent.experiment.fit import fit

    # A scheduler sends SIGTERM to the workers too, and each should save before it goes.
    request = StopRequest()

    def must_stop() -> bool:
        return _worker["stop"].poll() or request.is_set()

    try:
        with request.listening([signal.SIGTERM]):
            fit(run, job, _worker["news"].put, must_stop)
    except Stopped:
        raise
    except Exception as error:  # Described here, since not every error can be sent.
        raise WorkerError(Message(f"{run.label(job)}: ", describe(error))) from error
