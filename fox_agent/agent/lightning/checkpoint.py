"""Trainer plugins for checkpoints: atomic writes, and a separate one with a large replay."""

import os
from time import monotonic
from typing import Any

from fsspec.utils import get_protocol
from lightning_fabric.plugins import TorchCheckpointIO

from fox_agent.agent.checkpoint.format import check_integrity, read, write
from fox_agent.agent.distributed import ProcessGroup
from fox_callbacks.base import Callback

LARGE_REPLAY_BYTES = 256 * 2**20  # summed over all processes
REPLAY_FILE = "last-with-replay.ckpt"


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes local checkpoints atomically, and verifies their checksums on load.

    Lightning's writer goes through the temporary folder, which is not atomic across file systems.
    """

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        if storage_options is None and get_protocol(os.fspath(path)) == "file":
            write(checkpoint, os.fspath(path).removeprefix("file://"))
        else:
            super().save_checkpoint(checkpoint, path, storage_options)

    def load_checkpoint(self, path: Any, *args: Any, **options: Any) -> dict[str, Any]:
        if options.get("weights_only") is False:  # the user's own callbacks may have saved objects
            check_integrity(path)
            return super().load_checkpoint(path, *args, **options)
        return read(path)


class LargeReplayCheckpoint(Callback):
    """Keeps a large replay out of routine checkpoints, and saves it periodically and at the end.

    It writes a whole checkpoint to `REPLAY_FILE`, which `ModelCheckpoint` does not rotate away.

    Attributes:
        omit_replay: Whether a checkpoint that is written now omits replay.
    """

    def __init__(self) -> None:
        self.omit_replay = False
        self._saved_at = 0.0

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._saved_at = monotonic()
        self._update(trainer, pl_module)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *step: Any) -> None:
        if self._update(trainer, pl_module):
            self._save(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self.omit_replay:
            self._save(trainer)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self.omit_replay = False

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.omit_replay = False

    def _update(self, trainer: Any, agent: Any) -> bool:
        """Set `omit_replay`, and return whether a save is due. All processes agree on both."""
        settings, minutes = agent.settings, agent.settings.replay_save_minutes
        has_folder = getattr(trainer.checkpoint_callback, "dirpath", None) is not None
        if minutes is None or settings.counterfactual or not (settings.save_replay and has_folder):
            return False
        own = agent.replay.nbytes, monotonic() - self._saved_at >= 60 * minutes
        sizes, is_due = zip(*ProcessGroup.of(trainer).gather(own), strict=True)
        self.omit_replay = sum(sizes) > LARGE_REPLAY_BYTES
        return self.omit_replay and is_due[0]

    def _save(self, trainer: Any) -> None:
        save_with_replay(trainer, os.path.join(trainer.checkpoint_callback.dirpath, REPLAY_FILE))
        self._saved_at = monotonic()


def omits_replay(trainer: Any) -> bool:
    return bool(_omitting_callbacks(trainer))


def save_with_replay(trainer: Any, path: str) -> None:
    """Write a checkpoint that includes replay, however large it is."""
    omitting = _omitting_callbacks(trainer)
    try:
        for each in omitting:
            each.omit_replay = False
        trainer.save_checkpoint(path, weights_only=False)
    finally:
        for each in omitting:
            each.omit_replay = True


def _omitting_callbacks(trainer: Any) -> list[LargeReplayCheckpoint]:
    return [
        each
        for each in trainer.callbacks
        if isinstance(each, LargeReplayCheckpoint) and each.omit_replay
    ]
