"""Usable rows of a log, and the (user, item) pairs that they form."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.core.arrays import Floats, Ints, Mask
from ruleagent.core.errors import InputError
from ruleagent.core.settings import Side
from ruleagent.logs.dates import ANY_ORDER, Orders
from ruleagent.logs.formats.column_names import as_spelled, covered_by
from ruleagent.logs.roles import Roles
from ruleagent.logs.values import Numbers, Texts, Values

if TYPE_CHECKING:
    from scipy.sparse import csr_array


@dataclass(frozen=True)
class Origin:
    """Of a column that a side table gave."""

    side: Side
    date_orders: Orders
    is_title: bool


@dataclass(frozen=True, eq=False)
class Events:
    roles: Roles
    users: Texts
    items: Texts
    times: Ints | None
    # Every column, the three roles included.
    columns: dict[str, Values]
    # How dates such as 14/11/2023 may be read, as far as the whole log tells.
    date_orders: Orders = ANY_ORDER
    origins: Mapping[str, Origin] = field(default_factory=dict)

    @property
    def title_columns(self) -> list[str]:
        return [name for name, origin in self.origins.items() if origin.is_title]

    @property
    def clock(self) -> Ints:
        """The times, where the log is known to have them."""
        assert self.times is not None
        return self.times

    def __len__(self) -> int:
        return len(self.users.codes)

    def ignored(self, names: Collection[str]) -> tuple[str, ...]:
        """The columns that `--ignore` with these names stands for."""
        in_full = {name: f"{origin.side}.{name}" for name, origin in self.origins.items()}
        return tuple(name for name in self.columns if covered_by(names, [in_full.get(name, name)]))

    def column(self, name: str) -> Values | None:
        return self.columns.get(as_spelled(name, self.columns))

    def where(self, mask: Mask) -> "Events":
        if mask.all():
            return self
        rows = np.flatnonzero(mask)
        users, items = self.users.take(rows), self.items.take(rows)
        ids: dict[Values, Values] = {self.users: users, self.items: items}
        return Events(
            self.roles,
            users,
            items,
            None if self.times is None else self.times[rows],
            {name: ids.get(values) or values.take(rows) for name, values in self.columns.items()},
            self.date_orders,
            self.origins,
        )

    def followed_by(self, other: "Events", name: str) -> "Events":
        """These events and then those of `other`, which is called `name` in errors."""
        if absent := [column for column in self.columns if column not in other.columns]:
            raise InputError(
                f"There is no column {absent[0]!r} in {name}. Give it the same columns as the log."
            )
        columns: dict[str, Values] = {}
        for column, values in self.columns.items():
            more = other.columns[column]
            if more.missing.all():
                more = _blank_like(values, len(other))
            if isinstance(values, Numbers) and isinstance(more, Numbers):
                columns[column] = values.followed_by(more)
            elif isinstance(values, Texts) and isinstance(more, Texts):
                columns[column] = _join_texts(values, more)
            else:
                raise InputError(f"{column!r} holds text in only one of {name} and the log. Make them agree.")
        return Events(
            self.roles,
            _join_texts(self.users, other.users),
            _join_texts(self.items, other.items),
            None if self.times is None or other.times is None else np.concatenate([self.times, other.times]),
            columns,
            self.date_orders,
            self.origins,
        )


def _join_texts(first: Texts, second: Texts) -> Texts:
    return replace(Texts.encode(pa.concat_arrays([first.decode(), second.decode()])), spelling=first.spelling)


def _blank_like(values: Values, rows: int) -> Values:
    if isinstance(values, Numbers):
        return Numbers(np.full(rows, np.nan))
    return Texts(np.full(rows, -1, np.int32), values.labels)


@dataclass(frozen=True, eq=False)
class Interactions:
    """Distinct pairs as dense integers, sorted by user and then item. All that a model sees."""

    users: Ints
    items: Ints
    n_users: int
    n_items: int
    # What the numbers stand for. Only a user's own model is told.
    user_ids: pa.Array | None = None
    item_ids: pa.Array | None = None

    def __len__(self) -> int:
        return len(self.users)

    @cached_property
    def offsets(self) -> Ints:
        """The pairs of user `u` are `offsets[u]:offsets[u + 1]`."""
        return np.searchsorted(self.users, np.arange(self.n_users + 1))

    def emptied(self) -> "Interactions":
        """The same users and items, with no pair."""
        return Interactions(self.users[:0], self.items[:0], self.n_users, self.n_items)

    def matrix(self, weights: Floats) -> "csr_array":
        """Users by items. Pairs of weight 0 have no entry."""
        from scipy.sparse import csr_array

        used = weights > 0
        cells = (self.users[used], self.items[used])
        return csr_array((weights[used], cells), (self.n_users, self.n_items), np.float32)


class Pairs:
    """Events grouped by (user, item). Users and items are numbered in the order of their IDs as text."""

    def __init__(self, events: Events) -> None:
        users, items = events.users.compact(), events.items.compact()
        n_users, n_items = len(users.labels), len(items.labels)
        keys, of_event = np.unique(users.codes.astype(np.int64) * n_items + items.codes, return_inverse=True)
        self.events = events
        self.user_ids: pa.Array = users.labels
        self.item_ids: pa.Array = items.labels
        self.of_event: Ints = of_event.astype(np.int32)
        self.interactions = Interactions(
            (keys // n_items).astype(np.int32),
            (keys % n_items).astype(np.int32),
            n_users,
            n_items,
            users.labels,
            items.labels,
        )
        # Events by pair, then time, then their place in the log.
        order = np.lexsort((of_event,) if events.times is None else (events.times, of_event))
        self.order: Ints = order.astype(np.int32)
        self.event_counts: Ints = np.bincount(of_event, minlength=len(keys)).astype(np.int32)
        self.starts: Ints = np.cumsum(self.event_counts, dtype=np.int32) - self.event_counts

    def __len__(self) -> int:
        return len(self.interactions)

    @property
    def first_event(self) -> Ints:
        return self.order[self.starts]

    @property
    def last_event(self) -> Ints:
        return self.order[self.starts + self.event_counts - 1]

    def latest(self, values: Floats) -> Floats:
        """Each pair's value at its last event. Of events that tie for that, the greatest value counts."""
        if len(self) == len(self.events):
            return values[self.order]
        candidates = values[self.order]
        if self.events.times is not None:
            times = self.events.times[self.order]
            last = np.repeat(times[self.starts + self.event_counts - 1], self.event_counts)
            candidates = np.where(times == last, candidates, np.nan)
        return np.fmax.reduceat(candidates, self.starts)

    def latest_values(self, values: Values) -> Values:
        if isinstance(values, Numbers):
            return Numbers(self.latest(values.values), values.boolean)
        # Labels are sorted, and the code of a missing value is below them all.
        return Texts(self.latest(values.codes.astype(np.float64)).astype(np.int32), values.labels)

    def any_event(self, mask: Mask) -> Mask:
        return np.bincount(self.of_event[mask], minlength=len(self)) > 0

    def varies(self, values: Values) -> Mask:
        """The pairs whose events do not all share one value."""
        first = self.first_event[self.of_event]
        if isinstance(values, Texts):
            return self.any_event(values.codes != values.codes[first])
        missing = values.missing
        return self.any_event((values.values != values.values[first]) & ~(missing & missing[first]))


def positions(ids: pa.Array, among: pa.Array) -> Ints:
    """The place of each ID, or -1."""
    return np.asarray(pc.index_in(ids, among).fill_null(-1), np.int32)
