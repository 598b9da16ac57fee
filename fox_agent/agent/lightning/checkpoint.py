"""How a Trainer writes and reads the agent's checkpoints."""

import os
from typing import Any

from fsspec.utils import get_protocol
from lightning_fabric.plugins import TorchCheckpointIO

from fox_agent.agent.checkpoint.format import check_whole, read, write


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
