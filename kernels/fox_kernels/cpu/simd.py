"""SIMD building blocks: operations on 16 sibling nodes at once, and a vectorisable log and exp.

The sibling operations are branch-free LLVM vector code, which compiles to whatever SIMD the machine
has. In each, `values[at : at + 16]` are the siblings, and those whose bit is set in `masked` count
as 0.

`log` and `exp` are polynomials, accurate to 1e-11. A call into the C library would keep LLVM from
vectorising the loop around it, and two or three powers a row would take a fifth of a batch's time.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fox_kernels.cpu.jit import inlined

_INT16, _INT32, _INT64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
_DOUBLES = ir.VectorType(ir.DoubleType(), 16)
_FLOATS = ir.VectorType(ir.FloatType(), 16)
_INTS = ir.VectorType(_INT32, 16)
_FLAGS = ir.VectorType(ir.IntType(1), 16)
_ZEROS = ir.Constant(_DOUBLES, [0.0] * 16)

_LN2 = math.log(2)
_ROOT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))


def _load(builder: Any, pointer: Any, at: Any, vector: Any) -> Any:
    return builder.load(builder.bitcast(builder.gep(pointer, [at]), vector.as_pointer()), align=4)


def _visible(builder: Any, dtype: Any, pointer: Any, at: Any, masked: Any) -> Any:
    """Load the siblings as float64. Only leaves, which are float32, can be masked."""
    if dtype != types.float32:
        return _load(builder, pointer, at, _DOUBLES)
    flags = builder.bitcast(builder.trunc(masked, _INT16), _FLAGS)
    floats = builder.select(flags, _FLOATS(None), _load(builder, pointer, at, _FLOATS))
    return builder.fpext(floats, _DOUBLES)


def _shuffle(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    order = list(lanes)
    return builder.shuffle_vector(
        first, second, ir.Constant(ir.VectorType(_INT32, len(order)), order)
    )


def _shift(builder: Any, values: Any, by: int) -> Any:
    return _shuffle(builder, _ZEROS, values, range(16 - by, 32 - by))


def _reduce(builder: Any, operation: str, bits: Any) -> Any:
    kind = ir.FunctionType(_INT32, [_INTS])
    name = f"llvm.vector.reduce.{operation}.v16i32"
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [bits])


@intrinsic
def total(typing: Any, values: Any, at: Any, masked: Any) -> Any:
    """Return the siblings' sum, in float64 and in a fixed order."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sums = _visible(builder, values.dtype, *args)
        for half in (8, 4, 2, 1):
            low = _shuffle(builder, sums, sums, range(half))
            sums = builder.fadd(low, _shuffle(builder, sums, sums, range(half, 2 * half)))
        return builder.extract_element(sums, _INT32(0))

    return types.float64(values, types.int64, types.int64), generate


@intrinsic
def highest(typing: Any, values: Any, at: Any) -> Any:
    """Return the largest sibling. Non-negative float32 values order as their bits do."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = _reduce(builder, "umax", _load(builder, args[0], args[1], _INTS))
        return builder.bitcast(bits, ir.FloatType())

    return types.float32(values, types.int64), generate


@intrinsic
def lowest(typing: Any, values: Any, at: Any) -> Any:
    """Return the smallest float32 sibling above 0, or 0. Subtracting 1 wraps 0 to the top."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.sub(_load(builder, args[0], args[1], _INTS), ir.Constant(_INTS, [1] * 16))
        return builder.bitcast(
            builder.add(_reduce(builder, "umin", bits), _INT32(1)), ir.FloatType()
        )

    return types.float32(values, types.int64), generate


@intrinsic
def mask_at_least(typing: Any, values: Any, at: Any, floor: Any) -> Any:
    """Return a bit mask of the int32 siblings that are at least `floor`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        floors = builder.insert_element(_INTS(None), builder.trunc(args[2], _INT32), _INT32(0))
        floors = _shuffle(builder, floors, floors, [0] * 16)
        flags = builder.icmp_signed(">=", _load(builder, args[0], args[1], _INTS), floors)
        return _as_bits(builder, flags)

    return types.int64(values, types.int64, types.int64), generate


@intrinsic
def lowest_bit(typing: Any, bits: Any) -> Any:
    """Return the position of the lowest bit that is set."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(0))

    return types.int64(types.int64), generate


