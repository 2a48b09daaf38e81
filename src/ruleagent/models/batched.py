"""Training in mini-batches with Adam. On its own this is matrix factorisation, as the paper trains it."""

import copy
from typing import Self

import numpy as np

from ruleagent.core.arrays import Floats, Ints, kernel
from ruleagent.core.settings import ModelSettings
from ruleagent.logs.events import Interactions
from ruleagent.models.base import Embeddings, Erasure, Model, StepMaker, TuningSpace
from ruleagent.models.sampling import Batch, Triples, batches, draw_steps, initial_table, steps_of
from ruleagent.models.simd import aligned, prefetch

# MERGED Adam on a whole table, as the paper's framework runs it: idle rows move too.

_MEAN_DECAY, _SQUARE_DECAY, _EPSILON = 0.9, 0.999, 1e-8
# The moments of an idle row decay towards subnormal numbers, which are very slow.
_NEGLIGIBLE = np.float32(1e-30)


class Adam:
    """One table, with its moments. Gradients are added to `gradient`, and `step` spends them."""

    def __init__(self, table: Floats, rate: float) -> None:
        self.table, self._rate, self._steps = aligned(table), rate, 0
        self.gradient, self._mean, self._square = (aligned(np.zeros_like(table)) for _ in range(3))

    def copy(self) -> "Adam":
        other = Adam(self.table, self._rate)
        other._mean[:], other._square[:], other._steps = self._mean, self._square, self._steps
        return other

    def step(self) -> None:
        self._steps += 1
        spread = np.sqrt(1 - _SQUARE_DECAY**self._steps)
        rate = self._rate * spread / (1 - _MEAN_DECAY**self._steps)
        flat = (self.table.ravel(), self.gradient.ravel(), self._mean.ravel(), self._square.ravel())
        _adam_step(*flat, np.float32(rate), np.float32(_EPSILON * spread))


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


_STEPS_AHEAD = 4

BATCHED_MF_SPACE = TuningSpace(
    ModelSettings(
        model="mf", optimiser="adam", steps_per_epoch=8, learning_rate=0.03, regularisation=0.02, epochs=128
    ),
    {
        "regularisation": (0.001, 0.002, 0.005, 0.01, 0.02, 0.04, 0.08, 0.15),
        "learning_rate": (0.01, 0.03, 0.1),
    },
)


class BatchedModel(Model):
    """One table holds the users and then the items. A subclass says how it becomes the output embeddings."""

    def __init__(self, data: Interactions, settings: ModelSettings, key: int) -> None:
        self._data, self._settings, self._nodes = data, settings, data.n_users + data.n_items
        self.adam = Adam(self._initial(key), settings.learning_rate)
        self._buffers: dict[str, Floats] = {}
        self._embeddings: Embeddings | None = None

    def train_epoch(self, weights: Floats, key: int, erasure: Erasure | None = None) -> None:
        self.use_weights(weights)
        for batch in batches(self._data, self._settings, weights, key, erasure):
            self.set_gradient(batch)
            self.adam.step()
        self._embeddings = None

    def learn_epoch(self, make_step: StepMaker, key: int) -> None:
        """A denoiser shapes the loss alone, so a graph keeps all its edges."""
        users = self._data.n_users
        for pairs, negatives, step_key in draw_steps(self._data, steps_of(self._data, self._settings), key):
            output = self._output(step_key)
            step = make_step(Embeddings(output[:users], output[users:]), pairs, negatives, step_key)
            rows = (step.users, step.positives + users, step.negatives + users)
            triples = Triples(*rows, step.weights / np.float32(len(pairs)), np.ones_like(step.weights))
            batch = Batch([triples], self._settings.regularisation / len(pairs), step_key)
            self._set_gradient(batch, output, step.slopes)
            self.adam.step()
        self._embeddings = None

    def use_weights(self, weights: Floats) -> None:
        """For models in which weights shape more than the loss."""

    def set_gradient(self, batch: Batch) -> None:
        self._set_gradient(batch, self._output(batch.key), None)

    def _set_gradient(self, batch: Batch, output: Floats, further: Floats | None) -> None:
        slope, bpr = self._buffer("slope"), batch.terms[0]
        slope[:] = 0
        if further is not None:
            for rows, slopes in zip((bpr.users, bpr.positives, bpr.negatives), further, strict=True):
                _add_to_rows(slope, rows, slopes)
        for term in batch.terms:
            _add_slopes(output, slope, term.users, term.positives, term.negatives, term.weights, term.scales)
        self._backward(slope, batch)
        uses = np.bincount(np.concatenate([bpr.users, bpr.positives, bpr.negatives]), minlength=self._nodes)
        _add_scaled_rows(self.adam.gradient, self.adam.table, (batch.penalty * uses).astype(np.float32))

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

    def _initial(self, key: int) -> Floats:
        return initial_table(self._data, self._settings.dimension, key)

    def _output(self, key: int | None) -> Floats:
        """A row for each user and item. `key` is given in training, for models that add noise."""
        return self.adam.table

    def _backward(self, slope: Floats, batch: Batch) -> None:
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
def _add_to_rows(total: Floats, rows: Ints, values: Floats) -> None:
    for index in range(len(rows)):
        row = np.uint32(rows[index])
        for k in range(values.shape[1]):
            total[row, k] += values[index, k]


@kernel
def _add_scaled_rows(total: Floats, table: Floats, factors: Floats) -> None:
    for row in range(len(factors)):
        if factors[row] != 0:
            for k in range(table.shape[1]):
                total[row, k] += factors[row] * table[row, k]
