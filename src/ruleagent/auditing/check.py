"""What every check of the audit is given, and what it gives back."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.auditing.accounts import AccountFindings, AccountSignals
from ruleagent.auditing.activity import HABIT, Activity
from ruleagent.auditing.detection import HOUR, MINUTE, SECOND
from ruleagent.core.arrays import Ints, Mask, distinct
from ruleagent.core.errors import one_line
from ruleagent.logs.events import Events, Pairs
from ruleagent.logs.formats.column_names import normalize_name
from ruleagent.logs.formats.reading import SOURCE_FILE_COLUMN
from ruleagent.logs.side_tables import Titles
from ruleagent.logs.times import DAY, LEAST_EPOCH
from ruleagent.logs.values import Numbers, Texts, Values, differs_from, format_number
from ruleagent.rules.conditions import Comparison, Condition
from ruleagent.rules.dropping import DropMatcher
from ruleagent.rules.signals.accounts import KINDS
from ruleagent.rules.signals.rows import RowSignals
from ruleagent.rules.signals.terms import Column

# So many rows, evenly spread, show a column's habits.
_GLANCE = 100_000
# A column describes the item if this share of an item's further rows agree with its first.
_AGREEING = 0.9
_QUANTITY = re.compile("(item|order|ordered|product|line)?(quantity|qty|units)(ordered|sold|shipped)?")
_TICKS = (DAY, HOUR, 30 * MINUTE, 15 * MINUTE, 10 * MINUTE, 5 * MINUTE, MINUTE)
# Fewer values are categories, and no titles.
_LEAST_TITLES = 20
# These keep a sentence of evidence to a line or two.
_MOST_NAMED, _LONGEST_NAME = 3, 60


@dataclass(frozen=True, eq=False)
class Finding:
    """One thing that is wrong with a log."""

    # A clause that is true of every such row, and quotes no cell. It labels the drop rule.
    label: str
    # Sentences, in the log's own units.
    evidence: str
    # The condition of the drop rule, and the events that it names. A gap in the log has neither.
    when: Condition | None = None
    rows: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    # Where there is more to say than the label: the clauses, and for each of `rows` the place of its own.
    reasons: tuple[str, ...] = ()
    reason_of: Ints | None = None


class AuditedLog:
    """A log under audit. The checks run in turn, and each sees only the rows that are `left` unnamed."""

    def __init__(
        self,
        pairs: Pairs,
        ignored: Collection[str],
        derived: Collection[str],
        rating_column: str | None,
        titles: Titles | None,
        on_target: Mask | None,
    ) -> None:
        """`on_target` marks the pairs that meet the target, if there is one."""
        self._on_target, self.suspicion = on_target, AccountSignals(pairs.events)
        self.pairs, self.events, self.rating_column, self._titles = pairs, pairs.events, rating_column, titles
        self.matcher = DropMatcher(self.events, self.suspicion, RowSignals(self.events, pairs.order))
        self.signals, self.times = self.matcher.signals, self.matcher.signals.times
        barred = {*self.events.roles.names, *self.events.origins, *derived, SOURCE_FILE_COLUMN}
        own = {name: values for name, values in self.events.columns.items() if name not in barred}
        # The log's own columns that have no role: those that a rule may read, and the others.
        self.columns = {name: values for name, values in own.items() if name not in ignored}
        self.ignored = [values for name, values in own.items() if name in ignored]

    @property
    def left(self) -> Mask:
        return self.matcher.left

    def name_rows(self, condition: Condition) -> Ints:
        """The rows where a drop rule with this condition would fire. No later check sees them."""
        return np.flatnonzero(self.matcher.take(condition))

    @cached_property
    def quantity_column(self) -> str | None:
        """The column of the units that a row orders, if one is named so."""
        numeric = (name for name, values in self.columns.items() if isinstance(values, Numbers))
        named = (name for name in numeric if _QUANTITY.fullmatch(normalize_name(name)))
        return next((name for name in named if not self.columns[name].missing.all()), None)

    def judge_accounts(self, kinds: Iterable[str] = KINDS) -> AccountFindings:
        """Runs the account detectors. Without a target, an order of some quantity stands in for one."""
        activity, on_target = (
            Activity(self.pairs, self.rating_column, self.titles_of(self.pairs.item_ids)),
            self._on_target,
        )
        if on_target is None and self.quantity_column:
            on_target = self.pairs.any_event(self.matcher.numbers(Column(self.quantity_column)) > 0)
        return AccountFindings.of(activity, on_target, kinds)

    @cached_property
    def is_dated(self) -> bool:
        """Whether the log has times, and they are no mere counts of steps."""
        return self.events.times is not None and bool(np.median(glance(self.times)) >= LEAST_EPOCH * SECOND)

    @cached_property
    def tick(self) -> int:
        """The resolution of the log's clock: a second at the finest, and a day if it has no dates."""
        gaps = np.diff(np.unique(glance(self.times))).astype(np.int64)
        coarse = (unit for unit in _TICKS if 2 * (gaps % unit == 0).sum() >= len(gaps))
        return next(coarse, SECOND) if self.is_dated else DAY

    @cached_property
    def has_baskets(self) -> bool:
        """Whether it is a habit of the log's users to have several items at one time."""
        rows = self.signals.by_user
        users, items = self.events.users.codes[rows], self.events.items.codes[rows]
        together = (np.diff(users) == 0) & (np.diff(self.times[rows]) == 0) & (np.diff(items) != 0)
        return len(distinct(users[1:][together])) >= max(HABIT * len(self.pairs.user_ids), 2)

    def titles_of(self, items: pa.Array) -> pa.Array | None:
        """The titles of these item IDs: from the item table, or else from a column of the log."""
        titles = self._titles or self._own_titles
        return titles and titles.of(items)

    @cached_property
    def _own_titles(self) -> Titles | None:
        """Titles from the log's most varied column of words that describes the item, if it has one."""
        items, rows = self.events.items, np.arange(len(self.events), dtype=np.int32)
        first = np.zeros(len(items.labels), np.int32)
        first[items.codes[::-1]] = rows[::-1]
        further = first[items.codes] != rows
        texts = (values for values in self.columns.values() if isinstance(values, Texts))
        for values in sorted(texts, key=lambda values: -len(values.labels)) if further.any() else ():
            in_words = pc.match_substring_regex(values.labels, r"\pL{3}").true_count > len(values.labels) / 2
            in_words &= len(values.labels) >= _LEAST_TITLES
            if in_words and 1 - differs_from(values, first[items.codes])[further].mean() >= _AGREEING:
                return Titles.from_arrays(items.labels, values.take(first).decode())
        return None

    def item_names(self, codes: Ints) -> list[str]:
        """These items' IDs, each with its title if it has one."""
        ids = self.events.items.labels.take(codes)
        titles = [None] * len(ids) if (found := self.titles_of(ids)) is None else found.to_pylist()
        named = zip(ids.to_pylist(), titles, strict=True)
        return [shown(item) + (f" ({shown(title)})" if title else "") for item, title in named]

    def moment(self, time: int) -> str:
        """A time as a rule would write it, no finer than the log's clock."""
        unit = "D" if self.tick == DAY and not time % DAY else "s" if not time % SECOND else "us"
        return str(np.datetime64(int(time), "us").astype(f"datetime64[{unit}]")).replace("T", " ")

    def dates(self, rows: Ints) -> str:
        """When these rows happened, as a phrase that starts with a comma. Empty in a log without dates."""
        if not (self.is_dated and len(rows)):
            return ""
        first, last = (self.moment(time)[:10] for time in (self.times[rows].min(), self.times[rows].max()))
        return f", on {first}" if first == last else f", from {first} to {last}"

    def between(self, first: int, last: int) -> Condition:
        """The condition that a row's time lies within these two."""
        time = Column(str(self.events.roles.time))
        return Comparison(time, ">=", self.moment(first)) & Comparison(time, "<=", self.moment(last))


