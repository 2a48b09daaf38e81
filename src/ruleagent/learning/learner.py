"""The learner: from the rules in force to a changed set whose numbers are fitted. It decides nothing.

Numbers are fitted twice, on the even folds and on the odd ones, and the rules get their mean. So the gate can
judge each fold under numbers that it had no part in.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import numpy as np
from pydantic import TypeAdapter

from ruleagent.backtest.trials import Trials, Weighting
from ruleagent.core.arrays import Floats, Ints
from ruleagent.core.random_streams import stream
from ruleagent.core.settings import EffortLevel
from ruleagent.learning import recipe as forms
from ruleagent.learning.candidates import Family, Scope, columns_in, families, subject_of
from ruleagent.learning.conjunctions import best_conjunction
from ruleagent.learning.descent import LearningFold, Pace, cross_fit, rows_of
from ruleagent.learning.factors import Axis, Factor, Parameters, Placed
from ruleagent.learning.proposals import Assessor
from ruleagent.learning.selection import (
    Leftovers,
    Overlaps,
    extended,
    families_that_matter,
    promising_removals,
    pruned,
)
from ruleagent.learning.shadows import Bar
from ruleagent.learning.writing import as_factor, as_rules, can_move, rounded
from ruleagent.models.als import AlsSettings, als_space
from ruleagent.models.base import changed
from ruleagent.rules.conditions import Comparison
from ruleagent.rules.curves import along
from ruleagent.rules.editing import Tree, renumbered, without, without_words
from ruleagent.rules.schema import Rule, condition_of, factors_of, term_of

# MERGED How firmly the log sets a rule's numbers: where each half of the folds alone puts them.


@dataclass(frozen=True)
class Band:
    """The extremes over the fits, for a rule's weight or for each point of its curve."""

    low: list[float]
    high: list[float]
    folds: int

    @classmethod
    def of(cls, rule: Rule, halves: Sequence[Rule]) -> "Band | None":
        """None for a half-life, and for numbers that were given."""
        if rule.half_life or rule.children or all(factors_of(half) == factors_of(rule) for half in halves):
            return None
        values = np.array([value for value, _ in rule.curve or ()])
        heights = np.array([along(half.curve, values) if half.curve else factors_of(half) for half in halves])
        return cls(heights.min(axis=0).tolist(), heights.max(axis=0).tolist(), len(halves))


def numbers_of(rule: Rule) -> str:
    """What a band is of. The rule may yet be renumbered and labelled."""
    return rule.model_dump_json(include={"when", "weight", "by", "curve"})


