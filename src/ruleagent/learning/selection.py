"""Feature selection: the curves and conditions whose gain, learned on some folds, shows on the others.

One held-out fold is too small to tell a gain of a point from none. So each fold judges the step that the
others would take, before that signal has been learned on any.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations, compress

import numpy as np

from ruleagent.core.arrays import Floats, kernel
from ruleagent.core.random_streams import stream_key
from ruleagent.core.resources import Workers, map_on_idle_cores
from ruleagent.learning.candidates import FeatureFamily, columns_in, opposite, subject_of
from ruleagent.learning.descent import LearningFold
from ruleagent.learning.factors import Axis, Factor, Parameters, interpolate, sum_by_knot
from ruleagent.learning.shadows import ShadowCriterion, draw_shadows
from ruleagent.rules.conditions import Comparison, Condition, Junction, join
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.signals.catalogue import needs_losses, needs_time
from ruleagent.rules.signals.terms import Signal, Term, column_of

# Bounds the cost of the residual gradients in a large log.
_MOST_SCORED_USERS = 5000
# The gradient is stale once a few factors are added, so a round stops at this many.
_NEW_AT_ONCE = 3
# Added to a set's share of the pairs, so that a handful cannot look best.
_RIDGE = 0.005
# A column reads better than a signal made from it, which must so gain this much more to go first.
_DERIVED_HANDICAP = 1.3
# Lenient, as these signals or their columns have already shown that they matter.
_TO_RESHAPE, _TO_ADD = ShadowCriterion(shadows=4), ShadowCriterion(shadows=30)


def strict_criterion(tries: int) -> ShadowCriterion:
    """The permutation criterion for the best of so many features: the more are tried, the more shadows."""
    # With these, luck lets one of a log's columns in about once in a hundred runs, however many it has.
    return ShadowCriterion(shadows=min(max(15 * tries, 200), 2000), margin=1.5)


def _cross_fold_gain(gradients: Floats, steps: Floats) -> Floats:
    """The gain of each fold's step on each other fold's gradient, summed. Folds are on the first axis."""
    return np.asarray(gradients.sum(axis=0) * steps.sum(axis=0) - (gradients * steps).sum(axis=0))


def gain_from_lowering(gradients: Floats, shares: Floats) -> Floats:
    """The cross-fold gain from lowering each set of pairs, from its summed gradients; 0 if it should rise."""
    return np.where(gradients.sum(axis=0) > 0, _cross_fold_gain(gradients, newton_step(gradients, shares)), 0)


def newton_step(gradients: Floats, shares: Floats) -> Floats:
    """The step in log-weight for each set of pairs, from its summed gradient and its share of curvature."""
    return np.asarray(gradients / (shares * (1 - shares) + _RIDGE))


@dataclass(eq=False)
class ResidualGradients:
    """Each fold's gradient in its pairs' log-weights, less the part that the factors so far can absorb."""

    folds: Sequence[LearningFold]
    gradients: list[Floats]
    curvatures: list[Floats]
    _preconditioners: dict[Axis, Floats] = field(default_factory=dict)

    @classmethod
    def compute(
        cls, parameters: Parameters, folds: Sequence[LearningFold], workers: Workers
    ) -> "ResidualGradients":
        """The residual gradients at these parameters. Only copies of the folds train on."""
        folds = [replace(fold) for fold in folds]
        gradients = workers.map(lambda fold: fold.gradients(parameters, _MOST_SCORED_USERS)[0], folds)
        residuals = cls(folds, gradients, [fold.features.curvature(parameters.factors) for fold in folds])
        # Twice over, as factors overlap.
        for factor in parameters.factors * 2:
            residuals.project_out(factor.axis, factor.basis)
        return residuals

    def positions(self, axis: Axis) -> list[Floats]:
        """For each fold, its pairs' positions on the axis."""
        return [fold.features.positions(axis) for fold in self.folds]

    def _compute_positions(self, axes: Sequence[Axis]) -> None:
        """Fills the folds' caches side by side, as each may have a signal to compute first."""
        map_on_idle_cores(lambda fold: list(map(fold.features.positions, axes)), self.folds)

    @cached_property
    def _gradients_by_pair(self) -> Floats:
        """The gradients as a table of the first fold's pairs by folds, with 0 where a fold lacks a pair."""
        table = np.zeros((len(self.folds[0].rows), len(self.folds)), np.float32)
        for column, fold, gradient in zip(table.T, self.folds, self.gradients, strict=True):
            column[fold.rows] = gradient
        return table

    def sum_by_pair(self, values: Iterable[Floats]) -> Floats:
        """For each training pair, the sum of its values in the folds that have it. `values` are by fold."""
        total = np.zeros(len(self.folds[0].rows))
        for fold, own in zip(self.folds, values, strict=True):
            total[fold.rows] += own
        return total

    def project_out(self, axis: Axis, basis: Floats | None = None) -> None:
        """Subtracts from the gradients what one step of a factor on this axis would absorb."""

        def project(place: int) -> None:
            features, gradient, curvature = (
                self.folds[place].features,
                self.gradients[place],
                self.curvatures[place],
            )
            at, matrix = features.positions(axis), features.preconditioner(axis, curvature, basis)
            moves = interpolate(at, matrix @ sum_by_knot(at, gradient, len(matrix)), 0.0)
            gradient -= curvature * (moves - (moves * curvature).sum())

        map_on_idle_cores(project, range(len(self.folds)))
        vars(self).pop("_gradients_by_pair", None)

    def gains(self, axes: Sequence[Axis]) -> dict[Axis, float]:
        """The `gain` of each axis, on any idle cores."""
        self._compute_positions(axes)
        return dict(zip(axes, map_on_idle_cores(self.gain, axes), strict=True))

    def gain(self, axis: Axis) -> float:
        """The cross-fold gain that one step of a new factor on this axis would bring."""
        return self.gain_at(self._preconditioner(axis), self.positions(axis))

    def gain_at(self, preconditioner: Floats, positions: list[Floats]) -> float:
        """The cross-fold gain of one preconditioned step, for a feature with these positions in each fold."""
        by_fold = zip(positions, self.gradients, strict=True)
        sums = np.array([sum_by_knot(own, gradient, len(preconditioner)) for own, gradient in by_fold])
        return float(_cross_fold_gain(sums, sums @ preconditioner).sum())

    def beats_shadows(self, axis: Axis, bar: ShadowCriterion, key: int, basis: Floats | None = None) -> bool:
        """Whether the axis gains more than shuffled copies of it. A `basis` can show a weaker effect."""
        self._compute_positions([axis])
        positions, matrix = self.positions(axis), self._preconditioner(axis, basis)

        def shadow_gain(shadow: list[Floats]) -> float:
            # A pair keeps its place in a shadow in every fold, so one pass serves them all.
            sums = _sum_columns_by_knot(shadow[0], self._gradients_by_pair, len(matrix)).T
            return float(_cross_fold_gain(sums, sums @ matrix).sum())

        # A popular item's last event is recent even if all times are random, and likewise for a busy user.
        on_time = isinstance(axis.source, Signal) and needs_time(axis.source)
        shadows = draw_shadows(positions[0], self.folds[:1], key, stratify=on_time)
        return bar.is_met(self.gain_at(matrix, positions), map(shadow_gain, shadows))

    def _preconditioner(self, axis: Axis, basis: Floats | None = None) -> Floats:
        """The axis's preconditioner on the first fold. Those of free curves are cached."""
        if basis is not None:
            return self.folds[0].features.preconditioner(axis, self.curvatures[0], basis)
        if axis not in self._preconditioners:
            self._preconditioners[axis] = self.folds[0].features.preconditioner(axis, self.curvatures[0])
        return self._preconditioners[axis]


