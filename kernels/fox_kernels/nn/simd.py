"""A SIMD vector of 16 floats for Numba, with `+`, `-`, `*` and `/` on vectors and scalars.

LLVM's auto-vectoriser uses half of AVX-512's width, and ends a row of 51 atoms with a scalar loop.
These intrinsics compile to whatever SIMD the processor has. Loads and stores take a base address,
an index in floats, and `count`, the floats left in the row: they touch `min(count, 16)` of them.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numpy.typing import NDArray

LANES = 16
INT32, INT64 = ir.IntType(32), ir.IntType(64)
FLOATS, _INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(INT32, LANES)
# exp(-60) is negligible beside 1, and its products are still not denormal, which would be slow.
_MIN_EXPONENT = -60.0
_ROUNDING_BIAS = 1.5 * 2**23  # adding it rounds to an integer, held in the low mantissa bits

Array = NDArray[np.float32]
Integers = NDArray[np.int64]

ZERO, ONE = np.float32(0), np.float32(1)


class _Vector(types.Type):
    pass


_VECTOR = _Vector("float32x16")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS)


def call(builder: Any, name: str, result: Any, arguments: list[Any]) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(INT32, len(lanes))(lanes))


def splat(builder: Any, value: Any) -> Any:
    vector = builder.insert_element(ir.VectorType(value.type, LANES)(None), value, INT32(0))
    return shuffle(builder, vector, vector, [0] * LANES)


def read(builder: Any, address: Any, count: Any = None, fill: Any = None) -> Any:
    """Emit a load. Only a row's tail is masked, since masks are cheap only on AVX-512."""
    pointer = builder.inttoptr(address, FLOATS.as_pointer())
    if count is None:
        return builder.load(pointer, align=4)
    result = cgutils.alloca_once(builder, FLOATS)
    with builder.if_else(builder.icmp_signed(">=", count, INT64(LANES))) as (full, partial):
        with full:
            builder.store(builder.load(pointer, align=4), result)
        with partial:
            arguments = [pointer, INT32(4), _mask(builder, count), fill or FLOATS(None)]
            builder.store(call(builder, "llvm.masked.load.v16f32.p0", FLOATS, arguments), result)
    return builder.load(result)


def write(builder: Any, address: Any, vector: Any, count: Any = None) -> None:
    """Emit a store of the first `count` lanes, or of all."""
    pointer = builder.inttoptr(address, FLOATS.as_pointer())
    if count is None:
        builder.store(vector, pointer, align=4)
        return
    with builder.if_else(builder.icmp_signed(">=", count, INT64(LANES))) as (full, partial):
        with full:
            builder.store(vector, pointer, align=4)
        with partial:
            arguments = [vector, pointer, INT32(4), _mask(builder, count)]
            call(builder, "llvm.masked.store.v16f32.p0", ir.VoidType(), arguments)


def _mask(builder: Any, count: Any) -> Any:
    inside = splat(builder, builder.trunc(count, INT32))
    return builder.icmp_signed("<", _INTS(list(range(LANES))), inside)


