"""Batched, non-blocking copies between the host and a GPU.

A copy from or to pageable memory waits for the work queued on the GPU. These pack many arrays into
one copy through pinned memory, which torch reuses only once the copy is done.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

PendingUpload = tuple[NDArray[Any], Callable[[Tensor], object]]
"""One array of a batched host-to-device copy, and the callback that receives it on the device."""

_ALIGNMENT = 16


def upload(arrays: Sequence[NDArray[Any]], device: torch.device) -> list[Tensor]:
    """Copy arrays to `device` in one transfer, and return a tensor for each."""
    starts = _aligned_offsets([array.nbytes for array in arrays])
    pinned = device.type == "cuda"
    staging = torch.empty(starts[-1], dtype=torch.uint8, device="cpu", pin_memory=pinned)
    host, dtypes = staging.numpy(), []
    for array, start in zip(arrays, starts, strict=False):
        host[start : start + array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
        dtypes.append(getattr(torch, array.dtype.name))
    moved = staging.to(device, non_blocking=pinned)
    return [
        moved[start : start + array.nbytes].view(dtype).view(array.shape)
        for array, start, dtype in zip(arrays, starts, dtypes, strict=False)
    ]


class Uploads:
    """Host-to-device copies, made at once or, inside `batched`, together when the block ends."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._deferred: list[PendingUpload] | None = None

    def post(self, *copies: PendingUpload) -> None:
        """Upload arrays and call their callbacks. An array must not change until it is sent."""
        if self._deferred is not None:
            self._deferred += copies
        elif copies:
            tensors = upload([array for array, _ in copies], self._device)
            for (_, callback), tensor in zip(copies, tensors, strict=True):
                callback(tensor)

    @contextmanager
    def batched(self) -> Iterator[None]:
        """Defer the block's uploads to one copy at its end. After an exception, nothing is sent."""
        deferred: list[PendingUpload] = []
        try:
            self._deferred = deferred
            yield
        finally:
            self._deferred = None
        self.post(*deferred)


class Download:
    """An asynchronous device-to-host copy of several tensors."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._specs = [(str(each.dtype).removeprefix("torch."), each.shape) for each in tensors]
        self._sizes = [each.nbytes for each in tensors]
        packed = torch.cat([each.reshape(-1).contiguous().view(torch.uint8) for each in tensors])
        self._host = packed.to("cpu", non_blocking=packed.is_cuda)
        self._done = (
            torch.cuda.current_stream(packed.device).record_event() if packed.is_cuda else None
        )

    def wait(self) -> list[NDArray[Any]]:
        """Wait for this copy, but not for later work, and return the arrays."""
        if self._done is not None:
            self._done.synchronize()
        parts = np.split(self._host.numpy(), np.cumsum(self._sizes[:-1], dtype=int))
        return [
            part.copy().view(dtype).reshape(shape)
            for part, (dtype, shape) in zip(parts, self._specs, strict=True)
        ]


def _aligned_offsets(sizes: list[int]) -> list[int]:
    return [0, *itertools.accumulate(-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes)]
