"""The detectors' view of a log: which account touched which item, when, and with what rating."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from ruleagent.auditing.detection import HOUR, MINUTE, SECOND
from ruleagent.core.arrays import Floats, Ints, Mask, distinct
from ruleagent.core.errors import InputError, no_such_column
from ruleagent.core.settings import NO_COLUMN, Settings
from ruleagent.logs.events import Events, Interactions, Pairs
from ruleagent.logs.formats.column_names import match_case, normalize_name
from ruleagent.logs.times import DAY
from ruleagent.logs.values import Numbers

# What this share of the accounts does is a habit of the log, such as writing a basket's rows at once.
HABIT = 0.1
# Nobody takes two separate actions this close together.
_SIMULTANEOUS = SECOND // 2
# No import or script pauses for longer. A run of fewer actions is no sign of one.
LONGEST_BURST_PAUSE, _SHORT_RUN = 20 * SECOND, 5
# An account with so many items outside such runs, and some at another time, is a person's.
_LEAST_OWN_ITEMS, _OTHER_TIME = 3, 3 * HOUR
# Hits are this share of the catalogue, by popularity, with more than so many accounts. Anyone has those.
_HIT_SHARE, _LEAST_HIT_COUNT = 0.05, 10
# Ratings beyond this quantile at either end are codes, such as 99 for none.
_STRAY_RATINGS = 0.001
# A rating column has such a name, or ends in such a word without being a summary, as avg_rating is.
_RATING_NAME = re.compile("ratings?|stars?|score|overall")
_RATING_SUFFIX = re.compile(r"(?:[\W_](?i:ratings?|stars)|[a-z](?:Ratings?|Stars))$")
_SUMMARY = re.compile("avg|average|mean|median|count|num|total|age")
# A scale may run from 0 to 100 if the column's name says that it is one, and to 10 if it has no name.
_MOST_LEVELS, _MOST_UNNAMED_LEVELS = 101, 11


class Timelines:
    """Each account's actions in order of time. A run is a number of consecutive actions of one account."""

    def __init__(self, pairs: Pairs) -> None:
        data = pairs.interactions
        of_event, times = pairs.of_event[pairs.order], pairs.events.known_times[pairs.order]
        order = np.lexsort((times, data.users[of_event]))
        of_event, times = of_event[order], times[order]
        users = data.users[of_event]
        same_user = np.append(False, users[1:] == users[:-1])
        # Heartbeats, and a song on repeat, are one action.
        repeats = np.append(False, of_event[1:] == of_event[:-1])
        together = same_user & np.append(False, np.diff(times) <= _SIMULTANEOUS)
        if len(distinct(users[together & ~repeats])) >= max(HABIT * data.n_users, 2):
            repeats |= together
        self.users, self.items, self.times = users[~repeats], data.items[of_event[~repeats]], times[~repeats]
        self.n_users, self._items_of_user = data.n_users, np.diff(data.offsets)

    @cached_property
    def gaps(self) -> Ints:
        """The time from each action to its account's next; 0 after the last."""
        return np.append(np.where(self.users[1:] == self.users[:-1], np.diff(self.times), 0), 0)

    @cached_property
    def resolutions(self) -> Ints:
        """Each account's clock resolution: the unit that most of the log's gaps have, unless it is finer."""
        gaps = self.gaps[self.gaps > 0]
        units = (unit for unit in (DAY, HOUR, MINUTE, SECOND) if 2 * (gaps % unit == 0).sum() > len(gaps))
        unit = next(units, 1 if len(gaps) else DAY)
        finer = np.bincount(self.users[self.gaps % unit != 0], minlength=self.n_users) > 0
        return np.where(finer, SECOND if unit > SECOND else 1, unit)

    @cached_property
    def _offsets(self) -> Ints:
        """The actions of account `u` are `_offsets[u]:_offsets[u + 1]`."""
        return np.searchsorted(self.users, np.arange(self.n_users + 1))

    def has_a_life(self, user: int, pause: float) -> bool:
        """Whether an account also acts as people do, away from its runs with no longer pause than this."""
        times = self.times[self._offsets[user] : self._offsets[user + 1]]
        run_of = np.cumsum(np.diff(times, prepend=times[0]) > pause)
        sizes = np.bincount(run_of)
        own, longest = sizes[run_of] < _SHORT_RUN, times[run_of == sizes.argmax()]
        enough = max(own.sum(), self._items_of_user[user] - (~own).sum()) >= _LEAST_OWN_ITEMS
        return bool(enough and (np.abs(times[own] - longest[0]) > _OTHER_TIME).any())

    def lowest_run(self, length: int, measure: Callable[[int, Ints], Floats]) -> tuple[Floats, Ints]:
        """Each account's lowest `measure(length, start)` of a run, or infinity, and where that run starts."""
        last_users = self.users[length - 1 :]
        starts = np.flatnonzero(last_users == self.users[: len(last_users)])
        owners, values = self.users[starts], measure(length, starts)
        lowest, where = np.full(self.n_users, np.inf), np.zeros(self.n_users, np.int64)
        np.minimum.at(lowest, owners, values)
        best = values == lowest[owners]
        np.maximum.at(where, owners[best], starts[best])
        return lowest, where


