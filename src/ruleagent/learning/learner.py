"""The learner: from the rules in force to a changed set whose numbers are fitted. It decides nothing.

Numbers are fitted twice, on the even folds and on the odd ones, and the rules get their mean. So the gate can
judge each fold under numbers that it had no part in.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from pydantic import TypeAdapter

from ruleagent.backtest.trials import Trials, Weighting
from ruleagent.core.arrays import Floats, Ints
from ruleagent.core.random_streams import stream
from ruleagent.core.settings import EffortLevel
from ruleagent.learning.bands import Band, numbers_of
from ruleagent.learning.candidates import Family, Scope, families, subject_of
from ruleagent.learning.conjunctions import best_conjunction
from ruleagent.learning.descent import Pace, cross_fit
from ruleagent.learning.factors import Axis, Factor, Parameters, Placed
from ruleagent.learning.folds import LearningFold, rows_of
from ruleagent.learning.ideas import Assessor
from ruleagent.learning.pruning import covering_for, pruned
from ruleagent.learning.recipe import recipe_factors, spare_factors
from ruleagent.learning.selection import Leftovers, extended, families_that_matter, promising_removals
from ruleagent.learning.shadows import Bar
from ruleagent.learning.writing import as_factor, as_rules, can_move, rounded
from ruleagent.models.als import AlsSettings
from ruleagent.models.base import changed
from ruleagent.rules.conditions import Comparison
from ruleagent.rules.editing import Tree, renumbered, without, without_words
from ruleagent.rules.schema import Rule, condition_of, factors_of, term_of
from ruleagent.signals.catalogue import needs_time
from ruleagent.signals.terms import Signal

MOST_RULES = 8
# The recipe starts from no weights, so it has farther to go than a rule that is added to it.
_RECIPE = Pace(steps=16, rate=0.25, settings_rate=0.2)
_GROWTH = Pace(steps=10, rate=0.15, settings_rate=0.1)
# Besides the factors so far, conjunctions are sought among so many of the best candidates.
_FOR_CONJUNCTIONS = 6
# Luck gets a decay into the recipe in one log of 60.
_TO_DECAY = Bar(60)
_SAVED = TypeAdapter(list[tuple[Tree, AlsSettings]])


@dataclass(frozen=True, eq=False)
class _Start:
    """The rules in force, as the learner moves them."""

    fixed: Tree
    # The mean, and then each half.
    versions: list[Parameters]


class Learner:
    def __init__(self, trials: Trials, scope: Scope) -> None:
        self._trials, self.scope, self._workers = trials, scope, trials.workers.for_kernels()
        self.matcher = trials.folds[0].matcher
        self._placed = [Placed(fold.matcher, np.ones(len(fold.pairs))) for fold in trials.folds]

    @property
    def in_force(self) -> Weighting:
        return self._trials.in_force

    @property
    def effort(self) -> EffortLevel:
        return self._trials.effort.level

    @property
    def weights(self) -> Floats:
        """Those of the training pairs, under the rules in force."""
        return self.in_force.reviews.weights_under(self.in_force.rules, self.matcher)

    @staticmethod
    def fixed(rules: Tree) -> Tree:
        """Those that it leaves as they are: someone has put them in words, or no gradient reaches them."""
        return tuple(
            rule for rule in rules if rule.label or rule.why or rule.kind == "malicious" or not can_move(rule)
        )

    def recipe(self, in_force: Weighting, room: int) -> Weighting | None:
        """With the parts of the recipe that the rules lack. A decay must beat its shadows."""

        def added(start: _Start, folds: list[LearningFold]) -> list[Factor]:
            taken = self._subjects(in_force.rules)
            parts = [
                part
                for part in recipe_factors(self.matcher, self.scope)
                if subject_of(part.axis) not in taken
            ]
            decays = [part for part in parts if _is_on_time(part.axis)]
            leftovers = Leftovers.at(start.versions[0], folds, self._workers) if decays else None
            key = stream(self._trials.seed, "recipe")
            doubted = [
                part for part in decays if leftovers and not leftovers.is_real(part.axis, _TO_DECAY, key)
            ]
            return [part for part in parts if part not in doubted]

        return self._fitted(in_force, room, added, _RECIPE, "recipe")

    def growth(
        self, in_force: Weighting, room: int, refused: Collection[Rule], attempt: int
    ) -> Weighting | None:
        """With the few curves and conditions that the remaining gradient points to, but for `refused` ones."""

        def added(start: _Start, folds: list[LearningFold]) -> list[Factor]:
            known, key = start.versions[0].factors, stream(self._trials.seed, "selection", attempt)
            leftovers, barred = (
                Leftovers.at(start.versions[0], folds, self._workers),
                self._subjects((*refused, *start.fixed)),
            )
            admitted = [family for family in self._families if family.is_trusted_beside(in_force.rules)]
            doubted = [family for family in self._families if family not in admitted]
            admitted += families_that_matter(doubted, leftovers, key, self._workers)
            offered = [
                axis for family in admitted for axis in family.members if subject_of(axis) not in barred
            ]
            best = sorted(offered, key=leftovers.gain, reverse=True)[:_FOR_CONJUNCTIONS]
            both = best_conjunction(
                list(dict.fromkeys([*(factor.axis for factor in known), *best])), leftovers, key
            )
            new = (
                []
                if both is None or subject_of(both) in barred | self._subjects(in_force.rules)
                else [Factor.flat(both)]
            )
            for factor in new:
                leftovers.take_out(factor)
            return new + extended(known, offered, leftovers, key)

        return self._fitted(in_force, room, added, _GROWTH, "growth", attempt, without_words(tuple(refused)))

    def without(self, in_force: Weighting, rule: Rule) -> Weighting:
        """The rules that overlap it cover for it, so that of two that say the same, one can go."""
        start = self._start(in_force)
        movable = [each for each in in_force.rules if each not in start.fixed]
        if rule not in movable or len(movable) == 1:
            return in_force.edited(lambda rules: renumbered(without(rules, {rule.id})))
        placed = self._beside(in_force, start.fixed)[0]
        return self._written(
            in_force, start.fixed, covering_for(movable.index(rule), start.versions, placed), placed
        )

    def spares(self, in_force: Tree) -> list[Rule]:
        """Rules that a model other than ALS may need, on what the rules in force do not yet follow."""
        factors = spare_factors(self.matcher, self.scope)
        lacking = (factor for factor in factors if subject_of(factor.axis) not in self._subjects(in_force))
        return [
            rounded(as_rules([factor], self._placed[0], self._placed[0].stiffness(()))[0])
            for factor in lacking
        ]

    def removals(self, max_drop: float) -> list[tuple[Comparison, float, float]]:
        """For each loss signal, the threshold whose pairs look most harmful, with their share and a z-score."""
        room = max_drop - float((self.weights == 0).mean())
        return promising_removals(self._families, self.assessor(self.in_force).leftovers, room)

    def bands(self) -> dict[str, Band]:
        """For each rule in force that was fitted in two halves, by its `numbers_of`."""
        versions = zip(*(each.rules for each in (self.in_force, *self.in_force.halves)), strict=True)
        return {numbers_of(rule): band for rule, *halves in versions if (band := Band.of(rule, halves))}

    def assessor(self, in_force: Weighting) -> Assessor:
        """It scores the rules that someone else proposes, and leaves those in force as they are."""
        als = in_force.als or self._trials.plain_als
        start = Parameters(als.confidence, als.regularisation)
        return Assessor(self._folds(in_force, in_force.rules), start, self._trials.seed, self._workers)

    def _fitted(
        self,
        in_force: Weighting,
        room: int,
        choose: Callable[[_Start, list[LearningFold]], list[Factor]],
        pace: Pace,
        *identity: object,
    ) -> Weighting | None:
        """Every rule that can move is fitted anew, beside those that `choose` adds or frees of their shape."""
        trials, start = self._trials, self._start(in_force)

        def fit() -> np.ndarray:
            folds, found = self._folds(in_force, start.fixed), list[Weighting]()
            if new := choose(start, [fold.fork() for fold in folds]):
                placed, hurried = folds[0].placed, trials.effort.level == "light"
                halves = [_with_factors(half, new, placed) for half in start.versions[1:]]
                versions = cross_fit(folds, halves, pace.hurried() if hurried else pace, self._workers)
                fitted = self._written(in_force, start.fixed, pruned(versions, placed, room), placed)
                found = [fitted, *fitted.halves]
            saved = [(each.rules, each.als or trials.plain_als) for each in found]
            return np.frombuffer(_SAVED.dump_json(saved), np.uint8)

        state = [(each.rules, each.als) for each in (in_force, *in_force.halves)]
        saved = trials.workers.cache.get_or_compute(
            fit, state, in_force.reviews.entries, room, self.scope, *identity
        )
        if not (found := [Weighting(rules, als=als) for rules, als in _SAVED.validate_json(saved.tobytes())]):
            return None
        fitted = replace(found[0], reviews=in_force.reviews, halves=tuple(found[1:]))
        if without_words(fitted.rules) == without_words(in_force.rules):
            return None
        return fitted if trials.is_als else trials.tuned(fitted)

    def _start(self, in_force: Weighting) -> _Start:
        fixed = self.fixed(in_force.rules)
        ids = {rule.id for rule in fixed}

        def parameters(version: Weighting) -> Parameters:
            als, rules = version.als or self._trials.plain_als, (r for r in version.rules if r.id not in ids)
            factors = tuple(as_factor(rule, self.scope, self.matcher) for rule in rules)
            return Parameters(als.confidence, als.regularisation, factors)

        mean, *halves = map(parameters, (in_force, *(in_force.halves or (in_force, in_force))))
        # A half's own curve may be flat, and so has no shape to follow.
        shaped = (zip(half.factors, mean.factors, strict=True) for half in halves)
        factors = [[replace(own, shapes=common.shapes) for own, common in pairs] for pairs in shaped]
        return _Start(fixed, [mean, *(half.having(*own) for half, own in zip(halves, factors, strict=True))])

    def _written(
        self, in_force: Weighting, fixed: Tree, versions: Sequence[Parameters], placed: Placed
    ) -> Weighting:
        stiffness = placed.stiffness(versions[0].factors)
        rules = [
            as_rules(same, placed, stiffness)
            for same in zip(*(each.factors for each in versions), strict=True)
        ]
        rules = [[rounded(same[0]), *same[1:]] for same in rules]
        # Rounding may leave a rule with no effect.
        rules = [same for same in rules if set(factors_of(same[0])) != {1}]
        mean, *halves = (
            Weighting(
                renumbered((*fixed, *(same[number] for same in rules))),
                als=changed(
                    self._trials.plain_als, confidence=version.confidence, regularisation=version.penalty
                ),
            )
            for number, version in enumerate(versions)
        )
        return replace(in_force, rules=mean.rules, als=mean.als, halves=tuple(halves))

    def _beside(self, in_force: Weighting, fixed: Tree) -> list[Placed]:
        return [
            replace(each, given=in_force.reviews.weights_under(fixed, each.matcher)) for each in self._placed
        ]

    def _folds(self, in_force: Weighting, fixed: Tree) -> list[LearningFold]:
        trials = self._trials
        parts = zip(
            trials.folds, self._beside(in_force, fixed), self._rows, trials.als_state(in_force), strict=True
        )
        return [
            LearningFold(fold.holdout, placed, rows, model, stream(trials.seed, "learning", number))
            for number, (fold, placed, rows, model) in enumerate(parts)
        ]

    @cached_property
    def _rows(self) -> list[Ints]:
        return [rows_of(fold.pairs, self.matcher.signals.pairs) for fold in self._trials.folds]

    @cached_property
    def _families(self) -> list[Family]:
        return list(families(self.scope, self.matcher))

    def _subjects(self, rules: Collection[Rule]) -> set[object]:
        sources = (term_of(rule) or condition_of(rule) for rule in rules)
        return {subject_of(Axis(source)) for source in sources if source is not None}


def _with_factors(start: Parameters, new: list[Factor], placed: Placed) -> Parameters:
    """A new factor takes the place of one on the same signal, and starts from its values."""
    factors = {subject_of(factor.axis): factor for factor in start.factors}
    # Given rules may share a signal.
    kept = [factor for factor in start.factors if factors[subject_of(factor.axis)] is not factor]
    for factor in new:
        former = factors.get(subject_of(factor.axis))
        factors[subject_of(factor.axis)] = factor if former is None else placed.carried(former, factor)
    return start.having(*kept, *factors.values())


def _is_on_time(axis: Axis) -> bool:
    return isinstance(axis.source, Signal) and needs_time(axis.source)
