"""Launches the row gather."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from fox_kernels.cuda import source
from fox_kernels.cuda.launch import Kernel, Packed, Struct, blocks_for
from fox_kernels.interface import Column

_FILE = "gather.cu"
_COLUMNS = source.constants(_FILE)["COLUMNS"]
_gather = Kernel(_FILE, "gather")
_Table = Struct(_FILE, "Table")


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
