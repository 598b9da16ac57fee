"""Turns Ctrl-C and SIGTERM into a stop request that is checked between steps. Imports no torch."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, ClassVar

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# `timeout` and launchers send SIGTERM twice at once. A repeat waits this long for the save.
_GRACE_SECONDS = 3.0


class StopRequest:
    """Records the first signal in `signal`. A second one interrupts whatever is running."""

    _listening: ClassVar[set["StopRequest"]] = set()

    def __init__(self) -> None:
        self.signal = 0
        self._previous_handlers: dict[int, Any] = {}
        self._grace_ends = 0.0
        self._resend_timer: threading.Timer | None = None

    @classmethod
    def any_listening(cls) -> bool:
        return bool(cls._listening)

    def is_set(self) -> bool:
        return self.signal != 0

    def listen(self, numbers: Sequence[int] = _STOP_SIGNALS) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                # a handler installed from C could not be restored
                if signal.getsignal(number) is not None:
                    self._previous_handlers[number] = signal.signal(number, self._handle)
                    self._listening.add(self)

    def release(self) -> None:
        """Restore the previous handlers. A pending request stays set."""
        self._listening.discard(self)
        if self._resend_timer is not None:
            self._resend_timer.cancel()
        while self._previous_handlers:
            signal.signal(*self._previous_handlers.popitem())

    @contextmanager
    def listening(self, numbers: Sequence[int] = _STOP_SIGNALS) -> Iterator[None]:
        self.listen(numbers)
        try:
            yield
        finally:
            self.release()

    def _handle(self, number: int, frame: Any) -> None:
        if not self.signal:
            self.signal, self._grace_ends = number, time.monotonic() + _GRACE_SECONDS
            _acknowledge(number)
        elif number == signal.SIGINT:
            raise KeyboardInterrupt
        elif (left := self._grace_ends - time.monotonic()) <= 0:
            raise SystemExit(128 + number)
        elif self._resend_timer is None:
            self._resend_timer = threading.Timer(left + 0.05, os.kill, (os.getpid(), number))
            self._resend_timer.daemon = True
            self._resend_timer.start()


def _acknowledge(number: int) -> None:
    """Write to file descriptor 2, since the signal may have interrupted a write to `sys.stderr`."""
    if multiprocessing.parent_process() is None:
        name = "Ctrl-C" if number == signal.SIGINT else "SIGTERM"
        with suppress(OSError):
            os.write(
                2, f"\n{name}: stopping after this step. Send it again to stop now.\n".encode()
            )
