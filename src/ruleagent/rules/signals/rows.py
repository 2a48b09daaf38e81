"""Row signals: tests of one row beside its user's other rows. Only a drop rule can use them.

Each looks only at the rows that earlier drop rules have left. `scoring/sql/drops.py` has them in SQL.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ruleagent.core.arrays import Floats, Ints, Mask, distinct, is_among
from ruleagent.logs.events import Events
from ruleagent.logs.values import Texts, Values
from ruleagent.rules.signals.terms import Definition

DUPLICATE, TWIN, REVERSED = "is_duplicate", "has_twin", "is_reversed"
BURST, ACTION_BURST = "in_burst", "in_action_burst"
# A total this close to 0 is 0, whatever the order of its additions.
NEARLY_ZERO = 1e-6


class Signature(NamedTuple):
    """A row signal's arguments: a pattern of n (number), c (column) and t (test), and in words."""

    pattern: str
    usage: str


SIGNATURES = {
    DUPLICATE: Signature("n?c*", "is_duplicate(column, ...) or is_duplicate(seconds, column, ...)"),
    TWIN: Signature("c*", "has_twin(column, ...)"),
    REVERSED: Signature("c|ttc?", "is_reversed(amount) or is_reversed(order test, return test, amount)"),
    BURST: Signature("nn", "in_burst(items, seconds)"),
    ACTION_BURST: Signature("nn", "in_action_burst(actions, seconds)"),
}
ROW_SIGNALS = (
    Definition(DUPLICATE, "an earlier row has the same user, item, time and columns", needs="rows"),
    Definition(
        TWIN, "another row, earlier or later, has the same user, item, time and columns", needs="rows"
    ),
    Definition(REVERSED, "the row is an order or a return, and its user kept none of the item", needs="rows"),
    Definition(BURST, "the row is in a run of so many items, with no longer pause", needs="rows"),
    Definition(ACTION_BURST, "the same, where rows at one time count as one action", needs="rows"),
)


class Runs(NamedTuple):
    """Users' rows cut into runs at each long pause."""

    # The rows in order of user and time, and the run of each.
    rows: Ints
    run_of: Ints
    sizes: Ints


class RowSignals:
    """Computes row signals on arrays. Each takes a mask of the rows that are `left`, and marks only those."""

    def __init__(self, events: Events, by_pair: Ints | None = None) -> None:
        """`by_pair` spares a sort to a caller who has the rows in order of pair and time."""
        self._events, self._given_order = events, by_pair
        self.times = np.zeros(len(events), np.int64) if events.times is None else events.times

    def pair_keys(self, rows: Ints) -> Ints:
        """A number for the user and the item of each of these rows."""
        users, items = self._events.users, self._events.items
        return np.asarray(users.codes[rows].astype(np.int64) * len(items.labels) + items.codes[rows])

    @cached_property
    def by_pair(self) -> Ints:
        """The rows in order of user, item, time and place in the log."""
        if self._given_order is not None:
            return self._given_order
        return np.lexsort((self.times, self.pair_keys(np.arange(len(self.times))))).astype(np.int32)

    @cached_property
    def by_user(self) -> Ints:
        """The rows in order of user, time and item."""
        rows = self.by_pair
        return np.asarray(rows[np.lexsort((self.times[rows], self._events.users.codes[rows]))])

    @cached_property
    def in_repeated_pairs(self) -> Ints:
        """Those of `by_pair` whose pair has another row."""
        follows = np.diff(self.pair_keys(self.by_pair)) == 0
        return np.asarray(self.by_pair[np.append(follows, False) | np.append(False, follows)])

    def repeats(self, columns: Sequence[Values], left: Mask, within: float = np.inf) -> tuple[Ints, Ints]:
        """Each row that equals an earlier one in user, item and columns, and the latest such earlier row.

        The two are at most `within` seconds apart. Missing values equal each other.
        """
        rows = self.in_repeated_pairs[left[self.in_repeated_pairs]]
        near = (np.diff(self.pair_keys(rows)) == 0) & (np.diff(self.times[rows]) <= within * 1e6)
        rows = rows[(np.append(near, False) | np.append(False, near))[: len(rows)]]
        alike = self.pair_keys(rows)
        for values in (column.take(rows) for column in columns):
            cells = values.codes if isinstance(values, Texts) else values.values
            own, so_far = (np.unique(part, return_inverse=True)[1] for part in (cells, alike))
            alike = so_far * len(rows) + own
        order = np.argsort(alike, kind="stable")
        rows, alike = rows[order], alike[order]
        same = (np.diff(alike) == 0) & (np.diff(self.times[rows]) <= within * 1e6)
        return rows[1:][same], rows[:-1][same]

    def is_reversed(self, amounts: Floats, left: Mask) -> Mask:
        """The orders and returns of each pair whose amounts add up to nothing, with no order after them."""
        rows = np.flatnonzero(left & (np.abs(amounts) > 0))
        returned, keys = distinct(self.pair_keys(rows[amounts[rows] < 0])), self.pair_keys(rows)
        has_return = is_among(keys, returned)
        rows, pair_of = rows[has_return], np.searchsorted(returned, keys[has_return])
        last_order, last_return = latest = np.full((2, len(returned)), np.iinfo(np.int64).min)
        np.maximum.at(latest, ((amounts[rows] < 0).astype(int), pair_of), self.times[rows])
        undone = (np.bincount(pair_of, amounts[rows]) <= NEARLY_ZERO) & (last_order <= last_return)
        return self.mask_of(rows[undone[pair_of]])

    def runs(self, seconds: float, by_action: bool, left: Mask) -> Runs:
        """Cuts each user's rows at every pause over `seconds`, and counts each run's changes of item.

        With `by_action`, a change counts only if it also comes at another time, so a basket is one.
        """
        rows = self.by_user[left[self.by_user]]
        users, items = self._events.users.codes[rows], self._events.items.codes[rows]
        gaps, starts = np.diff(self.times[rows], prepend=0), np.diff(users, prepend=-1) != 0
        starts |= gaps > seconds * 1e6
        counts = starts | ((np.diff(items, prepend=-1) != 0) & ((gaps > 0) | (not by_action)))
        run_of = np.cumsum(starts, dtype=np.int32) - 1
        return Runs(rows, run_of, np.bincount(run_of[counts]))

    def mask_of(self, rows: Ints) -> Mask:
        mask = np.zeros(len(self.times), bool)
        mask[rows] = True
        return mask
