"""Scores the rules that a language model proposes, and fits the numbers that they lack."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from ruleagent.core.arrays import Floats, Mask
from ruleagent.core.random_streams import stream_key
from ruleagent.core.resources import Workers
from ruleagent.learning.candidates import SearchSpace, least_pairs_to_learn
from ruleagent.learning.descent import Schedule, cross_fit
from ruleagent.learning.factors import Axis, Factor, PairFeatures, Parameters, knots_of, sum_by_knot
from ruleagent.learning.selection import ResidualGradients, gain_from_lowering, newton_step
from ruleagent.learning.shadows import ShadowCriterion, draw_shadows, shuffle_units
from ruleagent.learning.writing import as_factor, as_rules
from ruleagent.rules.conditions import Comparison, Condition, Junction, OverEvents, join
from ruleagent.rules.editing import Tree
from ruleagent.rules.judgement import weights_of
from ruleagent.rules.matching import Matcher
from ruleagent.rules.schema import Rule
from ruleagent.rules.signals.catalogue import write_term
from ruleagent.rules.signals.terms import Term

# The values that an open threshold may take: each percentile, and finer in the tails.
_QUANTILES = (0.002, 0.005, *(np.arange(1, 100) / 100), 0.995, 0.998)
# Of several thresholds, each is moved in turn. Until then it lets about this share of the pairs through.
_ROUNDS, _FIRST_SHARE = 3, 0.75
# The gain is flat about its peak, so the narrowest threshold this near to it is taken, to spare real rows.
_GAIN_TOLERANCE = 0.05
# The settings of ALS stay, as a gain from those would be credited to the proposal.
_SCHEDULE = Schedule(steps=14, rate=0.2, settings_rate=0)
# What the opposite of a clause must beat to be advised.
_TO_ADVISE = ShadowCriterion(shadows=40, margin=1.5)
# A refusal estimates what would pass from so many shadows.
_FOR_ADVICE = 40
_LIKE_SHADOWS = "{} shows no more gradient than shuffled copies of it do, beside the rules in force"
# A score of a feature, from its positions in each fold.
_Statistic = Callable[[list[Floats]], Any]


@dataclass(frozen=True, eq=False)
class ThresholdGrid:
    """One clause at each threshold that it could have, from the narrowest. A closed clause has only one."""

    options: list[Condition]
    # For each fold: the first option that holds for each pair, or else the number of options.
    positions: list[Floats]
    chosen: int = 0

    @classmethod
    def evaluate(cls, options: list[Condition], residuals: ResidualGradients) -> "ThresholdGrid":
        """Builds the grid by testing each of these nested conditions on every fold."""
        matchers = [fold.features.matcher for fold in residuals.folds]
        if matchers[0].mask(options[0]).sum() > matchers[0].mask(options[-1]).sum():
            options = options[::-1]
        positions = [np.full(len(matcher.signals), len(options), np.float32) for matcher in matchers]
        for own, matcher in zip(positions, matchers, strict=True):
            for option in options:
                own -= matcher.mask(option)
        return cls(options, positions)

    @property
    def clause(self) -> Condition:
        """The clause at its chosen threshold."""
        return self.options[self.chosen]

    def sums(self, positions: Sequence[Floats], values: Sequence[Floats]) -> Floats:
        """[fold, threshold]: the sum of `values` over the pairs that it covers, for the folds with values."""
        cells = [sum_by_knot(*fold, len(self.options) + 1) for fold in zip(positions, values, strict=False)]
        return np.asarray(np.cumsum(cells, axis=1)[:, :-1])


@dataclass(frozen=True, eq=False)
class ProposedRule:
    """A proposed rule without its weights: lower the pairs where every clause holds, perhaps by a curve."""

    grids: list[ThresholdGrid]
    by: Term | None
    # Where a rule in force is learned afresh: the numbers that each half of the folds starts from.
    earlier_fits: tuple[Rule, ...] = ()

    @property
    def condition(self) -> Condition | None:
        return join("and", *(grid.clause for grid in self.grids)) if self.grids else None

    def masks(self, residuals: ResidualGradients, without: ThresholdGrid | None = None) -> list[Mask]:
        """For each fold, the pairs for which every clause holds, leaving out the clause `without`."""
        masks = [np.ones(len(gradient), bool) for gradient in residuals.gradients]
        for grid in (grid for grid in self.grids if grid is not without):
            for mask, positions in zip(masks, grid.positions, strict=True):
                mask &= positions <= grid.chosen
        return masks


def _threshold_choices(condition: Condition, matcher: Matcher) -> Iterator[tuple[float, tuple[float, ...]]]:
    """For each open threshold in the condition, its starting value and all the values that it may take."""
    match condition:
        case Junction(_, parts):
            for part in parts:
                yield from _threshold_choices(part, matcher)
        case OverEvents(_, inner):
            yield from _threshold_choices(inner, matcher.rows)
        case Comparison(term) if condition.is_open:
            values = matcher.numbers(term)
            # Where nearly all pairs share one value, the quantiles of the pairs tell nothing.
            cuts = knots_of(values, _QUANTILES) or knots_of(np.unique(values), _QUANTILES) or (0.0,)
            share = _FIRST_SHARE if condition.side == "low" else 1 - _FIRST_SHARE
            yield cuts[round(share * (len(cuts) - 1))], cuts


def _filled(condition: Condition, values: Iterator[float]) -> Condition:
    """The condition, with its open thresholds set to these values in turn."""
    match condition:
        case Junction(word, parts):
            return Junction(word, tuple(_filled(part, values) for part in parts))
        case OverEvents(quantifier, inner):
            return OverEvents(quantifier, _filled(inner, values))
    return replace(condition, value=float(next(values))) if condition.is_open else condition


class _ClauseTest:
    """Permutation tests of one clause of a proposed rule, among the pairs where its other clauses hold."""

    def __init__(
        self, idea: ProposedRule, grid: ThresholdGrid, residuals: ResidualGradients, seed: int
    ) -> None:
        self._grid, self._folds, self._key = grid, residuals.folds, stream_key(seed, "idea", str(grid.clause))
        masks = idea.masks(residuals, without=grid)
        inside = map(np.multiply, residuals.curvatures, masks)
        shares = [curvature / max(curvature.sum(), 1e-30) for curvature in inside]
        # Less what the other clauses would gain without this one.
        self._gradients = [
            gradient * mask - share * gradient[mask].sum()
            for gradient, mask, share in zip(residuals.gradients, masks, shares, strict=True)
        ]
        units = self._units = shuffle_units(grid.positions[0], self._folds[0].holdout.train)
        summed = residuals.sum_by_pair(self._gradients)
        self._shares = shares[0]
        self._squares = np.bincount(units, summed)[units] ** 2 / np.bincount(units)[units]

    def should_be_lowered(self, bar: ShadowCriterion, sign: int = 1) -> bool:
        """Whether the gradient for lowering its pairs, or with -1 for raising them, beats its shadows."""
        # Consistency finds many light items, and size finds a few heavy ones.
        measures = (self._squared_z_scores, self._gains)
        return any(self._beats_shadows(partial(measure, sign), bar) for measure in measures)

    def evidence(self) -> tuple[float, float]:
        """The summed gradient of its pairs and its z, both positive if they should be lowered."""
        grid = self._grid
        total = grid.sums(grid.positions, self._gradients).sum(axis=0)
        return float(total[grid.chosen]), float(self._z_scores(grid.positions)[grid.chosen])

    def shortfall(self, bar: ShadowCriterion) -> str:
        """Why a clause that `should_be_lowered` has refused fails, with its z and what would pass."""
        grid, scores = self._grid, self._z_scores(self._grid.positions)
        if self.should_be_lowered(_TO_ADVISE, sign=-1):
            return (
                f"pairs with {grid.options[scores.argmin()]} should count more, not less, at z = "
                f"{scores.min():.1f}. A rule can only lower pairs, so write the opposite"
            )
        shadows = islice(draw_shadows(grid.positions[0], self._folds, self._key, self._units), _FOR_ADVICE)
        needed = max(self._z_scores(shadow).max() for shadow in shadows) * bar.margin**0.5
        # It has failed, so more shadows would show that it needs more than it has.
        needed = max(needed, scores.max() + 0.1)
        figures = f"its z is {scores.max():.1f}, and it needs {needed:.1f} or more to be trained"
        return f"{_LIKE_SHADOWS.format(grid.clause)}: {figures}"

    def correlates_with(self, values: Floats, bar: ShadowCriterion) -> bool:
        """Whether its pairs differ from the others in these values of the first fold, which sum to 0."""
        grid = self._grid
        return self._beats_shadows(lambda at: grid.sums(at, [values])[0, grid.chosen] ** 2, bar, folds=1)

    def _beats_shadows(self, score: _Statistic, bar: ShadowCriterion, folds: int | None = None) -> bool:
        """Whether the clause's best score over its thresholds beats the best scores of shuffled copies."""
        shadows = draw_shadows(self._grid.positions[0], self._folds[:folds], self._key, self._units)
        return bar.is_met(score(self._grid.positions).max(), (score(shadow).max() for shadow in shadows))

    def _gains(self, sign: int, positions: list[Floats]) -> Floats:
        """At each threshold, the cross-fold gain from lowering the covered pairs, or with -1 from raising."""
        [shares] = self._grid.sums(positions, [self._shares])
        return gain_from_lowering(sign * self._grid.sums(positions, self._gradients), shares)

    def _squared_z_scores(self, sign: int, positions: list[Floats]) -> Floats:
        """At each threshold, z squared, or 0 if z has the other sign."""
        return np.asarray(np.maximum(sign * self._z_scores(positions), 0) ** 2)

    def _z_scores(self, positions: list[Floats]) -> Floats:
        """At each threshold, the covered pairs' summed gradient in standard errors."""
        [inside] = self._grid.sums(positions, [self._squares])
        [share] = self._grid.sums(positions, [self._shares])
        variance = inside * (1 - share) ** 2 + (self._squares.sum() - inside) * share**2
        total = self._grid.sums(positions, self._gradients).sum(axis=0)
        return np.asarray(total / np.sqrt(np.maximum(variance, 1e-6 * self._squares.sum() + 1e-30)))


