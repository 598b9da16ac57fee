"""The callback that saves a checkpoint on a signal, and closes the envs after an error."""

import os
import signal
from typing import Any

from fox_agent.agent.distributed import ProcessGroup
from fox_agent.agent.lightning.checkpoint import save_with_replay
from fox_agent.agent.lightning.signals import StopRequest
from fox_callbacks.base import Callback

# Lightning's ckpt_path="last" takes the newest file whose name begins with "last".
_FILE = "last-interrupted.ckpt"


class InterruptHandler(Callback):
    """Defers Ctrl-C and SIGTERM until the Trainer step has finished and a checkpoint is saved.

    The signal is then raised again. A second signal ends the run without saving, which Lightning
    would not do for SIGTERM. Without a `ModelCheckpoint` there is no folder, and nothing is saved.
    """

    def __init__(self) -> None:
        self._folder: str | None = None
        self._request = StopRequest()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._folder = getattr(trainer.checkpoint_callback, "dirpath", None)
        self._listen(signal.SIGTERM, *([] if self._folder is None else [signal.SIGINT]))

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *step: Any) -> None:
        if self._folder is None:
            if self._request.is_set():
                self._reraise()
        # A signal reaches each process at its own moment, and all must save at the same step.
        elif number := max(ProcessGroup.of(trainer).gather(self._request.signal)):
            path = os.path.join(self._folder, _FILE)
            save_with_replay(trainer, path)
            trainer.print(f"\nInterrupted. To resume: trainer.fit(agent, ckpt_path={path!r})")
            self._release()
            signal.raise_signal(number)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._reraise()

    # Listen for SIGTERM in a sanity check, `validate` and `test` too, where an env can hang.

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.sanity_checking or trainer.state.fn != "fit":
            self._listen(signal.SIGTERM)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.sanity_checking or trainer.state.fn != "fit":
            self._reraise()

    on_test_start, on_test_end = on_validation_start, on_validation_end

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        """Close the envs: after an exception Lightning skips `teardown`, and calls only this."""
        try:
            pl_module._close_envs()
        finally:
            self._release()

    def _listen(self, *numbers: int) -> None:
        if self._folder is None and StopRequest.any_listening():
            return  # an outer `StopRequest` will save and stop this Trainer
        # Leave ignored signals alone: raising one again afterwards would not stop the run.
        self._request.listen([n for n in numbers if signal.getsignal(n) != signal.SIG_IGN])

    def _reraise(self) -> None:
        if number := self._release():
            signal.raise_signal(number)

    def _release(self) -> int:
        """Restore the previous handlers, and return the pending signal, or 0."""
        self._request.release()
        number, self._request, self._folder = self._request.signal, StopRequest(), None
        return number
