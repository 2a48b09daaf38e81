"""Rules that someone else thought of: whether the gradient bears them out, and the numbers that they lack."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain

import numpy as np

from ruleagent.core.arrays import Floats, Mask
from ruleagent.core.random_streams import stream
from ruleagent.core.resources import Workers
from ruleagent.learning.candidates import divides
from ruleagent.learning.descent import LearningFold, Pace, cross_fit, summed_over_folds
from ruleagent.learning.factors import Axis, Factor, Parameters, Placed, by_knot, knots_of
from ruleagent.learning.selection import Leftovers, gain_from_lowering, step_for
from ruleagent.learning.shadows import Bar, beats_shadows, main_owners
from ruleagent.learning.writing import as_rules
from ruleagent.rules.conditions import Comparison, Condition, Junction, OverEvents, comparisons, join
from ruleagent.rules.editing import Tree
from ruleagent.rules.judgement import weights_of
from ruleagent.rules.matching import Matcher
from ruleagent.rules.schema import Rule
from ruleagent.rules.signals.catalogue import write_term
from ruleagent.rules.signals.terms import Term

# MERGED Thresholds that were left open, as in `played / length < ?`. Each goes where lowering would gain
# MERGED most.

_QUANTILES = (0.002, 0.005, *(np.arange(1, 100) / 100), 0.995, 0.998)
# Of several thresholds, each is moved in turn. Until then it lets about this share of the pairs through.
_ROUNDS, _FIRST_SHARE = 3, 0.75
# The gain is flat about its peak, so the narrowest threshold this near to it is taken, to spare real rows.
_NEARLY = 0.05


def is_open(condition: Condition) -> bool:
    return any(each.is_open for each in comparisons(condition))


@dataclass(frozen=True, eq=False)
class Ladder:
    """One clause at each threshold that it could have, from the narrowest. A closed one has a single rung."""

    rungs: list[Condition]
    # For each fold: the first rung that holds for each pair, or else the number of rungs.
    places: list[Floats]
    chosen: int = 0

    @classmethod
    def of(cls, rungs: list[Condition], leftovers: Leftovers) -> "Ladder":
        matchers = [fold.placed.matcher for fold in leftovers.folds]
        if matchers[0].mask(rungs[0]).sum() > matchers[0].mask(rungs[-1]).sum():
            rungs = rungs[::-1]
        places = [np.full(len(matcher.signals), len(rungs), np.float32) for matcher in matchers]
        for own, matcher in zip(places, matchers, strict=True):
            for rung in rungs:
                own -= matcher.mask(rung)
        return cls(rungs, places)

    @property
    def clause(self) -> Condition:
        return self.rungs[self.chosen]

    def sums(self, places: Sequence[Floats], values: Sequence[Floats]) -> Floats:
        """For each fold and rung, of the pairs that it holds for."""
        cells = [by_knot(*each, len(self.rungs) + 1) for each in zip(places, values, strict=True)]
        return np.asarray(np.cumsum(cells, axis=1)[:, :-1])


def where_others_hold(ladders: Sequence[Ladder], place: int) -> list[Mask]:
    """For each fold."""
    scopes = [np.ones(len(each), bool) for each in ladders[place].places]
    for other in (*ladders[:place], *ladders[place + 1 :]):
        for scope, places in zip(scopes, other.places, strict=True):
            scope &= places <= other.chosen
    return scopes


def with_thresholds(clauses: Sequence[Condition], leftovers: Leftovers) -> list[Ladder]:
    """The clauses are joined by "and"."""
    matcher = leftovers.folds[0].placed.matcher
    options = [list(_options(clause, matcher)) for clause in clauses]
    values = [[start for start, _ in each] for each in options]
    ladders = [
        Ladder.of([_filled(clause, iter(own))], leftovers)
        for clause, own in zip(clauses, values, strict=True)
    ]
    slots = [(place, slot) for place, each in enumerate(options) for slot in range(len(each))]
    for place, slot in slots * (_ROUNDS if len(slots) > 1 else 1):
        own, (_, cuts) = values[place], options[place][slot]
        rungs = {_filled(clauses[place], iter([*own[:slot], cut, *own[slot + 1 :]])): cut for cut in cuts}
        ladder, scopes = Ladder.of(list(rungs), leftovers), where_others_hold(ladders, place)
        slopes = ladder.sums(ladder.places, list(map(np.multiply, leftovers.slopes, scopes))).sum(axis=0)
        [shares] = ladder.sums(ladder.places[:1], [leftovers.stiffness[0] * scopes[0]])
        gains = np.abs(slopes) * step_for(slopes, shares)
        # A threshold that lets none through, or all, says nothing.
        gains[(shares == 0) | np.isclose(shares, 1)] = -np.inf
        good_enough = gains >= gains.max() - _NEARLY * abs(gains.max())
        ladders[place] = replace(ladder, chosen=int(good_enough.argmax()))
        own[slot] = rungs[ladders[place].clause]
    return ladders


def _options(condition: Condition, matcher: Matcher) -> Iterator[tuple[float, tuple[float, ...]]]:
    """For each open threshold, its first value and all that it may have."""
    match condition:
        case Junction(_, parts):
            for part in parts:
                yield from _options(part, matcher)
        case OverEvents(_, inner):
            yield from _options(inner, matcher.rows)
        case Comparison(term) if condition.is_open:
            values = matcher.numbers(term)
            # Where nearly all pairs share one value, the quantiles of the pairs tell nothing.
            cuts = knots_of(values, _QUANTILES) or knots_of(np.unique(values), _QUANTILES) or (0.0,)
            share = _FIRST_SHARE if condition.side == "low" else 1 - _FIRST_SHARE
            yield cuts[round(share * (len(cuts) - 1))], cuts


def _filled(condition: Condition, values: Iterator[float]) -> Condition:
    match condition:
        case Junction(word, parts):
            return Junction(word, tuple(_filled(part, values) for part in parts))
        case OverEvents(quantifier, inner):
            return OverEvents(quantifier, _filled(inner, values))
    return replace(condition, value=float(next(values))) if condition.is_open else condition


# MERGED Whether one clause of an idea picks pairs with more gradient than its shadows pick.


class ClauseTest:
    """Among the pairs of `scopes`, for which the other clauses hold. A shadow gets its best threshold too."""

    def __init__(self, ladder: Ladder, scopes: Sequence[Mask], leftovers: Leftovers) -> None:
        self._ladder, self._folds = ladder, leftovers.folds
        inside = [each * scope for each, scope in zip(leftovers.stiffness, scopes, strict=True)]
        shares = [each / max(each.sum(), 1e-30) for each in inside]
        # Less what the other clauses would gain without this one.
        self._slopes = [
            slopes * scope - share * slopes[scope].sum()
            for slopes, scope, share in zip(leftovers.slopes, scopes, shares, strict=True)
        ]
        owners = self._owners = main_owners(ladder.places[0], self._folds[0].holdout.train)
        by_owner = np.bincount(
            owners, summed_over_folds(zip(self._folds, self._slopes, strict=True), len(owners))
        )
        self._shares, self._squares = shares[0], by_owner[owners] ** 2 / np.bincount(owners)[owners]

    def harms(self, bar: Bar, key: int) -> bool:
        return self._beats(1, bar, key)

    def helping(self, bar: Bar, key: int) -> Condition | None:
        """The clause, at the threshold where its pairs should most surely count more, if they should."""
        best = int(self._consistency(-1, self._ladder.places).argmax())
        return self._ladder.rungs[best] if self._beats(-1, bar, key) else None

    def goes_with(self, values: Floats, bar: Bar, key: int) -> bool:
        """Whether its pairs differ from the others in these values of the first fold, which sum to 0."""

        def contrast(places: list[Floats]) -> float:
            return float(self._ladder.sums(places[:1], [values])[0, self._ladder.chosen] ** 2)

        places = self._ladder.places
        return beats_shadows(contrast(places), contrast, places[0], self._folds[:1], bar, key, self._owners)

    def _beats(self, sign: int, bar: Bar, key: int) -> bool:
        """By size, which finds a few heavy items; or by consistency, which finds many light ones."""

        def best(measure: Callable[[int, list[Floats]], Floats], places: list[Floats]) -> float:
            return float(measure(sign, places).max())

        places, measures = (
            self._ladder.places,
            (partial(best, each) for each in (self._consistency, self._size)),
        )
        return any(
            beats_shadows(each(places), each, places[0], self._folds, bar, key, self._owners)
            for each in measures
        )

    def _size(self, sign: int, places: list[Floats]) -> Floats:
        [shares] = self._ladder.sums(places[:1], [self._shares])
        return gain_from_lowering(sign * self._ladder.sums(places, self._slopes), shares)

    def _consistency(self, sign: int, places: list[Floats]) -> Floats:
        """The square of a z-score."""
        [inside] = self._ladder.sums(places[:1], [self._squares])
        [share] = self._ladder.sums(places[:1], [self._shares])
        variance = inside * (1 - share) ** 2 + (self._squares.sum() - inside) * share**2
        total = np.maximum(sign * self._ladder.sums(places, self._slopes).sum(axis=0), 0)
        return np.asarray(total**2 / np.maximum(variance, 1e-6 * self._squares.sum() + 1e-30))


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
