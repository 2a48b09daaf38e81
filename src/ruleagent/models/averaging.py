"""Recommending with a running average over epochs, which cancels the noise of large steps."""

import numpy as np

from ruleagent.core.arrays import Floats, kernel
from ruleagent.models.base import Embeddings, Erasure, Model, StepMaker

# The average leans on about the latest third of the epochs.
_PACE = 3


class Averaged(Model):
    def __init__(self, model: Model, average: Embeddings | None = None) -> None:
        self._model, self._epochs = model, 0
        self._average = (average or model.embeddings).copy()

    def train_epoch(self, weights: Floats, key: int, erasure: Erasure | None = None) -> None:
        self._model.train_epoch(weights, key, erasure)
        self._follow()

    def learn_epoch(self, make_step: StepMaker, key: int) -> None:
        self._model.learn_epoch(make_step, key)
        self._follow()

    def _follow(self) -> None:
        self._epochs += 1
        live, pace = self._model.embeddings, np.float32(_PACE / (self._epochs + _PACE - 1))
        _move_towards(self._average.users, live.users, pace)
        _move_towards(self._average.items, live.items, pace)

    def fork(self) -> "Averaged":
        """Its average starts afresh with its first epoch."""
        return Averaged(self._model.fork(), self._average)

    @property
    def embeddings(self) -> Embeddings:
        return self._average

    @property
    def live_embeddings(self) -> Embeddings:
        return self._model.embeddings


@kernel
def _move_towards(average: Floats, table: Floats, pace: np.float32) -> None:
    for row in range(len(table)):
        for k in range(table.shape[1]):
            average[row, k] += pace * (table[row, k] - average[row, k])
