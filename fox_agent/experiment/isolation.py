"""Process-wide state that a run sets and restores: warning filters, loggers and torch threads."""

import errno
import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_LOGGERS = ("pytorch_lightning", "lightning_fabric", "lightning.pytorch", "lightning.fabric")


class _RefCounted:
    """A reference-counted context: the first thread in enters it, and the last out exits it."""

    def __init__(self, context: Callable[[], AbstractContextManager[None]]) -> None:
        self._context, self._lock, self._stack = context, threading.Lock(), ExitStack()
        self._users = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._stack.enter_context(self._context())
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stack.close()


@_RefCounted
@contextmanager
def filtered_warnings() -> Iterator[None]:
    """Hide the warnings that a run's user cannot act on. Hold it for the whole of a public call.

    `warnings.catch_warnings` is not thread-safe, and pandas uses it. If pandas ran in one call's
    thread while another call entered or left this context, either could restore stale filters.
    """
    from fox_envs import BarsWarning, LeakWarning

    with warnings.catch_warnings():
        # Advice on the Trainer's arguments, which are not the user's to change.
        warnings.filterwarnings("ignore", module=r"(pytorch_)?lightning")
        # Each env warns again of a leak that was reported when the features were fitted.
        warnings.simplefilter("ignore", LeakWarning)
        # `Market.observe` on a short history, which `predict` reports with the series' name.
        warnings.filterwarnings("ignore", category=BarsWarning, module=r"fox_agent\.evaluation")

        yield


@_RefCounted
@contextmanager
def quiet_trainer() -> Iterator[None]:
    """Silence Lightning's info logs. Import Lightning first, since that sets their levels."""

    def on_thread_error(failure: threading.ExceptHookArgs) -> None:
        # TensorBoard's writer thread would print a full-disk error that the fit then raises too.
        if getattr(failure.exc_value, "errno", None) not in DISK_FULL:
            previous(failure)

    with ExitStack() as stack:
        previous, threading.excepthook = threading.excepthook, on_thread_error
        stack.callback(setattr, threading, "excepthook", previous)
        for logger in map(logging.getLogger, _LOGGERS):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        yield


@contextmanager
def isolated(threads: int) -> Iterator[None]:
    """Set torch's thread count, and hide warnings as `filtered_warnings` does."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with filtered_warnings:
            yield
    finally:
        torch.set_num_threads(before)
