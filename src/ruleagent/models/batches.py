"""An epoch as mini-batches of triples, and the table that training starts from."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ruleagent.core.arrays import Floats, Ints
from ruleagent.core.random_streams import generator, stream
from ruleagent.core.settings import ModelSettings
from ruleagent.data.events import Interactions
from ruleagent.models.base import Erasure
from ruleagent.models.sampling import draw_epoch


@dataclass(frozen=True, eq=False)
class Triples:
    """Rows of the table, for the loss `weight * -log sigmoid(s(u, i) - scale * s(u, j))`."""

    users: Ints
    positives: Ints
    negatives: Ints
    weights: Floats
    scales: Floats

    @classmethod
    def of(
        cls, data: Interactions, pairs: Ints, negatives: Ints, weights: Floats, scales: Floats
    ) -> "Triples":
        """For a mean over `pairs`. Those with weight 0 or no negative are left out."""
        used = pairs[(weights[pairs] > 0) & (negatives[pairs] >= 0)]
        items = (data.items[used] + data.n_users, negatives[used] + data.n_users)
        return cls(data.users[used], *items, (weights[used] / len(pairs)).astype(np.float32), scales[used])


@dataclass(frozen=True, eq=False)
class Batch:
    # BPR, and then LossEraser's term if there is one.
    terms: list[Triples]
    # Each triple of BPR adds `penalty / 2 * (|u|^2 + |i|^2 + |j|^2)`.
    penalty: float
    # For models that add noise.
    key: int


def steps_of(data: Interactions, settings: ModelSettings) -> int:
    """In an epoch. The batches are made equal: Adam would give a last one of a few pairs a full step."""
    return settings.steps_per_epoch or -(-len(data) // (settings.batch_size or len(data)))


def batches(
    data: Interactions, settings: ModelSettings, weights: Floats, key: int, erasure: Erasure | None
) -> Iterator[Batch]:
    order, negatives = draw_epoch(data, key)
    terms: list[tuple[Ints, Floats, Floats]] = [(negatives, weights, np.ones(len(data), np.float32))]
    if erasure is not None:
        terms.append((erasure.noisy_items, erasure.alpha * weights, erasure.reversals))
    for number, pairs in enumerate(np.array_split(order, min(steps_of(data, settings), len(data)))):
        triples = [Triples.of(data, pairs, *term) for term in terms]
        yield Batch(triples, settings.regularisation / len(pairs), stream(key, "step", number))


def initial_table(data: Interactions, dimension: int, key: int) -> Floats:
    """The users and then the items, each by Xavier's uniform initialisation."""
    random = generator(key, "initial")
    tables = [
        random.uniform(-1, 1, (rows, dimension)) * np.sqrt(6 / (rows + dimension))
        for rows in (data.n_users, data.n_items)
    ]
    return np.vstack(tables, dtype=np.float32)
