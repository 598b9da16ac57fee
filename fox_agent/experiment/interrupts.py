"""The exceptions that stop training on Ctrl-C or SIGTERM."""

import signal as signals
from pathlib import Path


class Stopped(Exception):
    """Unwinds a fit that has saved after a stop request.

    It is no `KeyboardInterrupt`, which Lightning would turn into `SystemExit`.
    """


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM stopped training, which has been saved. The message says how to resume.

    Attributes:
        folder: The run's folder, for ``train(resume=folder)``.
        signal: The signal's number.
    """

    def __init__(
        self, message: str, folder: Path | None = None, signal: int = signals.SIGINT
    ) -> None:
        super().__init__(message)
        self.folder, self.signal = folder, signal
