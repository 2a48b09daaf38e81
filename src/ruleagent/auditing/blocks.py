"""Finds dense blocks: sets of accounts that share a set of items far more than their degrees explain.

By chance, an account with `d` of the log's `n` pairs has an item with `c` accounts at the odds `d * c / n`.
The search starts from each item in turn, so its cost does not grow with any item's popularity.
"""

from collections.abc import Iterator
from functools import cached_property
from math import lgamma, log

import numpy as np

from ruleagent.auditing.activity import Activity, pair_indices
from ruleagent.core.arrays import Floats, Ints, Mask, kernel

# The smallest ring that is looked for. Fewer accounts share items too easily by chance.
_LEAST_MEMBERS = 4
# An account with more items shares many with anyone, and would cost the square of their number.
_MOST_ITEMS = 1000
# Members are at least this share of an item's accounts, or they do not push it.
_LEAST_SHARE = 0.1
# The share of a block's cells that the search assumes to be filled, and the most that its score assumes.
_DENSITY, _HIGHEST_DENSITY = 0.75, 0.95
# The alternation between items and accounts need not converge, so it is cut off.
_ROUNDS = 4
# A cell that chance alone would fill more times is as good as certain, and would overflow.
_MOST_EXPECTED = 5

# A sparse binary matrix: the offsets of its rows, and the column of each cell.
_Csr = tuple[Ints, Ints]
# A count and a sum for each column, which are zero between calls.
_Scratch = tuple[Ints, Floats]


class Block:
    """A set of accounts, and the long-tail items that they share."""

    def __init__(self, activity: Activity, members: Ints, items: Ints) -> None:
        self.activity, data = activity, activity.by_user
        own = pair_indices(data, members)
        cells = own[np.isin(data.items[own], items)]
        # Hits are camouflage or a fashion, and whoever came in by those alone is no member.
        items = items[self._count_outsiders(items, cells) <= activity.hit_threshold]
        cells = cells[np.isin(data.items[cells], items)]
        holders, held = np.unique(data.users[cells], return_counts=True)
        self.members = holders[held >= max(len(items) / 2, 2)]
        # The members' pairs with the block's items, and with all others.
        self.cells = cells[np.isin(data.users[cells], self.members)]
        self.fillers = np.setdiff1d(pair_indices(data, self.members), self.cells, assume_unique=True)
        outsiders = self._count_outsiders(items, self.cells)
        # The least known first, each with the number of its other accounts.
        self.items, self.outsiders = items[np.argsort(outsiders, kind="stable")], np.sort(outsiders)
        self.area = len(self.members) * len(items)

    def _count_outsiders(self, items: Ints, cells: Ints) -> Ints:
        """For each of the sorted `items`, the number of its pairs that are not among `cells`."""
        places = np.searchsorted(items, self.activity.by_user.items[cells])
        return np.asarray(self.activity.item_degrees[items] - np.bincount(places, minlength=len(items)))

    @cached_property
    def outsider_pairs(self) -> Ints:
        """The indices of the pairs that other accounts have with the block's items."""
        pairs = self.activity.item_order[pair_indices(self.activity.by_item, self.items)]
        return pairs[~np.isin(self.activity.by_user.users[pairs], self.members)]

    @cached_property
    def surprise(self) -> float:
        """The log-likelihood ratio against chance, less the cost of selecting its members and items."""
        data, counts, sizes = self.activity.by_user, self.activity.item_degrees, self.activity.user_degrees
        filled, gaps = min(len(self.cells) / self.area, _HIGHEST_DENSITY), self.area - len(self.cells)
        expected = sizes[data.users[self.cells]] * counts[data.items[self.cells]] / len(data)
        by_chance = np.log(np.expm1(expected.clip(max=_MOST_EXPECTED))).sum()
        by_chance -= sizes[self.members].sum() * counts[self.items].sum() / len(data)
        ways = _log_binomial(data.n_users, len(self.members)) + _log_binomial(data.n_items, len(self.items))
        return float(len(self.cells) * log(filled) + gaps * log(1 - filled) - by_chance - ways)


def _log_binomial(among: int, chosen: int) -> float:
    return lgamma(among + 1) - lgamma(chosen + 1) - lgamma(among - chosen + 1)