def _as_vector(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    if kind == _VECTOR:
        return value
    return splat(builder, context.cast(builder, value, kind, types.float32))


def _lanewise(emit: Callable[..., Any]) -> Callable[..., Any]:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pairs = zip(args, signature.args, strict=True)
        return emit(builder, *(_as_vector(context, builder, *pair) for pair in pairs))

    return generate


def _define(function: Callable[..., Any], instruction: str) -> None:
    def typer(context: Any) -> Any:
        return lambda first, second: _VECTOR if _VECTOR in (first, second) else None

    type_callable(function)(typer)
    emit = _lanewise(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"]))
    for kinds in ((_Vector, _Vector), (_Vector, types.Number), (types.Number, _Vector)):
        lower_builtin(function, *kinds)(emit)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define(getattr(operator, _name), _instruction)
    _define(getattr(operator, "i" + _name), _instruction)


def _constant(value: float) -> Any:
    return FLOATS([value] * LANES)


def _emit_max(builder: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", first, second), second, first)


def _reduce(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    for half in (8, 4, 2, 1):
        halves = (list(range(start, start + half)) for start in (0, half))
        vector = combine(*(shuffle(builder, vector, vector, lanes) for lanes in halves))
    return builder.extract_element(vector, INT32(0))


def _indexed(builder: Any, args: Any) -> Any:
    return builder.add(args[0], builder.mul(args[1], INT64(4)))


@intrinsic
def address(typing: Any, array: Any, row: Any) -> Any:
    """Return the address of `array[row]`.

    Numba frees a local array after its last use, so `array` must be an argument of the caller.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        parts = context.make_array(signature.args[0])(context, builder, args[0])
        step = builder.extract_value(parts.strides, 0)
        return builder.add(builder.ptrtoint(parts.data, INT64), builder.mul(args[1], step))

    return types.int64(array, types.int64), generate


@intrinsic
def load(typing: Any, base: Any, index: Any, count: Any) -> Any:
    """Load 16 floats. Lanes past `count` are 0."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return read(builder, _indexed(builder, args), args[2])

    return _VECTOR(types.int64, types.int64, types.int64), generate


@intrinsic
def load_or(typing: Any, base: Any, index: Any, count: Any, fill: Any) -> Any:
    """Like `load`, with `fill` in the lanes past `count`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return read(builder, _indexed(builder, args), args[2], splat(builder, args[3]))

    return _VECTOR(types.int64, types.int64, types.int64, types.float32), generate


@intrinsic
def store(typing: Any, base: Any, index: Any, count: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        write(builder, _indexed(builder, args), args[3], args[2])

    return types.none(types.int64, types.int64, types.int64, _VECTOR), generate


@intrinsic
def broadcast(typing: Any, value: Any) -> Any:
    return _VECTOR(value), _lanewise(lambda builder, vector: vector)


@intrinsic
def vector_max(typing: Any, first: Any, second: Any) -> Any:
    """Return the lane-wise maximum. A NaN in `first` propagates."""
    return _VECTOR(first, second), _lanewise(_emit_max)


@intrinsic
def where_positive(typing: Any, gate: Any, vector: Any) -> Any:
    """Return `vector` in the lanes where `gate` is positive, and 0 in the others."""

    def emit(builder: Any, gate: Any, vector: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", gate, FLOATS(None)), vector, FLOATS(None))

    return _VECTOR(gate, vector), _lanewise(emit)


@intrinsic
def flush_to_zero(typing: Any, vector: Any, threshold: Any) -> Any:
    """Zero the lanes whose magnitude is below `threshold`, since denormals are very slow."""

    def emit(builder: Any, vector: Any, threshold: Any) -> Any:
        size = call(builder, "llvm.fabs.v16f32", FLOATS, [vector])
        return builder.select(builder.fcmp_ordered("<", size, threshold), FLOATS(None), vector)

    return _VECTOR(vector, threshold), _lanewise(emit)


@intrinsic
def sqrt(typing: Any, vector: Any) -> Any:
    emit = _lanewise(lambda builder, x: call(builder, "llvm.sqrt.v16f32", FLOATS, [x]))
    return _VECTOR(vector), emit


@intrinsic
def exp(typing: Any, vector: Any) -> Any:
    """Return the lane-wise exponential of values that are at most 0. A NaN propagates."""

    def emit(builder: Any, x: Any) -> Any:
        def fma(*terms: Any) -> Any:
            return call(builder, "llvm.fmuladd.v16f32", FLOATS, list(terms))

        x = _emit_max(builder, x, _constant(_MIN_EXPONENT))
        rounded = fma(x, _constant(1 / math.log(2)), _constant(_ROUNDING_BIAS))
        rest = fma(builder.fsub(rounded, _constant(_ROUNDING_BIAS)), _constant(-math.log(2)), x)
        series = _constant(1 / math.factorial(6))
        for order in reversed(range(6)):
            series = fma(series, rest, _constant(1 / math.factorial(order)))
        exponent = builder.add(builder.bitcast(rounded, _INTS), _INTS([127] * LANES))
        power = builder.bitcast(builder.shl(exponent, _INTS([23] * LANES)), FLOATS)
        return builder.fmul(series, power)

    return _VECTOR(vector), _lanewise(emit)


@intrinsic
def reduce_sum(typing: Any, vector: Any) -> Any:
    return types.float32(vector), _lanewise(lambda builder, x: _reduce(builder, x, builder.fadd))


@intrinsic
def reduce_max(typing: Any, vector: Any) -> Any:
    def emit(builder: Any, vector: Any) -> Any:
        return _reduce(builder, vector, lambda first, second: _emit_max(builder, first, second))

    return types.float32(vector), _lanewise(emit)
