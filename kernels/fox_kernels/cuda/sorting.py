"""Launches the bitonic sort. `bitonic.cuh` explains the network."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fox_kernels.cuda import source
from fox_kernels.cuda.launch import Kernel, blocks_for

_FILE = "sort.cu"
_CONSTANTS = source.constants(_FILE)
_KEY_SPAN, _PAIR_SPAN = _CONSTANTS["NARROW_SPAN"], _CONSTANTS["WIDE_SPAN"]
_THREADS, _THREAD_BITS = _CONSTANTS["THREADS"], _CONSTANTS["THREAD_BITS"]
_FUSED_LEVELS = _CONSTANTS["FUSED_LEVELS"]
_MAX_LENGTH = 2**31

_keys_sort = Kernel(_FILE, "keys_sort")
_keys_merge = Kernel(_FILE, "keys_merge")
_keys_stride = Kernel(_FILE, "keys_stride")
_pairs_sort = Kernel(_FILE, "pairs_sort")
_pairs_merge = Kernel(_FILE, "pairs_merge")
_pairs_last_merge = Kernel(_FILE, "pairs_last_merge")
_pairs_stride = Kernel(_FILE, "pairs_stride")


class _Merge(NamedTuple):
    """The launch that ends a level: the scratch rows it reads and writes, and its fused steps."""

    read: int
    write: int
    fused: int
    last: bool


def sort(values: Tensor) -> Tensor:
    n = values.numel()
    tiles = _count_tiles(n, _KEY_SPAN)
    result = torch.empty_like(values)
    if tiles <= 1:
        _keys_sort(tiles, values, n, None, result)
        return result
    words = values.new_empty(2 * tiles * _THREADS << _KEY_SPAN, dtype=torch.int32)
    _keys_sort(tiles, values, n, words, None)
    for read, write, fused, last in _levels(_keys_stride, words, _KEY_SPAN):
        _keys_merge(tiles, words, n, read, write, fused, result if last else None)
    return result


def sort_by_key(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    n, width = keys.numel(), values.element_size()
    if width not in (4, 8):
        keys, order = sort_by_key(keys, torch.arange(n, device=keys.device))
        return keys, values[order]
    tiles = _count_tiles(n, _PAIR_SPAN)
    result, moved = torch.empty_like(keys), torch.empty_like(values)
    if tiles <= 1:
        _pairs_sort(tiles, keys, n, None, values, width, result, moved)
        return result, moved
    words = keys.new_empty(2 * tiles * _THREADS << _PAIR_SPAN, dtype=torch.int64)
    _pairs_sort(tiles, keys, n, words, values, width, None, None)
    for read, write, fused, last in _levels(_pairs_stride, words, _PAIR_SPAN):
        if last:
            _pairs_last_merge(tiles, words, n, read, fused, keys, values, width, result, moved)
        else:
            _pairs_merge(tiles, words, read, write, fused)
    return result, moved


def _count_tiles(n: int, span: int) -> int:
    if n > _MAX_LENGTH:
        raise ValueError(f"the CUDA sort takes at most {_MAX_LENGTH:,} keys, got {n:,}")
    return blocks_for(n, _THREADS << span)


def _levels(stride: Kernel, words: Tensor, span: int) -> Iterator[_Merge]:
    """For each level above a tile, launch its long strides and yield the merge that must follow."""
    tile_bits = span + _THREAD_BITS
    length = words.numel() // 2
    last = (length - 1).bit_length()
    row = 0
    for level in range(tile_bits + 1, last + 1):
        if level - tile_bits <= _FUSED_LEVELS:
            yield _Merge(row, 1 - row, level - tile_bits, level == last)
            row = 1 - row
            continue
        # A level's last pass may reach into the tile. The merge repeats those steps harmlessly.
        for top in range(level, tile_bits, -span):
            threads = blocks_for(length, 1 << top) << (top - span)
            stride(threads // _THREADS, words, length, row, top - span, int(top == level))
        yield _Merge(row, row, 0, level == last)
