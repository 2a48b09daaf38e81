"""The bipartite graph of users and items, over which embeddings spread.

Each step of a graph model passes over all of it, so such a model takes few, large batches.
"""

import numpy as np

from ruleagent.core.arrays import Floats, Ints, kernel
from ruleagent.data.events import Interactions
from ruleagent.models.memory import prefetch

_EDGES_AHEAD = 8


class Graph:
    """`D^-1/2 A D^-1/2`, where a pair's weight is its edge's. It is symmetric, so gradients spread alike."""

    def __init__(self, data: Interactions, weights: Floats) -> None:
        self.weights = weights
        present, nodes = weights > 0, data.n_users + data.n_items
        users, items = data.users[present], data.items[present] + data.n_users
        rows, columns = np.concatenate([users, items]), np.concatenate([items, users])
        strengths = np.tile(weights[present], 2)
        degrees = np.bincount(rows, strengths, nodes)
        order = np.argsort(rows, kind="stable")
        self._offsets = np.searchsorted(rows[order], np.arange(nodes + 1))
        self._columns = columns[order].astype(np.uint32)
        self._values = (strengths / np.sqrt(degrees[rows] * degrees[columns]))[order].astype(np.float32)

    def spread(self, source: Floats, out: Floats, plus: Floats | None = None, scale: float = 1) -> Floats:
        """`out = scale * (graph @ source + plus)`. `out` may be `plus`, but not `source`."""
        edges = (self._offsets, self._columns, self._values)
        _spread(*edges, source, source if plus is None else plus, plus is not None, np.float32(scale), out)
        return out


@kernel
def _spread(
    offsets: Ints,
    columns: Ints,
    values: Floats,
    source: Floats,
    plus: Floats,
    adding: bool,
    scale: np.float32,
    out: Floats,
) -> None:
    total = np.empty(source.shape[1], np.float32)
    for row in range(len(out)):
        for k in range(len(total)):
            total[k] = plus[row, k] if adding else np.float32(0)
        for edge in range(offsets[row], offsets[row + 1]):
            prefetch(source, columns[min(edge + _EDGES_AHEAD, len(columns) - 1)])
            column, value = columns[edge], values[edge]
            for k in range(len(total)):
                total[k] += value * source[column, k]
        for k in range(len(total)):
            out[row, k] = scale * total[k]
