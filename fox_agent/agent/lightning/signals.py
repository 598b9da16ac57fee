"""Turns Ctrl-C and SIGTERM into a request that is honoured between two steps. Imports no torch."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, ClassVar

_BOTH = (signal.SIGINT, signal.SIGTERM)
# `timeout` and launchers send one request twice over, and the save should still have its chance.
_GRACE_SECONDS = 3.0


class StopRequest:
    """Notes the signals that it listens to. A second one interrupts whatever is running."""

    _listening: ClassVar[set["StopRequest"]] = set()

    def __init__(self) -> None:
        self.signal = 0
        self._earlier: dict[int, Any] = {}
        self._grace_ends = 0.0
        self._reminder: threading.Timer | None = None

    @classmethod
    def any_listens(cls) -> bool:
        return bool(cls._listening)

    def is_set(self) -> bool:
        return self.signal != 0

    def listen(self, numbers: Sequence[int] = _BOTH) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                if signal.getsignal(number) is not None:  # or it could not be put back
                    self._earlier[number] = signal.signal(number, self._note)
                    self._listening.add(self)

    def release(self) -> None:
        """Put the earlier handlers back. The request, if there is one, stays."""
        self._listening.discard(self)
        if self._reminder is not None:
            self._reminder.cancel()
        while self._earlier:
            signal.signal(*self._earlier.popitem())

    @contextmanager
    def listening(self, numbers: Sequence[int] = _BOTH) -> Iterator[None]:
        self.listen(numbers)
        try:
            yield
        finally:
            self.release()

    def _note(self, number: int, frame: Any) -> None:
        if not self.signal:
            self.signal, self._grace_ends = number, time.monotonic() + _GRACE_SECONDS
            _acknowledge(number)
        elif number == signal.SIGINT:
            raise KeyboardInterrupt
        elif (left := self._grace_ends - time.monotonic()) <= 0:
            raise SystemExit(128 + number)
        elif self._reminder is None:
            self._reminder = threading.Timer(left + 0.05, os.kill, (os.getpid(), number))
            self._reminder.daemon = True
            self._reminder.start()


def _acknowledge(number: int) -> None:
    """Past Python's streams, since the signal may have come in the middle of a write to them."""
    if multiprocessing.parent_process() is None:
        name = "Ctrl-C" if number == signal.SIGINT else "SIGTERM"
        with suppress(OSError):
            os.write(
                2, f"\n{name}: stopping after this step. Send it again to stop now.\n".encode()
            )
