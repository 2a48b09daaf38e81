"""The learner: from the rules in force to a changed set whose numbers are fitted. It decides nothing.

Numbers are fitted twice, on the even folds and on the odd ones, and the rules get their mean. So the gate can
judge each fold under numbers that it had no part in.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import numpy as np
from pydantic import TypeAdapter

from ruleagent.backtest.trials import Trials, Weighting
from ruleagent.core.arrays import Floats, Ints
from ruleagent.core.random_streams import stream_key
from ruleagent.learning import selection
from ruleagent.learning.candidates import FeatureFamily, SearchSpace, columns_in, families, subject_of
from ruleagent.learning.descent import LearningFold, Schedule, cross_fit
from ruleagent.learning.factors import Axis, Factor, PairFeatures, Parameters, interpolate, sum_by_knot
from ruleagent.learning.proposals import Assessor
from ruleagent.learning.recipe import decay_factors, preset_factors, recency_factors, recipe_factors
from ruleagent.learning.shadows import ShadowCriterion
from ruleagent.learning.simplification import KnotCovariance, prune_factors
from ruleagent.learning.writing import as_factor, as_rules, is_fittable, rounded
from ruleagent.logs.events import pair_indices
from ruleagent.models.als import AlsSettings, als_space
from ruleagent.models.base import changed
from ruleagent.rules.conditions import Comparison
from ruleagent.rules.curves import interpolate_curve
from ruleagent.rules.editing import Tree, renumbered, without_factors, without_labels
from ruleagent.rules.schema import Rule, condition_of, factors_of, term_of

# More rules than this are hard to read.
MAX_LEARNED_RULES = 8
# The recipe starts from no weights, so it has farther to go than a rule that is added to it.
_RECIPE = Schedule(steps=24, rate=0.25, settings_rate=0.2)
_GROWTH = Schedule(steps=12, rate=0.25, settings_rate=0.1)
# Besides the factors so far, conjunctions are sought among so many of the best candidates.
_FOR_CONJUNCTIONS = 6
# With two signals to test, luck makes time seem to matter in one log of 50.
_TO_USE_TIME = ShadowCriterion(shadows=100)
_SAVED_FITS = TypeAdapter(list[tuple[Tree, AlsSettings]])


@dataclass(frozen=True)
class Band:
    """The lowest and highest fit, over the halves of the folds, of a rule's weight or its curve's points."""

    low: list[float]
    high: list[float]
    folds: int


def _band_of(rule: Rule, halves: list[Rule]) -> Band | None:
    """The range of a rule's numbers over its half-fits. None for a half-life, and for given numbers."""
    if rule.half_life or rule.children or all(factors_of(half) == factors_of(rule) for half in halves):
        return None
    knots = np.array([value for value, _ in rule.curve or ()])
    heights = np.array(
        [interpolate_curve(half.curve, knots) if half.curve else factors_of(half) for half in halves]
    )
    return Band(heights.min(axis=0).tolist(), heights.max(axis=0).tolist(), len(halves))


def band_key(rule: Rule) -> str:
    """A key made of the rule's condition and numbers, which survives renumbering and labelling."""
    return rule.model_dump_json(include={"when", "weight", "by", "curve"})


