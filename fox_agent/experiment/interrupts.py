"""How training says that it was stopped."""

import signal as signals
from pathlib import Path


class Stopped(Exception):
    """A fit was asked to stop, and has saved. Lightning would make a KeyboardInterrupt an exit."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM stopped training, which has been saved. The message says how to go on.

    Attributes:
        folder: The run's folder, for ``train(resume=folder)``.
        signal: The signal's number.
    """

    def __init__(
        self, message: str, folder: Path | None = None, signal: int = signals.SIGINT
    ) -> None:
        super().__init__(message)
        self.folder, self.signal = folder, signal
