"""Checks that a buffer fits in memory, and the memory-mapped file for one that does not.

The operating system allocates lazily, so without the checks a buffer that is too large would be
killed hours into a run, as it fills.
"""

from __future__ import annotations

import contextlib
import errno
import gc
import mmap
import os
import shutil
import sys
import tempfile
import weakref
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor

from fox_agent.errors import DiskFullError, InvalidInputError, Refusal
from fox_kernels.state import MAX_CAPACITY

SAMPLER_BYTES = 20
"""The sampler's bytes per item, at most: 16.5 of state and up to 3 of trees. cooldown="auto"
reserves 4 more, but touches only one batch of them."""

_NEGLIGIBLE = 2**24  # bytes that are not worth asking the system about
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")

_MAX_RESIDENT = 2**26  # bytes of an oversized file that stay mapped in before they are dropped
_FAULT_AROUND = 2**16  # bytes that the system maps in along with any page that is read


class NotEnoughMemoryError(MemoryError, Refusal):
    """A buffer would not fit in the memory that is free."""


def require_capacity(
    capacity: int, row_bytes: int, device: torch.device, allocated: int = 0
) -> None:
    """Raise unless `capacity` rows and their sampler fit. `allocated` bytes of them exist."""
    needed = capacity * (row_bytes + SAMPLER_BYTES)
    free = _available_for(needed - allocated, device) + allocated
    if needed > free:
        what = f"{row_bytes:,} bytes of fields and {SAMPLER_BYTES} of priorities each"
        raise NotEnoughMemoryError(
            f"A replay buffer of {capacity:,} items needs {format_bytes(needed)} "
            f"({what if row_bytes else 'before any fields'}), but {format_bytes(free)} is "
            f"available on {device}. Lower the capacity to less than "
            f"{free // (row_bytes + SAMPLER_BYTES):,}, or store smaller items."
            + (f" No capacity may be above {MAX_CAPACITY:,}." * (capacity > MAX_CAPACITY))
        )


def require_memory(what: str, needed: int, device: torch.device, advice: str) -> None:
    """Raise NotEnoughMemoryError, with `advice`, unless `needed` more bytes fit on the device."""
    if needed > _NEGLIGIBLE and needed > (free := _available_for(needed, device)):
        raise NotEnoughMemoryError(
            f"{what} needs {format_bytes(needed)}, but {format_bytes(free)} is available "
            f"on {device}. {advice}"
        )


def _available_for(needed: int, device: torch.device) -> int:
    """Return the free bytes. If too few, first collect garbage, such as a finished run's buffer."""
    if needed <= (free := available_bytes(device)):
        return free
    gc.collect()
    return available_bytes(device)


def available_bytes(device: torch.device) -> int:
    """Return a device's free bytes, within any container's limit and any ulimit."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = psutil.virtual_memory().available
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # no such file, or it says "max"
            free = min(free, int(Path(path).read_text()) - psutil.Process().memory_info().rss)
    if sys.platform == "linux":
        process = psutil.Process()
        if (cap := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:  # ulimit -v
            free = min(free, cap - process.memory_info().vms)
        if (cap := process.rlimit(psutil.RLIMIT_DATA)[0]) != psutil.RLIM_INFINITY:  # ulimit -d
            free = min(free, cap - process.memory_info().data)
    return max(free, 0)


def format_bytes(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:,.1f} {unit}"
        size /= 1024
    return f"{size:,.1f} TiB"


class MappedFile:
    """Zeroed bytes in an unnamed temporary file, which is deleted with this object or its process.

    If it `exceeds_memory`, the process keeps few pages resident and relies on the page cache.
    """

    def __init__(self, directory: Path, size: int, exceeds_memory: bool) -> None:
        self._directory, self._exceeds_memory, self._touched = directory, exceeds_memory, 0
        self._file = tempfile.TemporaryFile(dir=directory, prefix="replay-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._file.truncate(size)
        try:
            self._map = mmap.mmap(self._file.fileno(), size)
        except OSError as error:
            if error.errno != errno.ENOMEM:
                raise
            raise NotEnoughMemoryError(
                f"A file of {format_bytes(size)} cannot be mapped, since a mapping counts towards "
                "ulimit -v. Lift that limit, or cap the memory with ulimit -d or a container."
            ) from error
        self._advise("MADV_RANDOM")  # or else each drawn row would read megabytes ahead

    def allocate(self, start: int, size: int) -> Tensor:
        """Reserve disk space and return its bytes. A mapped write to a full disk would crash."""
        require_disk(self._directory, size)
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self._file.fileno(), start, size)
        return torch.from_numpy(np.frombuffer(self._map, np.uint8, size, start))

    def touch(self, accesses: int, size: int) -> None:
        """Count the pages about to be used, and drop the resident ones once there are too many."""
        if self._exceeds_memory:
            if self._touched > _MAX_RESIDENT:
                self._advise("MADV_DONTNEED")  # a shared mapping's changes stay in the file
                self._touched = 0
            self._touched += accesses * (size + _FAULT_AROUND)

    def _advise(self, name: str) -> None:
        if hasattr(mmap, name):
            self._map.madvise(getattr(mmap, name))


def check_directory(directory: str | os.PathLike[str], device: torch.device) -> Path:
    """Create the folder if need be, check that it can take a file, and return its path."""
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
            f"The replay buffer needs {format_bytes(size)} in {directory}, but "
            f"{format_bytes(free)} is free there. Lower the capacity, or choose another directory.",
        )
