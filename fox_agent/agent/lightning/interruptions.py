"""What happens when training is cut short: by a signal, or by an error."""

import os
import signal
import threading
from typing import Any

from fox_agent.agent.distributed import ProcessGroup
from fox_callbacks.driver import Callback

# Lightning's ckpt_path="last" takes the newest file whose name begins with "last".
_FILE = "last-interrupted.ckpt"


class Interruptions(Callback):
    """Holds Ctrl-C and SIGTERM back until the Trainer step is whole and has been saved.

    They then take their usual course. A second Ctrl-C does so at once. Without a
    `ModelCheckpoint` there is nowhere to save, and signals are left alone.
    """

    def __init__(self) -> None:
        self._folder: str | None = None
        self._handlers: dict[int, Any] = {}
        self._received = 0

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._folder = getattr(trainer.checkpoint_callback, "dirpath", None)
        if self._folder is not None and threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    self._handlers[number] = signal.signal(number, self._note)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *step: Any) -> None:
        if self._folder is None:
            return
        # A signal reaches each process at its own moment, and all must save at the same step.
        if number := max(ProcessGroup.of(trainer).gather(self._received)):
            path = os.path.join(self._folder, _FILE)
            trainer.save_checkpoint(path, weights_only=False)
            trainer.print(f"\nInterrupted. To go on: trainer.fit(agent, ckpt_path={path!r})")
            self._release()
            signal.raise_signal(number)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if number := self._release():
            signal.raise_signal(number)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        """Lightning skips `teardown` after an exception, and tells only callbacks of it."""
        self._release()
        pl_module._close_envs()

    def _note(self, number: int, frame: Any) -> None:
        if self._received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self._received = number

    def _release(self) -> int:
        """Put the earlier handlers back, and give the signal that is waiting, if any."""
        while self._handlers:
            signal.signal(*self._handlers.popitem())
        number, self._received, self._folder = self._received, 0, None
        return number
