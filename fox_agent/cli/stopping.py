"""Turn Ctrl-C and SIGTERM into a request that training honours between two steps."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any


class Stopped(Exception):
    """Training was asked to stop, and has saved its state."""

    def __init__(self, message: str = "stopped", number: int = signal.SIGINT) -> None:
        super().__init__(message)
        self.signal = number


class StopRequest:
    """Notes the signals that it listens to. A second Ctrl-C interrupts whatever is running."""

    def __init__(self) -> None:
        self.signal = 0

    def is_set(self) -> bool:
        return self.signal != 0

    @contextmanager
    def listening(self, numbers: Sequence[int] = (signal.SIGINT, signal.SIGTERM)) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            numbers = ()
        before = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _note(self, number: int, frame: Any) -> None:
        if self.signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = number
