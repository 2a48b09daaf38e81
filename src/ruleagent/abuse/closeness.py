"""How much of what is obscure an account shares with its closest others. It ranks, and flags nobody."""

import numpy as np

from ruleagent.abuse.activity import Activity
from ruleagent.abuse.signs import BURST
from ruleagent.core.arrays import Floats, Ints, kernel

_CLOSEST = 5
# In all, and then for each pair of a large log: the other accounts' pairs that are looked at.
_LEAST_WORK, _WORK_PER_PAIR = 200_000_000, 50
_APART_IN_TIME = 0.5


def closeness(activity: Activity) -> Floats:
    """Each shared item counts log(accounts / its accounts), over the fourth root of both accounts' sizes.

    It counts less if they came to it days apart, or rated it differently.
    """
    data, by_item, order = activity.by_user, activity.by_item, activity.item_order
    times = np.zeros(len(data), np.int64) if activity.times is None else activity.times
    ratings = np.zeros(len(data), np.float32)
    if (given := activity.ratings) is not None and (scale := np.nanmax(given) - np.nanmin(given)):
        ratings[:] = np.where(np.isnan(given), np.nanmean(given), given) / scale
    work = max(_LEAST_WORK // len(data), _WORK_PER_PAIR)
    own, others = (data.offsets, data.items, times, ratings), (by_item.offsets, by_item.items)
    return _closeness(*own, *others, times[order], ratings[order], work)


@kernel
def _closeness(
    offsets: Ints,
    items: Ints,
    times: Ints,
    ratings: Floats,
    item_offsets: Ints,
    users: Ints,
    their_times: Ints,
    their_ratings: Floats,
    work: int,
) -> Floats:
    """An account's rarest items come first, until its share of the work is spent."""
    count, counts = len(offsets) - 1, np.diff(item_offsets)
    roots, result = 1 / np.sqrt(np.sqrt(np.diff(offsets))), np.zeros(count)
    shared, touched, best = np.zeros(count, np.float32), np.empty(count, np.int32), np.empty(_CLOSEST)
    for user in range(count):
        start, end = offsets[user], offsets[user + 1]
        left, found = work * (end - start), 0
        for pair in start + np.argsort(counts[items[start:end]], kind="mergesort"):
            item = items[pair]
            left -= counts[item]
            if left < 0:
                break
            rarity = np.log(count / counts[item])
            for place in range(item_offsets[item], item_offsets[item + 1]):
                other, worth = users[place], rarity * (1 - abs(ratings[pair] - their_ratings[place]))
                if other != user and worth > 0:
                    if shared[other] == 0:
                        touched[found] = other
                        found += 1
                    apart = abs(times[pair] - their_times[place]) > BURST
                    shared[other] += worth * (_APART_IN_TIME if apart else 1)
        best[:] = 0
        for near in touched[:found]:
            if shared[near] * roots[near] > best[0]:
                best[0] = shared[near] * roots[near]
                best.sort()
            shared[near] = 0
        result[user] = best.sum() * roots[user]
    return result