def _as_bits(builder: Any, flags: Any) -> Any:
    return builder.zext(builder.bitcast(flags, _INT16), _INT64)


def _intervals(builder: Any, masses: Any) -> tuple[Any, Any]:
    """Return the siblings' cumulative masses, and a bit mask of those that have mass."""
    ends = masses
    for by in (1, 2, 4, 8):
        ends = builder.fadd(ends, _shift(builder, ends, by))
    return ends, _as_bits(builder, builder.fcmp_ordered(">", masses, _ZEROS))


def _containing_child(builder: Any, ends: Any, filled: Any, point: Any) -> Any:
    points = builder.insert_element(_ZEROS, point, _INT32(0))
    points = _shuffle(builder, points, points, [0] * 16)
    beyond = builder.and_(_as_bits(builder, builder.fcmp_ordered(">", ends, points)), filled)
    defined = ir.IntType(1)(0)
    last = builder.sub(_INT64(63), builder.ctlz(builder.or_(filled, _INT64(1)), defined))
    return builder.cttz(builder.or_(beyond, builder.shl(_INT64(1), last)), defined)


@intrinsic
def pick(typing: Any, values: Any, at: Any, masked: Any, point: Any) -> Any:
    """Return the sibling whose interval holds `point`, and the point's offset into it.

    Only a sibling with mass is ever picked: the last one, if rounding put the point past the end.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        ends, filled = _intervals(builder, _visible(builder, values.dtype, *args[:3]))
        child = _containing_child(builder, ends, filled, args[3])
        rest = builder.fsub(args[3], builder.extract_element(_shift(builder, ends, 1), child))
        return context.make_tuple(builder, signature.return_type, [child, rest])

    result = types.Tuple([types.int64, types.float64])
    return result(values, types.int64, types.int64, types.float64), generate


@intrinsic
def prefix_sums(typing: Any, values: Any, at: Any, edges: Any) -> Any:
    """Write the siblings' cumulative masses, and return a bit mask of those that have mass.

    This is the half of `pick` that many points can share. Sibling i's interval then runs from
    `edges[i]` to `edges[i + 1]`, provided that `edges[0]` is 0.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        ends, filled = _intervals(builder, _load(builder, args[0], args[1], _DOUBLES))
        target = builder.bitcast(builder.gep(args[2], [_INT64(1)]), _DOUBLES.as_pointer())
        builder.store(ends, target, align=8)
        return filled

    return types.int64(values, types.int64, edges), generate


@intrinsic
def locate(typing: Any, edges: Any, filled: Any, point: Any) -> Any:
    """Return the sibling that `pick` would, from the results of `prefix_sums`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _containing_child(builder, _load(builder, args[0], _INT64(1), _DOUBLES), *args[1:])

    return types.int64(edges, types.int64, types.float64), generate


@inlined
def log(x: float) -> float:
    """Return the log of a normal, positive x, by the series of 2 atanh((m - 1) / (m + 1))."""
    bits = np.float64(x).view(np.int64)
    exponent = (bits - _ROOT_HALF_BITS) >> 52
    mantissa = np.int64(bits - (exponent << 52)).view(np.float64)
    s = (mantissa - 1.0) / (mantissa + 1.0)
    z = s * s
    series = 2 / 3 + z * (2 / 5 + z * (2 / 7 + z * (2 / 9 + z * (2 / 11 + z * (2 / 13)))))
    return float(np.int32(exponent) * _LN2 + s * (2.0 + z * series))


@inlined
def exp(x: float) -> float:
    """Return e ** x, saturating at exp(-700) and exp(700)."""
    x = min(max(x, -700.0), 700.0)
    exponent = np.int32(np.floor(x * (1 / _LN2) + 0.5))
    r = x - exponent * _LN2
    tail = 1 / 120 + r * (1 / 720 + r * (1 / 5040 + r * (1 / 40320 + r * (1 / 362880))))
    series = 1.0 + r * (1.0 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * tail))))
    return float(series * np.int64((np.int64(exponent) + 1023) << 52).view(np.float64))
