"""What the detectors see of a log: who touched what, when, and with what rating."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
from scipy.ndimage import maximum_filter1d

from ruleagent.auditing.detection import DAY, HOUR, MINUTE, SECOND
from ruleagent.core.arrays import Floats, Ints, Mask
from ruleagent.core.errors import InputError, no_such_column
from ruleagent.core.settings import NO_COLUMN, Settings
from ruleagent.logs.events import Events, Interactions, Pairs
from ruleagent.logs.formats.column_names import squeeze
from ruleagent.logs.values import Numbers

# MERGED Each account's actions in order of time, and its most extreme run of them.

# What this share of the accounts does is the log's own way, such as writing a basket's rows at once.
HABIT = 0.1
_AT_ONCE = SECOND // 2
_VALLEY = 1.5


@dataclass(frozen=True, eq=False)
class Moments:
    users: Ints
    items: Ints
    times: Ints
    n_users: int

    @classmethod
    def of(cls, pairs: Pairs) -> "Moments":
        data = pairs.interactions
        assert pairs.events.times is not None
        of_event, times = pairs.of_event[pairs.order], pairs.events.times[pairs.order]
        order = np.lexsort((times, data.users[of_event]))
        of_event, times = of_event[order], times[order]
        users = data.users[of_event]
        same_user = np.append(False, users[1:] == users[:-1])
        # Heartbeats, and a song on repeat, are one action.
        repeats = np.append(False, of_event[1:] == of_event[:-1])
        together = same_user & np.append(False, np.diff(times) <= _AT_ONCE)
        if len(np.unique(users[together & ~repeats])) >= max(HABIT * data.n_users, 2):
            repeats |= together
        return cls(users[~repeats], data.items[of_event[~repeats]], times[~repeats], data.n_users)

    @cached_property
    def gaps(self) -> Ints:
        """From each action to its account's next; 0 after the last."""
        return np.append(np.where(self.users[1:] == self.users[:-1], np.diff(self.times), 0), 0)

    @cached_property
    def ticks(self) -> Ints:
        """How finely each account's times are known: by the unit of most of the log, if it keeps to that."""
        gaps = self.gaps[self.gaps > 0]
        units = (each for each in (DAY, HOUR, MINUTE, SECOND) if 2 * (gaps % each == 0).sum() > len(gaps))
        unit = next(units, 1 if len(gaps) else DAY)
        finer = np.bincount(self.users[self.gaps % unit != 0], minlength=self.n_users) > 0
        return np.where(finer, SECOND if unit > SECOND else 1, unit)

    def starts(self, length: int) -> Ints:
        """Where a run of so many actions of one account can begin."""
        return np.flatnonzero(self.users[length - 1 :] == self.users[: max(len(self.users) - length + 1, 0)])

    def least(self, length: int, measure: Callable[[Ints], Floats]) -> tuple[Floats, Ints]:
        """Each account's lowest `measure` of a run, and where that run starts. Infinite if it has no run."""
        starts, lowest = self.starts(length), np.full(self.n_users, np.inf)
        owners, values, where = self.users[starts], measure(starts), np.zeros(self.n_users, np.int64)
        np.minimum.at(lowest, owners, values)
        best = values == lowest[owners]
        np.maximum.at(where, owners[best], starts[best])
        return lowest, where


def highest_in_runs(values: Ints, length: int, starts: Ints) -> Floats:
    """Of the gaps within each run of `length` actions."""
    return np.asarray(maximum_filter1d(values, length - 1)[starts + (length - 1) // 2], float)


def standing_apart(values: Floats, bar: float, tick: float = 0) -> Mask:
    """Those under the bar that a valley parts from the rest. The tail of a crowd of people has none."""
    ordered = np.sort(values)
    low = np.unique(ordered[ordered < bar])
    up_to = np.searchsorted(ordered, low, "right")
    just_above = np.searchsorted(ordered, np.maximum(_VALLEY * low, low + tick), "right") - up_to
    return np.asarray(values <= low[2 * just_above <= up_to + 1].max(initial=-np.inf))


def of_others(values: Floats, words: Callable[[float], str]) -> str:
    """What 99% of the accounts that were not flagged do. `words` is given the value that they reach."""
    least = float(np.quantile(values, 0.01, method="lower")) if len(values) else np.inf
    return (
        f"99% of other accounts {'do not do so many in the whole log' if np.isinf(least) else words(least)}"
    )


def usual(values: Floats) -> float:
    """Of the accounts that have a run, unless hardly any does. Up to a quarter of them may be bots."""
    known = values[np.isfinite(values)]
    overall = np.quantile(values, 0.01, method="higher")
    return float(max(np.quantile(known, 0.25), overall)) if len(known) else np.inf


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


# MERGED Which column of a log holds ratings, if any does.

_PLAIN = re.compile("ratings?|stars?|score|overall")
# As the last word of a longer name, unless it is a summary of many.
_ENDING = re.compile(r"(?:[\W_](?i:ratings?|stars)|[a-z](?:Ratings?|Stars))$")
_SUMMARY = re.compile("avg|average|mean|median|count|num|total|age")
# Steps of a scale: where the name says that it is one, and where the columns have no names.
_MOST_STEPS, _MOST_UNNAMED_STEPS = 101, 11


def rating_column(events: Events, settings: Settings, has_header: bool) -> str | None:
    if (name := settings.rating_col) is not None:
        if name != NO_COLUMN and name not in events.columns:
            raise no_such_column(name, events.columns)
        if name != NO_COLUMN and not isinstance(events.columns[name], Numbers):
            raise InputError(
                f"{name} holds text, so it is no rating. Pass another --rating-col, or '' for none."
            )
        return name or None
    others = (*events.roles.names, *events.origins, *events.ignored(settings.ignore))
    plain = [name for name in events.columns if not has_header or _PLAIN.fullmatch(squeeze(name))]
    longer = [name for name in events.columns if _ENDING.search(name) and not _SUMMARY.search(squeeze(name))]
    scales = (
        name
        for name in (*plain, *longer)
        if name not in others
        and isinstance(values := events.columns[name], Numbers)
        and 1 < len(np.unique(values.values)) <= (_MOST_STEPS if has_header else _MOST_UNNAMED_STEPS)
    )
    return next(scales, None)
