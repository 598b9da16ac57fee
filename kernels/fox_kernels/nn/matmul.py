"""Small matrix products, which kernels call on a block of rows while it is in cache.

The right operand is packed one panel at a time. The panel stays in L1 while tiles of the result
are accumulated in registers. A `Matrix` is (address, rows, columns, row stride, column stride),
with strides in bytes.
"""

from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic

from fox_kernels.nn.jit import routine
from fox_kernels.nn.simd import (
    FLOATS,
    INT64,
    LANES,
    address,
    call,
    load,
    read,
    shuffle,
    splat,
    store,
    write,
)

Matrix = tuple[int, int, int, int, int]


def _has_avx512() -> bool:
    if config.CPU_FEATURES is not None:
        return "+avx512f" in config.CPU_FEATURES
    try:
        return bool(binding.get_host_cpu_features().get("avx512f"))
    except RuntimeError:  # LLVM cannot read this processor's features
        return False


BLOCK = 192
"""Rows that a kernel should multiply at once: enough to amortise packing the right operand."""

# A tile takes 24 of AVX-512's 32 registers, and 12 of AVX2's 16.
_ROWS, _VECTORS = 6, 4 if _has_avx512() else 1
_WIDTH, _DEPTH = _VECTORS * LANES, 128


@routine
def rows_of(array: Any, first: int, count: int) -> Matrix:
    """Return `array[first : first + count]` of a 2-D array as a `Matrix`."""
    return address(array, first), count, array.shape[1], array.strides[0], array.strides[1]


@routine
def transposed(matrix: Matrix) -> Matrix:
    return matrix[0], matrix[2], matrix[1], matrix[4], matrix[3]


@routine
def multiply(left: Matrix, right: Matrix, out: Matrix, start: int, start_step: int) -> None:
    """Set `out = left @ right + addend`.

    The addend's rows begin at the address `start`, `start_step` bytes apart. It can be a bias (step
    0), `out` itself, or absent (`start` 0). The rows of `out` must be contiguous, and either the
    rows or the columns of `right`.
    """
    panel = _alloca_panel()
    for column in range(0, right[2], _WIDTH):
        width, target = min(_WIDTH, right[2] - column), out[0] + 4 * column
        before, before_step = start + 4 * column if start else 0, start_step
        for first in range(0, right[1], _DEPTH):
            depth, corner = min(_DEPTH, right[1] - first), right[0] + first * right[3]
            _pack((corner + column * right[4], depth, width, right[3], right[4]), panel)
            for row in range(0, left[1], _ROWS):
                corner = left[0] + row * left[3] + first * left[4]
                factor = corner, left[1] - row, depth, left[3], left[4]
                into = target + row * out[3], out[3], width
                onto = before + row * before_step if before else 0, before_step
                if _VECTORS == 1 or width <= LANES:
                    _tile_1(factor, panel, into, onto)
                elif width <= 2 * LANES:
                    _tile_2(factor, panel, into, onto)
                elif width <= 3 * LANES:
                    _tile_3(factor, panel, into, onto)
                else:
                    _tile_4(factor, panel, into, onto)
            before, before_step = target, out[3]


@routine
def _pack(part: Matrix, panel: int) -> None:
    """Copy a block of the right operand into `panel`, row-major."""
    corner, depth, width, row_step, column_step = part
    if column_step == 4:
        for k in range(depth):
            for i in range(0, width, LANES):
                store(panel, k * _WIDTH + i, LANES, load(corner + k * row_step, i, width - i))
    else:
        for i in range(0, width, LANES):
            for k in range(0, depth, LANES):
                source, target = corner + i * column_step + 4 * k, panel + 4 * (k * _WIDTH + i)
                _transpose_block(source, column_step, width - i, depth - k, target)


@intrinsic
def _alloca_panel(typing: Any) -> Any:
    """Allocate a panel on the stack, and return its address."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        panel = cgutils.alloca_once(builder, FLOATS, size=_DEPTH * _VECTORS)
        panel.align = 64
        return builder.ptrtoint(panel, INT64)

    return types.int64(), generate


def _row_address(builder: Any, first: Any, step: Any, index: int, count: Any) -> Any:
    """Emit a row's address. A row past the end aliases the last, which is just computed twice."""
    is_inside = builder.icmp_signed("<", INT64(index), count)
    row = builder.select(is_inside, INT64(index), builder.sub(count, INT64(1)))
    return builder.add(first, builder.mul(row, step))


def _tile(vectors: int) -> Any:
    """Build the micro-kernel that accumulates `_ROWS` rows of `vectors` vectors in registers."""

    @intrinsic
    def tile(typing: Any, factor: Any, panel: Any, into: Any, onto: Any) -> Any:
        def generate(context: Any, b: Any, signature: Any, args: Any) -> None:
            left, rows, depth, row_step, column_step = cgutils.unpack_tuple(b, args[0])
            out, out_step, width = cgutils.unpack_tuple(b, args[2])
            start, start_step = cgutils.unpack_tuple(b, args[3])
            counts = [None] * (vectors - 1) + [b.sub(width, INT64((vectors - 1) * LANES))]
            sums = {
                (i, j): cgutils.alloca_once_value(b, FLOATS(None))
                for i in range(_ROWS)
                for j in range(vectors)
            }

            def place(first: Any, step: Any, i: int, j: int) -> Any:
                return b.add(_row_address(b, first, step, i, rows), INT64(4 * LANES * j))

            with b.if_then(b.icmp_signed("!=", start, INT64(0))):
                for (i, j), total in sums.items():
                    b.store(read(b, place(start, start_step, i, j), counts[j]), total)
            lefts = [_row_address(b, left, row_step, i, rows) for i in range(_ROWS)]
            with cgutils.for_range(b, depth) as loop:
                line = b.add(args[1], b.mul(loop.index, INT64(4 * _WIDTH)))
                factors = [read(b, b.add(line, INT64(4 * LANES * j))) for j in range(vectors)]
                for i, row in enumerate(lefts):
                    entry = b.add(row, b.mul(loop.index, column_step))
                    scale = splat(b, b.load(b.inttoptr(entry, ir.FloatType().as_pointer())))
                    for j, each in enumerate(factors):
                        terms = [scale, each, b.load(sums[i, j])]
                        b.store(call(b, "llvm.fmuladd.v16f32", FLOATS, terms), sums[i, j])
            for (i, j), total in sums.items():
                write(b, place(out, out_step, i, j), b.load(total), counts[j])

        integer = types.int64
        tuples = [types.UniTuple(integer, length) for length in (5, 3, 2)]
        return types.none(tuples[0], integer, *tuples[1:]), generate

    return tile


_tile_1, _tile_2, _tile_3, _tile_4 = map(_tile, range(1, 5))


@intrinsic
def _transpose_block(
    typing: Any, source: Any, step: Any, rows: Any, columns: Any, target: Any
) -> Any:
    """Transpose a 16 x 16 block, by interleaving its two halves four times."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        source, step, rows, columns, target = args
        half = LANES // 2
        block = [
            read(builder, _row_address(builder, source, step, i, rows), columns)
            for i in range(LANES)
        ]
        low = [lane for i in range(half) for lane in (i, LANES + i)]
        for _ in range(4):
            block = [
                shuffle(builder, block[i], block[half + i], [start + lane for lane in low])
                for i in range(half)
                for start in (0, half)
            ]
        for i, line in enumerate(block):
            write(builder, builder.add(target, INT64(4 * _WIDTH * i)), line)

    return types.none(*[types.int64] * 5), generate
