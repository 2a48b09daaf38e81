"""Converts learned factors to rules, in round numbers and each with its kind; and rules back to factors."""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from ruleagent.core.arrays import Floats
from ruleagent.core.settings import NOISY_BELOW
from ruleagent.learning.candidates import AGES, COUNT_NAMES, TIME_NAMES, SearchSpace, opposite
from ruleagent.learning.factors import Axis, Factor, PairFeatures, roundest, sum_by_knot
from ruleagent.learning.recipe import curve_basis, monotone_direction
from ruleagent.learning.simplification import Decay, simplified
from ruleagent.models.match import noise_share
from ruleagent.rules.conditions import Condition, terms_in
from ruleagent.rules.curves import exponential_decay, interpolate_curve
from ruleagent.rules.judgement import weights_of
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.schema import Kind, Rule, condition_of, conditions_in, factors_of, term_of
from ruleagent.rules.signals.catalogue import FIT, needs_model, write_term
from ruleagent.rules.signals.columns import GROUP_MEANS
from ruleagent.rules.signals.terms import Signal, Term

# Rounding may change a number by this ratio.
_SLACK = 1.08
# At a mean weight of 1, ALS cannot tell anything less from 0.
_LEAST_FACTOR = 1e-4
# Where more of the pairs lie off a curve, its heights are written as they compare with those.
_FEW_OFF_THE_CURVE = 0.05
# A rule is noisy if this share of the pairs that it lowers is noise, and clearly over half.
_MOSTLY_NOISE = 0.75
# Pairs seldom meet the target if they do at under this share of the log's rate.
_SELDOM = 0.5
_KIND_OF_SIGNAL: dict[str, Kind] = {
    **dict.fromkeys(TIME_NAMES, "stale"),
    **dict.fromkeys((*COUNT_NAMES, *GROUP_MEANS), "balance"),
}


def is_fittable(rule: Rule) -> bool:
    """Whether gradient descent can fit the rule: it has no children, and no weight of 0."""
    return not rule.children and (rule.half_life is not None or min(factors_of(rule), default=0) > 0)


def as_factor(rule: Rule, scope: SearchSpace, matcher: PairMatcher) -> Factor:
    """The rule as a factor to fit. A curve may change only its strength; one on age may bend like a decay."""
    condition, term = condition_of(rule), term_of(rule)
    if term is None:
        assert condition is not None
        return Factor(Axis(condition), np.log([1, *factors_of(rule)]), direction=-1)
    axis = scope.axis(term, matcher, condition)
    if len(axis.knots) < 2:
        axis = Axis(term, within=condition)
    knots = np.array(axis.knots)
    heights = (
        interpolate_curve(rule.curve, knots)
        if rule.curve
        else exponential_decay(rule.half_life or 1, rule.floor, knots)
    )
    logs = np.log(np.maximum(heights, _LEAST_FACTOR**2))
    direction = monotone_direction(axis) * bool((monotone_direction(axis) * np.diff(logs) >= 0).all())
    return Factor(axis, logs, curve_basis(axis) if term in AGES else logs[None], direction)


def as_rules(versions: Sequence[Factor], features: PairFeatures, curvature: Floats) -> list[Rule]:
    """A rule for each fit of one factor, in the form and on the scale of the first, whose top is 1.

    Their kind is `balance`, which doubts no row, until confidence reflection has looked at them.
    """
    first, *_ = forms = simplified(versions, features, curvature)
    axis = versions[0].axis if isinstance(first, Decay) else first.axis
    by = write_term(axis.source) if isinstance(axis.source, Term) else None
    blank = {"id": "new", "kind": "balance", "when": axis.within and str(axis.within), "by": by}
    if isinstance(first, Decay):
        return [Rule.model_validate(blank | vars(form)) for form in forms]
    logs = [form.logs for form in forms if isinstance(form, Factor)]
    if not isinstance(axis.source, Term):
        lowers = first.logs[1] < first.logs[0]
        when = str(axis.source if lowers else opposite(axis.source, features.matcher))
        weights = (float(np.exp((own[1] - own[0]) * (1 if lowers else -1))) for own in logs)
        return [Rule.model_validate(blank | {"when": when, "weight": weight}) for weight in weights]
    positions = features.positions(axis)
    if curvature[positions < 0].sum() <= _FEW_OFF_THE_CURVE:
        mass = sum_by_knot(positions, curvature, len(axis.knots))
        logs = [own - np.average(own - first.logs, weights=mass) - first.logs.max() for own in logs]
    curves = (tuple(zip(axis.knots, np.exp(own).tolist(), strict=True)) for own in logs)
    return [Rule.model_validate(blank | {"curve": curve}) for curve in curves]


