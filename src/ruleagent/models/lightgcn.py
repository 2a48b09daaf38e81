"""LightGCN with two layers: the output is the mean of the table and its two spreadings over the graph."""

import numpy as np

from ruleagent.core.arrays import Floats
from ruleagent.core.settings import ModelSettings
from ruleagent.data.events import Interactions
from ruleagent.models.base import TuningSpace
from ruleagent.models.batched import BatchedModel
from ruleagent.models.batches import Batch
from ruleagent.models.graph import Graph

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