@kernel
def _sum_columns_by_knot(positions: Floats, values: Floats, knots: int) -> Floats:
    """`sum_by_knot` of each column of `values`, as [knot, column]."""
    sums = np.zeros((knots, values.shape[1]))
    for pair, position in enumerate(positions):
        if position >= 0:
            left = np.uint64(min(int(position), knots - 2))
            right, share = left + np.uint64(1), position - left
            for column in range(values.shape[1]):
                sums[left, column] += (1 - share) * values[pair, column]
                sums[right, column] += share * values[pair, column]
    return sums


def screen_families(
    families: list[FeatureFamily], residuals: ResidualGradients, key: int, workers: Workers
) -> list[FeatureFamily]:
    """The families of features whose best screening axis passes a strict permutation test."""
    bar = strict_criterion(sum(len(family.screening_axes) for family in families))

    def passes(family: FeatureFamily) -> bool:
        best = max(family.screening_axes, key=residuals.gain, default=None)
        if best is not None and residuals.beats_shadows(best, bar, stream_key(key, repr(family.head))):
            return True
        # A wide log has hundreds of categories, each with a position for every pair.
        for fold in residuals.folds:
            fold.features.evict(family.screening_axes)
        return False

    return list(compress(families, workers.map(passes, families)))


def select_factors(
    known: Sequence[Factor], offered: list[Axis], residuals: ResidualGradients, key: int
) -> list[Factor]:
    """Greedily picks a few new factors, best first. One may replace a `known` factor with a free curve."""
    axes, subjects = {factor.axis for factor in known}, {subject_of(factor.axis) for factor in known}
    # Beside a factor on the same signal, only a curve has anything to add.
    left = [axis for axis in offered if subject_of(axis) not in subjects or isinstance(axis.source, Term)]
    derived = {axis for axis in left if isinstance(axis.source, Signal) and column_of(axis.source)}
    chosen: dict[object, Factor] = {}

    def by_priority(axes: list[Axis]) -> list[Axis]:
        gains = residuals.gains(axes)
        return sorted(axes, key=lambda axis: -gains[axis] / (_DERIVED_HANDICAP if axis in derived else 1))

    def passes(axis: Axis) -> bool:
        bar, own_key = _TO_RESHAPE if axis in axes else _TO_ADD, stream_key(key, repr(axis))
        return subject_of(axis) not in chosen and residuals.beats_shadows(axis, bar, own_key)

    while len(chosen.keys() - subjects) < _NEW_AT_ONCE:
        ranked = iter(by_priority(left))
        if (best := next(filter(passes, ranked), None)) is None:
            break
        chosen[subject_of(best)] = Factor.flat(best)
        residuals.project_out(best)
        # Until a strong column is fitted, every signal made from it or its like still looks useful.
        left = [axis for axis in ranked if not (axis in derived and columns_in(best))]
    return list(chosen.values())


