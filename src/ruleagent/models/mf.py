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
from ruleagent.models.base import Embeddings, Erasure, Model, StepMaker, TuningSpace
from ruleagent.models.bpr import descend
from ruleagent.models.sampling import draw_epoch, draw_steps

_INITIAL_SPREAD = 0.01
# It steps after every pair, but a denoiser compares the losses of a batch.
_STEPS_PER_EPOCH = 16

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
        random = generator(key, "initial")
        tables = (
            random.standard_normal((rows, settings.dimension), np.float32) * np.float32(_INITIAL_SPREAD)
            for rows in (data.n_users, data.n_items)
        )
        self._data = data
        self._settings = settings
        self._live = Embeddings(*tables).copy()
        self._unit_scales = np.ones(len(data), np.float32)

    def train_epoch(self, weights: Floats, key: int, erasure: Erasure | None = None) -> None:
        data, live, rate = self._data, self._live, self._settings.learning_rate
        order, negatives = draw_epoch(data, key)
        pairs = (live.users, live.items, data.users.take(order), data.items.take(order))
        weights = weights.astype(np.float32, copy=False).take(order)
        if erasure is not None:
            noisy, reversals = erasure.noisy_items.take(order), erasure.reversals.take(order)
            descend(*pairs, noisy, weights * np.float32(erasure.alpha), reversals, rate, 0.0)
        descend(
            *pairs, negatives.take(order), weights, self._unit_scales, rate, self._settings.regularisation
        )

    def learn_epoch(self, make_step: StepMaker, key: int) -> None:
        live, settings = self._live, self._settings
        for batch in draw_steps(self._data, _STEPS_PER_EPOCH, key):
            step = make_step(live, *batch)
            triples = (step.users, step.positives, step.negatives, step.weights)
            descend(
                live.users,
                live.items,
                *triples,
                self._unit_scales,
                settings.learning_rate,
                settings.regularisation,
            )

    def fork(self) -> Self:
        fork = copy.copy(self)
        fork._live = self._live.copy()
        return fork

    @property
    def embeddings(self) -> Embeddings:
        return self._live
