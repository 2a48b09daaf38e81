"""Arithmetic on whole rows of tables, for kernels, in vector instructions.

A compiler's own vector loops spend longer starting and finishing than a row of 64 numbers takes.
Tables must be contiguous, and their width a multiple of `LANES`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ruleagent.core.arrays import Floats

LANES = 16
_FUSED = ("contract",)


class _Row:
    def __init__(self, context: Any, builder: Any, table: tuple[Any, Any], number: tuple[Any, Any]) -> None:
        """Each argument is a type and its value."""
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


def _each(builder: Any, kind: Any, value: Any) -> list[tuple[Any, Any]]:
    """The members of a tuple, or a lone value, with their types."""
    if isinstance(kind, types.BaseTuple):
        return list(zip(kind, cgutils.unpack_tuple(builder, value), strict=True))
    return [(kind, value)]


def _rows(context: Any, builder: Any, signature: Any, arguments: Any) -> list[_Row]:
    """The one row that the first two arguments name, and then those that the next two do."""
    first, number, second, numbers = list(zip(signature.args, arguments, strict=True))[:4]
    others = (_Row(context, builder, second, each) for each in _each(builder, *numbers))
    return [_Row(context, builder, first, number), *others]


def _shuffled(builder: Any, first: Any, second: Any, lanes: range | list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), len(lanes))(list(lanes)))


def _totals(builder: Any, vectors: list[Any]) -> list[Any]:
    """The sum of each. Two vectors are folded into one, so that four take hardly longer than one."""
    count, span = len(vectors), LANES
    while span > 1:
        couples = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
        lanes, span = range(vectors[0].type.count * min(len(vectors), 2)), span // 2
        halves = [[lane for lane in lanes if lane // span % 2 == half] for half in (0, 1)]
        vectors = [builder.fadd(*(_shuffled(builder, *two, half) for half in halves)) for two in couples]
    return [builder.extract_element(vectors[0], ir.IntType(32)(lane)) for lane in range(count)]


def _fused(builder: Any, total: Any, first: Any, second: Any) -> Any:
    return builder.fadd(total, builder.fmul(first, second, flags=_FUSED), flags=_FUSED)


def _are_alike(first: Any, second: Any) -> bool:
    return bool(first.layout == second.layout == "C" and first.dtype == second.dtype)


def _dot(_: Any, left: Any, left_row: Any, right: Any, right_rows: Any) -> Any:
    several = isinstance(right_rows, types.BaseTuple)
    result = types.UniTuple(left.dtype, len(right_rows)) if several else left.dtype

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first, *others = _rows(context, builder, signature, arguments)
        sums = [cgutils.alloca_once_value(builder, first.vector(None)) for _ in others]
        with cgutils.for_range(builder, first.length) as loop:
            shared = first.load(loop.index)
            for other, total in zip(others, sums, strict=True):
                builder.store(_fused(builder, builder.load(total), shared, other.load(loop.index)), total)
        totals = _totals(builder, list(map(builder.load, sums)))
        return context.make_tuple(builder, result, totals) if several else totals[0]

    return (result(left, left_row, right, right_rows), generate) if _are_alike(left, right) else None


def _combination(kept: bool, out: Any, out_row: Any, table: Any, rows: Any, scales: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        target, *sources = _rows(context, builder, signature, arguments)
        factors = []
        for kind, scale in _each(builder, scales, arguments[4]):
            scale = context.cast(builder, scale, kind, out.dtype)
            lone = builder.insert_element(target.vector(None), scale, ir.IntType(32)(0))
            factors.append(_shuffled(builder, lone, lone, [0] * LANES))
        with cgutils.for_range(builder, target.length) as loop:
            total = target.load(loop.index) if kept else target.vector(None)
            for factor, source in zip(factors, sources, strict=True):
                total = _fused(builder, total, factor, source.load(loop.index))
            target.store(loop.index, total)
        return context.get_dummy_value()

    return (types.void(out, out_row, table, rows, scales), generate) if _are_alike(out, table) else None


def _add(_: Any, out: Any, out_row: Any, table: Any, rows: Any, scales: Any) -> Any:
    return _combination(True, out, out_row, table, rows, scales)


def _put(_: Any, out: Any, out_row: Any, table: Any, rows: Any, scales: Any) -> Any:
    return _combination(False, out, out_row, table, rows, scales)


# `left[i] @ right[j]`, as `dot(left, i, right, j)`. With a tuple of two or four `j`, a tuple.
dot: Callable[[Floats, Any, Floats, Any], Any] = intrinsic(_dot)
# `out[i] += scale * table[j]`, as `add(out, i, table, j, scale)`. `j` and `scale` may be tuples.
add: Callable[[Floats, Any, Floats, Any, Any], None] = intrinsic(_add)
# The same, with `=`.
put: Callable[[Floats, Any, Floats, Any, Any], None] = intrinsic(_put)


# MERGED Keeping embedding rows close to the processor. A training step mostly waits for three random rows.

_LINE_BYTES = 64


def aligned_like(table: Floats) -> Floats:
    """An empty table that starts on a cache line, so that no row touches more lines than it must."""
    spare = np.empty(table.size + _LINE_BYTES // table.itemsize, table.dtype)
    start = -spare.ctypes.data % _LINE_BYTES // table.itemsize
    return spare[start : start + table.size].reshape(table.shape)


def aligned(table: Floats) -> Floats:
    copy = aligned_like(table)
    copy[:] = table
    return copy


def _prefetch(_: Any, table: Any, row: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(table)(context, builder, arguments[0])
        number = context.cast(builder, arguments[1], row, types.intp)
        row_bytes, _ = cgutils.unpack_tuple(builder, array.strides)
        byte_pointer, flag = ir.IntType(8).as_pointer(), ir.IntType(32)
        hint = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(ir.VoidType(), [byte_pointer, flag, flag, flag]), "llvm.prefetch"
        )
        start, size = builder.mul(number, row_bytes), row_bytes.type
        with cgutils.for_range_slice(builder, size(0), row_bytes, size(_LINE_BYTES)) as (offset, _):
            address = cgutils.pointer_add(builder, array.data, builder.add(start, offset), byte_pointer)
            # For reading, as threads may share the table; into the nearest cache; as data.
            builder.call(hint, [address, flag(0), flag(3), flag(1)])
        return context.get_dummy_value()

    return types.void(table, row), generate


# For kernels only: start loading a row of a table. A row out of range does no harm.
prefetch: Callable[[Floats, Any], None] = intrinsic(_prefetch)
