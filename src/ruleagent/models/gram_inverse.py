"""The inverse of `X X' + penalty` for a sparse X, which is nearly all of EASE's work.

Elimination costs the cube of the rows. In a sparse log the penalty dominates the matrix, and a few steps of
conjugate gradients, each a pass over the pairs, give a column for far less. Both ways work in blocks that
the data alone decides, so they spread over idle cores and give the same bytes on any number of them.
"""

from functools import partial
from itertools import pairwise

import numpy as np
from scipy.linalg import lapack
from scipy.sparse import csr_array

from ruleagent.core.arrays import Floats, Ints, kernel
from ruleagent.core.errors import DivergedError
from ruleagent.core.resources import map_on_idle_cores, raise_if_cancelled
from ruleagent.models.simd import aligned_zeros
from ruleagent.models.sparse import SparseMatrix

# Bounds the memory of sparse products, and is the size of a block in elimination.
_ROWS_AT_ONCE = 512
# Conjugate gradients solve for this many columns side by side.
_COLUMNS_AT_ONCE = 64
# The system that is left is made anew so many times, more often at first, when it shrinks fastest.
_STAGES = 16
# A column is solved when its residual is this share of what the first step leaves, or negligible beside the
# first residual. That step finds little but the diagonal, and scores come from the small entries off it.
_TOLERANCE, _NEGLIGIBLE = 1e-4, 1e-10
# A step of conjugate gradients for one column takes as long as so many of elimination's operations, for each
# pair and for each row.
_COST_OF_PAIR, _COST_OF_ROW = 10, 150


def row_blocks(count: int, size: int = _ROWS_AT_ONCE) -> list[slice]:
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def inverse_of_gram(matrix: csr_array, penalty: float) -> Floats:
    """`(matrix @ matrix.T + penalty)^-1`, within the memory of the result, by whichever way is quicker."""
    size = matrix.shape[0]
    inverse = np.empty((size, size), np.float32)
    most_steps = size**2 // (_COST_OF_PAIR * matrix.nnz + _COST_OF_ROW * size)
    if not (most_steps > 1 and _solve_iteratively(matrix, penalty, most_steps, inverse)):
        _eliminate(matrix, penalty, inverse)
    return inverse


def _solve_iteratively(matrix: csr_array, penalty: float, most_steps: int, out: Floats) -> bool:
    """Fills `out` by conjugate gradients. It gives up if the first columns need over `most_steps` steps.

    The inverse is symmetric, so each solved column gives an entry of every other. The heaviest rows go
    first, which leaves a system that is ever smaller, sparser and nearer to its diagonal.
    """
    order = np.argsort(-matrix.multiply(matrix).sum(axis=1), kind="stable")
    matrix, blocks = matrix[order], row_blocks(len(order), _COLUMNS_AT_ONCE)
    starts = np.unique(np.round(np.linspace(0, 1, _STAGES + 1) ** 2 * len(blocks)).astype(int)).tolist()
    for first, last in pairwise(starts):
        system = _RemainingSystem(matrix, penalty, blocks[first].start)
        if not all(map_on_idle_cores(partial(system.solve, out, most_steps), blocks[first:last])):
            return False
        # So much work is not thrown away for a few more steps.
        most_steps *= 1 if first else 4
    _reorder(out, np.argsort(order))
    return True


class _RemainingSystem:
    """`matrix @ matrix.T + penalty`, for the rows from `start` on. The earlier ones' solutions are known."""

    def __init__(self, matrix: csr_array, penalty: float, start: int) -> None:
        known, left = matrix[:start].T.tocsr(), matrix[start:].T.tocsr()
        counts = np.diff(left.indptr)
        # The rows are linked through columns. Those of like length, side by side, are quicker to go through.
        links = np.argsort(counts, kind="stable")
        to_known, within = links[(counts * np.diff(known.indptr))[links] > 0], links[counts[links] > 1]
        self._start, self._links = start, (len(to_known), len(within))
        self._from_known = SparseMatrix(known[to_known]), SparseMatrix(left[to_known].T.tocsr())
        self._within = SparseMatrix(left[within]), SparseMatrix(left[within].T.tocsr())
        squares = left.multiply(left).tocsr()
        self._diagonal = np.asarray(squares.sum(axis=0) + penalty, np.float32)
        self._unlinked = np.asarray(squares[counts == 1].sum(axis=0) + penalty, np.float32)

    def solve(self, out: Floats, most_steps: int, columns: slice) -> bool:
        """Writes these columns of the inverse as rows of `out`, unless they need over `most_steps` steps."""
        raise_if_cancelled()
        start, count = self._start, columns.stop - columns.start
        solution, residual, direction, image, known, between = (
            aligned_zeros((rows, _COLUMNS_AT_ONCE), np.float32)
            for rows in (*[len(out) - start] * 4, start, max(self._links))
        )

        def through_links(halves: tuple[SparseMatrix, SparseMatrix], links: int, table: Floats) -> Floats:
            return halves[1].multiply(halves[0].multiply(table, between[:links]), image)

        known[:, :count] = out[:start, columns]
        np.negative(through_links(self._from_known, self._links[0], known), out=residual)
        residual[np.arange(columns.start, columns.stop) - start, np.arange(count)] += 1
        np.divide(residual, self._diagonal[:, None], out=direction)
        norms = np.einsum("rc,rc->c", residual, direction)
        enough = _NEGLIGIBLE**2 * norms
        for step in range(most_steps):
            through_links(self._within, self._links[1], direction)
            _step(solution, residual, direction, image, self._unlinked, self._diagonal, norms)
            enough = enough if step else np.maximum(enough, _TOLERANCE**2 * norms)
            if (norms <= enough).all():
                _transpose(known, out[columns], 0)
                _transpose(solution, out[columns], start)
                return True
        return False


