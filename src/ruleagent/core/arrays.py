"""Array type names, and the decorator that compiles kernels."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Mask = NDArray[np.bool_]

_Function = TypeVar("_Function", bound=Callable[..., Any])


def kernel(function: _Function, **options: bool) -> _Function:
    """Compile once and cache. Kernels are serial and release the GIL: whole trainings run side by side."""
    from numba import njit

    # Sums may be vectorised, but NaN and infinity keep their meaning.
    relaxed = {"reassoc", "contract", "nsz"}
    compiled = njit(nogil=True, fastmath=relaxed, error_model="numpy", **options)(function)
    # With nowhere to write, as in a read-only container, each process compiles for itself.
    with suppress(RuntimeError):
        compiled.enable_caching()
    return cast(_Function, compiled)


def unmanaged(function: _Function) -> _Function:
    """A kernel that makes no array, and so counts no references: that costs more than a short row's work."""
    return kernel(function, _nrt=False, forceinline=True)


# MERGED Ranks within groups.


def rank_within(values: Floats, groups: Ints) -> Floats:
    """Mid-rank within the group, between 0 and 1. Equal values share a rank; a group of one has 0.5."""
    distinct, dense = np.unique(values, return_inverse=True)
    keys = groups.astype(np.int64) * len(distinct) + dense
    _, run, lengths = np.unique(keys, return_inverse=True, return_counts=True)
    sizes = np.bincount(groups)
    middles = (np.cumsum(lengths) - lengths / 2)[run]
    return np.asarray((middles - (np.cumsum(sizes) - sizes)[groups]) / sizes[groups])
