"""Alternating least squares, with the objective of the `implicit` library."""

import copy
import ctypes
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
from numba.extending import get_cython_function_address
from scipy.linalg import lapack

from ruleagent.core.arrays import Floats, Ints, kernel, unmanaged
from ruleagent.core.errors import DivergedError
from ruleagent.core.random_streams import generator
from ruleagent.core.resources import spread, stop_if_abandoned
from ruleagent.logs.events import Interactions, positions
from ruleagent.models.base import Embeddings, RefitSettings, TuningSpace, changed
from ruleagent.models.simd import add, aligned, aligned_like, dot, prefetch, put

# MERGED Half a sweep of ALS: each row's linear system, given the other side's factors.
# MERGED
# MERGED A row with factors x solves `(Y'Y + penalty + sum extra y y') x = b`, summing over its pairs. In a
# MERGED basis where
# MERGED the shared part is the identity, what is left is of low rank, and a few conjugate-gradient steps
# MERGED solve it.

# In pairs. A row's first pass mostly waits for memory, unless its rows are asked for this early.
_AHEAD = 12
# The rows of the scratch table.
_RESIDUAL, _DIRECTION, _IMAGE = range(3)


def roots_of(shared: Floats) -> tuple[Floats, Floats]:
    """Its lower Cholesky factor, and that factor's inverse."""
    root, failure = lapack.dpotrf(shared, lower=True)
    if failure or not np.isfinite(root).all():
        raise DivergedError("ALS diverged. Its regularisation is too low for these weights.")
    return root, lapack.dtrtri(root, lower=True)[0]


def scratch_for(table: Floats) -> Floats:
    return aligned(np.zeros((_IMAGE + 1, table.shape[1]), table.dtype))


@unmanaged
def fit_rows(
    offsets: Ints,
    others: Ints,
    extra: Floats,
    table: Floats,
    xs: Floats,
    work: Floats,
    steps: int,
    stride: float,
) -> None:
    """Moves each of `xs` by `stride` times the way to its solution for `b = sum (1 + extra) y`."""
    for row in range(len(xs)):
        first, last = offsets[row], offsets[row + 1]
        put(work, _RESIDUAL, xs, row, -1)
        for k in range(first, last, 4):
            for ahead in range(k + _AHEAD, min(k + 4, last) + _AHEAD):
                prefetch(table, others[np.uint64(min(ahead, len(others) - 1))])
            four, (a, b, c, d) = _four(others, extra, k, last)
            p, q, r, s = dot(xs, row, table, four)
            add(work, _RESIDUAL, table, four, (_pull(a, p), _pull(b, q), _pull(c, r), _pull(d, s)))
        _descend(first, last, others, extra, table, xs, row, work, steps, stride)


@unmanaged
def divide_rows(
    offsets: Ints, others: Ints, extra: Floats, table: Floats, xs: Floats, work: Floats, steps: int
) -> None:
    """Replaces each of `xs` by the solution that has it as `b`."""
    for row in range(len(xs)):
        put(work, _RESIDUAL, xs, row, 1)
        put(xs, row, xs, row, 0)
        _descend(offsets[row], offsets[row + 1], others, extra, table, xs, row, work, steps, 1.0)


@unmanaged
def _pull(extra: float, score: float) -> float:
    """With no `extra` at all, a pair is an empty cell."""
    return (extra > 0) + extra - extra * score


@unmanaged
def _four(others: Ints, extra: Floats, k: int, last: int) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Pairs go four at a time. A row's last pair fills any empty places, with no weight."""
    a, end = np.uint64(k), np.uint64(last - 1)
    b, c, d = min(np.uint64(k + 1), end), min(np.uint64(k + 2), end), min(np.uint64(k + 3), end)
    weights = (extra[a], extra[b] * (b > a), extra[c] * (c > b), extra[d] * (d > c))
    return (others[a], others[b], others[c], others[d]), weights


@unmanaged
def _descend(
    first: int,
    last: int,
    others: Ints,
    extra: Floats,
    table: Floats,
    xs: Floats,
    row: int,
    work: Floats,
    steps: int,
    stride: float,
) -> None:
    norm, turn = dot(work, _RESIDUAL, work, _RESIDUAL), table.dtype.type(0)
    for step in range(steps):
        if norm < 1e-30:
            break
        put(work, _DIRECTION, work, (_RESIDUAL, _DIRECTION), (1, turn))
        put(work, _IMAGE, work, _DIRECTION, 1)
        # The last step needs only the curvature, and not the direction's image.
        curvature, goes_on = dot(work, _DIRECTION, work, _DIRECTION), step + 1 < steps
        for k in range(first, last, 4):
            four, (a, b, c, d) = _four(others, extra, k, last)
            p, q, r, s = dot(work, _DIRECTION, table, four)
            curvature += a * p * p + b * q * q + c * r * r + d * s * s
            if goes_on:
                add(work, _IMAGE, table, four, (a * p, b * q, c * r, d * s))
        add(xs, row, work, _DIRECTION, stride * norm / curvature)
        if goes_on:
            add(work, _RESIDUAL, work, _IMAGE, -norm / curvature)
            next_norm = dot(work, _RESIDUAL, work, _RESIDUAL)
            turn, norm = next_norm / norm, next_norm


