"""Vector instructions for Numba kernels: dot products, scaled sums and prefetching of whole table rows.

A compiler's own vector loops spend longer starting and finishing than a row of 64 numbers takes.
Tables must be contiguous, and for arithmetic their width must be a multiple of 16.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ruleagent.core.arrays import Floats, Ints

# A compressed sparse row matrix, as kernels take it: row offsets, column numbers and values.
Csr = tuple[Ints, Ints, Floats]

LANES, _CACHE_LINE_BYTES = 16, 64
typed_intrinsic: Callable[[Any], Callable[..., Any]] = intrinsic


def aligned_empty_like(table: Floats) -> Floats:
    """An empty table that starts on a cache line, so that no row touches more lines than it must."""
    spare = np.empty(table.size + _CACHE_LINE_BYTES // table.itemsize, table.dtype)
    start = -spare.ctypes.data % _CACHE_LINE_BYTES // table.itemsize
    return spare[start : start + table.size].reshape(table.shape)


def aligned_zeros(shape: tuple[int, int], dtype: type[np.floating[Any]]) -> Floats:
    return cache_aligned_copy(np.broadcast_to(dtype(0), shape))


def cache_aligned_copy(table: Floats) -> Floats:
    copy = aligned_empty_like(table)
    copy[:] = table
    return copy


class VectorRow:
    """Emits LLVM loads and stores of one table row, 16 numbers at a time. Arguments are (type, value)."""

    def __init__(self, context: Any, builder: Any, table: tuple[Any, Any], number: tuple[Any, Any]) -> None:
        array = context.make_array(table[0])(context, builder, table[1])
        width = cgutils.unpack_tuple(builder, array.shape)[1]
        start = builder.mul(context.cast(builder, number[1], number[0], types.intp), width)
        self.vector = ir.VectorType(context.get_value_type(table[0].dtype), LANES)
        self.length = builder.udiv(width, width.type(LANES))
        self._builder = builder
        self._data = builder.bitcast(builder.gep(array.data, [start]), self.vector.as_pointer())

    def load(self, index: Any) -> Any:
        return self._builder.load(self._builder.gep(self._data, [index]), align=4)

    def store(self, index: Any, value: Any) -> None:
        self._builder.store(value, self._builder.gep(self._data, [index]), align=4)


def _unpack_with_types(builder: Any, kind: Any, value: Any) -> list[tuple[Any, Any]]:
    """The (Numba type, LLVM value) of each member of a tuple argument, or of a lone argument."""
    if isinstance(kind, types.BaseTuple):
        return list(zip(kind, cgutils.unpack_tuple(builder, value), strict=True))
    return [(kind, value)]


def _operand_rows(context: Any, builder: Any, signature: Any, arguments: Any) -> list[VectorRow]:
    """The rows that an intrinsic's arguments `(table, row, other_table, other_rows)` name, in that order."""
    first, number, second, numbers = list(zip(signature.args, arguments, strict=True))[:4]
    others = (VectorRow(context, builder, second, row) for row in _unpack_with_types(builder, *numbers))
    return [VectorRow(context, builder, first, number), *others]


def _emit_shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), len(lanes))(lanes))


def emit_splat(builder: Any, vector: Any, number: Any) -> Any:
    """A vector with this number in every lane."""
    lone = builder.insert_element(vector(None), number, ir.IntType(32)(0))
    return _emit_shuffle(builder, lone, lone, [0] * LANES)


