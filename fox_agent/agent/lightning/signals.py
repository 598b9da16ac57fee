"""Turns Ctrl-C and SIGTERM into a request that is honoured between two steps. Imports no torch."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

_BOTH = (signal.SIGINT, signal.SIGTERM)


class StopRequest:
    """Notes the signals that it listens to. A second Ctrl-C interrupts whatever is running."""

    def __init__(self) -> None:
        self.signal = 0
        self._earlier: dict[int, Any] = {}

    def is_set(self) -> bool:
        return self.signal != 0

    def listen(self, numbers: Sequence[int] = _BOTH) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                if signal.getsignal(number) is not None:  # or it could not be put back
                    self._earlier[number] = signal.signal(number, self._note)

    def release(self) -> None:
        """Put the earlier handlers back. The request, if there is one, stays."""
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
        if self.signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = number
