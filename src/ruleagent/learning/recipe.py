"""Factors of a set form. The recipe has those that an expert would tune: a weight for off-target pairs,
powers of the three counts, and decay with age.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from ruleagent.core.arrays import Floats
from ruleagent.learning.candidates import POWERS, Scope, divides, subject_of
from ruleagent.learning.factors import Axis, Factor
from ruleagent.logs.values import round_significant
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.signals.behaviour import ITEM_AGES, RECENCY, RECENT_SHARE
from ruleagent.rules.signals.catalogue import AGE, FIT
from ruleagent.rules.signals.terms import Signal, Term

_USERS, _ITEMS, _ = POWERS
# A power of a number that may be 0 is taken of that number plus an offset: so many pairs, horizons, or share.
_LATER_PAIRS_OFFSET, _SHARE_OFFSET = 5, 0.05
_HORIZONS_OFFSET = {"item_age_days": 1, "item_idle_days": 0.25}


def recipe_factors(matcher: PairMatcher, scope: Scope) -> list[Factor]:
    """But for the decay. Like those below, all have no effect yet."""
    powers = (Factor.flat(axis, shapes_of(axis)) for axis in _axes(POWERS, matcher, scope))
    return [*(Factor.flat(axis, direction=-1) for axis in _off_target(matcher, scope)), *powers]


def decay_factors(matcher: PairMatcher, scope: Scope) -> list[Factor]:
    """Only a backtest has a common present. Elsewhere, a pair's age in its user's history counts too."""
    ages = [AGE] if scope.horizon_days else [AGE, Signal("user_age_days")]
    return [Factor.flat(axis, shapes_of(axis), direction_of(axis)) for axis in _axes(ages, matcher, scope)]


def recency_factors(matcher: PairMatcher, scope: Scope) -> list[Factor]:
    """Powers of how much the user has done since, and of how new and how lively the item is."""
    offsets: dict[Term, float] = {Signal("later_pairs"): _LATER_PAIRS_OFFSET}
    if days := scope.horizon_days:
        offsets |= {Signal(name): horizons * days for name, horizons in _HORIZONS_OFFSET.items()}
        offsets[recent_share(days)] = _SHARE_OFFSET
    axes = zip(offsets.values(), (_axes([term], matcher, scope) for term in offsets), strict=True)
    return [
        Factor.flat(axis, np.log([np.add(axis.knots, offset)]), direction_of(axis))
        for offset, found in axes
        for axis in found
    ]


def witnesses_of_time(matcher: PairMatcher, scope: Scope) -> list[Factor]:
    """Tastes that drift show in a pair's age, and items that trend in their share of recent pairs."""
    trending = (part for part in recency_factors(matcher, scope) if subject_of(part.axis) == RECENT_SHARE)
    return [*decay_factors(matcher, scope), *trending]


def recent_share(days: float) -> Signal:
    return Signal(RECENT_SHARE, (round_significant(days, 2),))


def direction_of(axis: Axis) -> int:
    """What is fresher counts no less. On a few windows, luck would often have it the other way."""
    if subject_of(axis) == RECENT_SHARE:
        return 1
    return -int(isinstance(axis.source, Signal) and axis.source.name in (*RECENCY, *ITEM_AGES))


def shapes_of(axis: Axis) -> Floats:
    """A count may follow a power. An age may mix a power with a steep and a steady exponential decay."""
    knots = np.array(axis.knots)
    if axis.source in POWERS:
        return np.array([np.log(knots)])
    short = knots[min(3, len(knots) - 1)]
    return np.array([np.log1p(knots / short), np.minimum(knots / short, 8), knots / knots[-1]])


def spare_factors(matcher: PairMatcher, scope: Scope) -> Iterator[Factor]:
    """What another model may need and ALS may not, each at a likely strength."""
    for axis in _off_target(matcher, scope):
        yield Factor(axis, np.log([1, 0.35]))
    if FIT in scope.terms:
        # ALS shrugs off random pairs. A model that learns pair by pair works hardest on them.
        yield Factor(Axis(FIT, (0.0, 0.3, 0.8)), np.log([0.05, 0.45, 1]))
    for term, power in ((_USERS, -0.4), (_ITEMS, -0.15), (_ITEMS, 0.15)):
        for axis in _axes([term], matcher, scope):
            yield Factor(axis, power * np.log(axis.knots))


def _axes(terms: Iterable[Term], matcher: PairMatcher, scope: Scope) -> list[Axis]:
    axes = (scope.axis(term, matcher) for term in terms if term in scope.terms)
    return [axis for axis in axes if len(axis.knots) > 1]


def _off_target(matcher: PairMatcher, scope: Scope) -> list[Axis]:
    condition = scope.off_target
    return (
        [Axis(condition)]
        if condition is not None and divides(int(matcher.mask(condition).sum()), matcher)
        else []
    )
