"""The Numba back end, with its sort and its projection. `fox_kernels.interface` is the contract."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fox_kernels import loss
from fox_kernels.cpu import gather
from fox_kernels.cpu.jit import kernel
from fox_kernels.cpu.sampler import CpuSampler
from fox_kernels.interface import Backend, Column
from fox_kernels.state import SamplerSettings, SamplerState

_Floats = NDArray[np.float32]


class CpuBackend:
    name = "numba"
    device = torch.device("cpu")

    def sort(self, values: Tensor) -> Tensor:
        return torch.from_numpy(_sort(values.numpy()))

    def sort_by_key(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        order = torch.from_numpy(_stable_argsort(keys.numpy()))
        return keys[order], values[order]

    def project(self, atoms: Tensor, targets: Tensor, probs: Tensor) -> Tensor:
        out = np.zeros((len(targets), *atoms.shape), np.float32)
        _project(atoms.numpy(), targets.numpy(), probs.numpy(), out)
        return torch.from_numpy(out)

    def categorical_loss(
        self, head: loss.HeadSpec, outputs: loss.Outputs, rows: loss.Rows
    ) -> loss.Result:
        return loss.categorical_loss(head, outputs, rows)

    def sampler(self, settings: SamplerSettings, state: SamplerState) -> CpuSampler:
        return CpuSampler(settings, state)

    def reader(self, rows: Tensor, columns: Sequence[Column]) -> gather.CpuReader:
        return gather.CpuReader(rows, columns)

    def follow(
        self, rows: Tensor, offset: int, priority: Tensor, ids: Tensor, length: int
    ) -> tuple[Tensor, Tensor]:
        return gather.follow(rows, offset, priority, ids, length)

    def frames(self, blocks: Tensor, per_block: int, size: int, numbers: Tensor) -> Tensor:
        return gather.frames(blocks, per_block, size, numbers)


def load(device: torch.device) -> Backend:
    return CpuBackend()


def _sort(values: NDArray) -> NDArray:
    """Return a sorted copy. NumPy's vectorised quicksort is many times faster than torch's."""
    ordered = np.sort(values)
    if values.dtype.kind == "f":
        # NumPy leaves the two zeros in any order, and may turn one into the other.
        zero = ordered.dtype.type(0)
        start, stop = ordered.searchsorted(zero, "left"), ordered.searchsorted(zero, "right")
        if stop > start:
            ordered[start:stop] = 0.0
            ordered[start : start + np.count_nonzero(np.signbit(values[values == 0]))] = -0.0
    return ordered


def _stable_argsort(keys: NDArray) -> NDArray[np.int64]:
    """Return a stable argsort. Float32 keys are packed with their positions into integers."""
    if keys.dtype != np.float32 or len(keys) > 2**32:
        return np.argsort(keys, kind="stable")
    bits = keys.view(np.int32)
    size = bits & 0x7FFFFFFF
    packed = np.where(bits < 0, -size, size).astype(np.int64)
    packed[size > 0x7F800000] = 0x7FFFFFFF  # every NaN
    packed <<= 32
    packed |= np.arange(len(keys))
    packed.sort()
    packed &= 0xFFFFFFFF
    return packed


@kernel
def _project(atoms: _Floats, targets: _Floats, probs: _Floats, out: _Floats) -> None:
    """Add the categorical projection (Bellemare et al. 2017) to `out`.

    The search for a target's atom continues from the previous target's, since targets mostly rise.
    """
    last = atoms.shape[1] - 1
    for row in range(targets.shape[0]):
        for branch in range(targets.shape[1]):
            low = 0
            for i in range(targets.shape[2]):
                target = np.float64(targets[row, branch, i])
                while low + 1 < last and target >= atoms[branch, low + 1]:
                    low += 1
                while low > 0 and target < atoms[branch, low]:
                    low -= 1
                left = np.float64(atoms[branch, low])
                share = float((target - left) / (np.float64(atoms[branch, low + 1]) - left))
                share = 0.0 if share < 0 else 1.0 if share > 1 else share  # a NaN stays one
                out[row, branch, low] += probs[row, branch, i] * (1.0 - share)
                out[row, branch, low + 1] += probs[row, branch, i] * share