class Learner:
    """Proposes rules and fits their numbers, by gradient descent through ALS on the validation folds."""

    def __init__(self, trials: Trials, scope: SearchSpace) -> None:
        self.trials, self.scope, self._workers = trials, scope, trials.workers.for_kernels()
        self.matcher = trials.folds[0].matcher
        self._features = [PairFeatures(fold.matcher, np.ones(len(fold.pairs))) for fold in trials.folds]

    @staticmethod
    def fixed_rules(rules: Tree) -> Tree:
        """The rules that are not refitted: someone has put them in words, or no gradient reaches them."""
        return tuple(
            rule
            for rule in rules
            if rule.label or rule.why or rule.kind == "malicious" or not is_fittable(rule)
        )

    @property
    def has_times(self) -> bool:
        """Whether the log has timestamps that a decay with age could be learned on."""
        return bool(decay_factors(self.matcher, self.scope))

    @cached_property
    def time_matters(self) -> bool:
        """Whether a pair's age, or its item's share of recent pairs, has more gradient than its shadows."""
        # Tastes that drift show in the first, and items that trend in the second, the only factor that rises.
        trending = [factor for factor in recency_factors(self.matcher, self.scope) if factor.direction > 0]
        factors = decay_factors(self.matcher, self.scope) + trending

        def test() -> Floats:
            residuals, key = self.assessor(Weighting()).residuals, stream_key(self.trials.seed, "time")
            passed = (residuals.beats_shadows(own.axis, _TO_USE_TIME, key, own.basis) for own in factors)
            return np.array([any(passed)])

        workers = self._workers
        return bool(factors and workers.run(workers.cache.get_or_compute, test, "time", self.scope)[0])

    def recipe(self, in_force: Weighting, room: int, decay: bool, recency: bool = False) -> Weighting | None:
        """The rules refitted with the recipe's factors that they lack, up to `room` rules; None if no change.

        Under a high confidence or next to no penalty, weights hardly move a pair's score, and descent ends in
        a poor optimum. So it starts from moderate ones. If they are far off, it takes the better of two fits.
        """
        trials, als = self.trials, in_force.als or self.trials.plain_als
        # Signals on time work together, so they are fitted together.
        makers = [recipe_factors, *[decay_factors] * decay, *[recency_factors] * recency]
        parts = (part for make in makers for part in make(self.matcher, self.scope))
        if not (new := [part for part in parts if subject_of(part.axis) not in _subjects(in_force.rules)]):
            return None
        starts, usual = [in_force], als_space(trials.folds[0].holdout.train).start
        if not in_force.halves and (moderate := _moderate_settings(als, usual)) != als:
            both = trials.is_als and _far_apart(als, moderate)
            starts = [replace(in_force, als=moderate), *[in_force] * both]
        axes = [part.axis for part in new]
        fits = [fit for start in starts if (fit := self._refit(start, room, lambda *_: new, _RECIPE, axes))]

        def gain(fit: Weighting) -> float:
            return effect.log_rank_gain if (effect := trials.effect(fit, trials.in_force)) else -np.inf

        return max(fits, key=gain) if len(fits) > 1 else next(iter(fits), None)

    def growth(self, in_force: Weighting, room: int, refused: Tree, attempt: int) -> Weighting | None:
        """The rules refitted with a few new ones that the residual gradient points to, unless `refused`."""
        key = stream_key(self.trials.seed, "selection", attempt)
        barred = _subjects((*refused, *self.fixed_rules(in_force.rules)))

        def choose(start: Parameters, folds: list[LearningFold]) -> list[Factor]:
            residuals = selection.ResidualGradients.compute(start, folds, self._workers)
            admitted = [family for family in self._families if family.is_trusted_beside(in_force.rules)]
            doubted = [family for family in self._families if family not in admitted]
            admitted += selection.screen_families(doubted, residuals, key, self._workers)
            members = (axis for family in admitted for axis in family.members)
            offered = [axis for axis in members if subject_of(axis) not in barred]
            gains, new = residuals.gains(offered), list[Factor]()
            best = sorted(offered, key=gains.__getitem__, reverse=True)[:_FOR_CONJUNCTIONS]
            both = selection.best_conjunction([old.axis for old in start.factors] + best, residuals, key)
            if both is not None and subject_of(both) not in barred | _subjects(in_force.rules):
                # Its columns make no other rule in this round, so it must be the best use of them.
                rivals = [axis for axis in offered if columns_in(axis) & columns_in(both)]
                if residuals.gain(both) >= max(map(gains.__getitem__, rivals), default=0):
                    new, offered = [Factor.flat(both)], [axis for axis in offered if axis not in rivals]
                    residuals.project_out(both)
            return new + selection.select_factors(start.factors, offered, residuals, key)

        return self._refit(in_force, room, choose, _GROWTH, attempt, without_labels(refused))

    def rule_remover(self, in_force: Weighting) -> Callable[[Rule], Weighting]:
        """A function that gives the rules without a given one. Those that overlap it make up for it."""
        versions, fixed = self._as_parameters(in_force), self.fixed_rules(in_force.rules)
        movable = [rule for rule in in_force.rules if rule not in fixed]
        features = self._features_under(in_force, fixed, 0)
        covariance = cache(partial(KnotCovariance, versions[0].factors, features))

        def leaving_out(rule: Rule) -> Weighting:
            if rule not in movable or len(movable) == 1:
                return in_force.edited(lambda rules: renumbered(without_factors(rules, {rule.id})))
            kept = set(range(len(movable))) - {movable.index(rule)}
            fewer = [covariance().refit(version, kept)[1] for version in versions]
            if rule.by is None:
                # Most pairs keep their confidence, or a rule on nearly all of them would pass for useful.
                old, new = features.weights(versions[0].factors), features.weights(fewer[0].factors)
                scale = float(np.median(old[new > 0] / new[new > 0]))
                fewer = [replace(version, confidence=scale * version.confidence) for version in fewer]
            return self._as_weighting(in_force, fewer, features)

        return leaving_out

    def preset_rules(self, in_force: Tree) -> list[Rule]:
        """Ready-made rules that a model other than ALS may need, on signals that no rule in force reads."""
        factors, features = preset_factors(self.matcher, self.scope), self._features[0]
        lacking = (factor for factor in factors if subject_of(factor.axis) not in _subjects(in_force))
        return [rounded(as_rules([factor], features, features.curvature(()))[0]) for factor in lacking]

    def loss_thresholds(self, max_drop: float) -> list[tuple[Comparison, float, float]]:
        """For each loss signal, the threshold that looks most harmful, with its share and a z-score."""
        residuals = self.assessor(self.trials.in_force).residuals
        return selection.promising_removals(self._families, residuals, max_drop)

    def bands(self) -> dict[str, Band]:
        """The range of the two half-fits for each rule in force that has one, by its `band_key`."""
        in_force = self.trials.in_force
        versions = zip(*(version.rules for version in (in_force, *in_force.halves)), strict=True)
        return {band_key(rule): band for rule, *halves in versions if (band := _band_of(rule, halves))}

    def assessor(self, in_force: Weighting) -> Assessor:
        """Builds what scores the rules that a language model proposes, with those in force held fixed."""
        als = in_force.als or self.trials.plain_als
        start, folds = Parameters(als.confidence, als.regularisation), self._folds(in_force, in_force.rules)
        residuals = selection.ResidualGradients.compute(start, folds, self._workers)
        return Assessor(residuals, start, self.scope, self.trials.seed, self._workers)

    def _refit(
        self,
        in_force: Weighting,
        room: int,
        choose: Callable[[Parameters, list[LearningFold]], list[Factor]],
        schedule: Schedule,
        *identity: object,
    ) -> Weighting | None:
        """Refits the rules that can move, with the factors that `choose` adds. None if nothing changes."""
        trials = self.trials
        schedule = schedule.shortened() if trials.effort.level == "light" else schedule

        def fit() -> np.ndarray:
            mean, *halves = self._as_parameters(in_force)
            folds, fits = self._folds(in_force, self.fixed_rules(in_force.rules)), []
            if new := self._workers.run(choose, mean, folds):
                features = folds[0].features
                starts = [_add_factors(half, new, features) for half in halves]
                versions = prune_factors(cross_fit(folds, starts, schedule, self._workers), features, room)
                fitted = self._as_weighting(in_force, versions, features)
                fits = [(own.rules, own.als or trials.plain_als) for own in (fitted, *fitted.halves)]
            return np.frombuffer(_SAVED_FITS.dump_json(fits), np.uint8)

        state = [(version.rules, version.als) for version in (in_force, *in_force.halves)]
        identity = (state, in_force.reviews.entries, room, self.scope, *identity)
        saved = trials.workers.cache.get_or_compute(fit, *identity).tobytes()
        found = [Weighting(rules, als=als) for rules, als in _SAVED_FITS.validate_json(saved)]
        if not found or without_labels(found[0].rules) == without_labels(in_force.rules):
            return None
        fitted = replace(found[0], reviews=in_force.reviews, halves=tuple(found[1:]))
        return fitted if trials.is_als else trials.tuned(fitted)

    def _as_parameters(self, in_force: Weighting) -> list[Parameters]:
        """The rules that can move and the ALS settings, as parameters: the mean fit, and then each half's."""
        fixed = {rule.id for rule in self.fixed_rules(in_force.rules)}

        def factors_in(rules: Tree) -> list[Factor]:
            return [as_factor(rule, self.scope, self.matcher) for rule in rules if rule.id not in fixed]

        def parameters(version: Weighting) -> Parameters:
            als, own = version.als or self.trials.plain_als, factors_in(version.rules)
            # A half's own curve may be flat, and so has no shape to follow.
            factors = tuple(replace(common, logs=fit.logs) for common, fit in zip(mean, own, strict=True))
            return Parameters(als.confidence, als.regularisation, factors)

        mean = factors_in(in_force.rules)
        return list(map(parameters, (in_force, *(in_force.halves or (in_force, in_force)))))

    def _as_weighting(self, in_force: Weighting, fits: list[Parameters], features: PairFeatures) -> Weighting:
        """The fixed rules, and fitted parameters written as rules. `fits` are the mean and the halves."""
        curvature, fixed = features.curvature(fits[0].factors), self.fixed_rules(in_force.rules)
        by_factor = zip(*(fit.factors for fit in fits), strict=True)
        written = (as_rules(same, features, curvature) for same in by_factor)
        rules = [[rounded(first), *others] for first, *others in written]
        # Rounding may leave a rule with no effect.
        rules = [same for same in rules if set(factors_of(same[0])) != {1}]

        def weighting(number: int, own: Parameters) -> Weighting:
            als = changed(self.trials.plain_als, confidence=own.confidence, regularisation=own.penalty)
            return Weighting(renumbered((*fixed, *(same[number] for same in rules))), als=als)

        mean, *halves = (weighting(number, own) for number, own in enumerate(fits))
        return replace(in_force, rules=mean.rules, als=mean.als, halves=tuple(halves))

    def _features_under(self, in_force: Weighting, fixed: Tree, fold: int) -> PairFeatures:
        """A fold's pairs, with the weights of the `fixed` rules as their base weights."""
        features = self._features[fold]
        return replace(features, base_weights=replace(in_force, rules=fixed).weights(features.matcher))

    def _folds(self, in_force: Weighting, fixed: Tree) -> list[LearningFold]:
        """The folds to learn on, each with its ALS under `in_force` and with base weights from `fixed`."""
        trials, folds = self.trials, []
        for n, model in enumerate(trials.als_state(in_force)):
            features, key = self._features_under(in_force, fixed, n), stream_key(trials.seed, "learning", n)
            folds.append(LearningFold(trials.folds[n].holdout, features, self._rows[n], model, key))
        return folds

    @cached_property
    def _rows(self) -> list[Ints]:
        """For each fold, the index of each of its training pairs among the first fold's."""
        return [pair_indices(fold.pairs, self.matcher.signals.pairs) for fold in self.trials.folds]

    @cached_property
    def _families(self) -> list[FeatureFamily]:
        """The candidate features, grouped by the column or signal that they come from."""
        return list(families(self.scope, self.matcher))


