"""Matrix factorisation as the paper trains it: mini-batches, Adam on whole tables, Xavier initialisation."""

import copy
from typing import Self

import numpy as np

from ruleagent.arrays import Floats, Ints, kernel
from ruleagent.data.events import Interactions
from ruleagent.models.base import Embeddings, Erasure, Model, ModelSettings
from ruleagent.models.sampling import draw_unseen, shuffled
from ruleagent.runtime import generator, stream

_MEAN_DECAY, _SQUARE_DECAY, _EPSILON = 0.9, 0.999, 1e-8
# The moments of an idle row decay towards subnormal numbers, which are very slow.
_NEGLIGIBLE = np.float32(1e-30)


class Adam:
    """One table, with its moments. Gradients are added to `gradient`, and `step` spends them."""

    def __init__(self, table: Floats, rate: float) -> None:
        self.table, self._rate, self._steps = table, rate, 0
        self.gradient, self._mean, self._square = (np.zeros_like(table) for _ in range(3))

    def step(self) -> None:
        self._steps += 1
        spread = np.sqrt(1 - _SQUARE_DECAY**self._steps)
        rate = self._rate * spread / (1 - _MEAN_DECAY**self._steps)
        flat = (self.table.ravel(), self.gradient.ravel(), self._mean.ravel(), self._square.ravel())
        _adam_step(*flat, np.float32(rate), np.float32(_EPSILON * spread))


class AdamFactorisation(Model):
    def __init__(self, data: Interactions, settings: ModelSettings, key: int) -> None:
        random, width = generator(key, "initial"), settings.dimension
        tables = [
            random.uniform(-1, 1, (rows, width)) * np.sqrt(6 / (rows + width))
            for rows in (data.n_users, data.n_items)
        ]
        self._data, self._settings = data, settings
        self._adam = Adam(np.vstack(tables).astype(np.float32), settings.learning_rate)

    def train_epoch(self, weights: Floats, key: int, erasure: Erasure | None = None) -> None:
        data, adam, size = self._data, self._adam, self._settings.batch_size
        order = shuffled(len(data), stream(key, "order"))
        negatives = draw_unseen(data.users, data.offsets, data.items, data.n_items, stream(key, "negatives"))
        tables = (*self._halves(adam.table), *self._halves(adam.gradient))
        weights, ones = weights.astype(np.float32, copy=False), np.ones(len(data), np.float32)
        terms = [(negatives, weights, ones, self._settings.regularisation)]
        if erasure is not None:
            terms.append((erasure.noisy_items, weights * np.float32(erasure.alpha), erasure.reversals, 0.0))
        for start in range(0, len(data), size):
            for term in terms:
                add_gradient(*tables, order[start : start + size], data.users, data.items, *term)
            adam.step()

    def _halves(self, table: Floats) -> tuple[Floats, Floats]:
        return table[: self._data.n_users], table[self._data.n_users :]

    def fork(self) -> Self:
        fork = copy.copy(self)
        fork._adam = copy.deepcopy(self._adam)
        return fork

    @property
    def embeddings(self) -> Embeddings:
        return Embeddings(*self._halves(self._adam.table))

    @property
    def live_embeddings(self) -> Embeddings:
        return self.embeddings


@kernel
def add_gradient(
    user_table: Floats,
    item_table: Floats,
    user_gradient: Floats,
    item_gradient: Floats,
    batch: Ints,
    users: Ints,
    positives: Ints,
    negatives: Ints,
    weights: Floats,
    scales: Floats,
    regularisation: float,
) -> None:
    """Of the mean over the batch of the loss that `bpr.descend` states."""
    penalty = np.float32(regularisation / len(batch))
    for pair in batch:
        if weights[pair] == 0 or negatives[pair] < 0:
            continue
        u, i, j, scale = users[pair], positives[pair], negatives[pair], scales[pair]
        margin = np.float32(0)
        for k in range(user_table.shape[1]):
            margin += user_table[u, k] * (item_table[i, k] - scale * item_table[j, k])
        pull = np.float32(weights[pair] / (1 + np.exp(min(margin, np.float32(60)))) / len(batch))
        for k in range(user_table.shape[1]):
            user, positive, negative = user_table[u, k], item_table[i, k], item_table[j, k]
            user_gradient[u, k] += penalty * user - pull * (positive - scale * negative)
            item_gradient[i, k] += penalty * positive - pull * user
            item_gradient[j, k] += penalty * negative + pull * scale * user


@kernel
def _adam_step(
    values: Floats, gradient: Floats, mean: Floats, square: Floats, rate: np.float32, epsilon: np.float32
) -> None:
    for k in range(len(values)):
        slope = gradient[k]
        first = np.float32(_MEAN_DECAY) * mean[k] + np.float32(1 - _MEAN_DECAY) * slope
        second = np.float32(_SQUARE_DECAY) * square[k] + np.float32(1 - _SQUARE_DECAY) * slope * slope
        values[k] -= rate * first / (np.sqrt(second) + epsilon)
        mean[k] = first if abs(first) > _NEGLIGIBLE else np.float32(0)
        square[k] = second if second > _NEGLIGIBLE else np.float32(0)
        gradient[k] = 0