def find_blocks(activity: Activity) -> Iterator[Block]:
    """Yields the distinct blocks that chance does not explain, grown from each item, the rarest first."""
    by_user, by_item = ((data.offsets, data.items) for data in (activity.by_user, activity.by_item))
    counts, eligible = activity.item_degrees, activity.user_degrees <= _MOST_ITEMS
    longest = max(len(eligible), len(counts))
    scratch = np.zeros(longest, np.int32), np.zeros(longest)
    covered, seen = np.zeros(len(counts), bool), set()
    for seed in np.argsort(counts, kind="stable"):
        if counts[seed] >= _LEAST_MEMBERS and not covered[seed]:
            members, items = _grow_block(seed, by_user, by_item, eligible, scratch)
            if len(items) and (key := (members.tobytes(), items.tobytes())) not in seen:
                seen.add(key)
                # Other accounts of an item may be a block of their own.
                covered[items[counts[items] < 2 * len(members)]] = True
                block = Block(activity, members, items)
                if len(block.members) >= _LEAST_MEMBERS and block.surprise > 0:
                    yield block


@kernel
def _grow_block(
    seed: int, by_user: _Csr, by_item: _Csr, eligible: Mask, scratch: _Scratch
) -> tuple[Ints, Ints]:
    """The accounts and items of a block around the item `seed`, by choosing each side in turn; or none."""
    item_offsets, users_of = by_item
    members = users_of[item_offsets[seed] : item_offsets[seed + 1]]
    members = members[eligible[members]]
    companion = _companion_item(seed, members, by_user, item_offsets, scratch)
    items = members[:0]
    if companion < 0:
        return items, items
    members = np.intersect1d(members, users_of[item_offsets[companion] : item_offsets[companion + 1]])
    for _ in range(_ROUNDS):
        items = _dense_columns(members, by_user, item_offsets, scratch)
        items = items[_LEAST_SHARE * (item_offsets[items + 1] - item_offsets[items]) <= len(members)]
        before = members
        members = _dense_columns(items, by_item, by_user[0], scratch)
        members = members[eligible[members]]
        if len(members) < _LEAST_MEMBERS:
            return items[:0], items[:0]
        if np.array_equal(before, members):
            break
    return members, items


@kernel
def _tally_columns(rows: Ints, matrix: _Csr, scratch: _Scratch) -> tuple[Ints, Ints, Floats]:
    """The columns that `rows` touch, how many rows touch each, and the sum of those rows' log degrees."""
    (offsets, cells), (hits, sums) = matrix, scratch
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
def _companion_item(seed: int, members: Ints, by_user: _Csr, item_offsets: Ints, scratch: _Scratch) -> int:
    """The item other than `seed` that `members` share most beyond chance, or -1."""
    best, most, total = -1, 0.0, len(members)
    items, shared, sizes = _tally_columns(members, by_user, scratch)
    for place, item in enumerate(items):
        count, some = item_offsets[item + 1] - item_offsets[item], shared[place]
        if item != seed and some >= max(_LEAST_MEMBERS - 1, _LEAST_SHARE * count):
            ways = some * (1 + np.log(total / some))
            surprise = some * np.log(len(by_user[1]) / count) - sizes[place] - ways
            if surprise > most:
                best, most = item, surprise
    return best


@kernel
def _dense_columns(rows: Ints, matrix: _Csr, column_offsets: Ints, scratch: _Scratch) -> Ints:
    """The columns that `rows` fill so far beyond chance that it pays for the cost of selecting them."""
    columns, shared, sizes = _tally_columns(rows, matrix, scratch)
    kept, cost = np.zeros(len(columns), np.bool_), np.log(len(column_offsets) / _LEAST_MEMBERS)
    for place, column in enumerate(columns):
        if 2 * shared[place] >= len(rows):
            size = column_offsets[column + 1] - column_offsets[column]
            gain = shared[place] * np.log(_DENSITY * len(matrix[1]) / size) - sizes[place]
            kept[place] = gain + (len(rows) - shared[place]) * np.log(1 - _DENSITY) > cost
    return np.sort(columns[kept])
