"""Usable rows of a log, and the (user, item) pairs that they form."""

from collections.abc import Callable, Collection, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.core.arrays import Floats, Ints, Mask, distinct, is_among, run_starts, stable_order
from ruleagent.core.errors import InputError
from ruleagent.core.settings import Side
from ruleagent.logs.formats.column_names import is_ignored, match_case
from ruleagent.logs.roles import Roles
from ruleagent.logs.times import ANY_ORDER, Orders
from ruleagent.logs.values import Numbers, Texts, Values, differs_from

if TYPE_CHECKING:
    from scipy.sparse import csr_array


@dataclass(frozen=True)
class Origin:
    """Which side table a joined column came from, and how that table writes its dates."""

    side: Side
    date_orders: Orders
    is_title: bool


@dataclass(frozen=True, eq=False)
class Events:
    """The rows of a log as typed columns, with the user, the item and the time picked out."""

    roles: Roles
    users: Texts
    items: Texts
    times: Ints | None
    # Every column, the three roles included.
    columns: dict[str, Values]
    # How dates such as 14/11/2023 may be read, as far as the whole log tells.
    date_orders: Orders = ANY_ORDER
    # For each column that was joined from a side table.
    origins: Mapping[str, Origin] = field(default_factory=dict)

    @property
    def title_columns(self) -> list[str]:
        """The names under which the item table's titles were joined."""
        return [name for name, origin in self.origins.items() if origin.is_title]

    @property
    def known_times(self) -> Ints:
        """The times, for a caller who knows that the log has them."""
        assert self.times is not None
        return self.times

    def __len__(self) -> int:
        return len(self.users.codes)

    def ignored(self, names: Collection[str]) -> tuple[str, ...]:
        """The columns that `--ignore` with these names stands for."""
        in_full = {name: f"{origin.side}.{name}" for name, origin in self.origins.items()}
        return tuple(name for name in self.columns if is_ignored(in_full.get(name, name), names))

    def column(self, name: str) -> Values | None:
        return self.columns.get(match_case(name, self.columns))

    def where(self, mask: Mask) -> "Events":
        """The events that `mask` marks."""
        if mask.all():
            return self
        rows = np.flatnonzero(mask)
        users, items = self.users.take(rows), self.items.take(rows)
        ids: dict[Values, Values] = {self.users: users, self.items: items}
        columns = {name: ids.get(values) or values.take(rows) for name, values in self.columns.items()}
        times = None if self.times is None else self.times[rows]
        return replace(self, users=users, items=items, times=times, columns=columns)

    def only_ids(self) -> "Events":
        """The same events, with nothing but their users and items."""
        return Events(self.roles, self.users, self.items, None, {})

    def concat(self, other: "Events", name: str) -> "Events":
        """These events and then those of `other`, which is called `name` in errors."""
        if absent := [column for column in self.columns if column not in other.columns]:
            remedy = "Give it the same columns as the log."
            raise InputError(f"There is no column {absent[0]!r} in {name}. {remedy}")
        columns: dict[str, Values] = {}
        for column, values in self.columns.items():
            more = other.columns[column]
            if isinstance(more, Texts) != isinstance(values, Texts) and not more.missing.all():
                raise InputError(f"{column!r} holds text in only one of {name} and the log. Make them agree.")
            columns[column] = values.concat(more)
        users, items = self.users.concat(other.users), self.items.concat(other.items)
        times = None if self.times is None or other.times is None else np.append(self.times, other.times)
        return replace(self, users=users, items=items, times=times, columns=columns)