@kernel
def _step(
    solution: Floats,
    residual: Floats,
    direction: Floats,
    image: Floats,
    unlinked: Floats,
    diagonal: Floats,
    norms: Floats,
) -> None:
    """A step of conjugate gradients for each column, with the `diagonal` as preconditioner.

    `image` still lacks `unlinked * direction`. `norms` are the residuals' squared lengths.
    """
    # A solved column has only zeros left.
    tiny, width = np.float32(1e-36), len(norms)
    curvatures, new_norms = np.full(width, tiny), np.zeros(width, np.float32)
    for row in range(len(solution)):
        own = unlinked[row]
        for k in range(width):
            curvatures[k] += direction[row, k] * (image[row, k] + own * direction[row, k])
    lengths = norms / curvatures
    for row in range(len(solution)):
        own, scale = unlinked[row], np.float32(1) / diagonal[row]
        for k in range(width):
            left = residual[row, k] - lengths[k] * (image[row, k] + own * direction[row, k])
            residual[row, k] = left
            new_norms[k] += scale * left * left
    turns = new_norms / (norms + tiny)
    for row in range(len(solution)):
        scale = np.float32(1) / diagonal[row]
        for k in range(width):
            solution[row, k] += lengths[k] * direction[row, k]
            direction[row, k] = scale * residual[row, k] + turns[k] * direction[row, k]
    norms[:] = new_norms


@kernel
def _transpose(table: Floats, out: Floats, start: int) -> None:
    """Writes the table's first columns into the rows of `out`, from column `start` on."""
    for first in range(0, len(table), _COLUMNS_AT_ONCE):
        for column in range(len(out)):
            for row in range(first, min(first + _COLUMNS_AT_ONCE, len(table))):
                out[column, np.uint64(start + row)] = table[np.uint64(row), column]


@kernel
def _reorder(table: Floats, order: Ints) -> None:
    """`table[:] = table[order][:, order]`, with no second table. The rows move along the order's cycles."""
    moved = np.zeros(len(order), np.bool_)
    for first in range(len(order)):
        if moved[first]:
            continue
        row, first_row = first, table[first].copy()
        while not moved[row]:
            source = first_row if order[row] == first else table[order[row]]
            for column in range(len(order)):
                table[row, column] = source[np.uint64(order[column])]
            moved[row], row = True, order[row]


def _eliminate(matrix: csr_array, penalty: float, out: Floats) -> None:
    """Fills `out` by block Gauss-Jordan elimination on its lower triangle (the sweep operator)."""
    blocks, transposed = row_blocks(len(out)), matrix.T.tocsr()
    map_on_idle_cores(lambda rows: (matrix[rows] @ transposed).toarray(out=out[rows]), blocks)
    out[np.diag_indices(len(out))] += penalty
    for pivot in blocks:
        raise_if_cancelled()
        _sweep(out, pivot, blocks)
    for rows in blocks:
        out[rows, : rows.stop] *= -1
        out[: rows.start, rows] = out[rows, : rows.start].T


def _sweep(table: Floats, pivot: slice, blocks: list[slice]) -> None:
    """Eliminates one block of a symmetric table. After all of them, the table holds minus its inverse."""
    root, failure = lapack.dpotrf(table[pivot, pivot], lower=True)
    if failure:
        raise DivergedError("EASE's matrix could not be inverted. Its regularisation is too low.")
    whitening = lapack.dtrtri(root, lower=True)[0].astype(np.float32)
    columns = np.vstack([table[pivot, : pivot.start].T, table[pivot.start :, pivot]])
    map_on_idle_cores(lambda rows: np.matmul(columns[rows], whitening.T, out=columns[rows]), blocks)

    def update(rows: slice) -> None:
        table[rows, : rows.stop] -= columns[rows] @ columns[: rows.stop].T

    def replace_pivot_columns(rows: slice) -> None:
        own = table[pivot, rows].T if rows.start < pivot.start else table[rows, pivot]
        own[:] = columns[rows] @ whitening

    # The longest rows go first, so that no core is left with one at the end.
    others = [rows for rows in reversed(blocks) if rows != pivot]
    map_on_idle_cores(update, others)
    map_on_idle_cores(replace_pivot_columns, others)
    table[pivot, pivot] = -whitening.T @ whitening