# MERGED A log's pairs by user and by item, in blocks that cores can share.

# Blocks are cut by the data alone, so that the thread count cannot change a sum.
_WORK_PER_BLOCK = 2**16
_WORK_PER_ROW = 16


@dataclass(frozen=True, eq=False)
class Side:
    """The pairs grouped by user, or by item. Row `r` has those at `offsets[r]:offsets[r + 1]`."""

    offsets: Ints
    others: Ints
    # Each one's place in the order by user.
    pairs: Ints | slice
    blocks: list[slice]

    def offsets_of(self, rows: slice) -> Ints:
        return self.offsets[rows.start : rows.stop + 1]

    def product(self, left: Floats, right: Floats) -> Floats:
        """`left.T @ right`, of two tables with a line for each row."""
        return summed(spread(lambda rows: left[rows].T @ right[rows], self.blocks))

    def times(self, table: Floats, matrix: Floats) -> Floats:
        result, matrix = aligned_like(table), matrix.astype(table.dtype)
        spread(lambda rows: np.matmul(table[rows], matrix, out=result[rows]), self.blocks)
        return result


_known: WeakKeyDictionary[Interactions, tuple[Side, Side]] = WeakKeyDictionary()


def sides_of(data: Interactions) -> tuple[Side, Side]:
    """By user, and by item. Every fit on these pairs shares them."""
    if data not in _known:
        offsets = np.append(0, np.cumsum(np.bincount(data.items, minlength=data.n_items)))
        order = _in_order(data.items, offsets)
        _known[data] = (
            Side(data.offsets, data.items.astype(np.uint32), slice(None), _blocks(data.offsets)),
            Side(offsets, data.users[order].astype(np.uint32), order, _blocks(offsets)),
        )
    return _known[data]


def summed(parts: list[Floats]) -> Floats:
    return np.asarray(np.sum(parts, axis=0, dtype=float))


