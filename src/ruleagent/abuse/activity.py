"""What the detectors see of a log: who touched what, when, and with what rating."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from ruleagent.abuse.moments import Moments
from ruleagent.core.arrays import Floats, Ints, Mask
from ruleagent.data.events import Interactions, Pairs
from ruleagent.data.values import Numbers

# The most popular items, as a share of the catalogue. Anyone has those, so they tell little.
_HITS = 0.05
_NEVER_A_HIT = 10
_STRAYS = 0.001


@dataclass(frozen=True, eq=False)
class Activity:
    pairs: Pairs
    rating_column: str | None = None
    # What to call each item in a reason, if not by its ID.
    titles: pa.Array | None = None

    @property
    def by_user(self) -> Interactions:
        return self.pairs.interactions

    @cached_property
    def item_order(self) -> Ints:
        """For each pair of `by_item`, its place in `by_user`."""
        return np.argsort(self.by_user.items, kind="stable").astype(np.int32)

    @cached_property
    def by_item(self) -> Interactions:
        """The same pairs, with the two roles swapped."""
        data, order = self.by_user, self.item_order
        return Interactions(data.items[order], data.users[order], data.n_items, data.n_users)

    @cached_property
    def sizes(self) -> Ints:
        """Each account's items."""
        return np.diff(self.by_user.offsets)

    @cached_property
    def counts(self) -> Ints:
        """Each item's accounts."""
        return np.diff(self.by_item.offsets)

    @cached_property
    def hit_count(self) -> float:
        """An item with more accounts is a hit."""
        return max(float(np.quantile(self.counts, 1 - _HITS)), _NEVER_A_HIT)

    @cached_property
    def not_hits(self) -> Mask:
        return self.counts <= self.hit_count

    @cached_property
    def times(self) -> Ints | None:
        """Of each pair's first event."""
        times = self.pairs.events.times
        return None if times is None else times[self.pairs.first_event]

    @cached_property
    def moments(self) -> Moments:
        return Moments.of(self.pairs)

    @cached_property
    def ratings(self) -> Floats | None:
        """Of each pair, NaN where it has none, or a stray code such as 99."""
        values = self.pairs.events.columns[self.rating_column] if self.rating_column else None
        if not isinstance(values, Numbers):
            return None
        ratings = self.pairs.latest(values.values)
        if np.isnan(ratings).all():
            return None
        low, high = np.nanquantile(ratings, [_STRAYS, 1 - _STRAYS], method="nearest")
        return np.where((ratings >= low) & (ratings <= high), ratings, np.nan)

    def name_of(self, item: int) -> str:
        title = None if self.titles is None else self.titles[item].as_py()
        return str(title or self.pairs.item_ids[item].as_py())


def rows_of(side: Interactions, owners: Ints) -> Ints:
    """The places of all the pairs of these users."""
    starts, sizes = side.offsets[owners], side.offsets[owners + 1] - side.offsets[owners]
    return np.asarray(np.repeat(starts - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum()))
