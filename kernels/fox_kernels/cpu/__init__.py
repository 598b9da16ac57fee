"""The Numba back end. See `fox_kernels.interface` for what each call does."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fox_kernels import loss
from fox_kernels.cpu import links, projection, sorting
from fox_kernels.cpu.rows import CpuReader
from fox_kernels.cpu.sampler import CpuSampler
from fox_kernels.interface import Backend, Column
from fox_kernels.state import SamplerSettings, SamplerState


class CpuBackend:
    name = "numba"
    device = torch.device("cpu")

    def sort(self, values: Tensor) -> Tensor:
        return torch.from_numpy(sorting.sort(values.numpy()))

    def sort_by_key(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        order = torch.from_numpy(sorting.stable_order(keys.numpy()))
        return keys[order], values[order]

    def project(self, atoms: Tensor, targets: Tensor, probs: Tensor) -> Tensor:
        out = np.zeros((len(targets), *atoms.shape), np.float32)
        projection.project(atoms.numpy(), targets.numpy(), probs.numpy(), out)
        return torch.from_numpy(out)

    def categorical_loss(
        self, head: loss.Head, outputs: loss.Outputs, rows: loss.Rows
    ) -> loss.Result:
        return loss.categorical_loss(head, outputs, rows)

    def sampler(self, settings: SamplerSettings, state: SamplerState) -> CpuSampler:
        return CpuSampler(settings, state)

    def reader(self, rows: Tensor, columns: Sequence[Column]) -> CpuReader:
        return CpuReader(rows, columns)

    def follow(
        self, rows: Tensor, offset: int, priority: Tensor, ids: Tensor, length: int
    ) -> tuple[Tensor, Tensor]:
        return links.follow(rows, offset, priority, ids, length)

    def frames(self, blocks: Tensor, per_block: int, size: int, numbers: Tensor) -> Tensor:
        return links.frames(blocks, per_block, size, numbers)


def load(device: torch.device) -> Backend:
    return CpuBackend()
