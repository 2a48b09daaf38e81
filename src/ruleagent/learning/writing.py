"""Learned factors as rules: at most 1, in round numbers, each with its kind."""

from collections.abc import Sequence

import numpy as np

from ruleagent.core.settings import NOISY_BELOW
from ruleagent.learning.candidates import opposite
from ruleagent.learning.factors import Factor
from ruleagent.learning.knots import roundest
from ruleagent.learning.recipe import POWERS
from ruleagent.rules.conditions import Condition, comparisons
from ruleagent.rules.editing import Tree, renumbered
from ruleagent.rules.judgement import judge
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.schema import Kind, Rule, conditions_in, factors_of
from ruleagent.signals.behaviour import RECENCY
from ruleagent.signals.catalogue import write_term
from ruleagent.signals.columns import GROUP_MEANS
from ruleagent.signals.terms import Signal, Term

# Rounding may change a factor by this ratio.
_PLAY = 1.08
_LEAST_FACTOR = 0.001
_KIND_OF_SIGNAL: dict[str, Kind] = {
    **dict.fromkeys(RECENCY, "stale"),
    **dict.fromkeys((*(signal.name for signal in POWERS), *GROUP_MEANS), "balance"),
}
_ORDER: tuple[Kind, ...] = ("noisy", "stale", "balance")


def as_rules(factors: Sequence[Factor], matcher: PairMatcher) -> Tree:
    def rule(factor: Factor) -> Rule:
        source, heights = factor.axis.source, np.exp(factor.logs - factor.logs.max()).tolist()
        if not isinstance(source, Term):
            lowered = source if heights[1] < heights[0] else opposite(source, matcher)
            return Rule(id="new", when=str(lowered), weight=min(heights))
        curve, within = tuple(zip(factor.axis.knots, heights, strict=True)), factor.axis.within
        return Rule(id="new", when=str(within) if within else None, by=write_term(source), curve=curve)

    return renumbered(tuple(map(rule, factors)))


def raised(rule: Rule, exponent: float) -> Rule:
    """Stronger above 1, and weaker below."""
    return _with_factors(rule, [factor**exponent for factor in factors_of(rule)])


def finished(rules: Tree, matcher: PairMatcher, off_target: Condition | None) -> Tree:
    """Rounded, without those that then do nothing, and with their kinds."""
    kinded = [
        rule.model_copy(update={"kind": kind_for(rule, matcher, off_target)})
        for rule in map(rounded, rules)
        if min(factors_of(rule)) < 1
    ]
    return renumbered(tuple(sorted(kinded, key=lambda rule: _ORDER.index(rule.kind))))


def rounded(rule: Rule) -> Rule:
    return _without_flat_points(_with_factors(rule, list(map(_round, factors_of(rule)))))


def _round(factor: float) -> float:
    return (
        roundest(factor, factor / _PLAY, min(factor * _PLAY, 1)) if factor > _LEAST_FACTOR else _LEAST_FACTOR
    )


def _with_factors(rule: Rule, factors: list[float]) -> Rule:
    if rule.curve is None:
        return rule.model_copy(update={"weight": factors[0]})
    return rule.model_copy(update={"curve": tuple(zip((x for x, _ in rule.curve), factors, strict=True))})


def _without_flat_points(rule: Rule) -> Rule:
    """Rounding can leave a point level with both its neighbours, where it says nothing."""
    if rule.curve is None:
        return rule
    heights = np.pad(factors_of(rule), 1, "edge")
    needed = (heights[1:-1] != heights[:-2]) | (heights[1:-1] != heights[2:])
    points = tuple(point for point, kept in zip(rule.curve, needed, strict=True) if kept)
    return rule.model_copy(update={"curve": points or rule.curve})


def kind_for(rule: Rule, matcher: PairMatcher, off_target: Condition | None) -> Kind:
    for each in (each for condition in conditions_in((rule,)) for each in comparisons(condition)):
        if isinstance(each.term, Signal) and each.term.name in _KIND_OF_SIGNAL:
            return _KIND_OF_SIGNAL[each.term.name]
    lowered = judge((rule,), matcher).weights < NOISY_BELOW
    good = lowered if off_target is None else lowered[~matcher.mask(off_target)]
    # A rule that lowers most good pairs too is about emphasis, and is no reason to doubt them.
    return "balance" if 2 * good.sum() > len(good) else "noisy"
