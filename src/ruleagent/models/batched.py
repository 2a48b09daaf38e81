"""Training in mini-batches with Adam. On its own this is matrix factorisation, as the paper trains it."""

import copy
from dataclasses import dataclass
from typing import Self

import numpy as np

from ruleagent.arrays import Floats, Ints, kernel
from ruleagent.data.events import Interactions
from ruleagent.models.adam import Adam
from ruleagent.models.base import Embeddings, Erasure, Model, ModelSettings
from ruleagent.models.memory import aligned, prefetch
from ruleagent.models.sampling import draw_unseen, shuffled
from ruleagent.runtime import generator, stream

_STEPS_AHEAD = 4


@dataclass(frozen=True, eq=False)
class Triples:
    """Rows of the table, for the loss `weight * -log sigmoid(s(u, i) - scale * s(u, j))`."""

    users: Ints
    positives: Ints
    negatives: Ints
    weights: Floats
    scales: Floats


class BatchedModel(Model):
    """One table holds the users and then the items. A subclass says how it becomes the output embeddings."""

    def __init__(self, data: Interactions, settings: ModelSettings, key: int) -> None:
        self._data, self._settings, self._nodes = data, settings, data.n_users + data.n_items
        self.adam = Adam(self._initial(generator(key, "initial")).astype(np.float32), settings.learning_rate)
        self._buffers: dict[str, Floats] = {}
        self._embeddings: Embeddings | None = None

    def train_epoch(self, weights: Floats, key: int, erasure: Erasure | None = None) -> None:
        data, size = self._data, self._settings.batch_size
        self.use_weights(weights)
        order = shuffled(len(data), stream(key, "order"))
        negatives = draw_unseen(data.users, data.offsets, data.items, data.n_items, stream(key, "negatives"))
        ones = np.ones(len(data), np.float32)
        # Equal batches: Adam would give a last one of a few pairs a full step.
        for number, batch in enumerate(np.array_split(order, -(-len(data) // size))):
            terms = [self.triples(batch, negatives, weights, ones)]
            if erasure is not None:
                terms.append(
                    self.triples(batch, erasure.noisy_items, weights, erasure.reversals, erasure.alpha)
                )
            self.add_gradient(terms, self._settings.regularisation / len(batch), stream(key, "step", number))
            self.adam.step()
        self._embeddings = None

    def use_weights(self, weights: Floats) -> None:
        """For models in which weights shape more than the loss."""

    def triples(
        self, batch: Ints, negatives: Ints, weights: Floats, scales: Floats, factor: float = 1
    ) -> Triples:
        """For a mean over the batch. Pairs with weight 0 or no negative are left out."""
        data, used = self._data, batch[(weights[batch] > 0) & (negatives[batch] >= 0)]
        shares = (weights[used] * (factor / len(batch))).astype(np.float32)
        items = (data.items[used] + data.n_users, negatives[used] + data.n_users)
        return Triples(data.users[used], *items, shares, scales[used])

    def add_gradient(self, terms: list[Triples], penalty: float, key: int) -> None:
        """The first term is BPR. Each of its triples also adds `penalty / 2 * (|u|^2 + |i|^2 + |j|^2)`."""
        output, slope, bpr = self._output(key), self._buffer("slope"), terms[0]
        slope[:] = 0
        for term in terms:
            _add_slopes(output, slope, term.users, term.positives, term.negatives, term.weights, term.scales)
        self._backward(slope, bpr)
        uses = np.bincount(np.concatenate([bpr.users, bpr.positives, bpr.negatives]), minlength=self._nodes)
        _add_scaled_rows(self.adam.gradient, self.adam.table, (penalty * uses).astype(np.float32))

    def fork(self) -> Self:
        fork = copy.copy(self)
        fork.adam, fork._buffers = self.adam.copy(), {}
        return fork

    @property
    def embeddings(self) -> Embeddings:
        if self._embeddings is None:
            output, users = self._output(None), self._data.n_users
            self._embeddings = Embeddings(output[:users], output[users:]).copy()
        return self._embeddings

    @property
    def live_embeddings(self) -> Embeddings:
        return self.embeddings

    def _initial(self, random: np.random.Generator) -> Floats:
        """Xavier's uniform initialisation, for the users and for the items."""
        width, sizes = self._settings.dimension, (self._data.n_users, self._data.n_items)
        return np.vstack(
            [random.uniform(-1, 1, (rows, width)) * np.sqrt(6 / (rows + width)) for rows in sizes]
        )

    def _output(self, key: int | None) -> Floats:
        """A row for each user and item. `key` is given in training, for models that add noise."""
        return self.adam.table

    def _backward(self, slope: Floats, batch: Triples) -> None:
        """Set the table's gradient from that of the last output."""
        self.adam.gradient[:] = slope

    def _buffer(self, name: str) -> Floats:
        """Kept between steps, as fresh memory costs more than the arithmetic done in it."""
        if name not in self._buffers:
            self._buffers[name] = aligned(np.zeros((self._nodes, self._settings.dimension), np.float32))
        return self._buffers[name]


@kernel
def _add_slopes(
    output: Floats,
    slope: Floats,
    users: Ints,
    positives: Ints,
    negatives: Ints,
    weights: Floats,
    scales: Floats,
) -> None:
    for step in range(len(users)):
        soon = min(step + _STEPS_AHEAD, len(users) - 1)
        for row in (users[soon], positives[soon], negatives[soon]):
            prefetch(output, row)
            prefetch(slope, row)
        u, i, j = np.uint32(users[step]), np.uint32(positives[step]), np.uint32(negatives[step])
        scale, margin = scales[step], np.float32(0)
        for k in range(output.shape[1]):
            margin += output[u, k] * (output[i, k] - scale * output[j, k])
        pull = weights[step] / (np.float32(1) + np.exp(min(margin, np.float32(60))))
        for k in range(output.shape[1]):
            slope[u, k] -= pull * (output[i, k] - scale * output[j, k])
        for k in range(output.shape[1]):
            slope[i, k] -= pull * output[u, k]
        for k in range(output.shape[1]):
            slope[j, k] += pull * scale * output[u, k]


@kernel
def _add_scaled_rows(total: Floats, table: Floats, factors: Floats) -> None:
    for row in range(len(factors)):
        if factors[row] != 0:
            for k in range(table.shape[1]):
                total[row, k] += factors[row] * table[row, k]