def glance(values: Ints) -> Ints:
    return values[:: len(values) // _GLANCE + 1]


def codes_of(values: Values, most: int) -> tuple[Ints, list[float | str | bool]] | None:
    """A column as a category: each row's code, or -1, and each code's value. None with over `most` values."""
    if isinstance(values, Texts):
        return (values.codes, values.labels.to_pylist()) if len(values.labels) <= most else None
    if len(np.unique(values.values[: 100 * most])) > most + 1:
        return None
    found = pa.array(values.values, from_pandas=True).dictionary_encode()
    labels = found.dictionary.cast(pa.bool_() if values.boolean else pa.float64())
    return (np.asarray(found.indices.fill_null(-1)), labels.to_pylist()) if len(labels) <= most else None


def cell(events: Events, name: str, row: int) -> str:
    """One cell of a log as text."""
    values = events.columns[name]
    if isinstance(values, Texts):
        return "" if values.codes[row] < 0 else shown(values.labels[values.codes[row]].as_py())
    number = float(values.values[row])
    return "" if np.isnan(number) else str(bool(number)).lower() if values.boolean else format_number(number)


def shown(text: str) -> str:
    """A log's text, cut to stand in a sentence."""
    return one_line(text, _LONGEST_NAME)


def listed(texts: Iterable[str], most: int = _MOST_NAMED) -> str:
    """The first few of these as "a, b and c", and a count of the rest."""
    every = list(texts)
    *first, last = every[:most] + [f"{len(every) - most:,} more"] * (len(every) > most)
    return f"{', '.join(first)} and {last}" if first else last