@dataclass(frozen=True, eq=False)
class Activity:
    """A log's user-item pairs, with the arrays that the detectors share, each computed on first use."""

    pairs: Pairs
    rating_column: str | None = None
    # What to call each item in a reason, if not by its ID.
    titles: pa.Array | None = None

    @property
    def by_user(self) -> Interactions:
        return self.pairs.interactions

    @cached_property
    def item_order(self) -> Ints:
        """For each pair of `by_item`, its index in `by_user`."""
        return np.argsort(self.by_user.items, kind="stable").astype(np.int32)

    @cached_property
    def by_item(self) -> Interactions:
        """The transpose of `by_user`: the same pairs, with users and items swapped."""
        data, order = self.by_user, self.item_order
        return Interactions(data.items[order], data.users[order], data.n_items, data.n_users)

    @cached_property
    def user_degrees(self) -> Ints:
        return np.diff(self.by_user.offsets)

    @cached_property
    def item_degrees(self) -> Ints:
        return np.diff(self.by_item.offsets)

    @cached_property
    def hit_threshold(self) -> float:
        """The number of accounts above which an item is a hit, too popular to be evidence."""
        return max(float(np.quantile(self.item_degrees, 1 - _HIT_SHARE)), _LEAST_HIT_COUNT)

    @cached_property
    def long_tail(self) -> Mask:
        """Marks the items that are not hits."""
        return self.item_degrees <= self.hit_threshold

    @cached_property
    def times(self) -> Ints | None:
        """The time of each pair's first event, if the log has times."""
        times = self.pairs.events.times
        return None if times is None else times[self.pairs.first_event]

    @cached_property
    def timelines(self) -> Timelines:
        return Timelines(self.pairs)

    @cached_property
    def ratings(self) -> Floats | None:
        """Each pair's latest rating, if the log has ratings. NaN for none, or for a stray code such as 99."""
        values = self.pairs.events.column(self.rating_column) if self.rating_column else None
        if not isinstance(values, Numbers):
            return None
        ratings = self.pairs.latest(values.values)
        if np.isnan(ratings).all():
            return None
        low, high = np.nanquantile(ratings, [_STRAY_RATINGS, 1 - _STRAY_RATINGS], method="nearest")
        return np.where((ratings >= low) & (ratings <= high), ratings, np.nan)

    def item_title(self, item: int) -> str:
        """The item's title, or its ID if it has none."""
        title = None if self.titles is None else self.titles[item].as_py()
        return str(title or self.pairs.item_ids[item].as_py())


def pair_indices(data: Interactions, users: Ints) -> Ints:
    """The indices in `data` of all the pairs of these users."""
    starts, sizes = data.offsets[users], data.offsets[users + 1] - data.offsets[users]
    return np.asarray(np.repeat(starts - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum()))


def find_rating_column(events: Events, settings: Settings, has_header: bool) -> str | None:
    """The name of the column of ratings, if any: the one in the settings, or a guess by name and values."""
    if (name := settings.rating_col) == NO_COLUMN:
        return None
    if name is not None:
        if (name := match_case(name, events.columns)) not in events.columns:
            raise no_such_column(name, events.columns)
        if isinstance(events.columns[name], Numbers):
            return name
        raise InputError(f"{name} holds text, so it is no rating. Pass another --rating-col, or '' for none.")
    excluded = (*events.roles.names, *events.origins, *events.ignored(settings.ignore))
    names = [name for name in events.columns if name not in excluded]
    plain = [name for name in names if not has_header or _RATING_NAME.fullmatch(normalize_name(name))]
    suffixed = [
        name for name in filter(_RATING_SUFFIX.search, names) if not _SUMMARY.search(normalize_name(name))
    ]
    most_levels = _MOST_LEVELS if has_header else _MOST_UNNAMED_LEVELS
    for name in (*plain, *suffixed):
        values = events.columns[name]
        if isinstance(values, Numbers) and 1 < len(np.unique(values.values)) <= most_levels:
            return name
    return None
