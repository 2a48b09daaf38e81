"""Keeping embedding rows close to the processor. A training step mostly waits for three random rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ruleagent.core.arrays import Floats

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
