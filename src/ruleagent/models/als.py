"""Alternating least squares, with the objective of the `implicit` library.

A pair counts as much as `1 + extra` empty cells. Given the other side's factors Y, a row's factors x solve
`(Y'Y + penalty + sum extra y y') x = b`, summing over its pairs. In a basis where the shared part is the
identity, what is left is of low rank, and a few conjugate-gradient steps solve it.
"""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
from numba.extending import get_cython_function_address
from scipy.linalg import lapack
from scipy.sparse import csr_array

from ruleagent.core.arrays import Floats, Ints, inline_kernel, kernel
from ruleagent.core.errors import DivergedError
from ruleagent.core.random_streams import generator
from ruleagent.core.resources import map_on_idle_cores, raise_if_cancelled
from ruleagent.logs.events import Interactions, positions
from ruleagent.models.base import Embeddings, RefitSettings, TuningSpace, changed
from ruleagent.models.products import multiply, packed
from ruleagent.models.simd import Csr, add, aligned_empty_like, cache_aligned_copy, dot, prefetch, put

# A row's first pass mostly waits for memory, unless the factors are asked for this many pairs early.
_PREFETCH_DISTANCE = 12
# The rows of the conjugate-gradient workspace: r, p and A p.
_RESIDUAL, _DIRECTION, _IMAGE = range(3)
# In pairs. Blocks are cut by the data alone, so that the thread count cannot change a sum.
_WORK_PER_BLOCK, _WORK_PER_ROW = 2**16, 16
# Each half sweep goes half as far again as its solution. The optimum is the same, and comes twice as soon.
_RELAXATION = 1.5
# From the model of the window before, or of slightly other weights, these reach what 6 do from scratch.
_WARM_SWEEPS = 3
# More factors may pay in a large log, and a fit takes about 2.5 times as long with each doubling.
_PAIRS_FOR_DIMENSION = {128: 250_000, 256: 500_000}


def cholesky_pair(matrix: Floats) -> tuple[Floats, Floats]:
    """The matrix's lower Cholesky factor, and that factor's inverse."""
    root, failure = lapack.dpotrf(matrix, lower=True)
    if failure or not np.isfinite(root).all():
        raise DivergedError("ALS diverged. Its regularisation is too low for these weights.")
    return root, lapack.dtrtri(root, lower=True)[0]


@cache
def _blas_trmm(dtype: np.dtype[Any]) -> Any:
    """BLAS's triangular matrix product, through ctypes: SciPy's own wrapper holds the interpreter's lock."""
    address = get_cython_function_address("scipy.linalg.cython_blas", "strmm" if dtype == "f4" else "dtrmm")
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 11)(address)


def multiply_triangle(table: Floats, lower: Floats, transposed: bool = False) -> None:
    """`table[:] = table @ lower`, or `@ lower.T`, in half a full product's time. The table is contiguous."""
    lower, one = np.asfortranarray(lower, table.dtype), np.ones(1, table.dtype)
    rows, size = (ctypes.byref(ctypes.c_int(count)) for count in table.shape)
    # BLAS sees the table transposed.
    options = (b"L", b"L", b"N" if transposed else b"T", b"N")
    _blas_trmm(table.dtype)(*options, size, rows, one.ctypes, lower.ctypes, size, table.ctypes, size)


def workspace(table: Floats) -> Floats:
    """The three scratch rows that conjugate gradients need to solve for this table's rows."""
    return cache_aligned_copy(np.zeros((_IMAGE + 1, table.shape[1]), table.dtype))


@inline_kernel
def _update_rows(pairs: Csr, table: Floats, xs: Floats, work: Floats, steps: int, relaxation: float) -> None:
    """Moves each row of `xs` by `relaxation` times the way to its solution for `b = sum (1 + extra) y`."""
    offsets, others, extra = pairs
    for row in range(len(xs)):
        first, last = offsets[row], offsets[row + 1]
        put(work, _RESIDUAL, xs, row, -1)
        for k in range(first, last, 4):
            for ahead in range(k + _PREFETCH_DISTANCE, min(k + 4, last) + _PREFETCH_DISTANCE):
                prefetch(table, others[np.uint64(min(ahead, len(others) - 1))])
            four, (a, b, c, d) = _next_four_pairs(others, extra, k, last)
            p, q, r, s = dot(xs, row, table, four)
            add(work, _RESIDUAL, table, four, (_error(a, p), _error(b, q), _error(c, r), _error(d, s)))
        _solve_row(pairs, table, xs, row, work, steps, relaxation)


