"""How a Trainer writes and reads the agent's checkpoints."""

import os
from time import monotonic
from typing import Any

from fsspec.utils import get_protocol
from lightning_fabric.plugins import TorchCheckpointIO

from fox_agent.agent.checkpoint.format import check_whole, read, write
from fox_agent.agent.distributed import ProcessGroup
from fox_callbacks.driver import Callback

LARGE = 256 * 2**20  # bytes, all processes together
FILE = "last-with-replay.ckpt"


class WholeFiles(TorchCheckpointIO):
    """Lightning writes through the temporary folder, which is not atomic across file systems."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        if storage_options is None and get_protocol(os.fspath(path)) == "file":
            write(checkpoint, os.fspath(path).removeprefix("file://"))
        else:
            super().save_checkpoint(checkpoint, path, storage_options)

    def load_checkpoint(self, path: Any, *args: Any, **options: Any) -> dict[str, Any]:
        if options.get("weights_only") is False:  # the user's own callbacks may have saved objects
            check_whole(path)
            return super().load_checkpoint(path, *args, **options)
        return read(path)


class LargeReplay(Callback):
    """It has a file of its own, since a `ModelCheckpoint` deletes its earlier ones.

    Attributes:
        is_left_out: Whether a checkpoint that is written now goes without replay.
    """

    def __init__(self) -> None:
        self.is_left_out = False
        self._saved_at = 0.0

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._saved_at = monotonic()
        self._look(trainer, pl_module)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *step: Any) -> None:
        if self._look(trainer, pl_module):
            self._save(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self.is_left_out:
            self._save(trainer)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self.is_left_out = False

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.is_left_out = False

    def _look(self, trainer: Any, agent: Any) -> bool:
        """Set `is_left_out`, and say whether a save is due. All processes get the same answers."""
        settings, minutes = agent.settings, agent.settings.replay_save_minutes
        has_folder = getattr(trainer.checkpoint_callback, "dirpath", None) is not None
        if minutes is None or settings.counterfactual or not (settings.save_replay and has_folder):
            return False
        own = agent.replay.nbytes, monotonic() - self._saved_at >= 60 * minutes
        sizes, dues = zip(*ProcessGroup.of(trainer).gather(own), strict=True)
        self.is_left_out = sum(sizes) > LARGE
        return self.is_left_out and dues[0]

    def _save(self, trainer: Any) -> None:
        save_whole(trainer, os.path.join(trainer.checkpoint_callback.dirpath, FILE))
        self._saved_at = monotonic()


def leaves_replay_out(trainer: Any) -> bool:
    return bool(_withholding(trainer))


def save_whole(trainer: Any, path: str) -> None:
    """Write a checkpoint, with replay however large it is."""
    withholding = _withholding(trainer)
    try:
        for each in withholding:
            each.is_left_out = False
        trainer.save_checkpoint(path, weights_only=False)
    finally:
        for each in withholding:
            each.is_left_out = True


def _withholding(trainer: Any) -> list[LargeReplay]:
    return [
        each for each in trainer.callbacks if isinstance(each, LargeReplay) and each.is_left_out
    ]
