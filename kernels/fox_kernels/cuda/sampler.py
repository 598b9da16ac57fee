"""Launches the sampler's kernels. `tree.cuh` explains the tree, and `sample.cu` a draw."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fox_kernels.cuda import source
from fox_kernels.cuda.launch import Kernel, Packed, Struct, blocks_for
from fox_kernels.cuda.sorting import sort_by_key
from fox_kernels.state import FANOUT, Counter, Gauge, SamplerSettings, SamplerState

_WRITE, _DRAW = "priorities.cu", "sample.cu"
_THREADS, _MARK, _CLIMB, _BOTH = (
    source.constants(_WRITE)[name] for name in ("THREADS", "MARK", "CLIMB", "BOTH")
)
# Up to this size, a few passes of one block should cost less than four more launches.
_MAX_ONE_BLOCK_BATCH = 512
_MAX_BATCH = 2**30

_Sampler, _Scratch = Struct(_DRAW, "Sampler"), Struct(_DRAW, "Scratch")
_add = Kernel(_WRITE, "add")
_release = Kernel(_WRITE, "release")
_update = Kernel(_WRITE, "update")
_assign_ranks = Kernel(_WRITE, "assign_ranks")
_rebuild = Kernel(_WRITE, "rebuild")
_sample_plain = Kernel(_DRAW, "sample_plain")
_sample_one_block = Kernel(_DRAW, "sample_one_block")
_sample_carry = Kernel(_DRAW, "sample_carry")
_sample_cool_carried = Kernel(_DRAW, "sample_cool_carried")
_sample_open = Kernel(_DRAW, "sample_open")
_sample_cool_top = Kernel(_DRAW, "sample_cool_top")
_sample_draw = Kernel(_DRAW, "sample_draw")
_sample_keep = Kernel(_DRAW, "sample_keep")
_sample_weigh = Kernel(_DRAW, "sample_weigh")


class CudaSampler:
    """`interface.Sampler` on a GPU. No method synchronises, unless it is interrupted."""

    def __init__(self, settings: SamplerSettings, state: SamplerState) -> None:
        self._settings, self._state = settings, state
        self._steps = state.counters[Counter.STEPS]
        self._levels = _lay_out_levels(settings.capacity)
        self._root = self._levels[-1][0]
        # Never freed, since a captured graph may hold their addresses.
        self._scratch: dict[int, Packed] = {}

        nodes, zeros = self._root + 1, state.counters.new_zeros
        self._total = zeros(nodes, dtype=torch.float64)
        self._live = zeros(nodes, dtype=torch.float64)
        self._opened = zeros(nodes, dtype=torch.int64)
        self._pending = zeros(nodes, dtype=torch.int32)
        self._packed = _Sampler(
            **state.tensors(),
            total=self._total,
            live=self._live,
            opened=self._opened,
            highest=zeros(nodes, dtype=torch.float32),
            min_mass=zeros(nodes, dtype=torch.float32),
            pending=self._pending,
            depth=len(self._levels),
            root=self._root,
            arrivals=zeros(1, dtype=torch.int32),
            handoff=zeros(1, dtype=torch.int64),
            capacity=int(settings.capacity),
            alpha=float(settings.alpha),
            beta=float(settings.beta),
            beta_max=float(settings.beta_max),
            beta_annealing_steps=int(settings.beta_annealing_steps),
            min_priority=float(settings.min_priority),
            max_priority=float(settings.max_priority),
            cooldown=int(settings.cooldown),
            window_share=float(settings.window_share),
            mass_share=float(settings.mass_share),
            by_rank=int(settings.by_rank),
            normalize_by_buffer=int(settings.normalize_by_buffer),
        )

    def add(self, count: int, errors: Tensor | None = None, held: bool = False) -> None:
        self._mark_and_climb(_add, int(count), errors, int(held))

    def release(self, ids: Tensor) -> None:
        self._mark_and_climb(_release, ids.numel(), ids)

    def update(self, ids: Tensor, errors: Tensor) -> int:
        self._mark_and_climb(_update, ids.numel(), ids, errors)
        return 0

    def sample(self, size: int, top: int) -> tuple[Tensor, Tensor, Tensor]:
        size, top = int(size), int(top)
        if size > _MAX_BATCH:
            raise ValueError(f"a batch on a CUDA GPU has at most {_MAX_BATCH:,} rows, got {size:,}")
        sampler, scratch = self._packed, self._scratch_for(size)
        ids = self._state.counters.new_empty(size)
        weights = self._state.mass.new_empty(size)
        from_top = ids.new_empty(size, dtype=torch.bool)
        blocks = blocks_for(size, _THREADS)
        if top == 0 and self._settings.cooldown == 0:
            _sample_plain(blocks, sampler, scratch, size, ids, weights, from_top)
        elif size <= _MAX_ONE_BLOCK_BATCH:
            _sample_one_block(1, sampler, scratch, size, top, ids, weights, from_top)
        else:
            try:
                if self._settings.mass_share:
                    _sample_carry(1, sampler, size)
                    _sample_cool_carried(blocks, sampler)
                _sample_open(1, sampler, scratch, size, top, ids)
                _sample_cool_top(blocks_for(top, _THREADS), sampler, ids)
                _sample_draw(blocks, sampler, scratch, size, top)
                _sample_keep(blocks, sampler, scratch, size, top, ids)
                _sample_weigh(blocks, sampler, scratch, size, top, ids, weights, from_top)
            except BaseException:
                self._abandon_window()
                raise
        return ids, weights, from_top

    def rank(self, count: int) -> None:
        capacity = self._settings.capacity
        priority = self._state.priority[:capacity]
        slots = torch.arange(capacity, dtype=torch.int32, device=priority.device)
        _, order = sort_by_key(-priority, slots)
        _assign_ranks(blocks_for(capacity, _THREADS), self._packed, int(count), order)
        if self._settings.by_rank:
            self.rebuild()

    def step(self, count: int) -> None:
        self._steps.add_(count)

    def rebuild(self) -> None:
        for level, (first, count) in enumerate(self._levels, start=1):
            _rebuild(blocks_for(count, _THREADS), self._packed, level, first, count)

    def totals(self) -> Tensor:
        total, live = self._total[self._root], self._live[self._root]
        is_open = self._opened[self._root] == self._state.counters[Counter.WINDOW]
        return torch.stack((total, torch.where(is_open, live, total)))

    def _mark_and_climb(self, kernel: Kernel, count: int, *arguments: Any) -> None:
        blocks = blocks_for(count, _THREADS)
        if blocks == 1:
            kernel(blocks, self._packed, _BOTH, count, *arguments)
            return
        try:
            kernel(blocks, self._packed, _MARK, count, *arguments)
            kernel(blocks, self._packed, _CLIMB, count, *arguments)
        except BaseException:
            capturing = self._pending.is_cuda and torch.cuda.is_current_stream_capturing()
            if not capturing and self._pending.any():  # interrupted between the two
                kernel(blocks, self._packed, _CLIMB, count, *arguments)
            raise

    def _abandon_window(self) -> None:
        """Free every slot, since an interrupted draw may have cooled some without counting them."""
        counters, gauges = self._state.counters, self._state.gauges
        for name in ("WINDOW_BATCHES", "COOLING", "CURSOR", "SCANNED", "PREVIOUS"):
            counters[Counter[name]].zero_()
        counters[Counter.WINDOW].add_(1)
        gauges[Gauge.DRAW_RATE].zero_()
        gauges[Gauge.MIN_PROB].zero_()
        self._pending.zero_()
        self.rebuild()

    def _scratch_for(self, size: int) -> Packed:
        rows = 1 << (size - 1).bit_length()
        if rows not in self._scratch:
            blocks, empty = blocks_for(rows, _THREADS), self._total.new_empty
            self._scratch[rows] = _Scratch(
                drawn=empty(rows, dtype=torch.int32),
                powered=empty(rows),
                kept=empty(blocks, dtype=torch.int32),
                min_prob=empty(blocks),
            )
        return self._scratch[rows]


def _lay_out_levels(capacity: int) -> list[tuple[int, int]]:
    """Return each level's first node and number of nodes, from the bottom up to the root."""
    levels = [(0, blocks_for(int(capacity), FANOUT))]
    while levels[-1][1] > 1:
        first, count = levels[-1]
        parents = blocks_for(count, FANOUT)
        levels.append((first + parents * FANOUT, parents))
    return levels