class Assessor:
    """Tests proposed rules against the gradient that the rules in force leave, and fits their numbers."""

    def __init__(
        self, residuals: ResidualGradients, start: Parameters, scope: SearchSpace, seed: int, workers: Workers
    ) -> None:
        self.residuals, self._start, self._seed, self._workers = residuals, start, seed, workers
        self._matcher, self._scope = residuals.folds[0].features.matcher, scope

    def evidence(self, clause: Condition, others: Sequence[Condition]) -> tuple[float, float]:
        """The gradient for lowering a clause's pairs among those of the others, and the z that is tested."""
        grids = [ThresholdGrid.evaluate([own], self.residuals) for own in (*others, clause)]
        return _ClauseTest(ProposedRule(grids, None), grids[-1], self.residuals, self._seed).evidence()

    def fill_thresholds(self, clauses: Sequence[Condition], by: Term | None) -> ProposedRule:
        """The rule that joins these clauses by "and", with each open threshold set where it gains most."""
        residuals = self.residuals
        choices = [list(_threshold_choices(clause, self._matcher)) for clause in clauses]
        values = [[start for start, _ in own] for own in choices]
        starts = map(_filled, clauses, map(iter, values))
        idea = ProposedRule([ThresholdGrid.evaluate([clause], residuals) for clause in starts], by)
        slots = [(index, slot) for index, own in enumerate(choices) for slot in range(len(own))]
        for index, slot in slots * (_ROUNDS if len(slots) > 1 else 1):
            clause, own, (_, cuts) = clauses[index], values[index], choices[index][slot]
            cut_of = {_filled(clause, iter([*own[:slot], cut, *own[slot + 1 :]])): cut for cut in cuts}
            grid = ThresholdGrid.evaluate(list(cut_of), residuals)
            masks = idea.masks(residuals, without=idea.grids[index])
            within = list(map(np.multiply, residuals.gradients, masks))
            gradients = grid.sums(grid.positions, within).sum(axis=0)
            [shares] = grid.sums(grid.positions, [residuals.curvatures[0] * masks[0]])
            gains = np.abs(gradients) * newton_step(gradients, shares)
            # A threshold that lets none through, or all, says nothing.
            gains[(shares == 0) | np.isclose(shares, 1)] = -np.inf
            good_enough = gains >= gains.max() - _GAIN_TOLERANCE * abs(gains.max())
            idea.grids[index] = replace(grid, chosen=int(good_enough.argmax()))
            own[slot] = cut_of[idea.grids[index].clause]
        return idea

    def objection(
        self, idea: ProposedRule, known: Collection[Condition | Term], bar: ShadowCriterion
    ) -> str | None:
        """Why the rule is not worth a training, or None. Each part not yet `known` must beat its shadows."""
        if idea.by is not None:
            return self._curve_objection(idea, idea.by, known, bar)
        wrong_size = self._coverage_objection(idea.condition)
        # A threshold that found nothing ends at one extreme, which is not the cause.
        if wrong_size and all(len(grid.options) == 1 for grid in idea.grids):
            return wrong_size
        for grid in (grid for grid in idea.grids if grid.clause not in known):
            test = _ClauseTest(idea, grid, self.residuals, self._seed)
            if not test.should_be_lowered(bar):
                others = [other.clause for other in idea.grids if other is not grid]
                among = f"among the pairs with {join('and', *others)}, " if others else ""
                return among + test.shortfall(bar) + ". The rule may pass without that clause" * bool(others)
        return wrong_size

    def narrowing_objection(
        self,
        idea: ProposedRule,
        new: Collection[Condition],
        covered: Mask,
        on_target: Mask,
        bar: ShadowCriterion,
    ) -> str | None:
        """Why the `new` clauses that narrow an existing rule look random, or None.

        A few pairs that are let off show no gain. So a clause need only go with the gradient, with the
        target, or with what the rule has `covered` so far.
        """
        hits = (on_target - (on_target & covered).sum() / max(covered.sum(), 1)) * covered
        marks = (covered - covered.mean(), hits)
        for grid in (grid for grid in idea.grids if grid.clause in new):
            test = _ClauseTest(idea, grid, self.residuals, self._seed)
            if not (any(test.correlates_with(mark, bar) for mark in marks) or test.should_be_lowered(bar)):
                return f"the pairs that {grid.clause} lets off are like those that a random clause would"
        return None

    def fit_weights(self, ideas: Sequence[ProposedRule], beside: Tree) -> list[list[Rule] | None]:
        """Fits weights beside some rules. Gives each proposal's rule and its halves, or None."""
        if not ideas:
            return []
        folds = [replace(fold) for fold in self.residuals.folds]
        for fold in folds:
            matcher = fold.features.matcher
            fold.features = PairFeatures(matcher, fold.features.base_weights * weights_of(beside, matcher))
        factors = (tuple(self._first_factor(idea, half) for idea in ideas) for half in range(2))
        starts = [replace(self._start, factors=own) for own in factors]
        versions = cross_fit(folds, starts, _SCHEDULE, self._workers)
        by_idea = zip(ideas, *(version.factors for version in versions), strict=True)
        features, curvature = folds[0].features, folds[0].features.curvature(())
        return [
            as_rules([mean, *halves], features, curvature) if idea.by or mean.logs[1] < mean.logs[0] else None
            for idea, mean, *halves in by_idea
        ]

    def _first_factor(self, idea: ProposedRule, half: int) -> Factor:
        """Where a half's fit starts. So few steps from a flat factor would not get back to a steep one."""
        if not idea.earlier_fits:
            return Factor.flat(self._axis_of(idea))
        return replace(as_factor(idea.earlier_fits[half], self._scope, self._matcher), basis=None)

    def _axis_of(self, idea: ProposedRule) -> Axis:
        """The feature to fit for a proposed rule: its curve's signal, or else its condition."""
        if idea.by is not None:
            return self._scope.axis(idea.by, self._matcher, idea.condition)
        assert idea.condition is not None
        return Axis(idea.condition)

    def _coverage_objection(self, condition: Condition | None) -> str | None:
        """A message if the condition covers too few pairs, or too many, to learn a weight for."""
        pairs = len(self._matcher.signals)
        covered = int(self._matcher.mask(condition).sum()) if condition else pairs
        if min(covered, pairs - covered) >= least_pairs_to_learn(pairs):
            return None
        extent = "few" if 2 * covered < pairs else "many"
        least = f"each side needs {least_pairs_to_learn(pairs):,}"
        return f"it covers {covered:,} of {pairs:,} training pairs, which is too {extent}: {least}"

    def _curve_objection(
        self, idea: ProposedRule, by: Term, known: Collection[object], bar: ShadowCriterion
    ) -> str | None:
        """A message if a proposed curve's signal, or one of its clauses, gains no more than its shadows."""
        axis, name = self._axis_of(idea), write_term(by)
        residuals, folds = self.residuals, self.residuals.folds
        if len(axis.knots) < 2:
            return f"{name} hardly varies among those pairs, so no curve can follow it"
        matrix = folds[0].features.preconditioner(axis, residuals.curvatures[0])
        folds[0].features.evict([axis])
        everywhere = [replace(axis, within=None).positions(fold.features.matcher) for fold in folds]

        def gain(masks: list[Mask], positions: list[Floats]) -> float:
            by_fold = zip(masks, positions, strict=True)
            return residuals.gain_at(matrix, [np.where(mask, own, -1) for mask, own in by_fold])

        def gain_of_clause(others: list[Mask], positions: list[Floats]) -> float:
            return gain([mask & (own == 0) for mask, own in zip(others, positions, strict=True)], everywhere)

        def objection(part: str, gain_at: _Statistic, positions: list[Floats]) -> str | None:
            units, key = (
                shuffle_units(positions[0], folds[0].holdout.train),
                stream_key(self._seed, "idea", part),
            )
            own, gains = gain_at(positions), list[float]()

            def recorded(shadow: list[Floats]) -> float:
                gains.append(gain_at(shadow))
                return gains[-1]

            if bar.is_met(own, map(recorded, draw_shadows(positions[0], folds, key, units))):
                return None
            ratio = max(own, 0) / max(*gains, 1e-30)
            figures = f"it has {ratio:.2f} times theirs at most, and needs over {bar.margin}"
            return f"{_LIKE_SHADOWS.format(part)}: {figures}"

        if by not in known and (why := objection(name, partial(gain, idea.masks(residuals)), everywhere)):
            return why
        for grid in (grid for grid in idea.grids if grid.clause not in known):
            others = idea.masks(residuals, without=grid)
            if why := objection(str(grid.clause), partial(gain_of_clause, others), grid.positions):
                return why
        return None