@dataclass(frozen=True, eq=False)
class Interactions:
    """Distinct (user, item) pairs as dense integers, sorted by user and then item. All that a model sees."""

    users: Ints
    items: Ints
    n_users: int
    n_items: int
    # What the numbers stand for. Only a user's own model is told.
    user_ids: pa.Array | None = None
    item_ids: pa.Array | None = None
    # Gives the rows that the pairs were formed from, likewise.
    read_events: Callable[[], Events] | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.users)

    @cached_property
    def offsets(self) -> Ints:
        """The CSR row pointers: the pairs of user `u` are `offsets[u]:offsets[u + 1]`."""
        return np.searchsorted(self.users, np.arange(self.n_users + 1))

    def keys_of(self, users: Ints, items: Ints) -> Ints:
        """One number for each of the given pairs, which sorts by user and then item."""
        keys = np.multiply(users, self.n_items, dtype=np.int64)
        keys += items
        return keys

    @property
    def keys(self) -> Ints:
        """The `keys_of` its own pairs, which are in rising order."""
        return self.keys_of(self.users, self.items)

    def without_pairs(self) -> "Interactions":
        """The same users and items, with no pair."""
        return Interactions(self.users[:0], self.items[:0], self.n_users, self.n_items)

    def matrix(self, weights: Floats) -> "csr_array":
        """The pairs' weights as a sparse matrix of users by items. Pairs of weight 0 have no entry."""
        from scipy.sparse import csr_array

        used = weights > 0
        cells = (self.users[used], self.items[used])
        return csr_array((weights[used], cells), (self.n_users, self.n_items), np.float32)


class Pairs:
    """Events grouped by (user, item). Users and items are numbered in the order of their IDs as text."""

    def __init__(self, events: Events) -> None:
        users, items = events.users.drop_unused_labels(), events.items.drop_unused_labels()
        keys = users.codes.astype(np.int64) * len(items.labels) + items.codes
        order = stable_order(keys)
        is_first = run_starts(keys[order])
        firsts = order[is_first]
        self.events = events
        sides = Texts(users.codes[firsts], users.labels), Texts(items.codes[firsts], items.labels)
        self._number(*sides, read_events=partial(copy, events))
        # Each event's pair.
        self.of_event: Ints = np.empty(len(order), np.int32)
        self.of_event[order] = np.cumsum(is_first, dtype=np.int32) - 1
        if events.times is not None and not is_first.all():
            shared = np.flatnonzero(~is_first | np.append(~is_first[1:], False))
            times = events.times[rows := order[shared]]
            rows = rows[stable_order((times - times.min()).view(np.uint64))]
            order[shared] = rows[stable_order(self.of_event[rows])]
        # Events by pair, then time, then their place in the log.
        self.order: Ints = order.astype(np.int32)

    def _number(self, users: Texts, items: Texts, *, read_events: Callable[[], Events]) -> None:
        """Takes each pair's user and item, with no label unused."""
        self.user_ids: pa.Array = users.labels
        self.item_ids: pa.Array = items.labels
        user_of, item_of = (ids.codes.astype(np.int32, copy=False) for ids in (users, items))
        sizes = len(users.labels), len(items.labels)
        self.interactions = Interactions(user_of, item_of, *sizes, users.labels, items.labels, read_events)

    def __len__(self) -> int:
        return len(self.interactions)

    def release_events(self) -> None:
        """Frees the memory of a copy of the events, if there is one that can be made again."""

    def where(self, mask: Mask) -> "Pairs":
        """The pairs of the events that `mask` marks, with no new sort. They keep these pairs in memory."""
        return self if mask.all() else _SomePairs(self, mask)

    @cached_property
    def event_counts(self) -> Ints:
        return np.bincount(self.of_event, minlength=len(self)).astype(np.int32)

    @cached_property
    def starts(self) -> Ints:
        """Where each pair's events begin in `order`."""
        return np.cumsum(self.event_counts, dtype=np.int32) - self.event_counts

    @property
    def first_event(self) -> Ints:
        """The index of each pair's earliest event."""
        return self.order[self.starts]

    @property
    def last_event(self) -> Ints:
        """The index of each pair's latest event."""
        return self.order[self.starts + self.event_counts - 1]

    def latest(self, values: Floats) -> Floats:
        """Each pair's value at its last event. Of events that tie for that, the greatest value counts."""
        candidates = values[self.order]
        if len(self) == len(self.events):
            return candidates
        if self.events.times is not None:
            last = np.repeat(self.events.times[self.last_event], self.event_counts)
            candidates = np.where(self.events.times[self.order] == last, candidates, np.nan)
        return np.fmax.reduceat(candidates, self.starts)

    def latest_values(self, values: Values) -> Values:
        """Each pair's value of a numeric or text column at its last event."""
        if isinstance(values, Numbers):
            return Numbers(self.latest(values.values), values.boolean)
        # Labels are sorted, and the code of a missing value is below them all.
        return Texts(self.latest(values.codes.astype(np.float64)).astype(np.int32), values.labels)

    def including(self, events: Events) -> Interactions:
        """These pairs, and also those of other events whose user and item are known here."""
        own = self.interactions
        users = positions(events.users.labels, self.user_ids)[events.users.codes]
        items = positions(events.items.labels, self.item_ids)[events.items.codes]
        keys, others = own.keys, distinct(own.keys_of(users, items)[(users >= 0) & (items >= 0)])
        if not len(new := others[~is_among(others, keys)]):
            return own
        places, (users, items) = np.searchsorted(keys, new), np.divmod(new, own.n_items)
        del keys
        users, items = np.insert(own.users, places, users), np.insert(own.items, places, items)
        return replace(own, users=users, items=items)

    def any_event(self, mask: Mask) -> Mask:
        """For each pair, whether any of its events is in the mask."""
        found = np.zeros(len(self), bool)
        found[self.of_event[mask]] = True
        return found

    def varies(self, values: Values) -> bool:
        """Whether the events of some pair differ in their value."""
        rows = self._neighbours
        return bool(differs_from(values.take(rows.ravel()), np.tile(np.arange(rows.shape[1]), 2)).any())

    @cached_property
    def _neighbours(self) -> Ints:
        """Two rows: each event that is not its pair's first, and the one before it."""
        later = np.flatnonzero(~run_starts(self.of_event[self.order]))
        return self.order[np.stack([later, later - 1])]


