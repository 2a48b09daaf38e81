"""Generalised matrix factorisation: the score is `h . (u * i)`, with a learned vector h."""

import numpy as np

from ruleagent.arrays import Floats
from ruleagent.models.base import ModelSettings, Recipe
from ruleagent.models.batched import BatchedModel
from ruleagent.models.batches import Batch

GMF_RECIPE = Recipe(
    ModelSettings(model="gmf", optimiser="adam", learning_rate=0.01, regularisation=0.01, epochs=180),
    {"regularisation": (0.001, 0.003, 0.01, 0.03, 0.1, 0.3), "learning_rate": (0.003, 0.01, 0.03)},
    steps_per_epoch=16,
)


class GeneralisedFactorisation(BatchedModel):
    """h is the table's last row. The usual bias is left out, as it cancels in BPR."""

    def _initial(self, key: int) -> Floats:
        return np.vstack([super()._initial(key), np.ones(self._settings.dimension, np.float32)])

    def _output(self, key: int | None) -> Floats:
        table, users, output = self.adam.table, self._data.n_users, self._buffer("output")
        np.multiply(table[:users], table[-1], out=output[:users])
        output[users:] = table[users:-1]
        return output

    def _backward(self, slope: Floats, batch: Batch) -> None:
        table, users, gradient = self.adam.table, self._data.n_users, self.adam.gradient
        np.multiply(slope[:users], table[-1], out=gradient[:users])
        gradient[users:-1] = slope[users:]
        gradient[-1] = np.einsum("uk,uk->k", slope[:users], table[:users])
