"""What happens when training is cut short: by a signal, or by an error."""

import os
import signal
from typing import Any

from fox_agent.agent.distributed import ProcessGroup
from fox_agent.agent.lightning.checkpoint import save_whole
from fox_agent.agent.lightning.signals import StopRequest
from fox_callbacks.driver import Callback

# Lightning's ckpt_path="last" takes the newest file whose name begins with "last".
_FILE = "last-interrupted.ckpt"


class Interruptions(Callback):
    """Holds Ctrl-C and SIGTERM back until the Trainer step is whole and has been saved.

    They then take their usual course. A second signal ends the run without a save, which Lightning
    would not do for SIGTERM. Without a `ModelCheckpoint` there is nowhere to save.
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
                self._pass_on()
        # A signal reaches each process at its own moment, and all must save at the same step.
        elif number := max(ProcessGroup.of(trainer).gather(self._request.signal)):
            path = os.path.join(self._folder, _FILE)
            save_whole(trainer, path)
            trainer.print(f"\nInterrupted. To go on: trainer.fit(agent, ckpt_path={path!r})")
            self._release()
            signal.raise_signal(number)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._pass_on()

    # An env can hang outside training too.

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.sanity_checking or trainer.state.fn != "fit":
            self._listen(signal.SIGTERM)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.sanity_checking or trainer.state.fn != "fit":
            self._pass_on()

    on_test_start, on_test_end = on_validation_start, on_validation_end

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        """Lightning skips `teardown` after an exception, and tells only callbacks of it."""
        try:
            pl_module._close_envs()
        finally:
            self._release()

    def _listen(self, *numbers: int) -> None:
        if self._folder is None and StopRequest.any_listens():
            return  # whoever runs this Trainer saves and stops it
        # These are raised again afterwards, which would not stop one that is ignored.
        self._request.listen([n for n in numbers if signal.getsignal(n) != signal.SIG_IGN])

    def _pass_on(self) -> None:
        if number := self._release():
            signal.raise_signal(number)

    def _release(self) -> int:
        """Put the earlier handlers back, and give the signal that is waiting, if any."""
        self._request.release()
        number, self._request, self._folder = self._request.signal, StopRequest(), None
        return number
