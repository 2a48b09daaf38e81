"""Arithmetic on whole rows of tables, for kernels, in vector instructions.

A compiler's own vector loops spend longer starting and finishing than a row of 64 numbers takes.
Tables must be contiguous, and their width a multiple of `LANES`.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ruleagent.core.arrays import Floats

LANES = 16
_FUSED = ("contract",)


class _Row:
    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any, place: int) -> None:
        """The arguments at `place` and after it are a table and a row's number."""
        table, number = signature.args[place : place + 2]
        array = context.make_array(table)(context, builder, arguments[place])
        width = cgutils.unpack_tuple(builder, array.shape)[1]
        start = builder.mul(context.cast(builder, arguments[place + 1], number, types.intp), width)
        self.vector = ir.VectorType(context.get_value_type(table.dtype), LANES)
        self.length = builder.udiv(width, width.type(LANES))
        self._builder = builder
        self._data = builder.bitcast(builder.gep(array.data, [start]), self.vector.as_pointer())

    def load(self, index: Any) -> Any:
        return self._builder.load(self._builder.gep(self._data, [index]), align=4)

    def store(self, index: Any, value: Any) -> None:
        self._builder.store(value, self._builder.gep(self._data, [index]), align=4)


def _shuffled(builder: Any, vector: Any, lanes: range | list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(ir.IntType(32), len(lanes))(list(lanes)))


def _are_alike(first: Any, second: Any) -> bool:
    return bool(first.layout == second.layout == "C" and first.dtype == second.dtype)


def _dot(_: Any, left: Any, left_row: Any, right: Any, right_row: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first, second = (_Row(context, builder, signature, arguments, place) for place in (0, 2))
        total = cgutils.alloca_once(builder, first.vector)
        builder.store(first.vector(None), total)
        with cgutils.for_range(builder, first.length) as loop:
            product = builder.fmul(first.load(loop.index), second.load(loop.index), flags=_FUSED)
            builder.store(builder.fadd(builder.load(total), product, flags=_FUSED), total)
        sums = builder.load(total)
        while (half := sums.type.count // 2) > 0:
            sums = builder.fadd(
                _shuffled(builder, sums, range(half)), _shuffled(builder, sums, range(half, 2 * half))
            )
        return builder.extract_element(sums, ir.IntType(32)(0))

    return (left.dtype(left, left_row, right, right_row), generate) if _are_alike(left, right) else None


def _add(_: Any, out: Any, out_row: Any, table: Any, row: Any, scale: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        target, source = (_Row(context, builder, signature, arguments, place) for place in (0, 2))
        factor = context.cast(builder, arguments[4], scale, out.dtype)
        factors = _shuffled(
            builder, builder.insert_element(target.vector(None), factor, ir.IntType(32)(0)), [0] * LANES
        )
        with cgutils.for_range(builder, target.length) as loop:
            product = builder.fmul(factors, source.load(loop.index), flags=_FUSED)
            target.store(loop.index, builder.fadd(target.load(loop.index), product, flags=_FUSED))
        return context.get_dummy_value()

    return (types.void(out, out_row, table, row, scale), generate) if _are_alike(out, table) else None


# `left[i] @ right[j]`, as `dot(left, i, right, j)`.
dot: Callable[[Floats, Any, Floats, Any], Any] = intrinsic(_dot)
# `out[i] += scale * table[j]`, as `add(out, i, table, j, scale)`.
add: Callable[[Floats, Any, Floats, Any, Any], None] = intrinsic(_add)