@inline_kernel
def solve_rows(pairs: Csr, table: Floats, xs: Floats, work: Floats, steps: int) -> None:
    """Replaces each row of `xs` by the solution of its ALS system, with that row as the right side."""
    for row in range(len(xs)):
        put(work, _RESIDUAL, xs, row, 1)
        put(xs, row, xs, row, 0)
        _solve_row(pairs, table, xs, row, work, steps, 1.0)


@inline_kernel
def _error(extra: float, score: float) -> float:
    """A pair's coefficient in its row's residual: `1 + extra * (1 - score)`, or 0 with no `extra` at all."""
    return (extra > 0) + extra - extra * score


@inline_kernel
def _next_four_pairs(others: Ints, extra: Floats, k: int, last: int) -> tuple[Any, Any]:
    """The columns and `extra` of pairs `k` to `k + 3`. A row's last pair pads them, with no weight."""
    a, end = np.uint64(k), np.uint64(last - 1)
    b, c, d = min(np.uint64(k + 1), end), min(np.uint64(k + 2), end), min(np.uint64(k + 3), end)
    weights = (extra[a], extra[b] * (b > a), extra[c] * (c > b), extra[d] * (d > c))
    return (others[a], others[b], others[c], others[d]), weights


@inline_kernel
def _solve_row(
    pairs: Csr, table: Floats, xs: Floats, row: int, work: Floats, steps: int, scale: float
) -> None:
    """Adds `scale` times some conjugate-gradient steps to `xs[row]`, starting from the residual in `work`."""
    offsets, others, extra = pairs
    first, last = offsets[row], offsets[row + 1]
    norm, beta = dot(work, _RESIDUAL, work, _RESIDUAL), table.dtype.type(0)
    for step in range(steps):
        if norm < 1e-30:
            break
        put(work, _DIRECTION, work, (_RESIDUAL, _DIRECTION), (1, beta))
        put(work, _IMAGE, work, _DIRECTION, 1)
        # The last step needs only the curvature, and not the direction's image.
        curvature, goes_on = dot(work, _DIRECTION, work, _DIRECTION), step + 1 < steps
        for k in range(first, last, 4):
            four, (a, b, c, d) = _next_four_pairs(others, extra, k, last)
            p, q, r, s = dot(work, _DIRECTION, table, four)
            curvature += a * p * p + b * q * q + c * r * r + d * s * s
            if goes_on:
                add(work, _IMAGE, table, four, (a * p, b * q, c * r, d * s))
        add(xs, row, work, _DIRECTION, scale * norm / curvature)
        if goes_on:
            add(work, _RESIDUAL, work, _IMAGE, -norm / curvature)
            next_norm = dot(work, _RESIDUAL, work, _RESIDUAL)
            beta, norm = next_norm / norm, next_norm


