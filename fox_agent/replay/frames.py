"""Stacked observations whose frames are stored once. A row holds the numbers of its frames.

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
from fox_agent.replay.disk import MappedFile
from fox_agent.replay.memory import require_room
from fox_kernels.interface import Backend
from fox_kernels.tensors import has_memory, zeros
from fox_kernels.transfers import Parcel, Uploads

_SMALLEST_FRAME = 128  # bytes; below this a row's other parts outweigh what could be saved
_DEEPEST = 32
_BLOCKS = 128  # that one frame for each row fills, so a block in part use wastes under 1%
_BLANK = -1  # the number of a frame of zeros

Fresh = list[tuple[int, memoryview]]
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
    def links(self) -> tuple[tuple[int, ...], torch.dtype]:
        """What a row holds in the observation's place."""
        return (self.depth,), torch.int32

    def by_frame(self, stack: NDArray[Any]) -> bytes:
        if self.last_axis:
            stack = stack.reshape(math.prod(self.shape[:-1]), self.depth, -1).swapaxes(0, 1)
        return stack.tobytes()

    def block_shape(self, capacity: int) -> tuple[int, int]:
        """The most blocks that could be needed, if no frame were shared, and the frames in one."""
        per_block = max(1, capacity // _BLOCKS)
        frames = 2 * self.depth * (capacity + 3 * self.envs)
        return frames // per_block + self.envs * self.depth + 4, per_block

    def to_plain(self) -> list[Any]:
        return [list(self.shape), str(self.dtype).removeprefix("torch."), *self[2:]]

    @classmethod
    def from_plain(cls, plain: Sequence[Any]) -> Stacking:
        return cls(tuple(plain[0]), getattr(torch, plain[1]), *plain[2:])


def stackings(shape: tuple[int, ...], dtype: torch.dtype, envs: int, rows: int) -> list[Stacking]:
    """The ways in which such an observation could be a stack, the likeliest first."""
    axes = [False, True][: len(shape)]
    if len(shape) == 3 and shape[-1] < shape[0]:  # an image with its channels last
        axes.reverse()
    ways = [
        Stacking(shape, dtype, depth, last_axis, envs)
        for last_axis in axes
        for depth in range(_DEEPEST, 1, -1)
        if shape[-last_axis] % depth == 0
    ]
    return [
        way
        for way in ways
        if way.frame_bytes >= _SMALLEST_FRAME and math.prod(way.block_shape(rows)) < 2**31
    ]


def find_stacking(
    ways: Sequence[Stacking], obs: NDArray[Any], next_obs: NDArray[Any]
) -> Stacking | None:
    """The first way by which each of `next_obs` is its `obs` moved on by one frame."""
    for way in ways:
        pairs = zip(map(way.by_frame, obs), map(way.by_frame, next_obs), strict=True)
        if all(after.startswith(before[way.frame_bytes :]) for before, after in pairs):
            return way
    return None


class _Stack(NamedTuple):
    data: bytes
    numbers: list[int]
    row: int  # an id; the frames are kept for as long as that row is


class FramePlan(NamedTuple):
    """What `Frames.write` is to do. `obs` and `next_obs` are each env's numbers, for the rows."""

    obs: NDArray[np.int32]
    next_obs: NDArray[np.int32]
    fresh: Fresh
    latest: list[_Stack | None]
    blocks: list[int]
    until: int
    cursor: int


class Frames:
    """One field's frames, in blocks that are used again once no row needs them.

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
        most, self._per_block = stacking.block_shape(capacity)
        self._size = stacking.frame_bytes
        self._blank = bytes(self._size)
        self._blocks: list[Tensor] = []
        self._addresses = zeros(most, torch.int64, device)
        self._until = np.full(most, -1, np.int64)  # no row after this id needs the block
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
        """Number the frames of the envs that are `stepping`, for rows from id `head` on.

        The `next_obs` of those that are `ending` is left out. Nothing that can be read changes.
        """
        way, oldest = self.stacking, max(0, head - self._capacity)
        numbers = np.full((2, way.envs, way.depth), _BLANK, np.int32)
        spare = np.flatnonzero(self._until[: len(self._blocks)] < oldest).tolist()[::-1]
        filling, filled = divmod(self._cursor, self._per_block)
        if filled and filling in spare:
            spare.remove(filling)
        latest = list(self._latest)
        fresh: Fresh = []
        used: set[int] = set()
        for env in stepping:
            stack = latest[env]
            if stack is not None and stack.row < oldest:
                stack = None
            for side, source in enumerate((obs,) if env in ending else (obs, next_obs)):
                data = way.by_frame(source[env])
                stack = _Stack(data, self._number(data, stack, side, fresh, spare), head)
                numbers[side, env] = stack.numbers
                used.update(stack.numbers)
            latest[env] = stack
        blocks = list({number // self._per_block for number in used - {_BLANK}})
        cursor = fresh[-1][0] + 1 if fresh else self._cursor
        until = head + 2 * way.envs - 1
        return FramePlan(numbers[0], numbers[1], fresh, latest, blocks, until, cursor)

    def write(self, plan: FramePlan) -> None:
        """This cannot fail, and may be repeated."""
        if self._file is not None:
            self._file.touch(1, len(plan.fresh) * self._size)
        parcels: list[Parcel] = []
        for number, frame in plan.fresh:
            block, place = divmod(number, self._per_block)
            if self._on_gpu:
                parcels.append((np.frombuffer(frame, np.uint8), self._blocks[block][place].copy_))
            else:
                self._blocks[block].numpy()[place] = np.frombuffer(frame, np.uint8)
        self._uploads.post(*parcels)
        self._until[plan.blocks] = plan.until
        self._cursor, self._latest = plan.cursor, plan.latest

    def read(self, backend: Backend, numbers: Tensor) -> Tensor:
        """The (B, *shape) stacks of (B, depth) numbers."""
        way, count = self.stacking, len(numbers)
        if self._file is not None:
            self._file.touch(numbers.numel(), self._size)
        stacks = backend.frames(self._addresses, self._per_block, self._size, numbers)
        if way.last_axis and count:
            stacks = stacks.view(count, way.depth, math.prod(way.shape[:-1]), -1).transpose(1, 2)
        return stacks.reshape(-1).view(way.dtype).view(count, *way.shape)

    def clear(self) -> None:
        self._until.fill(-1)
        self._cursor, self._latest = 0, [None] * self.stacking.envs

    def state_dict(self, head: int) -> dict[str, Any]:
        """Blocks that are on the host are not copied."""
        oldest = max(0, head - self._capacity)
        kept = np.flatnonzero(self._until >= oldest).tolist()
        filling, filled = divmod(self._cursor, self._per_block)
        blocks = [self._blocks[i][: filled if filled and i == filling else None] for i in kept]
        return {
            "stacking": self.stacking.to_plain(),
            "kept": kept,
            "until": self._until[kept].tolist(),
            "blocks": [torch.from_numpy(block.cpu().numpy()) for block in blocks],
            "cursor": self._cursor,
            "latest": [
                [stack.numbers, stack.row] if stack and stack.row >= oldest else None
                for stack in self._latest
            ],
        }

    def parse(self, state: Mapping[str, Any]) -> list[_Stack | None]:
        """Check a state and make room for it. `load` takes the result."""
        kept, blocks, most = state["kept"], state["blocks"], len(self._until)
        if not (
            len(kept) == len(blocks) == len(state["until"])
            and len(state["latest"]) == self.stacking.envs
            and all(type(i) is int and 0 <= i < most for i in kept)
            and all(type(row) is int and 0 <= row < 2**63 for row in state["until"])
            and 0 <= state["cursor"] <= most * self._per_block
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
        """This cannot fail, and may be repeated."""
        for index, block in zip(state["kept"], state["blocks"], strict=True):
            if self._file is not None:
                self._file.touch(1, block.numel())
            self._blocks[index][: len(block)] = block
        self._until.fill(-1)
        self._until[state["kept"]] = state["until"]
        self._cursor, self._latest = state["cursor"], latest

    def _number(
        self,
        data: bytes,
        before: _Stack | None,
        least_shift: int,
        fresh: Fresh,
        spare: list[int],
    ) -> list[int]:
        """A step always shifts, or a still picture would keep an old block from being used."""
        size, depth, numbers = self._size, self.stacking.depth, []
        if before is not None:
            for shift in range(least_shift, depth):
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
                numbers.append(self._free(fresh, spare))
                fresh.append((numbers[-1], frame))
        return numbers

    def _free(self, fresh: Fresh, spare: list[int]) -> int:
        """The number of the frame after those that are `fresh`. It may take a `spare` block."""
        number = fresh[-1][0] + 1 if fresh else self._cursor
        if number % self._per_block:
            return number
        if not spare:
            self._grow()
            return (len(self._blocks) - 1) * self._per_block
        return spare.pop() * self._per_block

    @torch.inference_mode(False)  # or else the block could not be written outside that mode
    def _grow(self) -> None:
        index, size = len(self._blocks), self._per_block * self._size
        if self._file is None:
            advice = "Lower the capacity: stacks that do not overlap take more than a frame each."
            require_room("Another block of frames", size, self._device, advice)
            block = zeros(size, torch.uint8, self._device)
        else:
            block = self._file.claim(index * size, size)
        self._addresses[index].fill_(block.data_ptr())
        self._blocks.append(block.view(self._per_block, self._size))
