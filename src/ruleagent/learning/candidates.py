"""The candidate features of a log: curves and conditions, in families by the column that they come from."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ruleagent.learning.factors import Axis, age_knots, knots_of
from ruleagent.logs.values import Numbers, Texts
from ruleagent.rules.conditions import (
    Comparison,
    Condition,
    Constant,
    Junction,
    Operator,
    OverEvents,
    terms_in,
)
from ruleagent.rules.editing import Tree
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.schema import terms_read
from ruleagent.rules.signals.behaviour import ITEM_AGES, ITEM_RECENCY, RECENCY, RECENT_SHARE
from ruleagent.rules.signals.catalogue import needs_losses
from ruleagent.rules.signals.columns import listed_labels
from ruleagent.rules.signals.table import MOST_CATEGORIES
from ruleagent.rules.signals.terms import Column, Percentile, Signal, Term, column_of, columns_of

# A column of whole numbers with this few values may be a set of codes.
MOST_CODES = 32
# A weight cannot be learned from fewer pairs, or from a smaller share of them.
_LEAST_PAIRS, _LEAST_SHARE = 20, 0.002
COUNT_NAMES = ("user_pairs", "item_pairs", "count")
COUNTS = tuple(map(Signal, COUNT_NAMES))
AGES = tuple(map(Signal, ("age_days", "user_age_days", *ITEM_AGES)))
TIME_NAMES = (*RECENCY, *ITEM_RECENCY)
# The shortest age that a curve tells apart from 0, as a share of the horizon, or else of the longest age.
_OF_HORIZON, _OF_SPAN = 1 / 8, 1 / 200
# Losses shift with the amount of data, so their thresholds are percentiles.
_LOSS_PERCENTILES: dict[Operator, tuple[int, ...]] = {"<=": (2, 5, 10, 20), ">": (70, 80, 85, 90, 95, 98, 99)}


@dataclass(frozen=True)
class SearchSpace:
    """The learner's search space: the signals and columns that rules may be made of."""

    terms: tuple[Term, ...]
    # Holds for exactly the pairs that miss the target.
    off_target: Condition | None
    # The horizon, in a backtest.
    horizon_days: float | None = None

    _axes: dict[tuple[Term, Condition | None], Axis] = field(default_factory=dict, init=False, repr=False)

    def axis(self, term: Term, matcher: PairMatcher, within: Condition | None = None) -> Axis:
        """The term's axis, with knots that suit it. It is cached, so `matcher` must be the first fold's."""
        if (term, within) in self._axes:
            return self._axes[term, within]
        values, horizon = Axis(term, within=within).values(matcher), self.horizon_days
        if term in AGES:
            shortest = horizon * _OF_HORIZON if horizon else float(np.nanmax(values, initial=0) * _OF_SPAN)
            knots = age_knots(values, shortest)
        else:
            knots = knots_of(values)
        return self._axes.setdefault((term, within), Axis(term, knots, within))


@dataclass(frozen=True, eq=False)
class FeatureFamily:
    """The candidate features that come from one column or signal. They are screened together."""

    # The column, or a signal that comes from none.
    head: Term
    terms: tuple[Term, ...]
    # Whether it is the target's column, or a count that any expert would use.
    trusted: bool
    scope: SearchSpace
    matcher: PairMatcher

    def is_trusted_beside(self, rules: Tree) -> bool:
        """Whether it needs no screening: it is trusted, or a rule reads its column or, for time, any age."""
        heads = set(map(_family_head, terms_read(rules)))
        if is_signal_in(self.head, TIME_NAMES):
            return any(is_signal_in(head, TIME_NAMES) for head in heads)
        return self.trusted or self.head in heads

    @cached_property
    def screening_axes(self) -> list[Axis]:
        """The axes that screening tests: only the raw column, as a sum of noise still tells of counts."""
        return self._axes((self.head,), self._tests)

    @cached_property
    def members(self) -> list[Axis]:
        """All the axes that it offers for rules, once it has passed screening."""
        if not (isinstance(self.head, Column) and self.matcher.signals.varies_within_pairs(self.head)):
            return self._axes(self.terms, self._tests)
        # The last event's value says little where a pair has several.
        tests = [OverEvents("any", test) for test in self._tests]
        return self._axes([term for term in self.terms if term != self.head], tests)

    @property
    def _tests(self) -> list[Comparison]:
        """Its candidate conditions: percentile thresholds for a loss signal, and otherwise categories."""
        if needs_losses(self.head):
            cuts = ((side, rank) for side, ranks in _LOSS_PERCENTILES.items() for rank in ranks)
            return [Comparison(self.head, side, Percentile(rank)) for side, rank in cuts]
        found = category_tests(self.head, self.matcher)
        # The target's numbers are amounts, never codes.
        return [test for test in found if not (self.trusted and isinstance(test.value, float))]

    def _axes(self, terms: Sequence[Term], tests: Sequence[Condition]) -> list[Axis]:
        """Curves on the numeric terms, and then the tests and `is null`, if enough pairs are on each side."""
        matcher = self.matcher
        values = {term: matcher.values(term) for term in terms if not needs_losses(term)}
        numeric = [term for term, own in values.items() if isinstance(own, Numbers) and not own.boolean]
        missing = [Comparison(self.head, "is null")] if isinstance(self.head, Column) else []
        curves = (self.scope.axis(term, matcher) for term in numeric)
        return [axis for axis in curves if len(axis.knots) > 1] + condition_axes([*tests, *missing], matcher)


