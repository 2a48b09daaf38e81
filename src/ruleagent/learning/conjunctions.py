"""Two conditions that matter together: a tree of depth two on the slopes that single signals have left."""

from functools import partial
from itertools import combinations

import numpy as np

from ruleagent.core.arrays import Floats, kernel
from ruleagent.learning.factors import Axis
from ruleagent.learning.selection import Leftovers, shared_gain, strict_bar
from ruleagent.learning.shadows import beats_shadows
from ruleagent.rules.conditions import Comparison, Condition, Junction, join
from ruleagent.rules.matching import PairMatcher
from ruleagent.signals.terms import Term

# Added to a leaf's share of the pairs, so that a handful cannot look best.
_RIDGE = 0.005


def best_conjunction(axes: list[Axis], leftovers: Leftovers, key: int) -> Axis | None:
    folds = leftovers.folds

    def gains(first: Axis, second: Axis) -> Floats:
        return _gains(first, len(second.knots), leftovers, [fold.placed.on(second) for fold in folds])

    single = [axis for axis in axes if not isinstance(axis.source, Junction)]
    tables = {couple: gains(*couple) for couple in combinations(single, 2)}
    if not tables:
        return None
    first, second = max(tables, key=lambda couple: tables[couple].max())
    table, searched = tables[first, second], partial(_gains, first, len(second.knots), leftovers)
    bar = strict_bar(len(tables))
    if not beats_shadows(table.max(), lambda places: searched(places).max(), second, folds, bar, key):
        return None
    leaf = zip((first, second), np.unravel_index(table.argmax(), table.shape), strict=True)
    return Axis(join("and", *(_side(axis, int(side), folds[0].placed.matcher) for axis, side in leaf)))


def _gains(first: Axis, knots: int, leftovers: Leftovers, places: list[Floats]) -> Floats:
    """For each side of the first axis, with each of the second, on which the pairs have these places."""
    rows, columns = _sides(len(first.knots)), _sides(knots)

    def sums(number: int, values: Floats) -> Floats:
        cells = np.zeros((rows.shape[1], columns.shape[1]))
        _add_to_cells(leftovers.folds[number].placed.on(first), places[number], values, cells)
        return np.asarray(rows @ cells @ columns.T)

    slopes = np.array([sums(*each) for each in enumerate(leftovers.slopes)])
    shares = sums(0, leftovers.stiffness[0])
    return shared_gain(slopes, slopes / (shares * (1 - shares) + _RIDGE))


def _sides(knots: int) -> Floats:
    """Which cells lie at or below each knot but the last, and then which lie above."""
    below = np.tri(knots - 1, knots)
    return np.vstack([below, 1 - below])


def _side(axis: Axis, side: int, matcher: PairMatcher) -> Condition:
    above, knot = divmod(side, len(axis.knots) - 1)
    if isinstance(axis.source, Term):
        return Comparison(axis.source, ">" if above else "<=", axis.knots[knot])
    return axis.source if above else matcher.complement(axis.source)


@kernel
def _add_to_cells(first: Floats, second: Floats, values: Floats, cells: Floats) -> None:
    for pair in range(len(values)):
        if first[pair] >= 0 and second[pair] >= 0:
            cells[int(np.ceil(first[pair])), int(np.ceil(second[pair]))] += values[pair]