MOST_RULES = 8
# The recipe starts from no weights, so it has farther to go than a rule that is added to it.
_RECIPE = Pace(steps=24, rate=0.25, settings_rate=0.2)
_GROWTH = Pace(steps=12, rate=0.25, settings_rate=0.1)
# Besides the factors so far, conjunctions are sought among so many of the best candidates.
_FOR_CONJUNCTIONS = 6
# With two witnesses, luck makes time seem to matter in one log of 50.
_TO_USE_TIME = Bar(100)
# The best penalty of ALS goes with about this power of its confidence.
_MODERATE_CONFIDENCE, _ALONG_RIDGE = 30.0, 0.6
# As a share of the usual one.
_SLIGHT_PENALTY = 0.25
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

    @staticmethod
    def fixed(rules: Tree) -> Tree:
        """Those that it leaves as they are: someone has put them in words, or no gradient reaches them."""
        return tuple(
            rule for rule in rules if rule.label or rule.why or rule.kind == "malicious" or not can_move(rule)
        )

    @property
    def has_times(self) -> bool:
        return bool(forms.decay_factors(self.matcher, self.scope))

    @cached_property
    def time_matters(self) -> bool:
        """Whether a pair's age, or its item's share of recent pairs, has more gradient than its shadows."""

        def test() -> Floats:
            leftovers, key = self.assessor(Weighting()).leftovers, stream(self._trials.seed, "time")
            return np.array([any(leftovers.is_real_with_shapes(part, _TO_USE_TIME, key) for part in parts)])

        parts = forms.witnesses_of_time(self.matcher, self.scope)
        return bool(parts and self._trials.workers.cache.get_or_compute(test, "time", self.scope)[0])

    def recipe(self, in_force: Weighting, room: int, decay: bool, recency: bool = False) -> Weighting | None:
        """With the parts that the rules lack. Signals on time work together, so they are fitted together.

        Under a high confidence or next to no penalty, weights hardly move a pair's score, and descent ends in
        a poor optimum. So it also starts from moderate ones, and the start that validation prefers is taken.
        """
        trials, als = self._trials, in_force.als or self._trials.plain_als
        makers = [forms.recipe_factors, *[forms.decay_factors] * decay, *[forms.recency_factors] * recency]
        parts = (part for make in makers for part in make(self.matcher, self.scope))
        if not (new := [part for part in parts if subject_of(part.axis) not in _subjects(in_force.rules)]):
            return None
        starts = [in_force]
        usual = als_space(trials.folds[0].holdout.train).start
        if not in_force.halves and (moderate := _moderated(als, usual)) != als:
            starts = [replace(in_force, als=moderate), *[in_force] * trials.is_als]
        axes = [part.axis for part in new]
        fits = [fit for start in starts if (fit := self._fitted(start, room, lambda *_: new, _RECIPE, axes))]

        def gain(fit: Weighting) -> float:
            return effect.log_rank_gain if (effect := trials.effect(fit, trials.in_force)) else -np.inf

        return max(fits, key=gain) if len(fits) > 1 else next(iter(fits), None)

    def growth(self, in_force: Weighting, room: int, refused: Tree, attempt: int) -> Weighting | None:
        """With the few curves and conditions that the remaining gradient points to, unless `refused`."""

        def chosen(start: _Start, folds: list[LearningFold]) -> list[Factor]:
            key, barred = stream(self._trials.seed, "selection", attempt), _subjects((*refused, *start.fixed))
            leftovers = Leftovers.at(start.versions[0], folds, self._workers)
            admitted = [family for family in self._families if family.is_trusted_beside(in_force.rules)]
            doubted = [family for family in self._families if family not in admitted]
            admitted += families_that_matter(doubted, leftovers, key, self._workers)
            offered = [axis for each in admitted for axis in each.members if subject_of(axis) not in barred]
            known, new = start.versions[0].factors, list[Factor]()
            best = sorted(offered, key=leftovers.gain, reverse=True)[:_FOR_CONJUNCTIONS]
            axes = list(dict.fromkeys([*(factor.axis for factor in known), *best]))
            both = best_conjunction(axes, leftovers, key)
            if both is not None and subject_of(both) not in barred | _subjects(in_force.rules):
                # Its columns make no other rule in this round, so it must be the best use of them.
                rivals = [axis for axis in offered if columns_in(axis) & columns_in(both)]
                if leftovers.gain(both) >= max(map(leftovers.gain, rivals), default=0):
                    new, offered = [Factor.flat(both)], [axis for axis in offered if axis not in rivals]
                    leftovers.take_out(new[0])
            return new + extended(known, offered, leftovers, key)

        return self._fitted(in_force, room, chosen, _GROWTH, attempt, without_words(refused))

    def simplifications(self, in_force: Weighting) -> Callable[[Rule], Weighting]:
        """Leaves a rule out. Those that overlap it cover for it, so one of two that say the same can go."""
        start = self._start(in_force)
        movable = [rule for rule in in_force.rules if rule not in start.fixed]
        placed = self._beside(in_force, start.fixed, 0)

        def leaving_out(rule: Rule) -> Weighting:
            if rule not in movable or len(movable) == 1:
                return in_force.edited(lambda rules: renumbered(without(rules, {rule.id})))
            fewer = overlaps().without(movable.index(rule), start.versions)
            if rule.by is None:
                # Most pairs keep their confidence, or a rule on nearly all of them would pass for useful.
                old, new = (placed.weights(each[0].factors) for each in (start.versions, fewer))
                scale = float(np.median(old[new > 0] / new[new > 0]))
                fewer = [replace(each, confidence=scale * each.confidence) for each in fewer]
            return self._written(in_force, start.fixed, fewer, placed)

        overlaps = cache(partial(Overlaps, start.versions[0].factors, placed))
        return leaving_out

    def spares(self, in_force: Tree) -> list[Rule]:
        """Rules that a model other than ALS may need, on what the rules in force do not yet follow."""
        factors = forms.spare_factors(self.matcher, self.scope)
        lacking = (factor for factor in factors if subject_of(factor.axis) not in _subjects(in_force))
        placed = self._placed[0]
        return [rounded(as_rules([factor], placed, placed.stiffness(()))[0]) for factor in lacking]

    def removals(self, max_drop: float) -> list[tuple[Comparison, float, float]]:
        """For each loss signal, the threshold that looks most harmful, with its share and a z-score."""
        return promising_removals(self._families, self.assessor(self.in_force).leftovers, max_drop)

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
        """Every rule that can move is fitted anew, beside those that `choose` adds or reshapes."""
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
        identity = (state, in_force.reviews.entries, room, self.scope, *identity)
        saved = trials.workers.cache.get_or_compute(fit, *identity)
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
            als, rules = version.als or self._trials.plain_als, version.rules
            factors = tuple(as_factor(rule, self.scope, self.matcher) for rule in rules if rule.id not in ids)
            return Parameters(als.confidence, als.regularisation, factors)

        mean, *halves = map(parameters, (in_force, *(in_force.halves or (in_force, in_force))))
        # A half's own curve may be flat, and so has no shape to follow.
        shaped = (zip(half.factors, mean.factors, strict=True) for half in halves)
        factors = [[replace(common, logs=own.logs) for own, common in pairs] for pairs in shaped]
        return _Start(fixed, [mean, *(half.having(*own) for half, own in zip(halves, factors, strict=True))])

    def _written(
        self, in_force: Weighting, fixed: Tree, versions: Sequence[Parameters], placed: Placed
    ) -> Weighting:
        stiffness = placed.stiffness(versions[0].factors)
        by_factor = zip(*(version.factors for version in versions), strict=True)
        fits = (as_rules(same, placed, stiffness) for same in by_factor)
        rules = [[rounded(first), *others] for first, *others in fits]
        # Rounding may leave a rule with no effect.
        rules = [same for same in rules if set(factors_of(same[0])) != {1}]

        def weighting(number: int) -> Weighting:
            own, plain = versions[number], self._trials.plain_als
            als = changed(plain, confidence=own.confidence, regularisation=own.penalty)
            return Weighting(renumbered((*fixed, *(same[number] for same in rules))), als=als)

        mean, *halves = map(weighting, range(len(versions)))
        return replace(in_force, rules=mean.rules, als=mean.als, halves=tuple(halves))

    def _beside(self, in_force: Weighting, fixed: Tree, number: int) -> Placed:
        placed = self._placed[number]
        return replace(placed, given=in_force.reviews.weights_under(fixed, placed.matcher))

    def _folds(self, in_force: Weighting, fixed: Tree) -> list[LearningFold]:
        trials, models = self._trials, self._trials.als_state(in_force)

        def fold(number: int) -> LearningFold:
            placed, key = self._beside(in_force, fixed, number), stream(trials.seed, "learning", number)
            return LearningFold(trials.folds[number].holdout, placed, self._rows[number], models[number], key)

        return list(map(fold, range(len(models))))

    @cached_property
    def _rows(self) -> list[Ints]:
        return [rows_of(fold.pairs, self.matcher.signals.pairs) for fold in self._trials.folds]

    @cached_property
    def _families(self) -> list[Family]:
        return list(families(self.scope, self.matcher))


def _moderated(als: AlsSettings, usual: AlsSettings) -> AlsSettings:
    ratio = min(_MODERATE_CONFIDENCE / als.confidence, 1)
    penalty = als.regularisation * ratio**_ALONG_RIDGE
    if penalty < _SLIGHT_PENALTY * usual.regularisation:
        penalty = usual.regularisation
    return changed(als, confidence=ratio * als.confidence, regularisation=penalty)


def _subjects(rules: Tree) -> set[object]:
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
