"""Keep a buffer whole under threads, interruptions and forks.

Ctrl-C can raise between any two lines, and masking it would cost more than a small call does. So a
call first checks its input and changes nothing, and then makes its change through `_surely`. If
that is cut short it is run again, and carries on from where it had got to.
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

T = TypeVar("T")


class Guarded:
    """Every call holds `_lock`, and begins with `_settle` or, if it writes, `_prepare`."""

    _on_gpu: bool
    _on_disk: bool

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._unfinished: tuple[Callable[..., Any], tuple[Any, ...]] | None = None
        self._forked = False
        with _registry_lock:
            _watch_forks()
            _buffers.add(self)

    def _surely(self, change: Callable[..., T], *arguments: Any) -> T:
        """Call `change(again, *arguments)`, which must be safe to repeat from any point in it."""
        try:
            return change(False, *arguments)
        except BaseException:
            self._unfinished = change, arguments
            self._settle()
            raise

    def _settle(self) -> None:
        """Finish a change that was cut short. If this is cut short too, the next call does."""
        if unfinished := self._unfinished:
            try:
                self._unfinished = None
                self._recount()
                unfinished[0](True, *unfinished[1])
                self._recount()
            except BaseException:
                self._unfinished = unfinished
                raise

    def _prepare(self) -> None:
        if self._forked:
            self._report_fork()
        if self._unfinished:
            self._settle()

    def _prepare_to_read(self) -> None:
        """Before rows are read. A forked child has no copy of a file, which its parent rewrites."""
        if self._forked and self._on_disk:
            self._report_fork()
        self._settle()

    def _recount(self) -> None:
        """Set the host's counts from the kernels', since each kernel runs whole or not at all."""
        raise NotImplementedError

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
_registry_lock = threading.RLock()  # taken before any buffer's lock, so make none under one
_held: list[Guarded] = []


def live_buffers() -> list[Any]:
    """Every buffer in this process that has not been freed, garbage included."""
    with _registry_lock:
        return list(_buffers)


@functools.cache
def _watch_forks() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_hold, after_in_parent=_release, after_in_child=_begin_child)


def _hold() -> None:
    """Wait for other threads' calls, or the child would get half a change and a lock for ever."""
    _registry_lock.acquire()
    for buffer in list(_buffers):
        buffer._lock.acquire()
        _held.append(buffer)


def _release() -> None:
    while _held:
        _held.pop()._lock.release()
    _registry_lock.release()


def _begin_child() -> None:
    for buffer in _held:
        buffer._forked = True
    _release()
