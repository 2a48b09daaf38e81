"""From a loss's slopes in the factors of an ALS, to its slopes in every pair's weight and in the penalty.

Each half sweep solves `A x = b`. Where `A z = slope of x`, the loss changes by `z'(db - dA x)`.
"""

import numpy as np

from ruleagent.core.arrays import Floats, Ints, kernel
from ruleagent.core.threads import spread
from ruleagent.models.als import Als
from ruleagent.models.base import Embeddings
from ruleagent.models.lanes import add, dot
from ruleagent.models.least_squares import Side, Systems


def pull_back(
    model: Als, extra: Floats, penalty: float, slopes: Embeddings, sweeps: int, steps: int
) -> tuple[Floats, float]:
    """The slopes in `extra` and `penalty`, through the last sweeps of a model that has settled on them."""
    extra = extra.astype(model.items.dtype)
    sides, tables = (model.by_user, model.by_item), (model.users, model.items)
    systems = [
        Systems.of(sides[n], extra[sides[n].pairs], sides[1 - n], tables[1 - n], penalty) for n in (0, 1)
    ]
    in_extra, in_penalty, incoming = np.zeros((2, len(extra)), extra.dtype), 0.0, slopes.users
    for half in range(2 * sweeps):
        own, other = half % 2, 1 - half % 2
        adjoints = systems[own].divide(incoming, steps)
        cross = sides[own].product(adjoints, tables[own])
        in_penalty -= float(np.trace(cross))
        incoming = sides[other].times(tables[other], -(cross + cross.T).astype(extra.dtype))
        _through_pairs(
            sides[other],
            systems[other].extra,
            tables[other],
            tables[own],
            adjoints,
            incoming,
            in_extra[other],
        )
        if half == 0:
            incoming += slopes.items
    in_extra[0, model.by_item.pairs] += in_extra[1]
    return in_extra[0], in_penalty


def _through_pairs(
    side: Side,
    extra: Floats,
    table: Floats,
    solved: Floats,
    adjoints: Floats,
    in_table: Floats,
    in_extra: Floats,
) -> None:
    """Row by row of the side that was held fixed, so that no two blocks write to one place."""

    def block(rows: slice) -> None:
        offsets = side.offsets[rows.start : rows.stop + 1]
        _gather(offsets, side.others, extra, table[rows], solved, adjoints, in_table[rows], in_extra)

    spread(block, side.blocks)


@kernel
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
            if extra[k] > 0:
                miss, reach = one - dot(table, row, solved, others[k]), dot(table, row, adjoints, others[k])
                in_extra[k] += reach * miss
                add(in_table, row, adjoints, others[k], one + extra[k] * miss)
                add(in_table, row, solved, others[k], -extra[k] * reach)