def _emit_horizontal_sums(builder: Any, vectors: list[Any]) -> list[Any]:
    """The sum of each vector's lanes. Two vectors fold into one, so four take hardly longer than one."""
    count, span = len(vectors), LANES
    while span > 1:
        couples = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
        lanes, span = range(vectors[0].type.count * min(len(vectors), 2)), span // 2
        halves = [[lane for lane in lanes if lane // span % 2 == half] for half in (0, 1)]
        vectors = [builder.fadd(*(_emit_shuffle(builder, *two, half) for half in halves)) for two in couples]
    return [builder.extract_element(vectors[0], ir.IntType(32)(lane)) for lane in range(count)]


def emit_fma(builder: Any, total: Any, first: Any, second: Any) -> Any:
    return builder.fadd(total, builder.fmul(first, second, flags=["contract"]), flags=["contract"])


def _same_layout(first: Any, second: Any) -> bool:
    """Whether two Numba array types are both C-contiguous, and of one dtype."""
    return bool(first.layout == second.layout == "C" and first.dtype == second.dtype)


@typed_intrinsic
def dot(_: Any, left: Any, left_row: Any, right: Any, right_rows: Any) -> Any:
    """`left[left_row] @ right[right_rows]`. With a tuple of two or four rows, a tuple of products."""
    several = isinstance(right_rows, types.BaseTuple)
    result = types.UniTuple(left.dtype, len(right_rows)) if several else left.dtype

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first, *others = _operand_rows(context, builder, signature, arguments)
        sums = [cgutils.alloca_once_value(builder, first.vector(None)) for _ in others]
        with cgutils.for_range(builder, first.length) as loop:
            own = first.load(loop.index)
            for row, cell in zip(others, sums, strict=True):
                builder.store(emit_fma(builder, builder.load(cell), own, row.load(loop.index)), cell)
        totals = _emit_horizontal_sums(builder, list(map(builder.load, sums)))
        return context.make_tuple(builder, result, totals) if several else totals[0]

    return (result(left, left_row, right, right_rows), generate) if _same_layout(left, right) else None


def _linear_combination_intrinsic(accumulate: bool) -> Callable[..., None]:
    """Builds the intrinsic that writes a weighted sum of table rows to a row, or adds it to that row."""

    def combine(_: Any, out: Any, out_row: Any, table: Any, rows: Any, scales: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            target, *sources = _operand_rows(context, builder, signature, arguments)
            factors = []
            for kind, scale in _unpack_with_types(builder, scales, arguments[4]):
                factors.append(
                    emit_splat(builder, target.vector, context.cast(builder, scale, kind, out.dtype))
                )
            with cgutils.for_range(builder, target.length) as loop:
                total = target.load(loop.index) if accumulate else target.vector(None)
                for factor, source in zip(factors, sources, strict=True):
                    total = emit_fma(builder, total, factor, source.load(loop.index))
                target.store(loop.index, total)
            return context.get_dummy_value()

        return (types.void(out, out_row, table, rows, scales), generate) if _same_layout(out, table) else None

    return typed_intrinsic(combine)


# `add(out, i, table, j, scale)` is `out[i] += scale * table[j]`, and `put` has `=`. Tuples of `j` are summed.
add = _linear_combination_intrinsic(accumulate=True)
put = _linear_combination_intrinsic(accumulate=False)


@typed_intrinsic
def prefetch(_: Any, table: Any, row: Any) -> Any:
    """Starts loading a table row into the cache. A row out of range does no harm."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(table)(context, builder, arguments[0])
        number = context.cast(builder, arguments[1], row, types.intp)
        row_bytes, _ = cgutils.unpack_tuple(builder, array.strides)
        byte_pointer, flag = ir.IntType(8).as_pointer(), ir.IntType(32)
        hint = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(ir.VoidType(), [byte_pointer, flag, flag, flag]), "llvm.prefetch"
        )
        start, size = builder.mul(number, row_bytes), row_bytes.type
        with cgutils.for_range_slice(builder, size(0), row_bytes, size(_CACHE_LINE_BYTES)) as (offset, _):
            address = cgutils.pointer_add(builder, array.data, builder.add(start, offset), byte_pointer)
            # For reading, as threads may share the table; into the nearest cache; as data.
            builder.call(hint, [address, flag(0), flag(3), flag(1)])
        return context.get_dummy_value()

    return types.void(table, row), generate
