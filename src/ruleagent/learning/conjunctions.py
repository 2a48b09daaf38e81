"""Two conditions that matter together: a tree of depth two on the slopes that are left."""

from functools import partial
from itertools import combinations

import numpy as np

from ruleagent.core.arrays import Floats, kernel
from ruleagent.learning.candidates import columns_in, opposite
from ruleagent.learning.factors import Axis
from ruleagent.learning.selection import Leftovers, gain_from_lowering, strict_bar
from ruleagent.learning.shadows import beats_shadows
from ruleagent.rules.conditions import Comparison, Condition, Junction, join
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.signals.terms import Term


def best_conjunction(axes: list[Axis], leftovers: Leftovers, key: int) -> Axis | None:
    """The one that gains most beyond what its two signals gain apart, if it beats its shadows."""
    folds = leftovers.folds

    def gains(first: Axis, second: Axis) -> Floats:
        return _gains(first, len(second.knots), leftovers, [fold.placed.on(second) for fold in folds])

    single = sorted(
        (axis for axis in axes if not isinstance(axis.source, Junction)), key=leftovers.gain, reverse=True
    )
    alone = {axis: max(leftovers.gain(axis), 0) for axis in single}
    # Two behaviour signals together would only mend the shape of their curves.
    couples = (couple for couple in combinations(single, 2) if any(map(columns_in, couple)))
    tables = {couple: gains(*couple) for couple in couples}
    beyond = {couple: table.max() - sum(map(alone.__getitem__, couple)) for couple, table in tables.items()}
    if max(beyond.values(), default=0) <= 0:
        return None
    first, second = max(beyond, key=beyond.__getitem__)
    table, searched = tables[first, second], partial(_gains, first, len(second.knots), leftovers)
    bar, own = strict_bar(len(tables)), folds[0].placed.on(second)
    if not beats_shadows(table.max(), lambda places: searched(places).max(), own, folds, bar, key):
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
    # One that raised weights would be written as its opposite, which is hard to read.
    return gain_from_lowering(slopes, shares)


def _sides(knots: int) -> Floats:
    """Which cells lie at or below each knot but the last, and then which lie above."""
    below = np.tri(knots - 1, knots)
    return np.vstack([below, 1 - below])


def _side(axis: Axis, side: int, matcher: PairMatcher) -> Condition:
    above, knot = divmod(side, len(axis.knots) - 1)
    if isinstance(axis.source, Term):
        return Comparison(axis.source, ">" if above else "<=", axis.knots[knot])
    return axis.source if above else opposite(axis.source, matcher)


@kernel
def _add_to_cells(first: Floats, second: Floats, values: Floats, cells: Floats) -> None:
    for pair in range(len(values)):
        if first[pair] >= 0 and second[pair] >= 0:
            cells[int(np.ceil(first[pair])), int(np.ceil(second[pair]))] += values[pair]
