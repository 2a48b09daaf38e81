"""Applies rules to user-item pairs: where each rule fires, and each pair's weight and confidence."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ruleagent.core.arrays import Floats, Ints, Mask, rank_within
from ruleagent.core.settings import NOISY_BELOW
from ruleagent.rules.conditions import Comparison, Condition, Junction, OverEvents, percentile_name
from ruleagent.rules.curves import as_factors, exponential_decay, interpolate_curve
from ruleagent.rules.editing import Tree, update_every_rule
from ruleagent.rules.matching import Matcher, PairMatcher
from ruleagent.rules.schema import (
    NOISE_KINDS,
    Found,
    Rule,
    condition_of,
    factors_of,
    is_bare_group,
    paths,
    term_of,
)
from ruleagent.rules.signals.terms import Percentile

NO_RULE = -1
# A noisy pair's confidence is this mix. With noise under 0.5 and fit up to 1, it stays under 0.5.
NOISE_COEFFICIENT, FIT_COEFFICIENT = 0.8, 0.09


@dataclass(frozen=True, eq=False)
class Judgement:
    """The result of applying rules to every user-item pair: what fired, what decided, and the weights."""

    # Each rule with its ancestors, parents first. `fires`, `decider` and `setters` count in this order.
    paths: list[tuple[Rule, ...]]
    fires: list[Mask]
    # The rule with the lowest factor, or else the first that raises the weight, or `NO_RULE`.
    decider: Ints
    weights: Floats
    # For each top-level rule: its tree's factor, and the rule that set it, or `NO_RULE` where it is 1.
    factors: list[Floats]
    setters: list[Ints]
    # The product of the noisy and malicious factors.
    noise: Floats

    @property
    def rules(self) -> list[Rule]:
        return [path[-1] for path in self.paths]

    def mean_factor(self, index: int) -> float:
        """The mean over all pairs of the factor that the rule at this index sets, with 1 elsewhere."""
        tree = self.tree_of(index)
        return float(np.where(self.setters[tree] == index, self.factors[tree], 1).mean())

    def tree_of(self, index: int) -> int:
        """The place in `factors` and `setters` of the top-level tree that holds the rule at this index."""
        return sum(len(path) == 1 for path in self.paths[: index + 1]) - 1

    def openers(self, pairs: Ints) -> Ints:
        """The rule that opens each pair's reason: if doubted, its lowest noise rule; else its decider."""
        openers, lowest, is_noise = self.decider[pairs], np.ones(len(pairs)), _is_noise_rule(self.paths)
        doubted = self.noise[pairs] < NOISY_BELOW
        for factor, setter in zip(self.factors, self.setters, strict=True):
            lower = doubted & is_noise[setter[pairs]] & (factor[pairs] < lowest)
            openers, lowest = np.where(lower, setter[pairs], openers), np.where(lower, factor[pairs], lowest)
        return openers

    def weights_ignoring_noise_rules(self) -> Floats:
        """Each pair's weight without the factors of noisy and malicious rules."""
        weights, other = np.ones(len(self.weights)), ~_is_noise_rule(self.paths)
        for factor, setter in zip(self.factors, self.setters, strict=True):
            np.multiply(weights, factor, out=weights, where=other[setter])
        return weights


def judge(rules: Tree, matcher: PairMatcher) -> Judgement:
    """Applies the rules to every pair.

    Each top-level rule gives the lowest factor that fires in its tree, else 1, and these multiply.
    Of equals, the first decides.
    """
    count, every_path = len(matcher.signals), list(paths(rules))
    place_type = np.min_scalar_type(NO_RULE - len(every_path))
    fires: dict[str, Mask] = {}
    factors: list[Floats] = []
    setters: list[Ints] = []
    for index, (*above, rule) in enumerate(every_path):
        if not above:
            factors.append(np.full(count, np.inf))
            setters.append(np.full(count, NO_RULE, place_type))
        mask = fires[above[-1].id] if above else np.ones(count, bool)
        if condition := condition_of(rule):
            mask = mask & matcher.mask(condition)
        fires[rule.id] = mask
        if factors_of(rule):
            own = factor_where_firing(rule, matcher)
            lowered = mask & (own < factors[-1])
            np.copyto(factors[-1], own, where=lowered)
            setters[-1][lowered] = index
    for *_, rule in reversed(every_path):
        if is_bare_group(rule):
            fires[rule.id] = np.logical_or.reduce([fires[child.id] for child in rule.children])

    weights, lowest, decider = np.ones(count), np.ones(count), np.full(count, NO_RULE, place_type)
    noise, is_noise = np.ones(count), _is_noise_rule(every_path)
    for factor, setter in zip(factors, setters, strict=True):
        factor[setter == NO_RULE] = 1
        setter[factor == 1] = NO_RULE
        np.copyto(decider, setter, where=(factor < lowest) | (decider == NO_RULE))
        np.minimum(lowest, factor, out=lowest)
        weights *= factor
        np.multiply(noise, factor, out=noise, where=is_noise[setter])
    return Judgement(every_path, list(fires.values()), decider, weights, factors, setters, noise)


