"""The curves and conditions that a log offers, in families: those made from one column belong together."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ruleagent.learning.factors import Axis, age_knots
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
from ruleagent.rules.schema import conditions_in
from ruleagent.rules.signals.behaviour import ITEM_AGES, ITEM_RECENCY, RECENCY, RECENT_SHARE
from ruleagent.rules.signals.catalogue import needs_losses
from ruleagent.rules.signals.columns import listed_labels
from ruleagent.rules.signals.table import MOST_CATEGORIES
from ruleagent.rules.signals.terms import Column, Percentile, Signal, Term, column_of, columns_of

# A column with this few values may be a set of codes.
FEW_VALUES = 12
_LEAST_PAIRS, _LEAST_SHARE = 20, 0.002
POWERS = (Signal("user_pairs"), Signal("item_pairs"), Signal("count"))
AGES = tuple(map(Signal, ("age_days", "user_age_days", *ITEM_AGES)))
KNOWN_TO_MATTER = (*(signal.name for signal in POWERS), *RECENCY, *ITEM_RECENCY)
# The shortest age that a curve tells apart from 0, as a share of the horizon, or else of the longest age.
_OF_HORIZON, _OF_SPAN = 1 / 8, 1 / 200
# Losses shift with the amount of data, so their thresholds are percentiles.
_LOSS_PERCENTILES: dict[Operator, tuple[int, ...]] = {"<=": (2, 5, 10, 20), ">": (70, 80, 85, 90, 95, 98, 99)}


@dataclass(frozen=True)
class Scope:
    """What rules may be made of."""

    terms: tuple[Term, ...]
    # Holds for exactly the pairs that miss the target.
    off_target: Condition | None
    # That of a backtest.
    horizon_days: float | None = None

    _axes: dict[tuple[Term, Condition | None], Axis] = field(default_factory=dict, init=False, repr=False)

    def axis(self, term: Term, matcher: PairMatcher, within: Condition | None = None) -> Axis:
        """Always on the first fold's matcher."""
        if (term, within) not in self._axes:
            self._axes[term, within] = self._axis(term, matcher, within)
        return self._axes[term, within]

    def _axis(self, term: Term, matcher: PairMatcher, within: Condition | None) -> Axis:
        if term not in AGES:
            return Axis.along(term, matcher, within)
        ages = Axis(term, within=within).values(matcher)
        shortest = (
            self.horizon_days * _OF_HORIZON if self.horizon_days else np.nanmax(ages, initial=0) * _OF_SPAN
        )
        return Axis(term, age_knots(ages, float(shortest)), within)


@dataclass(frozen=True, eq=False)
class Family:
    # The column, or a signal that comes from none.
    head: Term
    terms: tuple[Term, ...]
    # Whether it is the target's column, or a count that any expert would use.
    trusted: bool
    scope: Scope
    matcher: PairMatcher

    def is_trusted_beside(self, rules: Tree) -> bool:
        """A column that a rule reads has shown that it matters. So has time, once one rule reads an age."""
        read = set(terms_in(conditions_in(rules)))
        if isinstance(self.head, Signal) and self.head.name in (*RECENCY, *ITEM_RECENCY):
            return any(isinstance(term, Signal) and term.name in (*RECENCY, *ITEM_RECENCY) for term in read)
        return self.trusted or self.head in {column_of(term) or term for term in read}

    @cached_property
    def witnesses(self) -> list[Axis]:
        """The column as it stands. A mean or a sum of a meaningless column would still tell of counts."""
        return self._axes((self.head,), self._tests)

    @cached_property
    def members(self) -> list[Axis]:
        if not (isinstance(self.head, Column) and self.matcher.signals.varies_within_pairs(self.head)):
            return self._axes(self.terms, self._tests)
        # The last event's value says little where a pair has several.
        tests = [OverEvents("any", each) for each in self._tests]
        return self._axes(tuple(term for term in self.terms if term != self.head), list(tests))

    @property
    def _tests(self) -> list[Comparison]:
        if needs_losses(self.head):
            cuts = ((side, rank) for side, ranks in _LOSS_PERCENTILES.items() for rank in ranks)
            return [Comparison(self.head, side, Percentile(rank)) for side, rank in cuts]
        found = category_tests(self.head, self.matcher)
        # The target's numbers are amounts, never codes.
        return [each for each in found if not (self.trusted and isinstance(each.value, float))]

    def _axes(self, terms: tuple[Term, ...], tests: list[Comparison] | list[OverEvents]) -> list[Axis]:
        matcher = self.matcher
        curves = [
            self.scope.axis(term, matcher)
            for term in terms
            if not needs_losses(term)
            and isinstance(values := matcher.values(term), Numbers)
            and not values.boolean
        ]
        conditions: list[Condition] = [*tests]
        if isinstance(self.head, Column):
            conditions.append(Comparison(self.head, "is null"))
        steps = [Axis(each) for each in conditions if divides(int(matcher.mask(each).sum()), matcher)]
        return [axis for axis in curves if len(axis.knots) > 1] + steps


