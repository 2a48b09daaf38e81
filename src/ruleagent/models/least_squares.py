"""Half a sweep of ALS: each row's linear system, given the other side's factors.

A row with factors x solves `(Y'Y + penalty + sum extra y y') x = b`, summing over its pairs. In a basis where
the shared part is the identity, what is left is of low rank, and a few conjugate-gradient steps solve it.
"""

from typing import Any

import numpy as np
from scipy.linalg import lapack

from ruleagent.core.arrays import Floats, Ints, unmanaged
from ruleagent.core.errors import DivergedError
from ruleagent.models.lanes import add, dot, put
from ruleagent.models.memory import aligned, prefetch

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
