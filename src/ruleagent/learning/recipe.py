"""What an expert would tune: a weight for off-target pairs, powers of the three counts, and decay with age."""

from collections.abc import Iterator

import numpy as np

from ruleagent.core.arrays import Floats
from ruleagent.learning.candidates import POWERS, Scope, divides
from ruleagent.learning.factors import Axis, Factor
from ruleagent.rules.matching import PairMatcher
from ruleagent.signals.catalogue import AGE, FIT
from ruleagent.signals.terms import Signal

_USERS, _ITEMS, _ = POWERS
# Under a split within users there is no common present, and a pair's age in its user's history stands in.
_AGE_IN_HISTORY = Signal("user_age_days")


def recipe_factors(matcher: PairMatcher, scope: Scope) -> list[Factor]:
    """All at no effect yet."""
    factors = [Factor.flat(axis) for axis in _off_target(matcher, scope)]
    for term in (*POWERS, AGE, *[_AGE_IN_HISTORY] * (scope.horizon_days is None)):
        if term in scope.terms and len((axis := scope.axis(term, matcher)).knots) > 1:
            factors.append(Factor.flat(axis, shapes_of(axis)))
    return factors


def shapes_of(axis: Axis) -> Floats:
    """A count may follow a power. An age may mix a power with a steep and a steady exponential decay."""
    knots = np.array(axis.knots)
    if axis.source in POWERS:
        return np.array([np.log(knots)])
    short = knots[min(3, len(knots) - 1)]
    return np.array([np.log1p(knots / short), np.minimum(knots / short, 8), knots / knots[-1]])


def spare_factors(matcher: PairMatcher, scope: Scope) -> Iterator[Factor]:
    """What another model may need, where ALS does without it or wants the opposite. Each at a likely strength."""
    for axis in _off_target(matcher, scope):
        yield Factor(axis, np.log([1, 0.35]))
    if FIT in scope.terms:
        # ALS shrugs off random pairs. A model that learns pair by pair works hardest on them.
        yield Factor(Axis(FIT, (0.0, 0.3, 0.8)), np.log([0.05, 0.45, 1]))
    for term, power in ((_USERS, -0.4), (_ITEMS, -0.15), (_ITEMS, 0.15)):
        if term in scope.terms and len((axis := scope.axis(term, matcher)).knots) > 1:
            yield Factor(axis, power * np.log(axis.knots))


def _off_target(matcher: PairMatcher, scope: Scope) -> list[Axis]:
    condition = scope.off_target
    return (
        [Axis(condition)]
        if condition is not None and divides(int(matcher.mask(condition).sum()), matcher)
        else []
    )
