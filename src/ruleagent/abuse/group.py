"""A block of accounts, with the obscure items that they share."""

from functools import cached_property
from math import log

import numpy as np

from ruleagent.abuse.activity import Activity, rows_of
from ruleagent.abuse.odds import log_choices
from ruleagent.core.arrays import Ints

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
