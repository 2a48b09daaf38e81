"""What an expert would tune: a weight for off-target pairs, powers of the two counts, and decay with age."""

import numpy as np

from ruleagent.learning.candidates import Scope
from ruleagent.learning.factors import Axis, Factor
from ruleagent.rules.matching import PairMatcher
from ruleagent.signals.terms import Signal

POWERS = (Signal("user_pairs"), Signal("item_pairs"))
_DECAYS = (Signal("age_days"), Signal("user_age_days"))


def recipe_factors(matcher: PairMatcher, scope: Scope) -> list[Factor]:
    """All at no effect yet."""
    factors = []
    if scope.off_target is not None and 0 < matcher.mask(scope.off_target).mean() < 1:
        factors.append(Factor.flat(Axis(scope.off_target)))
    for axis in (Axis.along(term, matcher) for term in (*POWERS, *_DECAYS) if term in scope.terms):
        if len(axis.knots) > 1:
            shape = np.log(axis.knots) if axis.source in POWERS else np.array(axis.knots)
            factors.append(Factor.flat(axis, shape - np.median(shape)))
    return factors
