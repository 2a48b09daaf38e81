"""Training in mini-batches with Adam. On its own this is matrix factorisation, as the paper trains it."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from ruleagent.core.arrays import Floats, Ints, kernel
from ruleagent.core.random_streams import generator, stream_key
from ruleagent.core.settings import ModelSettings
from ruleagent.logs.events import Interactions
from ruleagent.models.base import Denoiser, Embeddings, Erasure, Model, Triples, TuningSpace
from ruleagent.models.bpr import add_bpr_gradient
from ruleagent.models.sampling import draw_batches, draw_epoch
from ruleagent.models.simd import cache_aligned_copy

# PyTorch's defaults, so that both back ends take the same steps.
_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-8
# The moments of an idle row decay towards subnormal numbers, which are very slow.
_NEGLIGIBLE = np.float32(1e-30)

BATCHED_MF_SPACE = TuningSpace(
    ModelSettings(
        model="mf", optimiser="adam", steps_per_epoch=8, learning_rate=0.03, regularisation=0.02, epochs=128
    ),
    {
        "regularisation": (0.001, 0.002, 0.005, 0.01, 0.02, 0.04, 0.08, 0.15),
        "learning_rate": (0.01, 0.03, 0.1),
    },
)


class Adam:
    """Adam on a whole table, as the paper's framework runs it: idle rows move too."""

    def __init__(self, table: Floats, rate: float) -> None:
        self.table, self._rate, self._steps = cache_aligned_copy(table), rate, 0
        self.gradient, self._mean, self._square = (cache_aligned_copy(np.zeros_like(table)) for _ in range(3))

    def copy(self) -> "Adam":
        other = Adam(self.table, self._rate)
        other._mean[:], other._square[:], other._steps = self._mean, self._square, self._steps
        return other

    def step(self) -> None:
        """Updates the table from `gradient`, and zeroes that."""
        self._steps += 1
        correction = np.sqrt(1 - _BETA2**self._steps)
        rate = self._rate * correction / (1 - _BETA1**self._steps)
        flat = (self.table.ravel(), self.gradient.ravel(), self._mean.ravel(), self._square.ravel())
        _adam_step(*flat, np.float32(rate), np.float32(_EPSILON * correction))


@kernel
def _adam_step(
    values: Floats, gradient: Floats, mean: Floats, square: Floats, rate: np.float32, epsilon: np.float32
) -> None:
    for k in range(len(values)):
        slope = gradient[k]
        first = np.float32(_BETA1) * mean[k] + np.float32(1 - _BETA1) * slope
        second = np.float32(_BETA2) * square[k] + np.float32(1 - _BETA2) * slope * slope
        values[k] -= rate * first / (np.sqrt(second) + epsilon)
        mean[k] = first if abs(first) > _NEGLIGIBLE else np.float32(0)
        square[k] = second if second > _NEGLIGIBLE else np.float32(0)
        gradient[k] = 0


@kernel
def scatter_add(total: Floats, targets: Ints, table: Floats, sources: Ints, scales: Floats) -> None:
    """`total[targets[n]] += scales[n] * table[sources[n]]`, for each `n` in turn."""
    for n in range(len(targets)):
        target, source, scale = np.uint32(targets[n]), np.uint32(sources[n]), scales[n]
        for k in range(table.shape[1]):
            total[target, k] += scale * table[source, k]


@dataclass(frozen=True, eq=False)
class Batch:
    """The terms of one step's loss. Items are numbered after the users, as in the model's table."""

    # BPR, and then LossEraser's term if there is one.
    terms: list[Triples]
    # Each triple of BPR adds `penalty / 2 * (|u|^2 + |i|^2 + |j|^2)`.
    penalty: float
    # For models that add noise.
    key: int


def batch_triples(
    data: Interactions, pairs: Ints, negatives: Ints, weights: Floats, scales: Floats
) -> Triples:
    """The triples for a mean loss over `pairs`. Those with weight 0 or no negative are left out."""
    used = pairs[(weights[pairs] > 0) & (negatives[pairs] >= 0)]
    items = (data.items[used] + data.n_users, negatives[used] + data.n_users)
    return Triples(data.users[used], *items, (weights[used] / len(pairs)).astype(np.float32), scales[used])


