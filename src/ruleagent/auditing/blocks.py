"""Finds sets of accounts that share a set of items far more than their sizes and popularity explain.

By chance, an account with `d` of the log's `n` pairs has an item with `c` accounts at the odds `d * c / n`.
The search starts from each item in turn, so its cost does not grow with any item's popularity.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import log

import numpy as np

from ruleagent.auditing.activity import Activity, rows_of
from ruleagent.auditing.detection import log_choices
from ruleagent.core.arrays import Floats, Ints, Mask, kernel
from ruleagent.logs.events import Interactions

LEAST_MEMBERS = 4
# An account with more items shares many with anyone, and would cost the square of their number.
MOST_ITEMS = 1000
# Members are at least this share of an item's accounts, or they do not push it.
_LEAST_SHARE = 0.1
# The share of a block's cells that is taken to be filled.
_DENSITY = 0.75
_ROUNDS = 4


def blocks_of(by_user: Interactions, by_item: Interactions) -> Iterator[tuple[Ints, Ints]]:
    """Each block's accounts and items. `by_item` has the same pairs, with the two roles swapped."""
    sizes, counts = np.diff(by_user.offsets), np.diff(by_item.offsets)
    sides = (by_user.offsets, by_user.items, by_item.offsets, by_item.items)
    eligible = sizes <= MOST_ITEMS
    scratch = np.zeros(max(len(sizes), len(counts)), np.int32), np.zeros(max(len(sizes), len(counts)))
    covered, seen = np.zeros(len(counts), bool), set()
    for seed in np.argsort(counts, kind="stable"):
        if counts[seed] >= LEAST_MEMBERS and not covered[seed]:
            members, items = _grow(seed, *sides, eligible, *scratch)
            if len(items) and (key := (members.tobytes(), items.tobytes())) not in seen:
                seen.add(key)
                # Other accounts of an item may be a block of their own.
                covered[items[counts[items] < 2 * len(members)]] = True
                yield members, items


@kernel
def _grow(
    seed: int,
    user_offsets: Ints,
    items_of: Ints,
    item_offsets: Ints,
    users_of: Ints,
    eligible: Mask,
    hits: Ints,
    sums: Floats,
) -> tuple[Ints, Ints]:
    """From the accounts that have both `seed` and its most surprising companion, choose each side in turn."""
    members = users_of[item_offsets[seed] : item_offsets[seed + 1]]
    members = members[eligible[members]]
    companion = _companion(seed, members, user_offsets, items_of, item_offsets, hits, sums)
    items = members[:0]
    if companion < 0:
        return items, items
    members = np.intersect1d(members, users_of[item_offsets[companion] : item_offsets[companion + 1]])
    for _ in range(_ROUNDS):
        items = _best_side(members, user_offsets, items_of, item_offsets, hits, sums)
        items = items[_LEAST_SHARE * (item_offsets[items + 1] - item_offsets[items]) <= len(members)]
        before = members
        members = _best_side(items, item_offsets, users_of, user_offsets, hits, sums)
        members = members[eligible[members]]
        if len(members) < LEAST_MEMBERS:
            return items[:0], items[:0]
        if np.array_equal(before, members):
            break
    return members, items


@kernel
def _tally(rows: Ints, offsets: Ints, cells: Ints, hits: Ints, sums: Floats) -> tuple[Ints, Ints, Floats]:
    """The columns that `rows` touch, how many do, and the sum of the logarithms of those rows' sizes."""
    touched = np.empty((offsets[rows + 1] - offsets[rows]).sum(), np.int32)
    count = 0
    for row in rows:
        size = np.log(offsets[row + 1] - offsets[row])
        for column in cells[offsets[row] : offsets[row + 1]]:
            if hits[column] == 0:
                touched[count] = column
                count += 1
            hits[column] += 1
            sums[column] += size
    touched = touched[:count]
    found = touched, hits[touched], sums[touched]
    hits[touched] = 0
    sums[touched] = 0
    return found


@kernel
def _companion(
    seed: int, members: Ints, user_offsets: Ints, items_of: Ints, item_offsets: Ints, hits: Ints, sums: Floats
) -> int:
    best, most, total = -1, 0.0, len(members)
    items, shared, sizes = _tally(members, user_offsets, items_of, hits, sums)
    for place, item in enumerate(items):
        count, some = item_offsets[item + 1] - item_offsets[item], shared[place]
        if item != seed and some >= max(LEAST_MEMBERS - 1, _LEAST_SHARE * count):
            ways = some * (1 + np.log(total / some))
            surprise = some * np.log(len(items_of) / count) - sizes[place] - ways
            if surprise > most:
                best, most = item, surprise
    return best


