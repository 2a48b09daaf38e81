"""Learned factors as rules, in round numbers and each with its kind; and rules as factors again."""

from collections.abc import Sequence

import numpy as np

from ruleagent.core.arrays import Floats
from ruleagent.core.settings import NOISY_BELOW
from ruleagent.learning.candidates import AGES, POWERS, Scope, opposite
from ruleagent.learning.factors import Axis, Factor, Placed, by_knot, roundest
from ruleagent.learning.recipe import direction_of, shapes_of
from ruleagent.learning.shapes import Decay, simplified
from ruleagent.rules.conditions import Condition, comparisons
from ruleagent.rules.curves import along, decayed
from ruleagent.rules.judgement import judge
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.schema import Kind, Rule, condition_of, conditions_in, factors_of, term_of
from ruleagent.rules.signals.behaviour import ITEM_RECENCY, RECENCY
from ruleagent.rules.signals.catalogue import FIT, write_term
from ruleagent.rules.signals.columns import GROUP_MEANS
from ruleagent.rules.signals.terms import Signal, Term

# Rounding may change a number by this ratio.
_PLAY = 1.08
# At a mean weight of 1, ALS cannot tell anything less from 0.
_LEAST_FACTOR = 1e-4
# Where more of the pairs lie off a curve, its heights are written as they compare with those.
_FEW_OFF_THE_CURVE = 0.05
_KIND_OF_SIGNAL: dict[str, Kind] = {
    **dict.fromkeys((*RECENCY, *ITEM_RECENCY), "stale"),
    **dict.fromkeys((*(signal.name for signal in POWERS), *GROUP_MEANS), "balance"),
}


def can_move(rule: Rule) -> bool:
    """The gradient reaches neither a weight of 0 nor the lowest of a tree's."""
    return not rule.children and (rule.half_life is not None or min(factors_of(rule), default=0) > 0)


def as_factor(rule: Rule, scope: Scope, matcher: PairMatcher) -> Factor:
    """A curve keeps its shape and may change its strength. One on age may bend as the recipe's does."""
    condition, term = condition_of(rule), term_of(rule)
    if term is None:
        assert condition is not None
        return Factor(Axis(condition), np.log([1, *factors_of(rule)]), direction=-1)
    axis = scope.axis(term, matcher, condition)
    if len(axis.knots) < 2:
        axis = Axis(term, within=condition)
    knots = np.array(axis.knots)
    heights = along(rule.curve, knots) if rule.curve else decayed(rule.half_life or 1, rule.floor, knots)
    logs = np.log(np.maximum(heights, _LEAST_FACTOR**2))
    direction = direction_of(axis) * bool((direction_of(axis) * np.diff(logs) >= 0).all())
    return Factor(axis, logs, shapes_of(axis) if term in AGES else logs[None], direction)


def as_rules(versions: Sequence[Factor], placed: Placed, stiffness: Floats) -> list[Rule]:
    """Several fits of one factor, in the form and on the scale of the first, whose top is 1.

    Their kind is `balance`, which doubts no row, until confidence reflection has looked at them.
    """
    first, *_ = forms = simplified(versions, placed, stiffness)
    axis = versions[0].axis if isinstance(first, Decay) else first.axis
    by = write_term(axis.source) if isinstance(axis.source, Term) else None
    blank = {"id": "new", "kind": "balance", "when": axis.within and str(axis.within), "by": by}
    if isinstance(first, Decay):
        return [Rule.model_validate(blank | vars(form)) for form in forms]
    logs = [form.logs for form in forms if isinstance(form, Factor)]
    if not isinstance(axis.source, Term):
        lowers = first.logs[1] < first.logs[0]
        when = str(axis.source if lowers else opposite(axis.source, placed.matcher))
        weights = (float(np.exp((own[1] - own[0]) * (1 if lowers else -1))) for own in logs)
        return [Rule.model_validate(blank | {"when": when, "weight": weight}) for weight in weights]
    places = placed.on(axis)
    if stiffness[places < 0].sum() <= _FEW_OFF_THE_CURVE:
        mass = by_knot(places, stiffness, len(axis.knots))
        logs = [own - np.average(own - first.logs, weights=mass) - first.logs.max() for own in logs]
    curves = (tuple(zip(axis.knots, np.exp(own).tolist(), strict=True)) for own in logs)
    return [Rule.model_validate(blank | {"curve": curve}) for curve in curves]


def raised(rule: Rule, exponent: float) -> Rule:
    """Stronger above 1, and weaker below."""
    if rule.half_life is not None:
        return rule.model_copy(
            update={"half_life": rule.half_life / exponent, "floor": rule.floor and rule.floor**exponent}
        )
    return with_factors(rule, [factor**exponent for factor in factors_of(rule)])


def rounded(rule: Rule) -> Rule:
    if rule.half_life is not None:
        floor = _round(rule.floor, 0.99) if rule.floor and rule.floor > _LEAST_FACTOR else None
        return rule.model_copy(update={"half_life": _round(rule.half_life), "floor": floor})
    return _without_flat_points(
        with_factors(rule, [factor and _round(factor) for factor in factors_of(rule)])
    )


def _round(number: float, most: float = np.inf) -> float:
    number = max(number, _LEAST_FACTOR)
    return roundest(number, number / _PLAY, min(number * _PLAY, most))


def with_factors(rule: Rule, factors: list[float]) -> Rule:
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
    if rule.by == FIT.name and factors_of(rule)[0] > factors_of(rule)[-1]:
        # It lowers the pairs that suit their user best, which are the least likely to be noise.
        return "balance"
    lowered = judge((rule,), matcher).weights < NOISY_BELOW
    good = lowered if off_target is None else lowered[~matcher.mask(off_target)]
    # A rule that lowers most good pairs too is about emphasis, and is no reason to doubt them.
    return "balance" if 2 * good.sum() > len(good) else "noisy"