def families(scope: Scope, matcher: PairMatcher) -> Iterator[Family]:
    trusted = {*POWERS, *(column for term in terms_in([scope.off_target]) for column in columns_of(term))}
    for head in dict.fromkeys(column_of(term) or term for term in scope.terms):
        terms = tuple(term for term in scope.terms if (column_of(term) or term) == head)
        yield Family(head, terms, head in trusted, scope, matcher)


def columns_in(axis: Axis) -> set[Column]:
    terms = [axis.source] if isinstance(axis.source, Term) else terms_in([axis.source])
    return {column for term in terms for column in columns_of(term)}


def subject_of(axis: Axis) -> object:
    """What a rule is about. A curve and a threshold on one signal would say the same thing twice."""
    source = axis.source
    if isinstance(source, Junction):
        return frozenset(subject_of(Axis(part)) for part in source.parts)
    if isinstance(source, Comparison) and source.side:
        source = source.term
    if isinstance(source, Signal) and source.name == RECENT_SHARE:
        return RECENT_SHARE
    if isinstance(source, Comparison | OverEvents):
        return frozenset((source, source.opposite()))
    return source


def opposite(condition: Condition, matcher: PairMatcher) -> Condition:
    """Of a column with two words, it names the other."""
    match condition:
        case Comparison(term, "=", str() as word) if not matcher.values(term).missing.any():
            others = [each for each in _categories(term, matcher) if each != word]
            if len(others) == 1:
                return Comparison(term, "=", others[0])
    return matcher.complement(condition)


def divides(count: int, matcher: PairMatcher) -> bool:
    """Whether so many pairs, and the rest, are enough to learn a factor for."""
    pairs = len(matcher.signals)
    return min(count, pairs - count) >= max(_LEAST_PAIRS, _LEAST_SHARE * pairs)


def category_tests(term: Term, matcher: PairMatcher) -> list[Comparison]:
    values = matcher.signals.event_values(term) if isinstance(term, Column) else None
    if isinstance(values, Texts) and (labels := listed_labels(values, MOST_CATEGORIES)):
        return [Comparison(term, "contains", each) for each in labels]
    return [Comparison(term, "=", each) for each in _categories(term, matcher)]


def _categories(term: Term, matcher: PairMatcher) -> list[Constant]:
    if not isinstance(term, Column):
        return []
    values = matcher.signals.event_values(term)
    if isinstance(values, Texts):
        return list(values.labels.take(np.unique(values.codes[~values.missing])).to_pylist())
    if values.boolean:
        return [True]
    distinct = np.unique(values.values[~values.missing])
    # Small whole numbers may be codes. Curves and thresholds already cover the two ends.
    coded = len(distinct) <= FEW_VALUES and (distinct % 1 == 0).all()
    return list(map(float, distinct[1:-1])) if coded else []