def _moderate_settings(als: AlsSettings, usual: AlsSettings) -> AlsSettings:
    """The settings with a confidence of at most 30, and the `usual` penalty in place of a far lower one."""
    ratio = min(30 / als.confidence, 1)
    # The best penalty of ALS goes with about this power of its confidence.
    penalty = als.regularisation * ratio**0.6
    if penalty < usual.regularisation / 4:
        penalty = usual.regularisation
    return changed(als, confidence=ratio * als.confidence, regularisation=penalty)


def _far_apart(first: AlsSettings, second: AlsSettings) -> bool:
    """Whether descents from these two settings may end apart. A few steps undo a smaller difference."""
    ratios = (first.confidence / second.confidence, first.regularisation / second.regularisation)
    return bool(np.abs(np.log2(ratios)).max() >= 1)


def _subjects(rules: Tree) -> set[object]:
    """A key for the signal or condition that each rule is about, so that none gets a second rule."""
    sources = (term_of(rule) or condition_of(rule) for rule in rules)
    return {subject_of(Axis(source)) for source in sources if source is not None}


def _add_factors(start: Parameters, new: list[Factor], features: PairFeatures) -> Parameters:
    """The parameters with new factors. One on the signal of an old factor replaces it, with like values."""
    factors = {subject_of(factor.axis): factor for factor in start.factors}
    # Given rules may share a signal.
    kept = [factor for factor in start.factors if factors[subject_of(factor.axis)] is not factor]
    for factor in new:
        old, logs = factors.get(subject_of(factor.axis)), factor.logs
        if old is not None and old.axis == factor.axis:
            logs = old.logs
        elif old is not None:
            at, was = features.positions(factor.axis), features.positions(old.axis)
            sums = sum_by_knot(at, interpolate(was, old.logs, 0.0), len(logs))
            logs = sums / (sum_by_knot(at, np.ones(len(at)), len(logs)) + 1e-9)
        factors[subject_of(factor.axis)] = replace(factor, logs=logs)
    return replace(start, factors=(*kept, *factors.values()))