def weights_of(rules: Tree, matcher: PairMatcher) -> Floats:
    """Each pair's weight under the rules, as `judge` gives it, but in the memory that one tree takes."""
    weights = np.ones(len(matcher.signals))
    for rule in rules:
        if rule.children:
            weights *= judge((rule,), matcher).weights
        else:
            condition = condition_of(rule)
            fires = True if condition is None else matcher.mask(condition)
            np.multiply(weights, factor_where_firing(rule, matcher), out=weights, where=fires)
    return weights


def factor_where_firing(rule: Rule, matcher: Matcher) -> Floats | float:
    """The factor that a rule's `weight` or `by` gives each pair, whatever its condition says."""
    term = term_of(rule)
    if term is not None and rule.half_life is not None:
        return exponential_decay(rule.half_life, rule.floor, matcher.numbers(term))
    if term is not None:
        values = matcher.numbers(term)
        return as_factors(values) if rule.curve is None else interpolate_curve(rule.curve, values)
    return 1.0 if rule.weight is None else rule.weight


def _is_noise_rule(every_path: list[Tree]) -> Mask:
    """For each rule, whether its kind is noisy or malicious. An extra entry is there for `NO_RULE`."""
    return np.array([*(path[-1].kind in NOISE_KINDS for path in every_path), False])


def fit_from_losses(losses: Floats) -> Floats:
    """How well a model in training fits each pair: its loss as a rank, from 0 (worst) to 1."""
    return 1 - rank_within(losses, np.zeros(len(losses), np.int32))


def confidence(noise: Floats, fit: Floats) -> Floats:
    """Each pair's `ra_confidence`, from the product of its noise factors and its fit.

    It is below 0.5 exactly where `noise` is, and mostly follows `noise` there. Elsewhere it follows `fit`.
    """
    doubted = NOISE_COEFFICIENT * noise + FIT_COEFFICIENT * fit
    return np.where(noise < NOISY_BELOW, doubted, NOISY_BELOW + (1 - NOISY_BELOW) * fit)


def with_findings(rules: Tree, matcher: PairMatcher) -> Tree:
    """The rules, each with its share of these pairs, its mean factor, and the values of its percentiles."""
    judgement = judge(rules, matcher)
    fires = {rule.id: mask for rule, mask in zip(judgement.rules, judgement.fires, strict=True)}

    def measure(rule: Rule) -> dict[str, Found]:
        condition, mask = condition_of(rule), fires[rule.id]
        values = _percentiles_in(condition, matcher, of_events=False) if condition else ()
        mean = float(np.where(mask, factor_where_firing(rule, matcher), 1).mean())
        found = Found(
            share=round(float(mask.mean()), 6),
            percentiles={name: value for name, value in values if np.isfinite(value)},
            mean_factor=round(mean, 6) if factors_of(rule) else None,
        )
        return {"found": found}

    return update_every_rule(rules, measure)


def _percentiles_in(condition: Condition, matcher: Matcher, of_events: bool) -> Iterator[tuple[str, float]]:
    """Each percentile in a condition: its key in a rule file, and its value on this log."""
    match condition:
        case Junction(_, parts):
            for part in parts:
                yield from _percentiles_in(part, matcher, of_events)
        case OverEvents(_, inner):
            yield from _percentiles_in(inner, matcher.rows, of_events=True)
        case Comparison(term, _, Percentile() as percentile):
            yield percentile_name(condition, of_events), matcher.percentile(term, percentile)
