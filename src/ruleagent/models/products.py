"""Products of a tall table with a matrix of few rows, as in scoring every item for a block of users.

BLAS rearranges both operands at every call, which costs as much as the arithmetic when they share only 64
columns. Here the right one is packed once, and the left one is read in place.
"""

from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from ruleagent.core.arrays import Floats, kernel
from ruleagent.models.simd import LANES, VectorRow, aligned_empty_like, emit_fma, emit_splat, typed_intrinsic

# A tile of the product is summed in registers. AVX-512 has room for 24 vectors, and other processors for 6.
_TILE_ROWS, _TILE_VECTORS = 6, 4 if binding.get_host_cpu_features().get("avx512f") else 1
# The panels that all rows pass over in turn hold so many numbers, which fit in a core's own cache.
_NUMBERS_IN_CACHE = 2**16


def packed(columns: Floats) -> Floats:
    """The matrix whose columns are the rows of this table, cut into panels that are as wide as a tile."""
    width, depth = LANES * _TILE_VECTORS, columns.shape[1]
    count = -(-len(columns) // width)
    panels = aligned_empty_like(np.broadcast_to(columns.dtype.type(0), (count, depth, width)))
    _fill_panels(np.ascontiguousarray(columns), panels)
    return panels


@kernel
def _fill_panels(columns: Floats, panels: Floats) -> None:
    count, depth, width = panels.shape
    panels[count - 1] = 0
    for column in range(len(columns)):
        for k in range(depth):
            panels[column // width, k, column % width] = columns[column, k]


@typed_intrinsic
def _tile(_: Any, left: Any, panel: Any, out: Any, at: Any) -> Any:
    """Writes `left[:6] @ panel` to `out`, from the (row, column) `at`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        table, target = (
            context.make_array(signature.args[n])(context, builder, arguments[n]) for n in (0, 2)
        )
        number, vector = (
            context.get_value_type(types.intp),
            ir.VectorType(context.get_value_type(left.dtype), LANES),
        )
        out_row, out_column = cgutils.unpack_tuple(builder, arguments[3])

        def cell(array: Any, top: Any, below: int, column: Any) -> Any:
            start = builder.mul(
                builder.add(top, number(below)), cgutils.unpack_tuple(builder, array.shape)[1]
            )
            return builder.gep(array.data, [builder.add(start, column)])

        rows, vectors = range(_TILE_ROWS), range(_TILE_VECTORS)
        sums = [[cgutils.alloca_once_value(builder, vector(None)) for _ in vectors] for _ in rows]
        with cgutils.for_range(builder, cgutils.unpack_tuple(builder, table.shape)[1]) as loop:
            right = VectorRow(context, builder, (panel, arguments[1]), (types.intp, loop.index))
            parts = [right.load(number(part)) for part in vectors]
            for below in rows:
                scale = emit_splat(builder, vector, builder.load(cell(table, number(0), below, loop.index)))
                for part, total in zip(parts, sums[below], strict=True):
                    builder.store(emit_fma(builder, builder.load(total), scale, part), total)
        written = ir.VectorType(context.get_value_type(out.dtype), LANES)
        for below in rows:
            start = builder.bitcast(cell(target, out_row, below, out_column), written.as_pointer())
            for part, total in enumerate(sums[below]):
                # Scores are in single precision, even where the factors are not.
                value = builder.fptrunc(builder.load(total), written)
                builder.store(value, builder.gep(start, [number(part)]), align=4)
        return context.get_dummy_value()

    alike = all(array.layout == "C" for array in (left, panel, out)) and left.dtype == panel.dtype
    place = types.UniTuple(types.intp, 2)
    return (types.void(left, panel, out, place), generate) if alike else None


@kernel
def multiply(left: Floats, panels: Floats, out: Floats) -> None:
    """Writes `left` times a `packed` matrix to `out`, which for a square matrix may be `left` itself.

    Each sum runs in one order, so a row's result does not depend on the rows beside it.
    """
    count, depth, width = panels.shape
    columns = out.shape[1]
    rows, edge = np.zeros((_TILE_ROWS, depth), left.dtype), np.empty((_TILE_ROWS, width), out.dtype)
    # A square matrix goes in one turn, as its product may overwrite the rows that it reads.
    at_once = count if columns == depth else max(_NUMBERS_IN_CACHE // (depth * width), 1)
    for start in range(0, count, at_once):
        for row in range(0, len(left), _TILE_ROWS):
            height = min(_TILE_ROWS, len(left) - row)
            for below in range(height):
                for k in range(depth):
                    rows[below, k] = left[row + below, k]
            for panel in range(start, min(start + at_once, count)):
                column = panel * width
                if height == _TILE_ROWS and column + width <= columns:
                    _tile(rows, panels[panel], out, (row, column))
                    continue
                _tile(rows, panels[panel], edge, (0, 0))
                for below in range(height):
                    for k in range(min(width, columns - column)):
                        out[row + below, column + k] = edge[below, k]
