"""Which device a job trains on."""

from __future__ import annotations

import contextlib
import itertools
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

_SLOTS = "~/.fox-agent/gpu-slots"


def has_device(name: str) -> bool:
    found = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    return found.get(name, any(found.values()))


@contextlib.contextmanager
def claimed_device(
    agent: Any, accelerator: str = "auto", precision: str = "32-true"
) -> Iterator[dict[str, Any]]:
    """Yield a Trainer's `accelerator` and `devices`, with a GPU that is shared as little as can be.

    "auto" is the CPU for a network small enough to fuse: a GPU would be slower.
    """
    if accelerator == "auto" and (agent.settings.counterfactual or agent.fusable(precision)):
        accelerator = "cpu"
    if accelerator in ("cpu", "mps") or not has_device("cuda"):
        yield {"accelerator": accelerator, "devices": 1}
        return
    with _lowest_free_slot() as slot:
        yield {"accelerator": "cuda", "devices": [slot % torch.cuda.device_count()]}


@contextlib.contextmanager
def _lowest_free_slot() -> Iterator[int]:
    """Hold the lowest number that no other job of this user holds on this machine.

    File locks serve processes, threads and a cluster's workers alike, and end with their process.
    """
    with contextlib.ExitStack() as stack:
        for slot in itertools.count():
            path = Path(os.path.expanduser(_SLOTS), f"{socket.gethostname()}-{slot}.lock")
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(path, timeout=0))
            except Timeout:
                continue
            except OSError:  # a read-only home
                pass
            break
        yield slot