@kernel
def _best_side(rows: Ints, offsets: Ints, cells: Ints, other_offsets: Ints, hits: Ints, sums: Floats) -> Ints:
    """The columns whose cells in `rows` are worth more than it costs to name them."""
    columns, shared, sizes = _tally(rows, offsets, cells, hits, sums)
    kept, cost = np.zeros(len(columns), np.bool_), np.log(len(other_offsets) / LEAST_MEMBERS)
    for place, column in enumerate(columns):
        if 2 * shared[place] >= len(rows):
            size = other_offsets[column + 1] - other_offsets[column]
            gain = shared[place] * np.log(_DENSITY * len(cells) / size) - sizes[place]
            kept[place] = gain + (len(rows) - shared[place]) * np.log(1 - _DENSITY) > cost
    return np.sort(columns[kept])


# MERGED A block of accounts, with the obscure items that they share.

_FULLEST = 0.95
# Of the times that chance alone would fill a cell. More is as good as certain, and would overflow.
_MOST_EXPECTED = 5


class Group:
    def __init__(self, activity: Activity, members: Ints, items: Ints) -> None:
        self.activity, data = activity, activity.by_user
        own = rows_of(data, members)
        cells = own[np.isin(data.items[own], items)]
        # Hits are camouflage or a fashion, and whoever came in by those alone is no member.
        items = items[self._outside(items, cells) <= activity.hit_count]
        cells = cells[np.isin(data.items[cells], items)]
        holders, held = np.unique(data.users[cells], return_counts=True)
        self.members = holders[held >= max(len(items) / 2, 2)]
        # The members' pairs with its items, and with all others.
        self.cells = cells[np.isin(data.users[cells], self.members)]
        self.fillers = np.setdiff1d(rows_of(data, self.members), self.cells, assume_unique=True)
        outside = self._outside(items, self.cells)
        # The least known first, each with the number of its other accounts.
        self.items, self.outside = items[np.argsort(outside, kind="stable")], np.sort(outside)
        self.size = len(self.members) * len(items)

    def _outside(self, items: Ints, cells: Ints) -> Ints:
        places = np.searchsorted(items, self.activity.by_user.items[cells])
        return np.asarray(self.activity.counts[items] - np.bincount(places, minlength=len(items)))

    @cached_property
    def of_outsiders(self) -> Ints:
        """The other accounts' pairs with its items."""
        pairs = self.activity.item_order[rows_of(self.activity.by_item, self.items)]
        return pairs[~np.isin(self.activity.by_user.users[pairs], self.members)]

    def surprise(self) -> float:
        """Against chance, less what it costs to name its accounts and its items."""
        data, counts, sizes = self.activity.by_user, self.activity.counts, self.activity.sizes
        filled, gaps = min(len(self.cells) / self.size, _FULLEST), self.size - len(self.cells)
        expected = sizes[data.users[self.cells]] * counts[data.items[self.cells]] / len(data)
        by_chance = np.log(np.expm1(expected.clip(max=_MOST_EXPECTED))).sum()
        by_chance -= sizes[self.members].sum() * counts[self.items].sum() / len(data)
        naming = log_choices(data.n_users, len(self.members)) + log_choices(data.n_items, len(self.items))
        return float(len(self.cells) * log(filled) + gaps * log(1 - filled) - by_chance - naming)


# MERGED What is usual in a log, to hold its groups against.

_LEAST_FILLERS, _LONG_HISTORY = 5, 50


@dataclass(frozen=True, eq=False)
class Norms:
    activity: Activity

    def popularity(self, counts: Ints) -> Floats:
        """In standard deviations of the items that are no hits."""
        mean, deviation = self._popularities
        return np.asarray((np.log1p(counts) - mean) / deviation)

    @cached_property
    def _popularities(self) -> tuple[float, float]:
        logs = np.log1p(self.activity.counts[self.activity.not_hits])
        return float(logs.mean()), float(logs.std()) or np.inf

    @cached_property
    def leaning(self) -> float:
        """The popularity of the median account's items, hits and its own part aside."""
        data, plain = self.activity.by_user, self.activity.not_hits
        sizes = np.bincount(data.users, plain[data.items])
        totals = np.bincount(data.users, (plain * self.popularity(self.activity.counts - 1))[data.items])
        enough = sizes >= _LEAST_FILLERS
        return max(float(np.median(totals[enough] / sizes[enough])), 0) if enough.any() else 0.0

    @cached_property
    def large_size(self) -> float:
        return max(float(np.quantile(self.activity.sizes, 0.9)), _LONG_HISTORY)

    @cached_property
    def coincidence(self) -> tuple[float, float]:
        """The odds that two picks are one item, hits aside: if they are blind, and if they follow the log."""
        counts = self.activity.counts[self.activity.not_hits]
        return 1 / len(counts), float(((counts / counts.sum()) ** 2).sum())

    @cached_property
    def sorted_times(self) -> Ints:
        assert self.activity.times is not None
        return np.sort(self.activity.times)

    @cached_property
    def extreme_ratings(self) -> dict[float, float]:
        """The top and the bottom of the scale, each with its share of the pairs."""
        ratings = self.activity.ratings
        assert ratings is not None
        return {
            float(end): float((ratings == end).mean()) for end in (np.nanmax(ratings), np.nanmin(ratings))
        }
