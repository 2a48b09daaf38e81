"""Rules that another model may need, where ALS does without them or wants the opposite."""

from collections.abc import Iterator

import numpy as np

from ruleagent.learning.candidates import Scope
from ruleagent.learning.factors import Axis, Factor
from ruleagent.learning.knots import knots_of
from ruleagent.learning.recipe import POWERS
from ruleagent.learning.shapes import MOST_POINTS
from ruleagent.learning.writing import as_rules
from ruleagent.rules.editing import Tree
from ruleagent.rules.matching import PairMatcher
from ruleagent.signals.catalogue import FIT

_OFF_TARGET = 0.35
_USERS, _ITEMS = POWERS
_POWERS = ((_USERS, -0.4), (_ITEMS, -0.15), (_ITEMS, 0.15))
# ALS shrugs off random pairs. A model that learns pair by pair works hardest on them.
_BY_FIT = {0.0: 0.05, 0.3: 0.45, 0.8: 1.0}


def spare_rules(matcher: PairMatcher, scope: Scope) -> Tree:
    """Each at a likely strength."""
    return as_rules(list(_factors(matcher, scope)), matcher)


def _factors(matcher: PairMatcher, scope: Scope) -> Iterator[Factor]:
    if scope.off_target is not None and 0 < matcher.mask(scope.off_target).mean() < 1:
        yield Factor(Axis(scope.off_target), np.log([1, _OFF_TARGET]))
    if FIT in scope.terms:
        yield Factor(Axis(FIT, tuple(_BY_FIT)), np.log(list(_BY_FIT.values())))
    for term, power in _POWERS:
        knots = knots_of(matcher.numbers(term, "A curve")) if term in scope.terms else ()
        if len(knots) > 1:
            few = np.unique(np.quantile(knots, np.linspace(0, 1, MOST_POINTS), method="nearest"))
            yield Factor(Axis(term, tuple(few.tolist())), power * np.log(few))