class _SomePairs(Pairs):
    """The pairs of some of a log's events. What has an entry for each event is only made when it is read."""

    def __init__(self, whole: Pairs, mask: Mask) -> None:
        self._whole, self._mask, self._kept = whole, mask, whole.any_event(mask)
        data = whole.interactions
        sides = Texts(data.users[self._kept], whole.user_ids), Texts(data.items[self._kept], whole.item_ids)
        # No method of this object, as the cycle would keep it in memory until the next collection.
        read_events = partial(_events_where, whole, mask)
        self._number(*(ids.drop_unused_labels() for ids in sides), read_events=read_events)

    def release_events(self) -> None:
        for name in ("events", "of_event", "order", "event_counts", "starts"):
            vars(self).pop(name, None)

    @cached_property
    def events(self) -> Events:  # type: ignore[override]
        return _events_where(self._whole, self._mask)

    @cached_property
    def of_event(self) -> Ints:  # type: ignore[override]
        return (np.cumsum(self._kept, dtype=np.int32) - 1)[self._whole.of_event[self._mask]]

    @cached_property
    def order(self) -> Ints:  # type: ignore[override]
        order = self._whole.order
        return (np.cumsum(self._mask, dtype=np.int32) - 1)[order[self._mask[order]]]


def _events_where(pairs: Pairs, mask: Mask) -> Events:
    return pairs.events.where(mask)


class DistinctPairs(Pairs):
    """Pairs of one event each, which come in order and use all their labels. They take no sort or copy."""

    def __init__(self, events: Events) -> None:
        users, items = events.users, events.items
        self.events, self.user_ids, self.item_ids = events, users.labels, items.labels
        sizes = len(users.labels), len(items.labels)
        self.interactions = Interactions(users.codes, items.codes, *sizes, users.labels, items.labels)
        self.event_counts = np.broadcast_to(np.int32(1), len(events))

    @cached_property
    def of_event(self) -> Ints:  # type: ignore[override]
        return np.arange(len(self), dtype=np.int32)

    @cached_property
    def order(self) -> Ints:  # type: ignore[override]
        return self.of_event


def positions(ids: pa.Array, among: pa.Array) -> Ints:
    """The index of each ID within `among`, or -1 if it is not there."""
    return np.asarray(pc.index_in(ids, among).fill_null(-1), np.int32)


def pair_indices(part: Pairs, whole: Pairs) -> Ints:
    """The index in `whole` of each pair of `part`, all of which it must have."""
    some, every = part.interactions, whole.interactions
    users = positions(part.user_ids, whole.user_ids)[some.users]
    items = positions(part.item_ids, whole.item_ids)[some.items]
    return np.searchsorted(every.keys, every.keys_of(users, items)).astype(np.int32)