def families(scope: SearchSpace, matcher: PairMatcher) -> Iterator[FeatureFamily]:
    """The scope's terms, grouped by the column that they come from."""
    trusted = {*COUNTS, *(column for term in terms_in([scope.off_target]) for column in columns_of(term))}
    for head in dict.fromkeys(map(_family_head, scope.terms)):
        terms = tuple(term for term in scope.terms if _family_head(term) == head)
        yield FeatureFamily(head, terms, head in trusted, scope, matcher)


def _family_head(term: Term) -> Term:
    """The column that a term comes from, or else the term itself."""
    return column_of(term) or term


def is_signal_in(source: object, names: Collection[str]) -> bool:
    return isinstance(source, Signal) and source.name in names


def columns_in(axis: Axis) -> set[Column]:
    """The columns of the log that the axis reads."""
    terms = [axis.source] if isinstance(axis.source, Term) else terms_in([axis.source])
    return {column for term in terms for column in columns_of(term)}


def subject_of(axis: Axis) -> object:
    """A key that is equal for axes that would say the same, such as a curve and a threshold on one signal."""
    source = axis.source
    if isinstance(source, Junction):
        return frozenset(subject_of(Axis(part)) for part in source.parts)
    if isinstance(source, Comparison) and source.side:
        source = source.term
    if is_signal_in(source, [RECENT_SHARE]):
        return RECENT_SHARE
    if isinstance(source, Comparison | OverEvents):
        return frozenset((source, source.opposite()))
    return source


def opposite(condition: Condition, matcher: PairMatcher) -> Condition:
    """The negation of a condition. For a column with just two text values, it names the other."""
    match condition:
        case Comparison(term, "=", str() as word) if not matcher.values(term).missing.any():
            others = [other for other in _categories(term, matcher) if other != word]
            if len(others) == 1:
                return Comparison(term, "=", others[0])
    return matcher.complement(condition)


def least_pairs_to_learn(pairs: int) -> int:
    """How many of so many pairs must lie on each side of a condition, to learn a weight for it."""
    return max(_LEAST_PAIRS, math.ceil(_LEAST_SHARE * pairs))


def condition_axes(conditions: Iterable[Condition], matcher: PairMatcher) -> list[Axis]:
    """The axes of those conditions that have enough pairs on each side to learn a weight for."""
    pairs, counts = len(matcher.signals), ((own, int(matcher.mask(own).sum())) for own in conditions)
    return [Axis(own) for own, count in counts if min(count, pairs - count) >= least_pairs_to_learn(pairs)]


def category_tests(term: Term, matcher: PairMatcher) -> list[Comparison]:
    """A comparison for each category of a column, or for each label if it holds lists of them."""
    values = matcher.signals.event_values(term) if isinstance(term, Column) else None
    if isinstance(values, Texts) and (labels := listed_labels(values, MOST_CATEGORIES)):
        return [Comparison(term, "contains", label) for label in labels]
    return [Comparison(term, "=", value) for value in _categories(term, matcher)]


def _categories(term: Term, matcher: PairMatcher) -> list[Constant]:
    """The values of a column that may be categories: texts, true, or a few whole numbers."""
    if not isinstance(term, Column):
        return []
    values = matcher.signals.event_values(term)
    if isinstance(values, Texts):
        return list(values.labels.take(np.unique(values.codes[~values.missing])).to_pylist())
    if values.boolean:
        return [True]
    distinct = np.unique(values.values[~values.missing])
    # A curve already covers a column of two values.
    coded = 2 < len(distinct) <= MOST_CODES and (distinct % 1 == 0).all()
    return list(map(float, distinct)) if coded else []
