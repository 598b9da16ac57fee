"""How training says that it was stopped."""

import signal


class Stopped(Exception):
    """Training was asked to stop, and has saved its state."""

    def __init__(self, message: str = "stopped", number: int = signal.SIGINT) -> None:
        super().__init__(message)
        self.signal = number
