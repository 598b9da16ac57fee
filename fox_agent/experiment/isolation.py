"""The process-wide settings under which agents train and act, put back afterwards."""

import errno
import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from fox_envs import LeakWarning

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_LOGGERS = ("pytorch_lightning", "lightning_fabric", "lightning.pytorch", "lightning.fabric")


class _Shared:
    """A context that the first thread to arrive enters, and the last to go leaves."""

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


@_Shared
@contextmanager
def quiet() -> Iterator[None]:
    with warnings.catch_warnings():
        # Advice on the Trainer's arguments, which are not the user's to change.
        warnings.filterwarnings("ignore", module=r"(pytorch_)?lightning")
        # Each env warns again of a leak that was reported when the features were fitted.
        warnings.simplefilter("ignore", LeakWarning)
        yield


@_Shared
@contextmanager
def quiet_trainer() -> Iterator[None]:
    """Import Lightning first: that sets its loggers' levels."""

    def on_thread_error(failure: threading.ExceptHookArgs) -> None:
        # TensorBoard writes in a thread, which would print this error and then hand it on.
        if getattr(failure.exc_value, "errno", None) not in DISK_FULL:
            usual(failure)

    with ExitStack() as stack:
        usual, threading.excepthook = threading.excepthook, on_thread_error
        stack.callback(setattr, threading, "excepthook", usual)
        for logger in map(logging.getLogger, _LOGGERS):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        yield


@contextmanager
def isolated(threads: int) -> Iterator[None]:
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with quiet:
            yield
    finally:
        torch.set_num_threads(before)
