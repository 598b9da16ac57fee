"""Refuse a buffer that cannot fit, before any of it is allocated.

The operating system hands out memory lazily, so without this check a buffer that is too large
would be killed hours into a run, as it fills.
"""

from __future__ import annotations

import contextlib
import gc
import sys
from pathlib import Path

import psutil
import torch

from fox_agent.errors import Refusal
from fox_agent.replay import limits

SAMPLER_BYTES = 20
"""Per item, at most: 16.5 of state and up to 3 of trees. cooldown="auto" reserves 4 more, of which
it touches one batch's worth."""

_NEGLIGIBLE = 2**24  # bytes that are not worth asking the system about
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class NotEnoughMemoryError(MemoryError, Refusal):
    """A buffer would not fit in the memory that is free."""


def require_memory(capacity: int, row_bytes: int, device: torch.device, allocated: int = 0) -> None:
    """Check room for `capacity` rows and their sampler, of which `allocated` bytes exist."""
    needed = capacity * (row_bytes + SAMPLER_BYTES)
    free = _available_for(needed - allocated, device) + allocated
    if needed > free:
        what = f"{row_bytes:,} bytes of fields and {SAMPLER_BYTES} of priorities each"
        raise NotEnoughMemoryError(
            f"A replay buffer of {capacity:,} items needs {readable(needed)} "
            f"({what if row_bytes else 'before any fields'}), but {readable(free)} is available "
            f"on {device}. Lower the capacity to less than "
            f"{free // (row_bytes + SAMPLER_BYTES):,}, or store smaller items."
            + (f" No capacity may be above {limits.CAPACITY:,}." * (capacity > limits.CAPACITY))
        )


def require_room(what: str, needed: int, device: torch.device, advice: str) -> None:
    """Check room for something other than the rows."""
    if needed > _NEGLIGIBLE and needed > (free := _available_for(needed, device)):
        raise NotEnoughMemoryError(
            f"{what} needs {readable(needed)}, but {readable(free)} is available on {device}. "
            f"{advice}"
        )


def _available_for(needed: int, device: torch.device) -> int:
    """What is garbage, such as the buffer of a finished run, does not count as used."""
    if needed <= (free := available_bytes(device)):
        return free
    gc.collect()
    return available_bytes(device)


def available_bytes(device: torch.device) -> int:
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


def readable(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:,.1f} {unit}"
        size /= 1024
    return f"{size:,.1f} TiB"