class Side:
    """A log's pairs as sparse rows, by user or by item, in blocks of rows that cores can share."""

    def __init__(self, offsets: Ints, others: Ints, order: Ints | slice) -> None:
        """Row `r` has the columns `others[offsets[r] : offsets[r + 1]]`. `order` indexes the log's pairs."""
        self._offsets, self.order = offsets.astype(np.int64), order
        self._others = np.ascontiguousarray(others, np.int32).view(np.uint32)
        work = offsets[:-1] + _WORK_PER_ROW * np.arange(len(offsets) - 1)
        starts = np.unique(work // _WORK_PER_BLOCK, return_index=True)[1].tolist()
        self.blocks = list(map(slice, starts, [*starts[1:], len(work)]))

    def map_blocks(self, function: Callable[[Csr, slice], Any], values: Floats) -> list[Any]:
        """Calls `function(pairs, rows)` on each block in parallel. The pairs get these values."""

        def call(rows: slice) -> Any:
            return function((self._offsets[rows.start : rows.stop + 1], self._others, values), rows)

        return map_on_idle_cores(call, self.blocks)

    def cross_product(self, left: Floats, right: Floats) -> Floats:
        """`left.T @ right` in double precision, a block of rows at a time."""
        products = map_on_idle_cores(lambda rows: left[rows].T @ right[rows], self.blocks)
        return np.asarray(np.sum(products, 0, float))

    def matmul(self, table: Floats, matrix: Floats, out: Floats | None = None) -> Floats:
        """`table @ matrix`, a block of rows at a time."""
        result, panels = (
            aligned_empty_like(table) if out is None else out,
            packed(matrix.T.astype(table.dtype)),
        )
        map_on_idle_cores(lambda rows: multiply(table[rows], panels, result[rows]), self.blocks)
        return result


_SIDES: WeakKeyDictionary[Interactions, tuple[Side, Side]] = WeakKeyDictionary()


def sides_of(data: Interactions) -> tuple[Side, Side]:
    """The pairs by user, and by item. They are cached, as every fit on these pairs shares them."""
    if data not in _SIDES:
        # SciPy would widen the items to the type of the offsets.
        numbered = (np.arange(len(data), dtype=np.uint32), data.items, data.offsets.astype(np.int32))
        columns = csr_array(numbered, (data.n_users, data.n_items)).tocsc()
        by_item = Side(columns.indptr, columns.indices, columns.data)
        _SIDES[data] = Side(data.offsets, data.items, slice(None)), by_item
    return _SIDES[data]


class _WhitenedFactors:
    """The users' or the items' factors while ALS trains, held as `table @ basis`.

    Only the two tables' product counts. So they stay in the basis of the last half sweep, and a triangular
    matrix takes each to that of the next.
    """

    def __init__(self, side: Side, factors: Floats, extra: Floats) -> None:
        self.side, self.table, self.extra = side, cache_aligned_copy(factors), extra[side.order]
        self.basis: Floats = np.eye(factors.shape[1])
        self.gram: Floats | None = None

    def half_sweep(self, other: Self, penalty: float, steps: int, relaxation: float, last: bool) -> None:
        """Solves for these factors, with the other side's held fixed."""
        gram = other.side.cross_product(other.table, other.table) if other.gram is None else other.gram
        root, inverse = cholesky_pair(gram + penalty * self.basis @ self.basis.T)
        self.basis, other.basis = inverse @ self.basis, root.T @ other.basis
        root, inverse = (np.asfortranarray(matrix, self.table.dtype) for matrix in (root, inverse))
        map_on_idle_cores(
            lambda at: multiply_triangle(other.table[at], inverse, transposed=True), other.side.blocks
        )

        def update(pairs: Csr, rows: slice) -> Floats:
            block = self.table[rows]
            multiply_triangle(block, root)
            _update_rows(pairs, other.table, block, workspace(block), steps, relaxation)
            # The next half sweep's Gram matrix, while the block is in the cache.
            return np.zeros(()) if last else block.T @ block

        self.gram = np.sum(self.side.map_blocks(update, self.extra), axis=0, dtype=float)


@lru_cache(2)
def _initial_items(count: int, dimension: int, key: int) -> Floats:
    """Random factors, which every setting of a tuning starts from. Training works on a copy."""
    return generator(key, "initial").standard_normal((count, dimension), np.float32) * np.float32(0.05)


@dataclass(frozen=True, eq=False)
class Als(Embeddings):
    """An ALS model that can train on from where it is, so that a small change of weights needs few sweeps."""

    data: Interactions
    sweeps: int = 0

    @classmethod
    def untrained(cls, data: Interactions, dimension: int, key: int) -> Self:
        users = np.broadcast_to(np.float32(0), (data.n_users, dimension))
        return cls(users, _initial_items(data.n_items, dimension, key), data)

    @cached_property
    def _packed_items(self) -> Floats:
        # Unlike a gradient model's, these factors never change.
        return packed(self.items)

    def score_into(self, users: Ints, out: Floats) -> None:
        multiply(self.users[users], self._packed_items, out)

    def warm_start_on(self, later: Interactions) -> "Als":
        """A model of later pairs, with the factors of the users and items in both. New ones start at 0."""

        def carried(table: Floats, ids: pa.Array, earlier_ids: pa.Array) -> Floats:
            rows = positions(ids, earlier_ids)
            return np.where(rows[:, None] >= 0, table[rows], 0)

        users = carried(self.users, later.user_ids, self.data.user_ids)
        return Als(users, carried(self.items, later.item_ids, self.data.item_ids), later, self.sweeps)

    def train(
        self, extra: Floats, penalty: float, sweeps: int, steps: int = 2, relaxation: float = _RELAXATION
    ) -> "Als":
        """A new model, after more sweeps with `steps` conjugate-gradient steps for each row."""
        extra, (by_user, by_item) = extra.astype(self.items.dtype, copy=False), sides_of(self.data)
        users = _WhitenedFactors(by_user, self.users, extra)
        items = _WhitenedFactors(by_item, self.items, extra)
        if self.sweeps == 0:
            users.half_sweep(items, penalty, steps, 1.0, last=False)
        for sweep in range(sweeps):
            raise_if_cancelled()
            # Nothing is gained by overshooting from a random start, or at the very end.
            length, last = relaxation if self.sweeps + sweep else 1.0, sweep == sweeps - 1
            items.half_sweep(users, penalty, steps, length, last=False)
            users.half_sweep(items, penalty, steps, 1.0 if last else length, last)
        for factors in (users, items):
            factors.side.matmul(factors.table, factors.basis, out=factors.table)
        return Als(users.table, items.table, self.data, self.sweeps + sweeps)


class AlsSettings(RefitSettings):
    model: str = "als"
    dimension: int = 64
    iterations: int = 6
    regularisation: float
    # A pair counts as much as `1 + confidence * weight` empty cells.
    confidence: float

    def fit(self, data: Interactions, weights: Floats, key: int) -> Embeddings:
        model = self.trained(Als.untrained(data, self.dimension, key), weights)
        return Embeddings(model.users, model.items)

    def trained(self, start: Als, weights: Floats) -> Als:
        """The model `start`, trained on under these weights. A warm start gets fewer sweeps."""
        extra, sweeps = self.confidence * weights, _WARM_SWEEPS if start.sweeps else self.iterations
        # A penalty beyond the top singular value shrinks every factor, and would leave only the overshoot.
        too_high = _top_singular_value_bound(start.data, extra) <= 2 * self.regularisation
        return start.train(extra, self.regularisation, sweeps, relaxation=1.0 if too_high else _RELAXATION)


def _top_singular_value_bound(data: Interactions, extra: Floats) -> float:
    """A lower bound on the largest singular value of the matrix of the pairs' confidences."""
    by_user, by_item = np.zeros(data.n_users), np.zeros(data.n_items)
    _add_confidences(data.users, data.items, extra, by_user, by_item)
    sides = ((by_user, data.n_items), (by_item, data.n_users))
    return max(float(np.linalg.norm(sums) / np.sqrt(others)) for sums, others in sides)


@kernel
def _add_confidences(users: Ints, items: Ints, extra: Floats, by_user: Floats, by_item: Floats) -> None:
    """Sums the pairs' confidences by user and by item. `np.bincount` would make wider copies of all three."""
    for k in range(len(extra)):
        confidence = extra[k] + (extra[k] > 0)
        by_user[users[k]] += confidence
        by_item[items[k]] += confidence


ALS_SPACE = TuningSpace(
    AlsSettings(regularisation=50, confidence=5),
    {
        "regularisation": (0.3, 1, 3, 10, 20, 30, 50, 80, 130, 250, 500, 1000, 2000, 4000),
        "confidence": (0.5, 1, 2, 3, 5, 10, 20, 40, 80, 160, 320),
    },
    coupled=True,
)


def als_space(data: Interactions, every_size: bool = False) -> TuningSpace[AlsSettings]:
    """The ALS tuning space, with a start and larger dimensions that suit the log's size and sparsity."""
    if len(data) < 20_000:
        # The usual penalty would shrink every factor to nothing, and no step from there shows a gain.
        return replace(ALS_SPACE, start=AlsSettings(regularisation=10, confidence=10))
    # The more empty cells there are to a pair, the more it must count.
    wanted = 0.6 * np.sqrt(data.n_users * data.n_items / len(data))
    confidence = min(ALS_SPACE.choices["confidence"], key=lambda value: abs(np.log(value / wanted)))
    sizes = tuple(size for size, least in _PAIRS_FOR_DIMENSION.items() if every_size or len(data) > least)
    space = replace(ALS_SPACE, start=changed(ALS_SPACE.start, confidence=confidence), sizes=sizes)
    if len(data) <= 150_000:
        return space
    # In a larger log, lower penalties all do the same.
    choices = space.choices | {"regularisation": (20, 50, 130, 250, 500, 1000, 2000, 4000)}
    return replace(space, choices=choices, large_validation=True)
