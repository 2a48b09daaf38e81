"""Matrix factorisation, trained by stochastic gradient descent on weighted BPR.

Unlike a step of Adam, each touches only three rows and no optimiser state.
"""

import copy
from typing import Self

import numpy as np

from ruleagent.core.arrays import Floats
from ruleagent.core.random_streams import generator
from ruleagent.core.settings import ModelSettings
from ruleagent.logs.events import Interactions
from ruleagent.models.base import Denoiser, Embeddings, Erasure, Model, Triples, TuningSpace
from ruleagent.models.bpr import sgd_steps
from ruleagent.models.sampling import draw_batches, draw_epoch

# It steps after every pair, but a denoiser compares the losses of a batch.
_DENOISER_BATCHES = 16

MF_SPACE = TuningSpace(
    ModelSettings(model="mf", learning_rate=0.16, regularisation=0.012, epochs=360),
    {
        "regularisation": (
            *(0.001, 0.0014, 0.002, 0.003, 0.004, 0.0053, 0.007, 0.009),
            *(0.012, 0.016, 0.02, 0.027, 0.035, 0.046, 0.06, 0.08, 0.1, 0.13, 0.17),
        ),
        "learning_rate": (0.02, 0.04, 0.08, 0.16, 0.32),
    },
)


class MatrixFactorisation(Model):
    def __init__(self, data: Interactions, settings: ModelSettings, key: int) -> None:
        self._data, self._settings, random = data, settings, generator(key, "initial")
        shapes = ((data.n_users, settings.dimension), (data.n_items, settings.dimension))
        tables = (random.standard_normal(shape, np.float32) * np.float32(0.01) for shape in shapes)
        self._live = Embeddings(*tables).copy()
        self._unit_scales = np.ones(len(data), np.float32)

    def train_epoch(self, weights: Floats, key: int, erasure: Erasure | None = None) -> None:
        order, negatives = draw_epoch(self._data, key)
        pairs = (self._data.users.take(order), self._data.items.take(order))
        weights, penalty = weights.astype(np.float32, copy=False).take(order), self._settings.regularisation
        if erasure is not None:
            noisy, reversals = erasure.noisy_items.take(order), erasure.reversals.take(order)
            self._sgd_steps(Triples(*pairs, noisy, weights * np.float32(erasure.alpha), reversals), 0.0)
        self._sgd_steps(Triples(*pairs, negatives.take(order), weights, self._unit_scales), penalty)

    def train_denoised_epoch(self, denoiser: Denoiser, key: int) -> None:
        for batch in draw_batches(self._data, _DENOISER_BATCHES, key):
            self._sgd_steps(denoiser.choose_triples(self._live, *batch), self._settings.regularisation)

    def _sgd_steps(self, triples: Triples, penalty: float) -> None:
        sgd_steps(self._live.users, self._live.items, triples, self._settings.learning_rate, penalty)

    def fork(self) -> Self:
        fork = copy.copy(self)
        fork._live = self._live.copy()
        return fork

    @property
    def embeddings(self) -> Embeddings:
        return self._live