def promising_removals(
    families: list[FeatureFamily], residuals: ResidualGradients, max_drop: float
) -> list[tuple[Comparison, float, float]]:
    """Each loss signal's most harmful threshold, with the share of pairs that it would remove, and its z."""
    features = residuals.folds[0].features
    training = features.base_weights > 0
    room = max_drop - 1 + training.mean()

    def scored(axis: Axis, condition: Comparison) -> tuple[Comparison, float, float]:
        gradient = residuals.sum_by_pair(map(np.multiply, residuals.gradients, residuals.positions(axis)))
        z = float(gradient.sum() / (np.linalg.norm(gradient) + 1e-30))
        return condition, float((features.positions(axis) * training).mean()), z

    found = []
    for family in (family for family in families if needs_losses(family.head)):
        cuts = (scored(axis, axis.source) for axis in family.members if isinstance(axis.source, Comparison))
        found += sorted((cut for cut in cuts if 0 < cut[1] <= room), key=lambda cut: -cut[2])[:1]
    return sorted(found, key=lambda cut: -cut[2])


def best_conjunction(axes: list[Axis], residuals: ResidualGradients, key: int) -> Axis | None:
    """The `a and b` of thresholds on two axes that gains most beyond the two apart, if it beats shadows."""
    alone = residuals.gains([axis for axis in axes if not isinstance(axis.source, Junction)])
    ranked = sorted(alone, key=alone.__getitem__, reverse=True)
    # Two behaviour signals together would only mend the shape of their curves.
    couples = [couple for couple in combinations(ranked, 2) if any(map(columns_in, couple))]
    found = map_on_idle_cores(
        lambda two: _conjunction_gains(*two, residuals, residuals.positions(two[1])), couples
    )
    tables = dict(zip(couples, found, strict=True))
    beyond = {(a, b): tables[a, b].max() - (max(alone[a], 0) + max(alone[b], 0)) for a, b in couples}
    if max(beyond.values(), default=0) <= 0:
        return None
    first, second = max(beyond, key=beyond.__getitem__)
    table, features = tables[first, second], residuals.folds[0].features
    shadows = draw_shadows(features.positions(second), residuals.folds, key)
    shadow_gains = (_conjunction_gains(first, second, residuals, shadow).max() for shadow in shadows)
    if not strict_criterion(len(tables)).is_met(table.max(), shadow_gains):
        return None
    leaf = zip((first, second), np.unravel_index(table.argmax(), table.shape), strict=True)
    return Axis(join("and", *(_split_condition(axis, int(split), features.matcher) for axis, split in leaf)))


def _conjunction_gains(
    first: Axis, second: Axis, residuals: ResidualGradients, positions: list[Floats]
) -> Floats:
    """The gain from lowering the pairs in each split of `first` and each of `second`, at these positions."""
    rows, columns = _split_masks(len(first.knots)), _split_masks(len(second.knots))

    def sums(fold: int, values: Floats) -> Floats:
        cells = np.zeros((len(first.knots), len(second.knots)))
        _add_to_histogram(residuals.folds[fold].features.positions(first), positions[fold], values, cells)
        return np.asarray(rows @ cells @ columns.T)

    gradients = np.array([sums(fold, gradient) for fold, gradient in enumerate(residuals.gradients)])
    # One that raised weights would be written as its opposite, which is hard to read.
    return gain_from_lowering(gradients, sums(0, residuals.curvatures[0]))


def _split_masks(knots: int) -> Floats:
    """A 0/1 row for each split of an axis's cells: those at or below each knot but the last, then above."""
    below = np.tri(knots - 1, knots)
    return np.vstack([below, 1 - below])


def _split_condition(axis: Axis, split: int, matcher: PairMatcher) -> Condition:
    """The condition for a numbered split of an axis: at or below a knot, or above it."""
    above, knot = divmod(split, len(axis.knots) - 1)
    if isinstance(axis.source, Term):
        return Comparison(axis.source, ">" if above else "<=", axis.knots[knot])
    return axis.source if above else opposite(axis.source, matcher)


@kernel
def _add_to_histogram(first: Floats, second: Floats, values: Floats, cells: Floats) -> None:
    """Adds each pair's value to the cell of its positions on two axes, unless either is missing."""
    for pair in range(len(values)):
        if first[pair] >= 0 and second[pair] >= 0:
            cells[int(np.ceil(first[pair])), int(np.ceil(second[pair]))] += values[pair]
