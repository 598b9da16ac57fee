"""Products of small matrices.

BLAS libraries pack their operands first, which does not pay at these sizes, and torch's leaves
half of an AMD processor's vector width unused. So where the processor has AVX-512 and the right
operand fits in its cache, a register-tiled loop does the work. Everywhere else torch does.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from fox_agent.agent.compiled import kernel
from fox_agent.agent.learning.fused.layers import Array

_MOST_ELEMENTS = 1 << 16  # of the right operand
_ROWS, _LANES = 4, 16
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)
_VECTOR, _MASK = ir.VectorType(ir.FloatType(), _LANES), ir.VectorType(ir.IntType(1), _LANES)


def product(left: Tensor, right: Tensor, out: Tensor) -> Callable[[], object]:
    """A function that sets `out` to `left @ right`. Either operand may be a transposed view."""
    if right.numel() > _MOST_ELEMENTS or not _has_avx512():
        return functools.partial(torch.mm, left, right, out=out)
    if right.is_contiguous():
        return functools.partial(_multiply, left.numpy(), right.numpy(), out.numpy())
    if len(left) <= 4 * _ROWS:  # too few rows to repay a transposed copy
        return functools.partial(torch.mm, left, right, out=out)
    arrays = left, right.t(), torch.empty(right.shape, dtype=right.dtype), out
    return functools.partial(_multiply_transposed, *(tensor.numpy() for tensor in arrays))


@functools.cache
def _has_avx512() -> bool:
    try:
        return bool(binding.get_host_cpu_features().get("avx512f"))
    except RuntimeError:  # LLVM cannot read this processor's features
        return False


class _Matrix:
    """Emits loads and stores on a two-dimensional array."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        array = context.make_array(kind)(context, builder, value)
        self.builder = builder
        self.data = array.data
        self.rows, self.columns = cgutils.unpack_tuple(builder, array.shape)
        self.strides = cgutils.unpack_tuple(builder, array.strides)

    def at(self, row: Any, column: Any) -> Any:
        b = self.builder
        offset = b.add(b.mul(row, self.strides[0]), b.mul(column, self.strides[1]))
        return b.bitcast(b.gep(b.bitcast(self.data, cgutils.voidptr_t), [offset]), self.data.type)

    def mask(self, column: Any) -> Any:
        """Which of the lanes from `column` on lie inside the matrix."""
        b = self.builder
        inside = _spread(b, b.trunc(b.sub(self.columns, column), _INT32))
        return b.icmp_signed("<", ir.Constant(inside.type, list(range(_LANES))), inside)

    def load(self, row: Any, column: Any, mask: Any) -> Any:
        arguments = [self._vector_at(row, column), _INT32(4), mask, _VECTOR(None)]
        return _call(self.builder, "llvm.masked.load.v16f32.p0", _VECTOR, arguments)

    def store(self, row: Any, column: Any, mask: Any, vector: Any) -> None:
        arguments = [vector, self._vector_at(row, column), _INT32(4), mask]
        _call(self.builder, "llvm.masked.store.v16f32.p0", ir.VoidType(), arguments)

    def row(self, first: Any, offset: int) -> Any:
        """A row past the end repeats the last, whose result is then merely written twice."""
        b = self.builder
        row, last = b.add(first, _INT64(offset)), b.sub(self.rows, _INT64(1))
        return b.select(b.icmp_signed("<", row, last), row, last)

    def _vector_at(self, row: Any, column: Any) -> Any:
        """The cast is for older versions of LLVM, whose pointers have types."""
        return self.builder.bitcast(self.at(row, column), _VECTOR.as_pointer())


def _call(builder: Any, name: str, result: Any, arguments: list[Any]) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_INT32, _LANES)(lanes))


def _spread(builder: Any, value: Any) -> Any:
    vector = builder.insert_element(ir.VectorType(value.type, _LANES)(None), value, _INT32(0))
    return _shuffle(builder, vector, vector, [0] * _LANES)


def _tile(vectors: int) -> Any:
    """Computes 4 rows and `vectors` * 16 columns of a product, all held in registers."""

    @intrinsic
    def tile(typing: Any, left: Any, right: Any, out: Any, row: Any, column: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
            a, b, c = (_Matrix(context, builder, signature.args[i], args[i]) for i in range(3))
            rows = [a.row(args[3], i) for i in range(_ROWS)]
            columns = [builder.add(args[4], _INT64(j * _LANES)) for j in range(vectors)]
            masks = [_MASK([1] * _LANES)] * (vectors - 1) + [b.mask(columns[-1])]
            places = list(zip(columns, masks, strict=True))
            zero = _VECTOR(None)
            sums = [[cgutils.alloca_once_value(builder, zero) for _ in columns] for _ in rows]
            with cgutils.for_range(builder, b.rows) as loop:
                factors = [b.load(loop.index, *place) for place in places]
                for at, totals in zip(rows, sums, strict=True):
                    scale = _spread(builder, builder.load(a.at(at, loop.index)))
                    for factor, total in zip(factors, totals, strict=True):
                        terms = [scale, factor, builder.load(total)]
                        builder.store(_call(builder, "llvm.fma.v16f32", _VECTOR, terms), total)
            for at, totals in zip(rows, sums, strict=True):
                for place, total in zip(places, totals, strict=True):
                    c.store(at, *place, builder.load(total))

        return types.none(left, right, out, types.int64, types.int64), generate

    return tile


_tile_1, _tile_2, _tile_3, _tile_4 = map(_tile, range(1, 5))


@intrinsic
def _flip(typing: Any, source: Any, out: Any, row: Any, column: Any) -> Any:
    """Transposes a block of 16 by 16: interleaving its two halves four times over does that."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        a, b = (_Matrix(context, builder, signature.args[i], args[i]) for i in range(2))
        row, column, half = args[2], args[3], _LANES // 2
        block = [a.load(a.row(row, i), column, a.mask(column)) for i in range(_LANES)]
        low = [lane for i in range(half) for lane in (i, _LANES + i)]
        for _ in range(4):
            block = [
                _shuffle(builder, block[i], block[half + i], [start + lane for lane in low])
                for i in range(half)
                for start in (0, half)
            ]
        for i in reversed(range(_LANES)):  # so that the real last row overwrites its repeats
            b.store(b.row(column, i), row, b.mask(row), block[i])

    return types.none(source, out, types.int64, types.int64), generate


@kernel
def _multiply(left: Array, right: Array, out: Array) -> None:
    for column in range(0, out.shape[1], 4 * _LANES):
        width = out.shape[1] - column
        for row in range(0, len(out), _ROWS):
            if width > 3 * _LANES:
                _tile_4(left, right, out, row, column)
            elif width > 2 * _LANES:
                _tile_3(left, right, out, row, column)
            elif width > _LANES:
                _tile_2(left, right, out, row, column)
            else:
                _tile_1(left, right, out, row, column)


@kernel
def _multiply_transposed(left: Array, stored: Array, right: Array, out: Array) -> None:
    """`right` is room for the transpose of `stored`."""
    for row in range(0, len(stored), _LANES):
        for column in range(0, len(right), _LANES):
            _flip(stored, right, row, column)
    _multiply(left, right, out)
