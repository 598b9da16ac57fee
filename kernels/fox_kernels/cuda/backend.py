"""`interface.Backend` for a CUDA card."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fox_kernels.cuda import loss, sorting
from fox_kernels.cuda.launch import Kernel, blocks_for
from fox_kernels.cuda.reader import CudaReader
from fox_kernels.cuda.sampler import CudaSampler
from fox_kernels.interface import Column
from fox_kernels.loss import Head, Outputs, Result, Rows
from fox_kernels.state import SamplerSettings, SamplerState

_project = Kernel("project.cu", "project")
_follow = Kernel("links.cu", "follow")
_frames = Kernel("links.cu", "frames")


class CudaBackend:
    name = "cuda"

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def sort(self, values: Tensor) -> Tensor:
        return sorting.sort(values)

    def sort_by_key(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return sorting.sort_by_key(keys, values)

    def project(self, atoms: Tensor, targets: Tensor, probs: Tensor) -> Tensor:
        size, branches, n_targets = targets.shape
        n_atoms = atoms.shape[1]
        result = atoms.new_empty((size, branches, n_atoms))
        _project(size * branches, atoms, targets, probs, result, branches, n_atoms, n_targets)
        return result

    def categorical_loss(self, head: Head, outputs: Outputs, rows: Rows) -> Result:
        return loss.categorical_loss(head, outputs, rows)

    def sampler(self, settings: SamplerSettings, state: SamplerState) -> CudaSampler:
        return CudaSampler(settings, state)

    def reader(self, rows: Tensor, columns: Sequence[Column]) -> CudaReader:
        return CudaReader(rows, columns)

    def follow(
        self, rows: Tensor, offset: int, priority: Tensor, ids: Tensor, length: int
    ) -> tuple[Tensor, Tensor]:
        count = ids.numel()
        results = ids.new_empty((count, length)), ids.new_empty((count, length), dtype=torch.bool)
        blocks = blocks_for(count, _follow.threads)
        _follow(blocks, rows, *rows.shape, offset, priority, ids, count, length, *results)
        return results

    def frames(self, blocks: Tensor, per_block: int, size: int, numbers: Tensor) -> Tensor:
        out = blocks.new_empty((numbers.numel(), size), dtype=torch.uint8)
        _frames(len(out), blocks, len(blocks), per_block, size, numbers, out)
        return out
