"""Keep a buffer consistent under threads, interruptions and forks.

Ctrl-C can raise between any two lines, and masking the signal would cost more than a small call
does. So a call first validates its input, changing nothing, and then makes its change through
`_with_retry`. If the change is interrupted, it is run again before the exception goes on.

A change must therefore be idempotent: run again from any point, it ends as if it had run once. Its
arguments name the state to reach, such as "ids up to 64" and not "16 more". Each kernel runs whole
or not at all, so a retry learns how far the first attempt got from the kernels' own counters.
"""

from __future__ import annotations

import functools
import os
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from fox_agent.errors import InvalidInputError
from fox_agent.replay.sampler import PrioritySampler

T = TypeVar("T")


class Guarded:
    """The lock and the retry. Every call takes `_lock`, and first finishes any interrupted change.

    To save Python calls, hot paths test `_interrupted or _forked` before they call `_before_write`,
    and `BaseReplay._draw` inlines `_with_retry`.
    """

    _sampler: PrioritySampler
    _on_gpu: bool
    _on_disk: bool

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._interrupted: tuple[Callable[..., Any], tuple[Any, ...]] | None = None
        self._forked = False
        with _registry_lock:
            _register_fork_handlers()
            _buffers.add(self)

    def _with_retry(self, change: Callable[..., T], *arguments: Any) -> T:
        """Return `change(*arguments)`. If that raises, complete it by a retry and then re-raise."""
        try:
            return change(*arguments)
        except BaseException:
            self._interrupted = change, arguments
            self._finish_interrupted()
            raise

    def _finish_interrupted(self) -> None:
        """Retry the interrupted change, if any. If the retry raises too, the next call retries."""
        if not self._interrupted:
            return
        with self._lock:
            if not (interrupted := self._interrupted):  # another thread has just finished it
                return
            try:
                self._interrupted, self._sampler.retrying = None, True
                self._sampler.read_counters()
                interrupted[0](*interrupted[1])
                self._sampler.read_counters()
                self._sampler.retrying = False
            except BaseException:
                self._interrupted = interrupted
                raise

    def _before_write(self) -> None:
        if self._forked:
            self._report_fork()
        if self._interrupted:
            self._finish_interrupted()

    def _before_read(self) -> None:
        """A forked child may read its copy of the rows, but not a file that its parent rewrites."""
        if self._forked and self._on_disk:
            self._report_fork()
        self._finish_interrupted()

    def _report_fork(self) -> None:
        if self._on_gpu or self._on_disk:
            where = "on a GPU" if self._on_gpu else "in its parent's file"
            raise InvalidInputError(
                f"This replay buffer is {where}, which a forked process cannot use. Send the "
                "items to the process that made the buffer, for example through a queue."
            )
        warnings.warn(
            "This process was forked, and has its own copy of the replay buffer: the items and "
            "priorities that it writes never reach the parent, and its draws repeat the parent's. "
            "Use threads, or send the items to the parent, for example through a queue.",
            RuntimeWarning,
            stacklevel=4,
        )
        self._forked = False


_buffers: weakref.WeakSet[Guarded] = weakref.WeakSet()
_registry_lock = threading.RLock()  # locked before any buffer, so make none under a lock
_locked: list[Guarded] = []


def live_buffers() -> list[Any]:
    """Return this process's buffers that have not been freed, uncollected garbage included."""
    with _registry_lock:
        return list(_buffers)


@functools.cache
def _register_fork_handlers() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_lock_all, after_in_parent=_unlock_all, after_in_child=_in_child)


def _lock_all() -> None:
    """Wait for other threads' calls, or the child would inherit half a change and a held lock."""
    _registry_lock.acquire()
    for buffer in list(_buffers):
        buffer._lock.acquire()
        _locked.append(buffer)


def _unlock_all() -> None:
    while _locked:
        _locked.pop()._lock.release()
    _registry_lock.release()


def _in_child() -> None:
    for buffer in _locked:
        buffer._forked = True
    _unlock_all()
