"""Launch kernels with type-checked arguments.

CuPy passes whatever it is given, so a missing argument or a float64 tensor would corrupt memory
silently. Here every argument is first checked against the kernel's signature in its CUDA file.

Kernels take only pointers, ``i64``, ``double`` and structs of those. CuPy passes a Python int as
64 bits and a float as a double, so each is 8 bytes wide and a struct has no padding.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch

from fox_kernels.cuda import driver, source

# What a pointer may point to. Unsigned words live in signed tensors; `void` is any dtype.
_DTYPES = {
    "bool": torch.bool,
    "byte": torch.uint8,
    "int": torch.int32,
    "u32": torch.int32,
    "i64": torch.int64,
    "u64": torch.int64,
    "float": torch.float32,
    "double": torch.float64,
    "void": None,
}
_MAX_BLOCKS = 2**31 - 1

# Checks a value, notes the device it is on, and returns what CuPy is given in its place.
_Converter = Callable[[Any, set[int]], Any]


def blocks_for(items: int, per_block: int) -> int:
    """Return the fewest blocks that cover ``items``."""
    return -(-items // per_block)


class Kernel:
    """A kernel in a CUDA file, called as ``kernel(blocks, *arguments)``.

    It runs on the device that its tensors are on, with the block size in its launch bounds.
    """

    def __init__(self, file: str, name: str) -> None:
        self._file, self._name = file, name
        self._signature = source.signatures(file)[name]
        self._converters = [_converter(name, each) for each in self._signature.parameters]
        self.threads = self._signature.threads

    def __call__(self, blocks: int, *arguments: Any) -> None:
        if len(arguments) != len(self._converters):
            names = ", ".join(parameter.name for parameter in self._signature.parameters)
            raise TypeError(
                f"{self._name} takes {len(self._converters)} arguments ({names}), "
                f"got {len(arguments)}"
            )
        devices: set[int] = set()
        args = [
            convert(value, devices)
            for convert, value in zip(self._converters, arguments, strict=True)
        ]
        if len(devices) != 1:
            raise ValueError(f"{self._name}: the tensors must all be on one device")
        if not 0 <= blocks <= _MAX_BLOCKS:
            raise ValueError(f"{self._name}: cannot launch {blocks} blocks")
        if blocks:  # CuPy would turn an empty grid into one block.
            driver.launch(self._file, self._name, devices.pop(), blocks, self.threads, args)


class Struct:
    """A struct in a CUDA file. Calling it with every member by name checks and packs them."""

    def __init__(self, file: str, name: str) -> None:
        self._name = name
        self._members = source.members(file, name)
        self._converters = [_converter(name, member) for member in self._members]

    @cached_property
    def _layout(self) -> struct.Struct:
        codes = [
            f"{member.length or 1}{'d' if member.type == 'double' and not member.pointer else 'q'}"
            for member in self._members
        ]
        return struct.Struct("=" + "".join(codes))

    def __call__(self, **values: Any) -> Packed:
        names = [member.name for member in self._members]
        if values.keys() != set(names):
            raise TypeError(f"{self._name} has the members {names}, got {list(values)}")
        devices: set[int] = set()
        words = []
        for member, convert in zip(self._members, self._converters, strict=True):
            value = values[member.name]
            if member.length is None:
                words.append(convert(value, devices))
            elif len(value) <= member.length:
                words += [convert(item, devices) for item in value]
                words += [0] * (member.length - len(value))
            else:
                raise ValueError(f"{self._name}.{member.name} holds at most {member.length} items")
        # CuPy passes a NumPy array of one element by value.
        data = np.frombuffer(self._layout.pack(*words), f"V{self._layout.size}")
        return Packed(self._name, data, devices, values)


class Packed:
    """A checked struct, ready to pass any number of times. It keeps its tensors alive."""

    __slots__ = ("data", "devices", "type", "values")

    def __init__(
        self, type: str, data: np.ndarray, devices: set[int], values: dict[str, Any]
    ) -> None:
        self.type, self.data, self.devices, self.values = type, data, devices, values

    def __reduce__(self) -> Any:
        raise TypeError("a packed struct holds raw addresses, so it cannot be copied or pickled")


def _converter(owner: str, declared: source.Declaration) -> _Converter:
    def refuse(expected: str, value: Any) -> TypeError:
        got = f"a {value.dtype} tensor" if isinstance(value, torch.Tensor) else repr(value)
        return TypeError(f"{owner}: {declared.name} must be {expected}, got {got}")

    dtype = _DTYPES[declared.type] if declared.pointer else None

    def pointer(value: Any, devices: set[int]) -> int:
        if value is None and declared.optional:
            return 0
        if not isinstance(value, torch.Tensor) or (dtype is not None and value.dtype is not dtype):
            raise refuse(f"a {dtype} tensor" if dtype else "a tensor", value)
        if not value.is_contiguous():
            raise ValueError(f"{owner}: {declared.name} must be contiguous")
        devices.add(value.get_device())
        return value.data_ptr()

    def integer(value: Any, devices: set[int]) -> int:
        if type(value) is not int or not -(2**63) <= value < 2**63:
            raise refuse("an int of at most 64 bits", value)
        return value

    def real(value: Any, devices: set[int]) -> float:
        if type(value) is not float:
            raise refuse("a float", value)
        return value

    def packed(value: Any, devices: set[int]) -> np.ndarray:
        if not isinstance(value, Packed) or value.type != declared.type:
            raise refuse(f"a packed {declared.type}", value)
        devices |= value.devices
        return value.data

    if declared.pointer:
        return pointer
    if declared.type in ("i64", "double"):
        return integer if declared.type == "i64" else real
    if declared.type in _DTYPES:
        raise TypeError(f"{owner}: declare {declared.name} as i64 or double, not {declared.type}")
    return packed
