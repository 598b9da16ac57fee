"""Copies between the host and a card that do not wait for the work queued on it.

A copy from or to ordinary memory does wait. These go through pinned memory, which torch hands out
again only once the copy is done, and pack many arrays into one copy.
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

Parcel = tuple[NDArray[Any], Callable[[Tensor], object]]
"""An array, and what to do with it on the device."""

_ALIGNMENT = 16


def upload(arrays: Sequence[NDArray[Any]], device: torch.device) -> list[Tensor]:
    starts = _starts([array.nbytes for array in arrays])
    pinned = device.type == "cuda"
    staging = torch.empty(starts[-1], dtype=torch.uint8, device="cpu", pin_memory=pinned)
    room, kinds = staging.numpy(), []
    for array, start in zip(arrays, starts, strict=False):
        room[start : start + array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
        kinds.append(getattr(torch, array.dtype.name))
    moved = staging.to(device, non_blocking=pinned)
    return [
        moved[start : start + array.nbytes].view(kind).view(array.shape)
        for array, start, kind in zip(arrays, starts, kinds, strict=False)
    ]


class Uploads:
    """Sends what is posted at once, or inside `together`, in one copy at its end."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._held: list[Parcel] | None = None

    def post(self, *parcels: Parcel) -> None:
        """An array must not change until it is sent."""
        if self._held is not None:
            self._held += parcels
        elif parcels:
            tensors = upload([array for array, _ in parcels], self._device)
            for (_, use), tensor in zip(parcels, tensors, strict=True):
                use(tensor)

    @contextmanager
    def together(self) -> Iterator[None]:
        """After an exception, nothing is sent."""
        held: list[Parcel] = []
        try:
            self._held = held
            yield
        finally:
            self._held = None
        self.post(*held)


class Download:
    """Starts to copy tensors to the host. `wait` waits for that, and not for later work."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._kinds = [(str(each.dtype).removeprefix("torch."), each.shape) for each in tensors]
        self._sizes = [each.nbytes for each in tensors]
        packed = torch.cat([each.reshape(-1).contiguous().view(torch.uint8) for each in tensors])
        self._host = packed.to("cpu", non_blocking=packed.is_cuda)
        self._done = (
            torch.cuda.current_stream(packed.device).record_event() if packed.is_cuda else None
        )

    def wait(self) -> list[NDArray[Any]]:
        if self._done is not None:
            self._done.synchronize()
        parts = np.split(self._host.numpy(), np.cumsum(self._sizes[:-1], dtype=int))
        return [
            part.copy().view(kind).reshape(shape)
            for part, (kind, shape) in zip(parts, self._kinds, strict=True)
        ]


def _starts(sizes: list[int]) -> list[int]:
    return [0, *itertools.accumulate(-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes)]
