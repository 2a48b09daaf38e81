"""Thresholds that were left open, as in `played / length < ?`. Each goes where lowering would gain most."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ruleagent.core.arrays import Floats, Mask
from ruleagent.learning.factors import by_knot
from ruleagent.learning.knots import knots_of
from ruleagent.learning.selection import Leftovers, step_for
from ruleagent.rules.conditions import Comparison, Condition, Junction, OverEvents, comparisons
from ruleagent.rules.matching import Matcher

_QUANTILES = (0.002, 0.005, *(np.arange(1, 100) / 100), 0.995, 0.998)
# Of several thresholds, each is moved in turn. Until then it lets about this share of the pairs through.
_ROUNDS, _FIRST_SHARE = 3, 0.75
# The gain is flat about its peak, so the narrowest threshold this near to it is taken, to spare real rows.
_NEARLY = 0.05


def is_open(condition: Condition) -> bool:
    return any(each.is_open for each in comparisons(condition))


@dataclass(frozen=True, eq=False)
class Ladder:
    """One clause at each threshold that it could have, from the narrowest. A closed one has a single rung."""

    rungs: list[Condition]
    # For each fold: the first rung that holds for each pair, or else the number of rungs.
    places: list[Floats]
    chosen: int = 0

    @classmethod
    def of(cls, rungs: list[Condition], leftovers: Leftovers) -> "Ladder":
        matchers = [fold.placed.matcher for fold in leftovers.folds]
        if matchers[0].mask(rungs[0]).sum() > matchers[0].mask(rungs[-1]).sum():
            rungs = rungs[::-1]
        places = [np.full(len(matcher.signals), len(rungs), np.float32) for matcher in matchers]
        for own, matcher in zip(places, matchers, strict=True):
            for rung in rungs:
                own -= matcher.mask(rung)
        return cls(rungs, places)

    @property
    def clause(self) -> Condition:
        return self.rungs[self.chosen]

    def sums(self, places: Sequence[Floats], values: Sequence[Floats]) -> Floats:
        """For each fold and rung, of the pairs that it holds for."""
        cells = [by_knot(*each, len(self.rungs) + 1) for each in zip(places, values, strict=True)]
        return np.asarray(np.cumsum(cells, axis=1)[:, :-1])


def where_others_hold(ladders: Sequence[Ladder], place: int) -> list[Mask]:
    """For each fold."""
    scopes = [np.ones(len(each), bool) for each in ladders[place].places]
    for other in (*ladders[:place], *ladders[place + 1 :]):
        for scope, places in zip(scopes, other.places, strict=True):
            scope &= places <= other.chosen
    return scopes


def with_thresholds(clauses: Sequence[Condition], leftovers: Leftovers) -> list[Ladder]:
    """The clauses are joined by "and"."""
    matcher = leftovers.folds[0].placed.matcher
    options = [list(_options(clause, matcher)) for clause in clauses]
    values = [[start for start, _ in each] for each in options]
    ladders = [
        Ladder.of([_filled(clause, iter(own))], leftovers)
        for clause, own in zip(clauses, values, strict=True)
    ]
    slots = [(place, slot) for place, each in enumerate(options) for slot in range(len(each))]
    for place, slot in slots * (_ROUNDS if len(slots) > 1 else 1):
        own, (_, cuts) = values[place], options[place][slot]
        rungs = {_filled(clauses[place], iter([*own[:slot], cut, *own[slot + 1 :]])): cut for cut in cuts}
        ladder, scopes = Ladder.of(list(rungs), leftovers), where_others_hold(ladders, place)
        slopes = ladder.sums(ladder.places, list(map(np.multiply, leftovers.slopes, scopes))).sum(axis=0)
        [shares] = ladder.sums(ladder.places[:1], [leftovers.stiffness[0] * scopes[0]])
        gains = np.abs(slopes) * step_for(slopes, shares)
        # A threshold that lets none through, or all, says nothing.
        gains[(shares == 0) | np.isclose(shares, 1)] = -np.inf
        good_enough = gains >= gains.max() - _NEARLY * abs(gains.max())
        ladders[place] = replace(ladder, chosen=int(good_enough.argmax()))
        own[slot] = rungs[ladders[place].clause]
    return ladders


def _options(condition: Condition, matcher: Matcher) -> Iterator[tuple[float, tuple[float, ...]]]:
    """For each open threshold, its first value and all that it may have."""
    match condition:
        case Junction(_, parts):
            for part in parts:
                yield from _options(part, matcher)
        case OverEvents(_, inner):
            yield from _options(inner, matcher.rows)
        case Comparison(term) if condition.is_open:
            values = matcher.numbers(term)
            # Where nearly all pairs share one value, the quantiles of the pairs tell nothing.
            cuts = knots_of(values, _QUANTILES) or knots_of(np.unique(values), _QUANTILES) or (0.0,)
            share = _FIRST_SHARE if condition.side == "low" else 1 - _FIRST_SHARE
            yield cuts[round(share * (len(cuts) - 1))], cuts


def _filled(condition: Condition, values: Iterator[float]) -> Condition:
    match condition:
        case Junction(word, parts):
            return Junction(word, tuple(_filled(part, values) for part in parts))
        case OverEvents(quantifier, inner):
            return OverEvents(quantifier, _filled(inner, values))
    return replace(condition, value=float(next(values))) if condition.is_open else condition
