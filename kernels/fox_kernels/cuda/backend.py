"""The CUDA back end: launches the projection, the loss and the gathers."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fox_kernels.cuda import sorting, source
from fox_kernels.cuda.launch import Kernel, Packed, Struct, blocks_for
from fox_kernels.cuda.sampler import CudaSampler
from fox_kernels.interface import Column
from fox_kernels.loss import HeadSpec, Outputs, Result, Rows
from fox_kernels.state import SamplerSettings, SamplerState

_project = Kernel("project.cu", "project")
_follow = Kernel("gather.cu", "follow")
_frames = Kernel("gather.cu", "frames")

_Head = Struct("loss.cu", "Head")
_cross_entropy = Kernel("loss.cu", "cross_entropy")
_weigh = Kernel("loss.cu", "weigh")
_gradient = Kernel("loss.cu", "gradient")

_COLUMNS = source.constants("gather.cu")["COLUMNS"]
_gather = Kernel("gather.cu", "gather")
_Table = Struct("gather.cu", "Table")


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

    def categorical_loss(self, head: HeadSpec, outputs: Outputs, rows: Rows) -> Result:
        return _categorical_loss(head, outputs, rows)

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


def _categorical_loss(head: HeadSpec, outputs: Outputs, rows: Rows) -> Result:
    count, branches, lines, n_atoms = outputs.taken.shape
    shape = _Head(
        atoms=head.atoms,
        sizes=head.sizes,
        rows=count,
        branches=branches,
        actions=lines - head.dueling,
        n_atoms=n_atoms,
        dueling=int(head.dueling),
    )
    empty = outputs.taken.new_empty
    points, next_probs, residuals = empty((3, count, branches, n_atoms))
    errors, surprises, weights = empty((3, count))
    parts, loss, gradient = empty((3, count, branches)), empty(()), empty(outputs.taken.shape)
    choice = rows.action, rows.legal, rows.thresholds, float(head.mean_weight)
    outcome = rows.reward, rows.discount, head.center, head.scale, float(head.horizon)
    _cross_entropy(
        count * branches, shape, *outputs, *choice, *outcome, points, next_probs, residuals, parts
    )
    _weigh(
        1, shape, parts, rows.weights, rows.keep, head.fraction, errors, surprises, weights, loss
    )
    blocks = blocks_for(gradient.numel(), _gradient.threads)
    _gradient(blocks, shape, residuals, weights, rows.action, gradient)
    return Result(loss, gradient, errors, surprises, points, next_probs)


class CudaReader:
    """Maps ids to one tensor per column, with one launch for every eight columns."""

    def __init__(self, rows: Tensor, columns: Sequence[Column]) -> None:
        self._rows, self._columns = rows, list(columns)
        self._tables = {
            first: _describe(rows, self._columns[first : first + _COLUMNS])
            for first in range(0, len(self._columns), _COLUMNS)
        }
        self._unused = [None] * (-len(self._columns) % _COLUMNS)

    def __call__(self, ids: Tensor) -> list[Tensor]:
        size, allocate = ids.numel(), self._rows.new_empty
        fields = [allocate((size, *shape), dtype=dtype) for _, shape, dtype in self._columns]
        outs = fields + self._unused
        for first, table in self._tables.items():
            blocks = blocks_for(size * table.values["pieces"], _gather.threads)
            _gather(blocks, table, ids, size, *outs[first : first + _COLUMNS])
        return fields


def _describe(rows: Tensor, columns: list[Column]) -> Packed:
    """Return the gather kernel's table: each column's offset, and its widest aligned piece."""
    capacity, width = rows.shape
    piece_bytes, piece_count = [], []
    for column in columns:
        alignment = rows.data_ptr() | width | column.offset | column.nbytes
        piece_bytes.append(next(size for size in (16, 4, 1) if alignment % size == 0))
        piece_count.append(column.nbytes // piece_bytes[-1])
    return _Table(
        rows=rows,
        capacity=capacity,
        width=width,
        pieces=sum(piece_count),
        offset=[column.offset for column in columns],
        piece_bytes=piece_bytes,
        piece_count=piece_count,
    )