def _blocks(offsets: Ints) -> list[slice]:
    count = len(offsets) - 1
    work = offsets[:-1] + _WORK_PER_ROW * np.arange(count)
    starts = np.unique(work // _WORK_PER_BLOCK, return_index=True)[1].tolist()
    return list(map(slice, starts, [*starts[1:], count]))


@kernel
def _in_order(rows: Ints, offsets: Ints) -> Ints:
    """A stable sort, by counting."""
    order, free = np.empty(len(rows), np.uint32), offsets.copy()
    for pair, row in enumerate(rows):
        order[free[row]] = pair
        free[row] += 1
    return order


# MERGED Multiplying a table by a triangular matrix, in place and in half the time of a full product.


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


_INITIAL_SPREAD = 0.05
_SOLVER_STEPS = 2
# Each half sweep goes half as far again as its solution. The optimum is the same, and comes twice as soon.
_STRIDE = 1.5
# From the model of the window before, or of slightly other weights, these reach what 6 do from scratch.
_WARM_SWEEPS = 3
_SMALL, _LARGE = 20_000, 150_000
_CONFIDENCE_BY_SPARSITY = 0.6
# More factors may pay in a large log, and a fit takes about 2.5 times as long with each doubling.
_PAIRS_FOR_SIZE = {128: 250_000, 256: 500_000}


class _Factors:
    """One side's while it trains. They are `table @ basis`.

    Only the two tables' product counts. So they stay in the basis of the last half sweep, and a triangular
    matrix takes each to that of the next.
    """

    def __init__(self, side: Side, factors: Floats, extra: Floats) -> None:
        self.side, self.table, self.extra = side, aligned(factors), extra[side.pairs]
        self.basis: Floats = np.eye(factors.shape[1])
        self.gram: Floats | None = None

    def solve(self, other: "_Factors", penalty: float, steps: int, stride: float, last: bool) -> None:
        gram = other.side.product(other.table, other.table) if other.gram is None else other.gram
        root, inverse = roots_of(gram + penalty * self.basis @ self.basis.T)
        self.basis, other.basis = inverse @ self.basis, root.T @ other.basis
        root, inverse = (np.asfortranarray(each, self.table.dtype) for each in (root, inverse))
        spread(lambda rows: multiply_in_place(other.table[rows], inverse, transposed=True), other.side.blocks)

        def block(rows: slice) -> Floats:
            some = self.table[rows]
            multiply_in_place(some, root)
            pairs = (self.side.offsets_of(rows), self.side.others, self.extra)
            fit_rows(*pairs, other.table, some, scratch_for(some), steps, stride)
            # For the next half sweep, while the block is at hand.
            return np.zeros(()) if last else some.T @ some

        self.gram = summed(spread(block, self.side.blocks))

    def finished(self) -> Floats:
        basis = self.basis.astype(self.table.dtype)
        spread(lambda rows: np.copyto(self.table[rows], self.table[rows] @ basis), self.side.blocks)
        return self.table


class Als:
    """Factors in training. They start from where they are, so a small change of weights needs few sweeps."""

    def __init__(self, data: Interactions, item_factors: Floats) -> None:
        self.data = data
        self.by_user, self.by_item = sides_of(data)
        self.items = item_factors
        self.users: Floats = np.zeros((data.n_users, item_factors.shape[1]), item_factors.dtype)
        self.sweeps = 0

    @classmethod
    def untrained(cls, data: Interactions, dimension: int, key: int) -> Self:
        draws = generator(key, "initial").standard_normal((data.n_items, dimension), np.float32)
        return cls(data, draws * np.float32(_INITIAL_SPREAD))

    def fork(self) -> Self:
        """Training replaces the tables and never writes to them, so a copy may share them."""
        return copy.copy(self)

    def carried_to(self, later: Interactions) -> "Als":
        """On later pairs, with the factors of the users and items that both have. New ones start at 0."""

        def carried(table: Floats, ids: pa.Array, earlier_ids: pa.Array) -> Floats:
            rows = positions(ids, earlier_ids)
            return np.where(rows[:, None] >= 0, table[rows], 0)

        model = Als(later, carried(self.items, later.item_ids, self.data.item_ids))
        model.users, model.sweeps = carried(self.users, later.user_ids, self.data.user_ids), self.sweeps
        return model

    @property
    def embeddings(self) -> Embeddings:
        return Embeddings(self.users, self.items)

    def train(
        self, extra: Floats, penalty: float, sweeps: int, steps: int = _SOLVER_STEPS, stride: float = _STRIDE
    ) -> Self:
        """A pair counts as much as `1 + extra` empty cells. With no `extra` at all, it is one of them."""
        extra = extra.astype(self.items.dtype)
        users, items = _Factors(self.by_user, self.users, extra), _Factors(self.by_item, self.items, extra)
        if self.sweeps == 0:
            users.solve(items, penalty, steps, 1.0, last=False)
        for left in reversed(range(sweeps)):
            stop_if_abandoned()
            # Nothing is gained by overshooting from a random start, or at the very end.
            length = stride if self.sweeps else 1.0
            items.solve(users, penalty, steps, length, last=False)
            users.solve(items, penalty, steps, length if left else 1.0, last=not left)
            self.sweeps += 1
        self.users, self.items = users.finished(), items.finished()
        return self


class AlsSettings(RefitSettings):
    model: str = "als"
    dimension: int = 64
    iterations: int = 6
    regularisation: float
    # A pair counts as much as `1 + confidence * weight` empty cells.
    confidence: float

    def fit(self, data: Interactions, weights: Floats, key: int) -> Embeddings:
        return self.trained(Als.untrained(data, self.dimension, key), weights).embeddings

    def trained(self, start: Als, weights: Floats) -> Als:
        """A copy of `start` that has settled on these weights. One that has trained needs fewer sweeps."""
        extra, sweeps = self.confidence * weights, _WARM_SWEEPS if start.sweeps else self.iterations
        # A penalty beyond the strongest pattern shrinks every factor, and would leave only the overshoot.
        stride = _STRIDE if _strongest_pattern(start.data, extra) > 2 * self.regularisation else 1.0
        return start.fork().train(extra, self.regularisation, sweeps, stride=stride)


def _strongest_pattern(data: Interactions, extra: Floats) -> float:
    """A lower bound on the largest singular value of the pairs' confidences."""
    counts, sides = extra + (extra > 0), ((data.users, data.n_items), (data.items, data.n_users))
    return max(float(np.linalg.norm(np.bincount(side, counts)) / np.sqrt(others)) for side, others in sides)


ALS_SPACE = TuningSpace(
    AlsSettings(regularisation=50, confidence=5),
    {
        "regularisation": (0.3, 1, 3, 10, 20, 30, 50, 80, 130, 250, 500, 1000, 2000, 4000),
        "confidence": (0.5, 1, 2, 3, 5, 10, 20, 40, 80, 160, 320),
    },
    coupled=True,
)


def als_space(data: Interactions, every_size: bool = False) -> TuningSpace[AlsSettings]:
    if len(data) < _SMALL:
        # The usual penalty would shrink every factor to nothing, and no step from there shows a gain.
        return replace(ALS_SPACE, start=AlsSettings(regularisation=10, confidence=10))
    # The more empty cells there are to a pair, the more it must count.
    wanted = _CONFIDENCE_BY_SPARSITY * np.sqrt(data.n_users * data.n_items / len(data))
    confidence = min(ALS_SPACE.choices["confidence"], key=lambda value: abs(np.log(value / wanted)))
    sizes = tuple(size for size, least in _PAIRS_FOR_SIZE.items() if every_size or len(data) > least)
    space = replace(ALS_SPACE, start=changed(ALS_SPACE.start, confidence=confidence), sizes=sizes)
    if len(data) <= _LARGE:
        return space
    # There, lower penalties all do the same.
    return replace(
        space,
        choices=space.choices | {"regularisation": (20, 50, 130, 250, 500, 1000, 2000, 4000)},
        plentiful=True,
    )
