"""Generalised matrix factorisation: the score is `h . (u * i)`, with a learned vector h."""

from dataclasses import replace

import numpy as np

from ruleagent.core.arrays import Floats
from ruleagent.models.base import changed
from ruleagent.models.batched import BATCHED_MF_SPACE, Batch, BatchedModel

GMF_SPACE = replace(BATCHED_MF_SPACE, start=changed(BATCHED_MF_SPACE.start, model="gmf"))


class GeneralisedFactorisation(BatchedModel):
    """GMF, whose weight vector h is the table's last row. The usual bias is left out, as it cancels in BPR.

    Each triple's penalty includes the mean square of h, or h would grow to undo the penalty on the rest.
    """

    def _initial_table(self, key: int) -> Floats:
        return np.vstack([super()._initial_table(key), np.ones(self._settings.dimension, np.float32)])

    def forward(self, key: int | None) -> Floats:
        table, users, output = self.adam.table, self._data.n_users, self._buffers["output"]
        np.multiply(table[:users], table[-1], out=output[:users])
        output[users:] = table[users:-1]
        return output

    def _backward(self, in_output: Floats, batch: Batch) -> None:
        table, users, gradient = self.adam.table, self._data.n_users, self.adam.gradient
        np.multiply(in_output[:users], table[-1], out=gradient[:users])
        gradient[users:-1] = in_output[users:]
        gradient[-1] = np.einsum("uk,uk->k", in_output[:users], table[:users])
        gradient[-1] += batch.penalty * len(batch.terms[0].users) / table.shape[1] * table[-1]
