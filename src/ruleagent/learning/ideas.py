"""Rules that someone else thought of: whether the gradient bears them out, and the numbers that they lack."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain

import numpy as np

from ruleagent.core.arrays import Floats, Mask
from ruleagent.core.random_streams import stream
from ruleagent.core.threads import Workers
from ruleagent.learning.candidates import divides
from ruleagent.learning.clauses import ClauseTest
from ruleagent.learning.descent import Pace, cross_fit
from ruleagent.learning.factors import Axis, Factor, Parameters, Placed
from ruleagent.learning.folds import LearningFold
from ruleagent.learning.selection import Leftovers
from ruleagent.learning.shadows import Bar, beats_shadows, main_owners
from ruleagent.learning.thresholds import Ladder, where_others_hold, with_thresholds
from ruleagent.learning.writing import as_rules
from ruleagent.rules.conditions import Condition, join
from ruleagent.rules.editing import Tree
from ruleagent.rules.judgement import weights_of
from ruleagent.rules.schema import Rule
from ruleagent.signals.catalogue import write_term
from ruleagent.signals.terms import Term

# The settings of ALS stay, as a gain from those would be credited to the idea.
_PACE = Pace(steps=14, rate=0.2, settings_rate=0)
# What the opposite of a clause must beat to be advised.
_TO_ADVISE = Bar(40, 1.5)


@dataclass(frozen=True, eq=False)
class Idea:
    """Lower the pairs for which every clause holds: by one weight, or by a curve."""

    ladders: list[Ladder]
    by: Term | None

    @property
    def condition(self) -> Condition | None:
        return join("and", *(each.clause for each in self.ladders)) if self.ladders else None


class Assessor:
    """Beside the rules that its folds were given. It is never changed by an idea."""

    def __init__(self, folds: Sequence[LearningFold], start: Parameters, seed: int, workers: Workers) -> None:
        self._folds, self._start, self._seed, self._workers = folds, start, seed, workers.for_kernels()
        self._matcher = folds[0].placed.matcher

    @cached_property
    def leftovers(self) -> Leftovers:
        return Leftovers.at(self._start, self._folds, self._workers)

    def idea(self, clauses: Sequence[Condition], by: Term | None) -> Idea:
        """With any open thresholds filled in."""
        return Idea(with_thresholds(clauses, self.leftovers), by)

    def doubt(self, idea: Idea, known: Collection[Condition | Term], bar: Bar) -> str | None:
        """Why the idea is not worth a training. Each part that is not `known` must beat its shadows."""
        condition = idea.condition
        if idea.by is None:
            unproven = (place for place, each in enumerate(idea.ladders) if each.clause not in known)
            doubts = (self._doubt_of_clause(idea, place, bar) for place in unproven)
            # A threshold that found nothing ends at one extreme, which is not the cause.
            searched = any(len(each.rungs) > 1 for each in idea.ladders)
            narrow = [self._doubt_of_size(condition)]
            return next(filter(None, chain(doubts, narrow) if searched else chain(narrow, doubts)), None)
        axis = Axis.along(idea.by, self._matcher, condition)
        if len(axis.knots) < 2:
            return f"{write_term(idea.by)} hardly varies among those pairs, so no curve can follow it"
        return self._doubt_of_curve(idea, axis, known, bar)

    def doubt_of_narrowing(
        self, idea: Idea, new: Collection[Condition], covered: Mask, on_target: Mask, bar: Bar
    ) -> str | None:
        """A few pairs that are let off show no gain, so a `new` clause need only be more than random.

        It may go with the gradient, with the target, or with what the rule has `covered` so far.
        """
        hits = (on_target - (on_target & covered).sum() / max(covered.sum(), 1)) * covered
        for place, ladder in enumerate(idea.ladders):
            if ladder.clause not in new:
                continue
            clause = ClauseTest(ladder, where_others_hold(idea.ladders, place), self.leftovers)
            key, marks = stream(self._seed, "idea", str(ladder.clause)), (covered - covered.mean(), hits)
            if not (any(clause.goes_with(each, bar, key) for each in marks) or clause.harms(bar, key)):
                return f"the pairs that {ladder.clause} lets off are like those that a random clause would"
        return None

    def learned(self, ideas: Sequence[Idea], beside: Tree) -> list[list[Rule] | None]:
        """For each, its rule and then the rule's two halves; or None if no pair should count less."""
        if not ideas:
            return []
        folds = [self._beside(fold, beside) for fold in self.leftovers.folds]
        placed, start = (
            folds[0].placed,
            self._start.having(*(Factor.flat(self._axis_of(idea)) for idea in ideas)),
        )
        fitted = zip(
            *(each.factors for each in cross_fit(folds, [start] * 2, _PACE, self._workers)), strict=True
        )
        return [
            as_rules(same, placed, placed.stiffness(()))
            if idea.by or same[0].logs[1] < same[0].logs[0]
            else None
            for same, idea in zip(fitted, ideas, strict=True)
        ]

    def _axis_of(self, idea: Idea) -> Axis:
        if idea.by is not None:
            return Axis.along(idea.by, self._matcher, idea.condition)
        assert idea.condition is not None
        return Axis(idea.condition)

    def _beside(self, fold: LearningFold, rules: Tree) -> LearningFold:
        twin, matcher = fold.fork(), fold.placed.matcher
        twin.placed = Placed(matcher, fold.placed.given * weights_of(rules, matcher))
        return twin

    def _doubt_of_size(self, condition: Condition | None) -> str | None:
        pairs = len(self._matcher.signals)
        covered = int(self._matcher.mask(condition).sum()) if condition else pairs
        if divides(covered, self._matcher):
            return None
        extent = "few" if 2 * covered < pairs else "many"
        return f"it covers {covered:,} of {pairs:,} training pairs, which is too {extent}"

    def _doubt_of_clause(self, idea: Idea, place: int, bar: Bar) -> str | None:
        ladder = idea.ladders[place]
        clause = ClauseTest(ladder, where_others_hold(idea.ladders, place), self.leftovers)
        key = stream(self._seed, "idea", str(ladder.clause))
        if clause.harms(bar, key):
            return None
        if better := clause.helping(_TO_ADVISE, key):
            return (
                f"the gradient says that pairs with {better} should count more, not less. "
                "A rule can only lower pairs, so write the opposite"
            )
        return _like_luck(str(ladder.clause))

    def _doubt_of_curve(
        self, idea: Idea, axis: Axis, known: Collection[Condition | Term], bar: Bar
    ) -> str | None:
        # Its own, as it keeps what it works out for each axis.
        leftovers = Leftovers(self._folds, self.leftovers.slopes, self.leftovers.stiffness)
        everywhere = [replace(axis, within=None).places(fold.placed.matcher) for fold in self._folds]
        matchers, condition = (fold.placed.matcher for fold in self._folds), idea.condition
        within = [
            each.mask(condition) if condition else np.ones(len(each.signals), bool) for each in matchers
        ]

        def gain(places: Sequence[Floats], scopes: Sequence[Mask]) -> float:
            return leftovers.gain_at(axis, [np.where(*each, -1) for each in zip(scopes, places, strict=True)])

        def with_clause_at(place: int, places: list[Floats]) -> float:
            others = where_others_hold(idea.ladders, place)
            return gain(everywhere, [scope & (own == 0) for scope, own in zip(others, places, strict=True)])

        assert idea.by is not None
        parts: list[tuple[Condition | Term, str, Callable[[list[Floats]], float], Floats]]
        parts = [(idea.by, write_term(idea.by), partial(gain, scopes=within), everywhere[0])]
        parts += [
            (each.clause, str(each.clause), partial(with_clause_at, place), each.places[0])
            for place, each in enumerate(idea.ladders)
        ]
        real, doubt = gain(everywhere, within), None
        for part, name, gain_at, places in parts:
            key = stream(self._seed, "idea", name)
            owners = main_owners(places, self._folds[0].holdout.train)
            if not (
                doubt or part in known or beats_shadows(real, gain_at, places, self._folds, bar, key, owners)
            ):
                doubt = _like_luck(name)
        for fold in self._folds:
            fold.placed.forget([axis])
        return doubt


def _like_luck(part: str) -> str:
    return f"{part} shows no more gradient than shuffled copies of it do, beside the rules in force"
