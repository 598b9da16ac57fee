"""An `AsyncVectorEnv` that reports why a worker died, and always ends its workers on close."""

import contextlib
import functools
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gymnasium.vector import AsyncVectorEnv, AutoresetMode

from fox_agent.errors import InvalidInputError, WorkerError

_CLOSE_SECONDS = 5


class AsyncEnvs(AsyncVectorEnv):
    def __init__(self, makers: Sequence[Callable[[], Any]]) -> None:
        if multiprocessing.current_process().daemon:
            self.closed = True  # there is nothing for `__del__` to close
            raise InvalidInputError(
                "async_envs gives each env a process, and a daemonic process, such as a Dask "
                "worker, may start none. Set async_envs=False (--no-async-envs), or start Dask's "
                "workers with DASK_DISTRIBUTED__WORKER__DAEMON=False."
            )
        wrapped = [functools.partial(_make_ignoring_signals, make, os.getpid()) for make in makers]
        super().__init__(wrapped, autoreset_mode=AutoresetMode.DISABLED)

    def reset(self, **options: Any) -> Any:
        with self._reporting_deaths():
            return super().reset(**options)

    def step(self, actions: Any) -> Any:
        with self._reporting_deaths():
            return super().step(actions)

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        """Ask each worker to close its env, and kill those that have not ended in time."""
        for pipe in filter(None, getattr(self, "parent_pipes", ())):
            with contextlib.suppress(OSError):
                pipe.send(("close", None))
        deadline = time.monotonic() + _CLOSE_SECONDS
        for process in getattr(self, "processes", ()):
            process.join(max(deadline - time.monotonic(), 0))
            process.kill()
            process.join()
        for pipe in filter(None, getattr(self, "parent_pipes", ())):
            pipe.close()

    @contextlib.contextmanager
    def _reporting_deaths(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError) as error:
            for index, process in enumerate(self.processes):
                process.join(0.2)
                if code := process.exitcode:
                    how = f"exited with status {code}" if code > 0 else _killed_by(-code)
                    raise WorkerError(
                        f"The process of env {index} {how}. To see a crash inside the env, "
                        "run it with async_envs=False."
                    ) from error
            raise


def _killed_by(number: int) -> str:
    hint = ", as happens when memory runs out" if signal.Signals(number).name == "SIGKILL" else ""
    return f"was killed by {signal.Signals(number).name}{hint}"


def _make_ignoring_signals(make: Callable[[], Any], parent: int) -> Any:
    """Make a worker's env, and have the worker ignore Ctrl-C and SIGTERM.

    A terminal or scheduler signals the whole process group, but the parent needs the workers to
    finish its step.
    """
    if os.getpid() != parent and threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
    return make()
