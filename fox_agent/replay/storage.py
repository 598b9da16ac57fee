"""A ring of packed rows. An item's fields lie side by side, so a draw touches few cache lines."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fox_agent.errors import InvalidInputError
from fox_agent.replay.fields import as_tensor, cast_tensor
from fox_agent.replay.frames import Frames, Stacking
from fox_agent.replay.memory import (
    SAMPLER_BYTES,
    MappedFile,
    available_bytes,
    require_capacity,
    require_disk,
)
from fox_kernels.interface import Backend, Column
from fox_kernels.tensors import has_memory, numpy_dtype, zeros
from fox_kernels.transfers import Uploads

Array = NDArray[Any] | Tensor
Layout = dict[str, tuple[tuple[int, ...], torch.dtype]]
"""The shape and dtype of one item of each field."""
Reader = Callable[[Tensor], list[Tensor]]

_MAX_ROW_BYTES = 2**30
_LOAD_CHUNK = 2**24  # bytes that are loaded at a time
_INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class Storage:
    """`capacity` rows on one device. The item with id i lives in row `i % capacity`.

    A field named in `stacks` holds the numbers of its `frames`. With a `directory`, rows and frames
    are in files there.
    """

    @torch.inference_mode(False)  # or else the rows could not be written outside that mode
    def __init__(
        self,
        capacity: int,
        layout: Layout,
        device: torch.device,
        stacks: Mapping[str, Stacking] | None = None,
        directory: Path | None = None,
    ) -> None:
        self.capacity, self.layout, self.stacks = capacity, layout, dict(stacks or {})
        self._on_gpu, self.uploads = device.type != "cpu", Uploads(device)
        self.columns, self._saved_width = _pack(layout)
        # A GPU gathers 16 bytes at a time where a field and every row are aligned for that.
        is_wide = self._on_gpu and any(
            c.nbytes and c.nbytes % 16 == 0 for c in self.columns.values()
        )
        self.width = -(-self._saved_width // 16) * 16 if is_wide else self._saved_width
        self.read_bytes = self.width + sum(s.depth * s.frame_bytes for s in self.stacks.values())
        _check_row(self.read_bytes)

        stored = self.width + sum(stack.frame_bytes for stack in self.stacks.values())
        size, self._file = capacity * self.width, None
        files: dict[str, MappedFile] = {}
        if directory is None:
            require_capacity(capacity, stored, device, allocated=capacity * SAMPLER_BYTES)
            self.rows = zeros(size, torch.uint8, device).view(capacity, self.width)
        else:
            require_disk(directory, capacity * stored)
            exceeds_memory = capacity * stored > available_bytes(device)
            self._file = MappedFile(directory, size, exceeds_memory)
            self.rows = self._file.allocate(0, size).view(capacity, self.width)
            for name, stack in self.stacks.items():
                most = math.prod(stack.block_shape(capacity)) * stack.frame_bytes
                files[name] = MappedFile(directory, most, exceeds_memory)
        self.frames = {
            name: Frames(stack, capacity, device, files.get(name), self.uploads)
            for name, stack in self.stacks.items()
        }
        self._host = None if self._on_gpu else self._views(self.rows.numpy())
        # An array that already has a field's dtype is taken as it is. Where NumPy lacks the dtype,
        # as it does bfloat16, "V1" matches no array of numbers, so each is converted.
        self._expected = {
            name: (
                shape,
                host_dtype(dtype) if _host_torch_dtype(dtype) == dtype else np.dtype("V1"),
            )
            for name, (shape, dtype) in layout.items()
        }

    @property
    def nbytes(self) -> int:
        return self.rows.numel() + sum(frames.nbytes for frames in self.frames.values())

    def reader(self, backend: Backend, fields: Sequence[str | Column]) -> Reader:
        """Return a function from ids to one tensor per field or column, with stacks assembled."""
        columns = [self.columns[field] if isinstance(field, str) else field for field in fields]
        gather, file, width = backend.reader(self.rows, columns), self._file, self.width
        stacked = [(i, self.frames[f]) for i, f in enumerate(fields) if f in self.frames]
        if file is None and not stacked:
            return gather

        def read(ids: Tensor) -> list[Tensor]:
            if file is not None:
                file.touch(len(ids), width)
            tensors = gather(ids)
            for i, frames in stacked:
                tensors[i] = frames.read(backend, tensors[i])
            return tensors

        return read

    def conform(self, fields: Mapping[str, Any]) -> tuple[dict[str, Array], int]:
        """Validate fields against the layout. Return them ready for `write`, and their length."""
        if fields.keys() != self.layout.keys():
            raise InvalidInputError(
                f"The buffer's fields are {list(self.layout)}, but "
                f"{[name for name in self.layout if name not in fields]} are missing and "
                f"{[name for name in fields if name not in self.layout]} are unknown."
            )
        values, count = {}, -1
        for name, (shape, dtype) in self._expected.items():
            value = fields[name]
            if type(value) is not np.ndarray or value.dtype != dtype:
                value = self._convert(name, value)
            if value.shape[1:] != shape or not value.ndim or 0 <= count != len(value):
                wanted = ", ".join(map(str, ["items" if count < 0 else count, *shape]))
                raise InvalidInputError(
                    f"Field {name!r} has shape {tuple(value.shape)}, but must have ({wanted}): "
                    "a leading dimension that all fields share, then the shape first added."
                )
            values[name], count = value, len(value)
        return values, count

    def write(self, first_id: int, count: int, values: Mapping[str, Array]) -> None:
        """Write `count <= capacity` rows. Fields that are left out hold no meaningful value."""
        start = first_id % self.capacity
        until_wrap = self.capacity - start
        if count > until_wrap:
            self.write(start, until_wrap, {name: v[:until_wrap] for name, v in values.items()})
            self.write(0, count - until_wrap, {name: v[until_wrap:] for name, v in values.items()})
        elif self._host is not None:
            if self._file is not None:
                self._file.touch(1, count * self.width)
            host, rows = self._host, slice(start, start + count)
            for name, value in values.items():
                host[name][rows] = value
        else:
            self._upload(self.rows[start : start + count], values)

    def scatter(self, name: str, slots: NDArray[np.int64], values: NDArray[Any]) -> None:
        """Overwrite one field of some rows."""
        if self._host is not None:
            self._host[name][slots] = values
        else:
            field, where = self._bytes_of(name, self.rows), list[Tensor]()
            data = np.ascontiguousarray(values).reshape(len(slots), -1).view(np.uint8)
            self.uploads.post(
                (slots, where.append), (data, lambda moved: field.index_copy_(0, where[0], moved))
            )

    def on_host(self, name: str) -> NDArray[Any]:
        """Return one field of every row: a view if the rows are on the host, or else a copy."""
        if self._host is not None:
            return self._host[name]
        shape, dtype = self.layout[name]
        copy = self._bytes_of(name, self.rows).cpu().numpy()
        return copy.view(host_dtype(dtype)).reshape(self.capacity, *shape)

    def state_dict(self, head: int) -> dict[str, Any]:
        """Return the layout and the used rows. Rows and frames on the host are not copied."""
        layout = {
            name: [list(shape), str(dtype).removeprefix("torch.")]
            for name, (shape, dtype) in self.layout.items()
        }
        return {
            "layout": layout,
            # Through NumPy, or else torch.save would write the unused rows as well.
            "rows": torch.from_numpy(
                self.rows[:head, : self._saved_width].contiguous().cpu().numpy()
            ),
            "frames": {name: frames.state_dict(head) for name, frames in self.frames.items()},
        }

    @classmethod
    def for_state(
        cls,
        state: Mapping[str, Any],
        used: int,
        place: tuple[int, torch.device, Path | None],
        old: Storage | None,
        widened: Layout,
    ) -> tuple[Storage, Callable[[], None]]:
        """Return storage for a saved state, and an idempotent function that writes the rows to it.

        The storage is `old` if that has the same layout, since a captured graph holds its address.
        `place` is the capacity, device and directory. The `widened` fields were saved with fewer
        bytes, and are padded with zeros.
        """
        saved = {
            name: (tuple(shape), getattr(torch, dtype))
            for name, (shape, dtype) in state["layout"].items()
        }
        (columns, width), rows, frames = _pack(saved), state["rows"], state.get("frames", {})
        layout = saved | widened
        stacks = {name: Stacking.from_plain(part["stacking"]) for name, part in frames.items()}
        if (
            (rows.shape, rows.dtype) != ((used, width), torch.uint8)
            or not has_memory(rows)
            or any(layout[name] != stack.row_field for name, stack in stacks.items())
        ):
            raise InvalidInputError(
                "The saved replay is damaged: its rows do not match its fields."
            )
        if old and (list(old.layout.items()), old.stacks) == (list(layout.items()), stacks):
            storage = old
        else:
            storage = cls(place[0], layout, place[1], stacks, place[2])
        latest = {name: storage.frames[name].parse(part) for name, part in frames.items()}

        def fill() -> None:
            storage._load_rows(rows, columns)
            for name, part in frames.items():
                storage.frames[name].load(part, latest[name])

        return storage, fill

    def _load_rows(self, rows: Tensor, columns: Mapping[str, Column]) -> None:
        step = max(1, _LOAD_CHUNK // self.width)
        for start in range(0, len(rows), step):
            piece = rows[start : start + step]
            target = self.rows[start : start + len(piece)]
            if self._file is not None:
                self._file.touch(1, target.numel())
            if columns == self.columns:
                target[:, : piece.shape[1]] = piece
                continue
            target.zero_()
            for name, column in columns.items():
                values = piece[:, column.offset : column.offset + column.nbytes]
                self._bytes_of(name, target)[:, : column.nbytes] = values

    def _convert(self, name: str, value: Any) -> Array:
        """Return the value in the field's dtype: an array, unless it and the rows are on a GPU."""
        tensor, dtype = as_tensor(name, value, keep_precision=True), self.layout[name][1]
        if self._host is not None and not tensor.is_cpu:
            tensor = tensor.cpu()
        if tensor.dtype != dtype:
            tensor = cast_tensor(name, tensor, dtype)
        if not tensor.is_cpu:
            return tensor
        return tensor.view(_host_torch_dtype(dtype)).numpy(force=True)

    def _upload(self, rows: Tensor, values: Mapping[str, Array]) -> None:
        """Write rows on a GPU. Host fields go in one copy, and device fields stay on the device."""
        on_host = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}

        def fill(moved: Tensor | None) -> None:
            if moved is not None:
                rows.copy_(moved)
            for name, value in values.items():
                if isinstance(value, Tensor):
                    self._bytes_of(name, rows).copy_(_as_bytes(value))

        if not on_host:
            fill(None)
            return
        packed = np.zeros(tuple(rows.shape), np.uint8)
        views = self._views(packed)
        for name, array in on_host.items():
            views[name][:] = array
        self.uploads.post((packed, fill))

    def _bytes_of(self, name: str, rows: Tensor) -> Tensor:
        column = self.columns[name]
        return rows[:, column.offset : column.offset + column.nbytes]

    def _views(self, rows: NDArray[np.uint8]) -> dict[str, NDArray[Any]]:
        return {
            name: rows[:, column.offset : column.offset + column.nbytes]
            .view(host_dtype(column.dtype))
            .reshape(len(rows), *column.shape)
            for name, column in self.columns.items()
        }


