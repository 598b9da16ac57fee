"""Raw memory access for compiled code.

Kernels take addresses, not arrays: Numba spends longer unboxing a dozen arrays, and torch longer
making them, than a small batch takes to draw. The Python caller keeps the memory alive.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_BYTES = ir.IntType(8).as_pointer()
_INT32 = ir.IntType(32)


def address_as(target: Any) -> Any:
    """Return an intrinsic that casts an integer address to a pointer or a record."""

    @intrinsic
    def cast(typing: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.inttoptr(args[0], context.get_value_type(target))

        return target(types.int64), generate

    return cast


f32 = address_as(types.CPointer(types.float32))
f64 = address_as(types.CPointer(types.float64))
i32 = address_as(types.CPointer(types.int32))
i64 = address_as(types.CPointer(types.int64))
u8 = address_as(types.CPointer(types.uint8))


def _prefetcher(locality: int) -> Any:
    @intrinsic
    def fetch(typing: Any, pointer: Any, index: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
            kind = ir.FunctionType(ir.VoidType(), [_BYTES, _INT32, _INT32, _INT32])
            function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
            address = builder.bitcast(builder.gep(args[0], [args[1]]), _BYTES)
            builder.call(function, [address, _INT32(0), _INT32(locality), _INT32(1)])

        return types.void(pointer, types.int64), generate

    return fetch


prefetch = _prefetcher(3)
"""Start loading the cache line of `pointer[index]`. Any address is allowed."""
prefetch_once = _prefetcher(0)
"""The same for a line that is read once, and should not push the trees out of the cache."""


@intrinsic
def copy(typing: Any, target: Any, source: Any, size: Any) -> Any:
    """memcpy between two addresses. A constant size compiles to a few moves."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        to, origin = (builder.inttoptr(address, _BYTES) for address in args[:2])
        cgutils.raw_memcpy(builder, to, origin, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate
