"""Bytes in a memory-mapped file, for a buffer that is larger than the memory."""

from __future__ import annotations

import errno
import mmap
import os
import shutil
import tempfile
import weakref
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fox_agent.errors import DiskFullError, InvalidInputError
from fox_agent.replay.memory import NotEnoughMemoryError, readable

_RESIDENT = 2**26  # bytes of a crowded file that are mapped in before they are handed back
_AROUND = 2**16  # that the system maps in along with any page that is read


class MappedFile:
    """Zeroed bytes in a file without a name, which goes with this object or with its process.

    If `crowded`, the process keeps few of the pages. The system caches them while it has room.
    """

    def __init__(self, directory: Path, size: int, crowded: bool) -> None:
        self._directory, self._crowded, self._touched = directory, crowded, 0
        self._file = tempfile.TemporaryFile(dir=directory, prefix="replay-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._file.truncate(size)
        try:
            self._map = mmap.mmap(self._file.fileno(), size)
        except OSError as error:
            if error.errno != errno.ENOMEM:
                raise
            raise NotEnoughMemoryError(
                f"A file of {readable(size)} cannot be mapped, since a mapping counts towards "
                "ulimit -v. Lift that limit, or cap the memory with ulimit -d or a container."
            ) from error
        self._advise("MADV_RANDOM")  # or else each row that is drawn reads megabytes after it

    def claim(self, start: int, size: int) -> Tensor:
        """Take the disk's room now: a write to a mapping that finds none kills the process."""
        require_disk(self._directory, size)
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self._file.fileno(), start, size)
        return torch.from_numpy(np.frombuffer(self._map, np.uint8, size, start))

    def touch(self, places: int, size: int) -> None:
        """Note that `size` bytes are about to be used in each of so many places."""
        if self._crowded:
            if self._touched > _RESIDENT:
                self._advise("MADV_DONTNEED")  # a shared mapping's changes stay in the file
                self._touched = 0
            self._touched += places * (size + _AROUND)

    def _advise(self, name: str) -> None:
        if hasattr(mmap, name):
            self._map.madvise(getattr(mmap, name))


def prepared(directory: str | os.PathLike[str], device: torch.device) -> Path:
    """The folder, made if need be, and shown to take a file."""
    if device.type != "cpu":
        raise InvalidInputError(
            f'Rows in a file cannot be read on {device}. Pass device="cpu" and move each batch, '
            "or leave directory out."
        )
    try:
        folder = Path(directory).expanduser().absolute()
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, TypeError) as error:
        raise InvalidInputError(
            f"directory must be a folder that can be written to, and {directory!r} is not: {error}"
        ) from error
    return folder


def require_disk(directory: Path, size: int) -> None:
    if size > (free := shutil.disk_usage(directory).free):
        raise DiskFullError(
            errno.ENOSPC,
            f"The replay buffer needs {readable(size)} in {directory}, but {readable(free)} is "
            "free there. Lower the capacity, or choose another directory.",
        )