def _pack(layout: Layout) -> tuple[dict[str, Column], int]:
    """Return each field's column in a row, and the row's width."""
    sizes = {name: Column(0, *spec).nbytes for name, spec in layout.items()}
    offsets, width = {}, 0
    for name in sorted(sizes, key=lambda name: (-min(sizes[name] & -sizes[name], 16), name)):
        offsets[name] = width  # the best aligned first, so that no padding is needed between
        width += sizes[name]
    columns = {name: Column(offsets[name], *spec) for name, spec in layout.items()}
    return columns, max(4, -(-width // 4) * 4)


def layout_of(fields: Mapping[str, Any]) -> Layout:
    """Return the layout of a first batch. Arrays keep their dtype; Python floats become float32."""
    # Check sizes before anything is copied, since a view may be larger than the memory.
    for value in fields.values():
        is_array = isinstance(value, np.ndarray | Tensor) and not getattr(value, "is_nested", False)
        if is_array and value.ndim:
            _check_row(math.prod(value.shape[1:]) * value.itemsize)
    tensors = {name: as_tensor(name, value) for name, value in fields.items()}
    for name, tensor in tensors.items():
        if tensor.ndim == 0:
            raise InvalidInputError(
                f"Field {name!r} is a scalar, but every field needs a leading dimension of items. "
                f"For one item, pass {name}=[value]."
            )
    return {name: (tuple(tensor.shape[1:]), tensor.dtype) for name, tensor in tensors.items()}


@functools.cache
def host_dtype(dtype: torch.dtype) -> np.dtype:
    """Return the NumPy dtype that holds a field's values on the host."""
    return torch.empty(0, dtype=_host_torch_dtype(dtype), device="cpu").numpy().dtype


@functools.cache
def _host_torch_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype, or an integer type of its size if NumPy lacks it, as it does bfloat16."""
    return _INTEGERS_BY_SIZE[dtype.itemsize] if numpy_dtype(dtype) is None else dtype


def _check_row(size: int) -> None:
    if size > _MAX_ROW_BYTES:
        raise InvalidInputError(
            f"One item takes {size:,} bytes, and the limit is {_MAX_ROW_BYTES:,}. Check that "
            "the items lie along the leading dimension, or store smaller ones."
        )


def _as_bytes(value: Tensor) -> Tensor:
    flat = value.reshape(-1).clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).view(len(value), -1)
