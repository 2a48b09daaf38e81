"""Random draws for training. Each is a pure function of a key and a counter."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ruleagent.core.arrays import Floats, Ints, kernel
from ruleagent.core.random_streams import generator, stream
from ruleagent.core.settings import ModelSettings
from ruleagent.logs.events import Interactions
from ruleagent.models.base import Erasure


def draw_epoch(data: Interactions, key: int) -> tuple[Ints, Ints]:
    """The order in which the pairs train, and each pair's negative."""
    order = shuffled(len(data), stream(key, "order"))
    negatives = draw_unseen(data.users, data.offsets, data.items, data.n_items, stream(key, "negatives"))
    return order, negatives


def draw_steps(data: Interactions, steps: int, key: int) -> Iterator[tuple[Ints, Ints, int]]:
    """An epoch in parts: for each, the pairs that have a negative, those negatives, and a key."""
    order, negatives = draw_epoch(data, key)
    for number, pairs in enumerate(np.array_split(order[negatives[order] >= 0], min(steps, len(data)))):
        if len(pairs):
            yield pairs, negatives[pairs], stream(key, "step", number)


@kernel
def draw_below(bound: int, key: int, counter: int) -> int:
    """A uniform integer in [0, bound), by SplitMix64."""
    z = np.uint64(key) + np.uint64(counter + 1) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    z ^= z >> np.uint64(31)
    return int(np.int64(((z >> np.uint64(32)) * np.uint64(bound)) >> np.uint64(32)))


@kernel
def draw_unseen(users: Ints, offsets: Ints, items: Ints, n_items: int, key: int) -> Ints:
    """For each of `users` (sorted), a uniform item that they have no pair with; -1 if they have them all."""
    drawn = np.empty(len(users), np.int32)
    last_seen_by = np.full(n_items, -1, np.int32)
    for index in range(len(users)):
        user = users[index]
        if index == 0 or user != users[index - 1]:
            for pair in range(offsets[user], offsets[user + 1]):
                last_seen_by[items[pair]] = user
        item = draw_below(n_items, key, 2 * index)
        if last_seen_by[item] == user:
            item = _draw_exactly(items[offsets[user] : offsets[user + 1]], n_items, key, 2 * index + 1)
        drawn[index] = item
    return drawn


@kernel
def _draw_exactly(seen: Ints, n_items: int, key: int, counter: int) -> int:
    """The k-th unseen item, by bisection, so that a long history never causes retries."""
    if len(seen) == n_items:
        return -1
    k = draw_below(n_items - len(seen), key, counter)
    low, high = 0, len(seen)
    while low < high:
        middle = (low + high) >> 1
        if seen[middle] - middle <= k:
            low = middle + 1
        else:
            high = middle
    return k + low


@kernel
def shuffled(count: int, key: int) -> Ints:
    order = np.arange(count, dtype=np.int32)
    for last in range(count - 1, 0, -1):
        other = draw_below(last + 1, key, last)
        order[last], order[other] = order[other], order[last]
    return order


# MERGED An epoch as mini-batches of triples, and the table that training starts from.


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
