"""From a loss's slopes in the factors of an ALS, to its slopes in every pair's weight and in the penalty.

Each half sweep solves `A x = b`. Where `A z = slope of x`, the loss changes by `z'(db - dA x)`.
"""

import numpy as np

from ruleagent.core.arrays import Floats, Ints, unmanaged
from ruleagent.core.threads import spread
from ruleagent.models.als import Als
from ruleagent.models.base import Embeddings
from ruleagent.models.lanes import add, dot
from ruleagent.models.least_squares import divide_rows, roots_of, scratch_for
from ruleagent.models.memory import aligned, prefetch
from ruleagent.models.sides import Side
from ruleagent.models.triangular import multiply_in_place

_AHEAD = 8


class _Systems:
    """One side's, at factors that have settled. Arrays of pairs are in that side's order."""

    def __init__(self, side: Side, extra: Floats, other_side: Side, factors: Floats, penalty: float) -> None:
        self.side, self.extra = side, extra[side.pairs]
        _, inverse = roots_of(other_side.product(factors, factors) + penalty * np.eye(factors.shape[1]))
        self._inverse, self._whitened = (
            np.asfortranarray(inverse, factors.dtype),
            other_side.times(factors, inverse.T),
        )

    def divide(self, right_sides: Floats, steps: int) -> Floats:
        """The solutions, which take the place of the right sides."""
        side = self.side

        def block(rows: slice) -> None:
            some, pairs = right_sides[rows], (side.offsets_of(rows), side.others, self.extra)
            multiply_in_place(some, self._inverse, transposed=True)
            divide_rows(*pairs, self._whitened, some, scratch_for(some), steps)
            multiply_in_place(some, self._inverse)

        spread(block, side.blocks)
        return right_sides

    def gather(
        self, table: Floats, solved: Floats, adjoints: Floats, in_table: Floats, in_extra: Floats
    ) -> None:
        """Row by row of this side, which was held fixed, so that no two blocks write to one place."""

        def block(rows: slice) -> None:
            pairs = (self.side.offsets_of(rows), self.side.others, self.extra)
            _gather(*pairs, table[rows], solved, adjoints, in_table[rows], in_extra)

        spread(block, self.side.blocks)


def pull_back(
    model: Als, extra: Floats, penalty: float, slopes: Embeddings, sweeps: int, steps: int
) -> tuple[Floats, float]:
    """The slopes in `extra` and `penalty`, through the last sweeps of a model that has settled on them."""
    extra = extra.astype(model.items.dtype)
    sides, tables = (model.by_user, model.by_item), (model.users, model.items)
    systems = [_Systems(sides[n], extra, sides[1 - n], tables[1 - n], penalty) for n in (0, 1)]
    in_extra, in_penalty, incoming = np.zeros((2, len(extra)), extra.dtype), 0.0, aligned(slopes.users)
    for half in range(2 * sweeps):
        own, other = half % 2, 1 - half % 2
        adjoints = systems[own].divide(incoming, steps)
        cross = sides[own].product(adjoints, tables[own])
        in_penalty -= float(np.trace(cross))
        incoming = sides[other].times(tables[other], -(cross + cross.T))
        systems[other].gather(tables[other], tables[own], adjoints, incoming, in_extra[other])
        if half == 0:
            incoming += slopes.items
    in_extra[0, model.by_item.pairs] += in_extra[1]
    return in_extra[0], in_penalty


@unmanaged
def _gather(
    offsets: Ints,
    others: Ints,
    extra: Floats,
    table: Floats,
    solved: Floats,
    adjoints: Floats,
    in_table: Floats,
    in_extra: Floats,
) -> None:
    one = table.dtype.type(1)
    for row in range(len(table)):
        for k in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            ahead = others[min(k + np.uint64(_AHEAD), np.uint64(len(others) - 1))]
            prefetch(solved, ahead)
            prefetch(adjoints, ahead)
            if extra[k] > 0:
                miss, reach = one - dot(table, row, solved, others[k]), dot(table, row, adjoints, others[k])
                in_extra[k] += reach * miss
                add(in_table, row, adjoints, others[k], one + extra[k] * miss)
                add(in_table, row, solved, others[k], -extra[k] * reach)
