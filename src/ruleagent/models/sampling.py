"""Random draws for training. Each is a pure function of a key and a counter."""

from collections.abc import Iterator

import numpy as np

from ruleagent.core.arrays import Ints, kernel
from ruleagent.core.random_streams import stream_key
from ruleagent.logs.events import Interactions


def draw_epoch(data: Interactions, key: int) -> tuple[Ints, Ints]:
    """The order in which the pairs train, and each pair's negative."""
    order = random_permutation(len(data), stream_key(key, "order"))
    negatives = draw_unseen(data.users, data.offsets, data.items, data.n_items, stream_key(key, "negatives"))
    return order, negatives


def draw_batches(data: Interactions, steps: int, key: int) -> Iterator[tuple[Ints, Ints, int]]:
    """An epoch in `steps` batches: for each, its pairs that have a negative, those negatives, and a key."""
    order, negatives = draw_epoch(data, key)
    for number, pairs in enumerate(np.array_split(order[negatives[order] >= 0], min(steps, len(data)))):
        if len(pairs):
            yield pairs, negatives[pairs], stream_key(key, "step", number)


@kernel
def _draw_below(bound: int, key: int, counter: int) -> int:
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
        item = _draw_below(n_items, key, 2 * index)
        if last_seen_by[item] == user:
            item = _draw_by_bisection(items[offsets[user] : offsets[user + 1]], n_items, key, 2 * index + 1)
        drawn[index] = item
    return drawn


@kernel
def _draw_by_bisection(seen: Ints, n_items: int, key: int, counter: int) -> int:
    """A uniform item that is not in `seen` (sorted), or -1. Bisection spares a long history any retries."""
    if len(seen) == n_items:
        return -1
    k = _draw_below(n_items - len(seen), key, counter)
    low, high = 0, len(seen)
    while low < high:
        middle = (low + high) >> 1
        if seen[middle] - middle <= k:
            low = middle + 1
        else:
            high = middle
    return k + low


@kernel
def random_permutation(count: int, key: int) -> Ints:
    """The numbers below `count`, in an order that `key` alone decides (a Fisher-Yates shuffle)."""
    order = np.arange(count, dtype=np.int32)
    for last in range(count - 1, 0, -1):
        other = _draw_below(last + 1, key, last)
        order[last], order[other] = order[other], order[last]
    return order
