"""The steps from a plain ALS to written rules. Calibration for another model follows, in `calibration.py`."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ruleagent.core.arrays import Floats
from ruleagent.core.random_streams import stream
from ruleagent.core.threads import Workers
from ruleagent.evaluation.paired import z_score
from ruleagent.learning.candidates import Scope, families
from ruleagent.learning.conjunctions import best_conjunction
from ruleagent.learning.descent import Pace, descend
from ruleagent.learning.factors import Axis, Factor, Weighing
from ruleagent.learning.folds import LearningFold
from ruleagent.learning.pruning import pruned
from ruleagent.learning.recipe import recipe_factors
from ruleagent.learning.selection import Leftovers, extended, families_that_matter
from ruleagent.learning.shapes import capped, plainer, straightened
from ruleagent.learning.writing import as_rules
from ruleagent.rules.editing import Tree
from ruleagent.training.effort import Effort, is_large

MOST_RULES = 8
_RECIPE, _GROWTH, _REFIT = Pace(16, 0.25, 0.2), Pace(8, 0.15, 0.08), Pace(10, 0.08, 0.05)
_ROUNDS = 3
# Besides the factors so far, conjunctions are sought among so many of the best candidates.
_FOR_CONJUNCTIONS = 6
# In standard errors over users: what the true ranks must show for each written rule.
_LEAST_Z = 1.0
# Validation is small, so only a loss of this many standard errors sends the curves back.
_CLEARLY_WORSE = 1.5
# A bend that holds less of the log-weights' variance than this is not worth a trial.
_LEAST_BEND = 0.006


class Learner:
    """The first fold is validation, which moves no factor until the last refit."""

    def __init__(
        self,
        folds: Sequence[LearningFold],
        plain: Weighing,
        scope: Scope,
        seed: int,
        workers: Workers,
        effort: Effort,
    ) -> None:
        self._folds, self._plain, self._scope = folds, plain, scope
        self._seed, self._workers, self._placed = seed, workers.for_kernels(), folds[0].placed
        self._hurried = effort.level == "light" and is_large(len(self._placed.given))

    def recipe(self) -> Tree:
        start, folds = self._after_recipe()
        return as_rules(self._descend(folds, start, _REFIT).factors, self._placed.matcher)

    def rules(self, most: int, recipe_only: bool = False) -> Tree:
        """Not yet rounded."""
        recipe, folds = self._after_recipe()
        grown = recipe if recipe_only else self._grown(recipe, folds)
        before, after = self._workers.map(folds[0].log_ranks, (recipe, grown))
        if len(after) > 1 and z_score(after - before) > _CLEARLY_WORSE:
            grown = recipe
        return as_rules(self._simplified(grown, folds, most).factors, self._placed.matcher)

    def _descend(self, folds: Sequence[LearningFold], start: Weighing, pace: Pace) -> Weighing:
        return descend(folds, start, pace.hurried() if self._hurried else pace, self._workers)

    def _after_recipe(self) -> tuple[Weighing, list[LearningFold]]:
        """With copies of the models, so that no result depends on which was asked for first."""
        return self._recipe, [fold.fork() for fold in self._folds]

    @cached_property
    def _recipe(self) -> Weighing:
        start = self._plain.having(*recipe_factors(self._placed.matcher, self._scope))
        return self._paying(self._descend(self._folds[1:], start, _RECIPE), self._folds, 0)

    def _grown(self, weighing: Weighing, folds: Sequence[LearningFold]) -> Weighing:
        every_family = list(families(self._scope, self._placed.matcher))
        admitted = [family for family in every_family if family.trusted]
        for number in range(_ROUNDS - self._hurried):
            key, known = stream(self._seed, "selection", number), weighing.factors
            leftovers = Leftovers.at(weighing, folds, self._workers)
            doubted = [family for family in every_family if family not in admitted]
            admitted += families_that_matter(doubted, leftovers, key, self._workers)
            offered = sorted(
                (axis for each in admitted for axis in each.members), key=leftovers.gain, reverse=True
            )
            axes = [factor.axis for factor in known]
            both = best_conjunction(list(dict.fromkeys(axes + offered[:_FOR_CONJUNCTIONS])), leftovers, key)
            if both is not None and both not in axes:
                weighing = weighing.having(*known, Factor.flat(both))
                leftovers.take_out(weighing.factors[-1])
            weighing = extended(weighing, admitted, leftovers, key)
            if number and weighing.factors == known:
                break
            weighing = self._descend(folds[1:], weighing, _GROWTH)
        return weighing

    def _simplified(self, weighing: Weighing, folds: Sequence[LearningFold], most: int) -> Weighing:
        placed = self._placed
        # The folds of a large log rank few of its users: too few to overrule what the recipe has shown.
        proven = [factor.axis for factor in self._recipe.factors] if self._hurried else []
        weighing = self._paying(pruned(weighing, placed, most), folds, _LEAST_Z, proven)
        stiffness, bent = placed.stiffness(weighing.factors), set()
        for place, factor in enumerate(weighing.factors):
            (turning, least), (straight, variance) = (
                straightened(factor, placed, stiffness, may_turn) for may_turn in (True, False)
            )
            options = [weighing.replacing(place, each) for each in (turning, straight)]
            if variance - least > _LEAST_BEND and all(self._prefers(fold, *options) for fold in folds):
                bent.add(factor.axis.source)
            weighing = options[factor.axis.source not in bent]
        weighing = weighing.having(*(plainer(factor, placed, stiffness) for factor in weighing.factors))
        weighing = pruned(self._descend(folds, weighing, _REFIT), placed, most)
        shaped = (
            straightened(each, placed, stiffness, each.axis.source in bent)[0] for each in weighing.factors
        )
        return weighing.having(*(capped(each, placed, stiffness) for each in shaped))

    def _paying(
        self, weighing: Weighing, folds: Sequence[LearningFold], least_z: float, exempt: Sequence[Axis] = ()
    ) -> Weighing:
        """Without the factors that the true ranks do not bear out. The gradient is only an estimate."""

        def log_ranks(weighing: Weighing) -> Floats:
            return np.concatenate(self._workers.map(lambda fold: fold.log_ranks(weighing), folds))

        best = log_ranks(weighing)
        for factor in (each for each in reversed(weighing.factors) if each.axis not in exempt):
            fewer = weighing.having(*(each for each in weighing.factors if each is not factor))
            if z_score((found := log_ranks(fewer)) - best) <= least_z:
                weighing, best = fewer, found
        return weighing

    def _prefers(self, fold: LearningFold, first: Weighing, second: Weighing) -> bool:
        one, other = self._workers.map(fold.log_ranks, (first, second))
        return bool(one.sum() < other.sum())
