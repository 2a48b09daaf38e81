"""Array type names, the decorators that compile kernels with Numba, sorted sets, and ranks in groups."""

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
    """Compiles a function with Numba, cached on disk. It releases the GIL, so trainings run side by side."""
    from numba import njit

    # Sums may be vectorised, but NaN and infinity keep their meaning.
    relaxed = {"reassoc", "contract", "nsz"}
    compiled = njit(nogil=True, fastmath=relaxed, error_model="numpy", **options)(function)
    # With nowhere to write, as in a read-only container, each process compiles for itself.
    with suppress(RuntimeError):
        compiled.enable_caching()
    return cast(_Function, compiled)


def inline_kernel(function: _Function) -> _Function:
    """Compiles an inlined kernel with no reference counting, which is slow per row. It may make no array."""
    return kernel(function, _nrt=False, forceinline=True)


def distinct(values: Ints) -> Ints:
    """The distinct integers in rising order. `np.unique` hashes them, which is many times slower."""
    ordered = np.sort(values)
    return ordered[run_starts(ordered)]


def run_starts(values: NDArray[Any]) -> Mask:
    """Marks the first of each run of equal values."""
    starts = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=starts[1:])
    return starts


def is_among(values: Ints, ordered: Ints) -> Mask:
    """`np.isin`, for a second array that is sorted already."""
    if not len(ordered):
        return np.zeros(len(values), bool)
    return np.asarray(ordered.take(np.searchsorted(ordered, values), mode="clip") == values)


def stable_order(keys: Ints) -> Ints:
    """A stable `argsort` of integers from 0 up.

    Each key is packed into one number with its place, as NumPy sorts numbers far faster than indices.
    Keys that are too wide for that take a pass for each part, from the lowest bits up.
    """
    place_bits = len(keys).bit_length()
    key_bits, order = 63 - place_bits, None
    for shift in range(0, max(int(keys.max(initial=0)).bit_length(), 1), key_bits):
        packed = (keys if order is None else keys[order]).astype(np.int64)
        packed >>= shift
        packed &= (1 << key_bits) - 1
        packed <<= place_bits
        packed |= np.arange(len(keys))
        packed.sort()
        packed &= (1 << place_bits) - 1
        order = packed if order is None else order[packed]
    assert order is not None
    return order


def renumbered(codes: Ints, count: int) -> tuple[Ints, Mask]:
    """Codes below `count`, numbered again without gaps; and which of the old codes occur."""
    used = np.zeros(count, bool)
    used[codes] = True
    return codes if used.all() else (np.cumsum(used, dtype=np.int32) - 1)[codes], used


def rank_within(values: Floats, groups: Ints) -> Floats:
    """Each value's percentile rank in its group, from 0 to 1. Ties share a mid-rank; a lone value has 0.5."""
    order, sizes = np.argsort(values), np.bincount(groups)
    if len(sizes) > 1:
        order = order[stable_order(groups[order])]
    ordered, firsts = values[order], np.cumsum(sizes) - sizes
    # NaN equals nothing, but all of a group's are one tie.
    opens = run_starts(ordered) & (run_starts(np.isnan(ordered)) | ~np.isnan(ordered))
    opens[firsts[sizes > 0]] = True
    del ordered
    lengths = np.diff(np.flatnonzero(opens), append=len(opens)).astype(np.int32)
    ranks = np.empty(len(values))
    ranks[order] = np.repeat(np.cumsum(lengths) - lengths / 2, lengths)
    ranks -= firsts[groups]
    ranks /= sizes[groups]
    return ranks