def raised_to_power(rule: Rule, exponent: float) -> Rule:
    """The rule with its weights raised to a power: stronger above 1, and weaker below. It is rounded."""
    if rule.half_life is not None:
        floor = rule.floor and rule.floor**exponent
        return rounded(rule.model_copy(update={"half_life": rule.half_life / exponent, "floor": floor}))
    return rounded(with_factors(rule, [factor**exponent for factor in factors_of(rule)]))


def rounded(rule: Rule) -> Rule:
    """The rule with round numbers, and without any point of its curve that then says nothing."""
    if rule.half_life is not None:
        floor = _round(rule.floor, 0.99) if rule.floor and rule.floor > _LEAST_FACTOR else None
        return rule.model_copy(update={"half_life": _round(rule.half_life), "floor": floor})
    rule = with_factors(rule, [factor and _round(factor) for factor in factors_of(rule)])
    if rule.curve is None:
        return rule
    # Rounding can leave a point level with both its neighbours.
    heights = np.pad(factors_of(rule), 1, "edge")
    needed = (heights[1:-1] != heights[:-2]) | (heights[1:-1] != heights[2:])
    return rule.model_copy(update={"curve": tuple(compress(rule.curve, needed)) or rule.curve})


def _round(number: float, most: float = np.inf) -> float:
    """The roundest positive number within 8% of this one, and not above `most`."""
    number = max(number, _LEAST_FACTOR)
    return roundest(number, number / _SLACK, min(number * _SLACK, most))


def with_factors(rule: Rule, factors: list[float]) -> Rule:
    """The rule with a new weight, or with new heights for its curve's points."""
    if rule.curve is None:
        return rule.model_copy(update={"weight": factors[0]})
    return rule.model_copy(update={"curve": tuple(zip((x for x, _ in rule.curve), factors, strict=True))})


def kind_for(rule: Rule, matcher: PairMatcher, off_target: Condition | None) -> Kind:
    """Whether a rule is `stale`, `balance`, `weak` or `noisy`, by what it reads and what it lowers."""
    terms = terms_in(conditions_in((rule,)))
    for term in terms:
        if isinstance(term, Signal) and term.name in _KIND_OF_SIGNAL:
            return _KIND_OF_SIGNAL[term.name]
    if rule.by == FIT.name and factors_of(rule)[0] > factors_of(rule)[-1]:
        # It lowers the pairs that suit their user best, which are the least likely to be noise.
        return "balance"
    factors = weights_of((rule,), matcher)
    lowered = factors < NOISY_BELOW
    on_target = np.ones(len(factors), bool) if off_target is None else ~matcher.mask(off_target)
    good = lowered[on_target]
    # A rule that lowers most good pairs too is about emphasis, and is no reason to doubt them.
    if 2 * good.sum() > len(good):
        return "balance"
    # A model's signals pick the pairs that suit their user badly, so those would fail the test by definition.
    if any(map(needs_model, terms)):
        return "weak"
    covered = lowered if lowered.any() else factors < (factors.min() + factors.max()) / 2
    # Pairs that meet the target may be a second interest, so they may vouch for each other.
    is_wanted = bool(on_target[covered].sum() >= _SELDOM * on_target.mean() * covered.sum())
    # One seed for every run, so that a rule's kind depends on the rule alone.
    share, error = noise_share(matcher.signals.pairs.interactions, covered, is_wanted, seed=0) or (0, 0)
    return "noisy" if share >= _MOSTLY_NOISE and share - 2 * error > 0.5 else "weak"
