"""Half a sweep of ALS: each row's linear system, given the other side's factors.

A row with factors x solves `(Y'Y + penalty + sum extra y y') x = b`, summing over its pairs. In a basis where
the shared part is the identity, what is left is of low rank, and a few conjugate-gradient steps solve it.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from ruleagent.core.arrays import Floats, Ints, kernel
from ruleagent.core.errors import DivergedError
from ruleagent.core.threads import spread
from ruleagent.models.lanes import add, dot
from ruleagent.models.memory import aligned_like

# Blocks are cut by the data alone, so that the thread count cannot change a sum.
_WORK_PER_BLOCK = 2**16
_WORK_PER_ROW = 8


@dataclass(frozen=True, eq=False)
class Side:
    """The pairs grouped by user, or by item. Row `r` has those at `offsets[r]:offsets[r + 1]`."""

    offsets: Ints
    others: Ints
    # Each one's place in the order by user.
    pairs: Ints
    blocks: list[slice]

    @classmethod
    def of(cls, rows: Ints, others: Ints, count: int) -> "Side":
        pairs = np.argsort(rows, kind="stable")
        offsets = np.append(0, np.cumsum(np.bincount(rows, minlength=count)))
        work = offsets[:-1] + _WORK_PER_ROW * np.arange(count)
        starts = np.unique(work // _WORK_PER_BLOCK, return_index=True)[1].tolist()
        return cls(
            offsets, others[pairs].astype(np.uint32), pairs, list(map(slice, starts, [*starts[1:], count]))
        )

    def product(self, left: Floats, right: Floats) -> Floats:
        """`left.T @ right`, of two tables with a line for each row."""
        return np.asarray(
            np.sum(spread(lambda rows: left[rows].T @ right[rows], self.blocks), axis=0, dtype=float)
        )

    def times(self, table: Floats, matrix: Floats) -> Floats:
        result = aligned_like(table)
        spread(lambda rows: np.matmul(table[rows], matrix, out=result[rows]), self.blocks)
        return result


@dataclass(frozen=True, eq=False)
class Systems:
    """One side's systems. Arrays of pairs are in that side's order."""

    side: Side
    extra: Floats
    # The other side's factors, in the basis where `Y'Y + penalty` is the identity.
    whitened: Floats
    # That matrix's Cholesky factor, and the factor's inverse.
    root: Floats
    inverse_root: Floats

    @classmethod
    def of(cls, side: Side, extra: Floats, other_side: Side, factors: Floats, penalty: float) -> "Systems":
        shared = other_side.product(factors, factors) + penalty * np.eye(factors.shape[1])
        root, failure = lapack.dpotrf(shared, lower=True)
        if failure or not np.isfinite(root).all():
            raise DivergedError("ALS diverged. Its regularisation is too low for these weights.")
        inverse = lapack.dtrtri(root, lower=True)[0].astype(factors.dtype)
        return cls(side, extra, other_side.times(factors, inverse.T), root.astype(factors.dtype), inverse)

    def fitted(self, start: Floats, pull: Floats, steps: int) -> Floats:
        """The solutions for `b = sum pull y`, from `start`."""
        return self._solved(start, pull, steps, warm=True)

    def divide(self, right_sides: Floats, steps: int) -> Floats:
        """The solutions for these `b`."""
        return self._solved(right_sides, np.zeros_like(self.extra), steps, warm=False)

    def _solved(self, given: Floats, pull: Floats, steps: int, warm: bool) -> Floats:
        side, result = self.side, aligned_like(given)

        def solve(rows: slice) -> None:
            x = given[rows] @ self.root if warm else np.zeros_like(given[rows])
            residuals = -x if warm else given[rows] @ self.inverse_root.T
            offsets = side.offsets[rows.start : rows.stop + 1]
            _descend(offsets, side.others, self.extra, pull, self.whitened, x, residuals, warm, steps)
            np.matmul(x, self.inverse_root, out=result[rows])

        spread(solve, side.blocks)
        return result


@kernel
def _descend(
    offsets: Ints,
    others: Ints,
    extra: Floats,
    pull: Floats,
    table: Floats,
    xs: Floats,
    residuals: Floats,
    fitting: bool,
    steps: int,
) -> None:
    size = table.shape[1]
    direction, image = np.empty((1, size), table.dtype), np.empty((1, size), table.dtype)
    for row in range(len(xs)):
        first, last = np.uint64(offsets[row]), np.uint64(offsets[row + 1])
        for k in range(first, last if fitting else first):
            add(residuals, row, table, others[k], pull[k] - extra[k] * dot(table, others[k], xs, row))
        norm, turn = dot(residuals, row, residuals, row), table.dtype.type(0)
        direction[:] = 0
        for _ in range(steps):
            if norm < 1e-30:
                break
            for f in range(size):
                direction[0, f] = image[0, f] = residuals[row, f] + turn * direction[0, f]
            for k in range(first, last):
                add(image, 0, table, others[k], extra[k] * dot(table, others[k], direction, 0))
            length = norm / dot(direction, 0, image, 0)
            add(xs, row, direction, 0, length)
            add(residuals, row, image, 0, -length)
            next_norm = dot(residuals, row, residuals, row)
            turn, norm = next_norm / norm, next_norm