def _batches_per_epoch(data: Interactions, settings: ModelSettings) -> int:
    """How many equal batches an epoch has. Adam would give a last one of a few pairs a full step."""
    return settings.steps_per_epoch or -(-len(data) // (settings.batch_size or len(data)))


def epoch_batches(
    data: Interactions, settings: ModelSettings, weights: Floats, key: int, erasure: Erasure | None
) -> Iterator[Batch]:
    """One epoch's batches of BPR triples, with LossEraser's triples if there is an `erasure`."""
    order, negatives = draw_epoch(data, key)
    terms: list[tuple[Ints, Floats, Floats]] = [(negatives, weights, np.ones(len(data), np.float32))]
    if erasure is not None:
        terms.append((erasure.noisy_items, erasure.alpha * weights, erasure.reversals))
    for number, pairs in enumerate(np.array_split(order, min(_batches_per_epoch(data, settings), len(data)))):
        triples = [batch_triples(data, pairs, *term) for term in terms]
        yield Batch(triples, settings.regularisation / len(pairs), stream_key(key, "step", number))


def initial_table(data: Interactions, dimension: int, key: int) -> Floats:
    """Embeddings of the users and then the items, each by Xavier's uniform initialisation."""
    random = generator(key, "initial")
    tables = [
        random.uniform(-1, 1, (rows, dimension)) * np.sqrt(6 / (rows + dimension))
        for rows in (data.n_users, data.n_items)
    ]
    return np.vstack(tables, dtype=np.float32)


class BatchedModel(Model):
    """A BPR model trained by Adam on one table of users and then items. Subclasses add layers on top."""

    def __init__(self, data: Interactions, settings: ModelSettings, key: int) -> None:
        self._data, self._settings = data, settings
        self.adam = Adam(self._initial_table(key), settings.learning_rate)
        shape = (data.n_users + data.n_items, settings.dimension)
        # Kept between steps, as fresh memory costs more than the arithmetic done in it.
        self._buffers = defaultdict[str, Floats](lambda: cache_aligned_copy(np.zeros(shape, np.float32)))
        self._embeddings: Embeddings | None = None

    def train_epoch(self, weights: Floats, key: int, erasure: Erasure | None = None) -> None:
        self.set_edge_weights(weights)
        for batch in epoch_batches(self._data, self._settings, weights, key, erasure):
            self.set_gradient(batch, self.forward(batch.key))
            self.adam.step()
        self._embeddings = None

    def train_denoised_epoch(self, denoiser: Denoiser, key: int) -> None:
        """One pass in which a denoiser shapes each batch's loss. A graph keeps all its edges."""
        data, settings, offset = self._data, self._settings, self._data.n_users
        for pairs, negatives, step_key in draw_batches(data, _batches_per_epoch(data, settings), key):
            output = self.forward(step_key)
            model = Embeddings(output[:offset], output[offset:])
            chosen = denoiser.choose_triples(model, pairs, negatives, step_key)
            rows = (chosen.users, chosen.positives + offset, chosen.negatives + offset)
            triples = Triples(*rows, chosen.weights / np.float32(len(pairs)), chosen.scales)
            batch = Batch([triples], settings.regularisation / len(pairs), step_key)
            self.set_gradient(batch, output, denoiser.own_gradient(model, chosen))
            self.adam.step()
        self._embeddings = None

    def set_edge_weights(self, weights: Floats) -> None:
        """Lets a graph model weight its edges by the pairs' weights. Other models do nothing."""

    def set_gradient(self, batch: Batch, output: Floats, extra: Floats | None = None) -> None:
        """Sets Adam's gradient to that of the batch's loss, plus a denoiser's `extra` in the output."""
        in_output, rows = self._buffers["gradient"], np.concatenate(batch.terms[0][:3])
        in_output[:] = 0
        if extra is not None:
            every, ones = np.arange(len(rows), dtype=np.int32), np.ones(len(rows), np.float32)
            scatter_add(in_output, rows, extra.reshape(len(rows), -1), every, ones)
        for triples in batch.terms:
            add_bpr_gradient(output, in_output, triples)
        self._backward(in_output, batch)
        penalties = (batch.penalty * np.bincount(rows)).astype(np.float32)
        used = np.flatnonzero(penalties).astype(np.int32)
        scatter_add(self.adam.gradient, used, self.adam.table, used, penalties[used])

    def fork(self) -> Self:
        fork = copy.copy(self)
        fork.adam, fork._buffers = self.adam.copy(), defaultdict(self._buffers.default_factory)
        return fork

    @property
    def embeddings(self) -> Embeddings:
        if self._embeddings is None:
            self._embeddings = Embeddings(*np.split(self.forward(None), [self._data.n_users])).copy()
        return self._embeddings

    def _initial_table(self, key: int) -> Floats:
        return initial_table(self._data, self._settings.dimension, key)

    def forward(self, key: int | None) -> Floats:
        """The output embedding of each user and item. `key` is given in training, for models with noise."""
        return self.adam.table

    def _backward(self, in_output: Floats, batch: Batch) -> None:
        """Sets the table's gradient from the gradient in the last `forward` pass's output."""
        self.adam.gradient[:] = in_output
