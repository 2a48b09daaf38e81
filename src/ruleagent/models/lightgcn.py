"""LightGCN with two layers: the output is the mean of the table and its two propagations over the graph."""

import numpy as np
from scipy.sparse import csr_array

from ruleagent.core.arrays import Floats
from ruleagent.core.settings import ModelSettings
from ruleagent.logs.events import Interactions
from ruleagent.models.base import TuningSpace
from ruleagent.models.batched import Batch, BatchedModel
from ruleagent.models.sparse import SparseMatrix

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


class _Graph(SparseMatrix):
    """The user-item graph's `D^-1/2 A D^-1/2`, with the pairs' weights on its edges. It is symmetric."""

    def __init__(self, data: Interactions, weights: Floats) -> None:
        self.weights = weights
        present, nodes = weights > 0, data.n_users + data.n_items
        users, items = data.users[present], data.items[present] + data.n_users
        rows, columns = np.concatenate([users, items]), np.concatenate([items, users])
        strengths = np.tile(weights[present], 2)
        degrees = np.bincount(rows, strengths, nodes)
        values = (strengths / np.sqrt(degrees[rows] * degrees[columns])).astype(np.float32)
        super().__init__(csr_array((values, (rows, columns)), (nodes, nodes)))


class LightGcn(BatchedModel):
    def __init__(self, data: Interactions, settings: ModelSettings, key: int) -> None:
        super().__init__(data, settings, key)
        self._graph = _Graph(data, np.ones(len(data), np.float32))

    def set_edge_weights(self, weights: Floats) -> None:
        if not np.array_equal(weights, self._graph.weights):
            self._graph = _Graph(self._data, weights.copy())

    def forward(self, key: int | None) -> Floats:
        return self._mean_of_layers(self.adam.table, self._buffers["output"])

    def _backward(self, in_output: Floats, batch: Batch) -> None:
        self._mean_of_layers(in_output, self.adam.gradient)

    def _mean_of_layers(self, table: Floats, out: Floats) -> Floats:
        inner = self._graph.multiply(table, self._buffers["layer"], plus=table)
        return self._graph.multiply(inner, out, plus=table, scale=1 / 3)
