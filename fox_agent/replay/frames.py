"""Frame deduplication for stacked observations: a row holds only its frames' numbers.

Two stacks share a frame only where their bytes are equal, so what is read is exactly what was
added. A stack that does not follow from the one before takes more frames, and the store grows.
"""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fox_agent.errors import InvalidInputError
from fox_agent.replay.memory import MappedFile, require_memory
from fox_kernels.interface import Backend
from fox_kernels.tensors import has_memory, zeros
from fox_kernels.transfers import PendingUpload, Uploads

_SMALLEST_FRAME = 128  # bytes; below this a row's other parts outweigh what could be saved
_MAX_DEPTH = 32
_BLOCKS = 128  # blocks for one frame per row, so a partly used block wastes under 1%
_BLANK = -1  # the frame number that means all zeros

NewFrames = list[tuple[int, memoryview]]
"""Frames to be stored, with their numbers."""


class Stacking(NamedTuple):
    """An observation of `shape` is `depth` frames, oldest first, along its first or last axis."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    depth: int
    last_axis: bool
    envs: int

    @property
    def frame_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize // self.depth

    @property
    def row_field(self) -> tuple[tuple[int, ...], torch.dtype]:
        """The shape and dtype of the frame numbers that a row holds in the observation's place."""
        return (self.depth,), torch.int32

    def frame_major_bytes(self, stack: NDArray[Any]) -> bytes:
        """Return a stack's bytes, one whole frame after another."""
        if self.last_axis:
            stack = stack.reshape(math.prod(self.shape[:-1]), self.depth, -1).swapaxes(0, 1)
        return stack.tobytes()

    def block_shape(self, capacity: int) -> tuple[int, int]:
        """Return the most blocks needed, if no frame were shared, and the frames in a block."""
        per_block = max(1, capacity // _BLOCKS)
        frames = 2 * self.depth * (capacity + 3 * self.envs)
        return frames // per_block + self.envs * self.depth + 4, per_block

    def to_plain(self) -> list[Any]:
        return [list(self.shape), str(self.dtype).removeprefix("torch."), *self[2:]]

    @classmethod
    def from_plain(cls, plain: Sequence[Any]) -> Stacking:
        return cls(tuple(plain[0]), getattr(torch, plain[1]), *plain[2:])


def possible_stackings(
    shape: tuple[int, ...], dtype: torch.dtype, envs: int, rows: int
) -> list[Stacking]:
    """Return the ways in which such an observation could be a stack, the likeliest first."""
    axes = [False, True][: len(shape)]
    if len(shape) == 3 and shape[-1] < shape[0]:  # an image with its channels last
        axes.reverse()
    candidates = [
        Stacking(shape, dtype, depth, last_axis, envs)
        for last_axis in axes
        for depth in range(_MAX_DEPTH, 1, -1)
        if shape[-last_axis] % depth == 0
    ]
    return [
        stacking
        for stacking in candidates
        if stacking.frame_bytes >= _SMALLEST_FRAME and math.prod(stacking.block_shape(rows)) < 2**31
    ]


def find_stacking(
    candidates: Sequence[Stacking], obs: NDArray[Any], next_obs: NDArray[Any]
) -> Stacking | None:
    """Return the first candidate under which each `next_obs` is its `obs` shifted by a frame."""
    for stacking in candidates:
        pairs = zip(
            map(stacking.frame_major_bytes, obs),
            map(stacking.frame_major_bytes, next_obs),
            strict=True,
        )
        if all(after.startswith(before[stacking.frame_bytes :]) for before, after in pairs):
            return stacking
    return None


class _Stack(NamedTuple):
    data: bytes
    numbers: list[int]
    row: int  # an id; the frames are kept for as long as that row is


class FramePlan(NamedTuple):
    """What `Frames.write` is to do. `obs` and `next_obs` are each env's frame numbers."""

    obs: NDArray[np.int32]
    next_obs: NDArray[np.int32]
    new_frames: NewFrames
    latest: list[_Stack | None]
    blocks: list[int]
    last_row: int
    cursor: int


class Frames:
    """One field's frames, in blocks that are reused once no row needs them.

    Blocks never move, and their addresses are in one table, so a captured graph stays valid.
    """

    def __init__(
        self,
        stacking: Stacking,
        capacity: int,
        device: torch.device,
        file: MappedFile | None,
        uploads: Uploads,
    ) -> None:
        self._on_gpu, self._uploads = device.type != "cpu", uploads
        self.stacking, self._capacity, self._device, self._file = stacking, capacity, device, file
        max_blocks, self._per_block = stacking.block_shape(capacity)
        self._size = stacking.frame_bytes
        self._blank = bytes(self._size)
        self._blocks: list[Tensor] = []
        self._addresses = zeros(max_blocks, torch.int64, device)
        self._last_row = np.full(max_blocks, -1, np.int64)  # the last id that needs each block
        self._cursor = 0  # the number of the next frame, unless that would start a block
        self._latest: list[_Stack | None] = [None] * stacking.envs

    @property
    def nbytes(self) -> int:
        return len(self._blocks) * self._per_block * self._size

    def plan(
        self,
        head: int,
        obs: NDArray[Any],
        next_obs: NDArray[Any],
        stepping: Sequence[int],
        ending: Container[int] = (),
    ) -> FramePlan:
        """Plan the frames of the `stepping` envs, for rows from id `head` on.

        The `next_obs` of the envs that are `ending` is left out. This may allocate, but changes
        nothing that can be read.
        """
        stacking, oldest = self.stacking, max(0, head - self._capacity)
        numbers = np.full((2, stacking.envs, stacking.depth), _BLANK, np.int32)
        free_blocks = np.flatnonzero(self._last_row[: len(self._blocks)] < oldest).tolist()[::-1]
        filling, filled = divmod(self._cursor, self._per_block)
        if filled and filling in free_blocks:
            free_blocks.remove(filling)
        latest = list(self._latest)
        new_frames: NewFrames = []
        used: set[int] = set()
        for env in stepping:
            stack = latest[env]
            if stack is not None and stack.row < oldest:
                stack = None
            for side, source in enumerate((obs,) if env in ending else (obs, next_obs)):
                data = stacking.frame_major_bytes(source[env])
                frames = self._number_frames(data, stack, side, new_frames, free_blocks)
                stack = _Stack(data, frames, head)
                numbers[side, env] = stack.numbers
                used.update(stack.numbers)
            latest[env] = stack
        blocks = list({number // self._per_block for number in used - {_BLANK}})
        cursor = new_frames[-1][0] + 1 if new_frames else self._cursor
        last_row = head + 2 * stacking.envs - 1
        return FramePlan(numbers[0], numbers[1], new_frames, latest, blocks, last_row, cursor)

    def write(self, plan: FramePlan) -> None:
        """Store a plan's frames. This is idempotent, and cannot fail."""
        if self._file is not None:
            self._file.touch(1, len(plan.new_frames) * self._size)
        copies: list[PendingUpload] = []
        for number, frame in plan.new_frames:
            block, place = divmod(number, self._per_block)
            if self._on_gpu:
                copies.append((np.frombuffer(frame, np.uint8), self._blocks[block][place].copy_))
            else:
                self._blocks[block].numpy()[place] = np.frombuffer(frame, np.uint8)
        self._uploads.post(*copies)
        self._last_row[plan.blocks] = plan.last_row
        self._cursor, self._latest = plan.cursor, plan.latest

    def read(self, backend: Backend, numbers: Tensor) -> Tensor:
        """Return the (B, *shape) stacks for (B, depth) frame numbers."""
        stacking, count = self.stacking, len(numbers)
        if self._file is not None:
            self._file.touch(numbers.numel(), self._size)
        stacks = backend.frames(self._addresses, self._per_block, self._size, numbers)
        if stacking.last_axis and count:
            pixels = math.prod(stacking.shape[:-1])
            stacks = stacks.view(count, stacking.depth, pixels, -1).transpose(1, 2)
        return stacks.reshape(-1).view(stacking.dtype).view(count, *stacking.shape)

    def clear(self) -> None:
        self._last_row.fill(-1)
        self._cursor, self._latest = 0, [None] * self.stacking.envs

    def state_dict(self, head: int) -> dict[str, Any]:
        """Return the blocks that rows still need. Those on the host are not copied."""
        oldest = max(0, head - self._capacity)
        kept = np.flatnonzero(self._last_row >= oldest).tolist()
        filling, filled = divmod(self._cursor, self._per_block)
        blocks = [self._blocks[i][: filled if filled and i == filling else None] for i in kept]
        return {
            "stacking": self.stacking.to_plain(),
            "kept": kept,
            "until": self._last_row[kept].tolist(),
            "blocks": [torch.from_numpy(block.cpu().numpy()) for block in blocks],
            "cursor": self._cursor,
            "latest": [
                [stack.numbers, stack.row] if stack and stack.row >= oldest else None
                for stack in self._latest
            ],
        }

    def parse(self, state: Mapping[str, Any]) -> list[_Stack | None]:
        """Validate a state and allocate its blocks. Return each env's latest stack, for `load`."""
        kept, blocks, max_blocks = state["kept"], state["blocks"], len(self._last_row)
        if not (
            len(kept) == len(blocks) == len(state["until"])
            and len(state["latest"]) == self.stacking.envs
            and all(type(i) is int and 0 <= i < max_blocks for i in kept)
            and all(type(row) is int and 0 <= row < 2**63 for row in state["until"])
            and 0 <= state["cursor"] <= max_blocks * self._per_block
            and all(has_memory(block) and block.dtype == torch.uint8 for block in blocks)
            and all(b.shape[1:] == (self._size,) and len(b) <= self._per_block for b in blocks)
        ):
            raise InvalidInputError("The saved replay is damaged: its frames are inconsistent.")
        saved = dict(zip(kept, blocks, strict=True))

        def frame(number: int) -> bytes:
            block, place = divmod(number, self._per_block)
            return self._blank if number == _BLANK else saved[block][place].cpu().numpy().tobytes()

        latest = [
            stack and _Stack(b"".join(map(frame, stack[0])), list(stack[0]), int(stack[1]))
            for stack in state["latest"]
        ]
        while len(self._blocks) <= max([*kept, (state["cursor"] - 1) // self._per_block]):
            self._grow()
        return latest

    def load(self, state: Mapping[str, Any], latest: list[_Stack | None]) -> None:
        """Copy in a parsed state. This is idempotent, and cannot fail."""
        for index, block in zip(state["kept"], state["blocks"], strict=True):
            if self._file is not None:
                self._file.touch(1, block.numel())
            self._blocks[index][: len(block)] = block
        self._last_row.fill(-1)
        self._last_row[state["kept"]] = state["until"]
        self._cursor, self._latest = state["cursor"], latest

    def _number_frames(
        self,
        data: bytes,
        before: _Stack | None,
        min_shift: int,
        new_frames: NewFrames,
        free_blocks: list[int],
    ) -> list[int]:
        """Return a stack's frame numbers, reusing those of the stack `before` where they overlap.

        A step has a `min_shift` of 1, or else a still picture would keep an old block alive.
        """
        size, depth, numbers = self._size, self.stacking.depth, []
        if before is not None:
            for shift in range(min_shift, depth):
                if data.startswith(memoryview(before.data)[shift * size :]):
                    numbers = before.numbers[shift:]
                    break
        shared = len(numbers)
        for start in range(shared * size, depth * size, size):
            frame = memoryview(data)[start : start + size]
            if data.startswith(self._blank, start):
                numbers.append(_BLANK)
            elif len(numbers) > shared and data.startswith(frame, start - size):
                numbers.append(numbers[-1])
            else:
                numbers.append(self._next_number(new_frames, free_blocks))
                new_frames.append((numbers[-1], frame))
        return numbers

    def _next_number(self, new_frames: NewFrames, free_blocks: list[int]) -> int:
        """Return the number for one more new frame, starting a free or a new block if need be."""
        number = new_frames[-1][0] + 1 if new_frames else self._cursor
        if number % self._per_block:
            return number
        if not free_blocks:
            self._grow()
            return (len(self._blocks) - 1) * self._per_block
        return free_blocks.pop() * self._per_block

    @torch.inference_mode(False)  # or else the block could not be written outside that mode
    def _grow(self) -> None:
        index, size = len(self._blocks), self._per_block * self._size
        if self._file is None:
            advice = "Lower the capacity: stacks that do not overlap take more than a frame each."
            require_memory("Another block of frames", size, self._device, advice)
            block = zeros(size, torch.uint8, self._device)
        else:
            block = self._file.allocate(index * size, size)
        self._addresses[index].fill_(block.data_ptr())
        self._blocks.append(block.view(self._per_block, self._size))
