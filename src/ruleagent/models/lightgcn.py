"""LightGCN with two layers: the output is the mean of the table and its two spreadings over the graph."""

import numpy as np

from ruleagent.core.arrays import Floats, Ints, kernel
from ruleagent.core.settings import ModelSettings
from ruleagent.logs.events import Interactions
from ruleagent.models.base import TuningSpace
from ruleagent.models.batched import BatchedModel
from ruleagent.models.sampling import Batch
from ruleagent.models.simd import prefetch

# MERGED The bipartite graph of users and items, over which embeddings spread.
# MERGED
# MERGED Each step of a graph model passes over all of it, so such a model takes few, large batches.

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


# Every step passes over the whole graph, so few, large steps are the quickest way to quality.
LIGHTGCN_SPACE = TuningSpace(
    ModelSettings(
        model="lightgcn",
        optimiser="adam",
        steps_per_epoch=3,
        learning_rate=0.2,
        regularisation=0.003,
        epochs=90,
    ),
    {
        "regularisation": (3e-5, 1e-4, 3e-4, 0.001, 0.003, 0.006, 0.012, 0.025, 0.05),
        "learning_rate": (0.02, 0.06, 0.2),
    },
)


class LightGcn(BatchedModel):
    def __init__(self, data: Interactions, settings: ModelSettings, key: int) -> None:
        super().__init__(data, settings, key)
        self._graph = Graph(data, np.ones(len(data), np.float32))

    def use_weights(self, weights: Floats) -> None:
        if not np.array_equal(weights, self._graph.weights):
            self._graph = Graph(self._data, weights.copy())

    def _output(self, key: int | None) -> Floats:
        return self._mean_of_layers(self.adam.table, self._buffer("output"))

    def _backward(self, slope: Floats, batch: Batch) -> None:
        self._mean_of_layers(slope, self.adam.gradient)

    def _mean_of_layers(self, table: Floats, out: Floats) -> Floats:
        inner = self._graph.spread(table, self._buffer("layer"), plus=table)
        return self._graph.spread(inner, out, plus=table, scale=1 / 3)
