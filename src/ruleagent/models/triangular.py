"""Multiplying a table by a triangular matrix, in place and in half the time of a full product."""

import ctypes
from functools import cache
from typing import Any

import numpy as np
from numba.extending import get_cython_function_address

from ruleagent.core.arrays import Floats


@cache
def _trmm(dtype: np.dtype[Any]) -> Any:
    """SciPy's own wrapper holds the interpreter's lock, and so would run one fit at a time."""
    address = get_cython_function_address("scipy.linalg.cython_blas", "strmm" if dtype == "f4" else "dtrmm")
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 11)(address)


def multiply_in_place(table: Floats, lower: Floats, transposed: bool = False) -> None:
    """`table[:] = table @ lower`, or `@ lower.T`. The table must be contiguous."""
    lower, one = np.asfortranarray(lower, table.dtype), np.ones(1, table.dtype)
    rows, size = (ctypes.byref(ctypes.c_int(count)) for count in table.shape)
    # BLAS sees the table transposed.
    options = (b"L", b"L", b"N" if transposed else b"T", b"N")
    _trmm(table.dtype)(*options, size, rows, one.ctypes, lower.ctypes, size, table.ctypes, size)
