"""Applying a tree of rules to pairs: who fires, who decides, and each pair's weight and confidence."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ruleagent.core.arrays import Floats, Ints, Mask
from ruleagent.core.settings import NOISY_BELOW
from ruleagent.rules.conditions import Comparison, Condition, Junction, OverEvents, parts_of, percentile_name
from ruleagent.rules.matching import Matcher, PairMatcher
from ruleagent.rules.schema import Found, Rule, condition_of, paths
from ruleagent.signals.losses import rank_within
from ruleagent.signals.terms import Percentile

NO_RULE = -1
_WEIGHTS_SAY = 0.2


@dataclass(frozen=True, eq=False)
class Judgement:
    # Each rule with its ancestors, parents first. `fires` and `decider` count in this order.
    paths: list[tuple[Rule, ...]]
    fires: list[Mask]
    # The rule that set each pair's weight, or `NO_RULE`.
    decider: Ints
    weights: Floats

    @property
    def rules(self) -> list[Rule]:
        return [path[-1] for path in self.paths]

    def index_of(self, rule_id: str) -> int:
        return [rule.id for rule in self.rules].index(rule_id)


def judge(
    rules: tuple[Rule, ...], matcher: PairMatcher, stand_ins: Mapping[Condition, Mask] | None = None
) -> Judgement:
    """A pair's weight is the lowest among the rules that fire, else 1. Of equals, the first decides.

    `stand_ins` replaces the outcome of single clauses.
    """
    count = len(matcher.signals)
    weights, decider = np.ones(count), np.full(count, NO_RULE, np.int32)
    every_path = list(paths(rules))
    fires: dict[str, Mask] = {}
    for index, (*above, rule) in enumerate(every_path):
        mask = fires[above[-1].id] if above else np.ones(count, bool)
        condition = condition_of(rule)
        for clause in parts_of(condition, "and") if condition else ():
            stand_in = (stand_ins or {}).get(clause)
            mask = mask & (matcher.mask(clause) if stand_in is None else stand_in)
        fires[rule.id] = mask
        if rule.weight is not None:
            lowered = mask & (rule.weight < weights)
            weights[lowered], decider[lowered] = rule.weight, index
    for *_, rule in reversed(every_path):
        if rule.when is None:
            # A bare group covers what its children cover, not everything.
            fires[rule.id] = np.logical_or.reduce([fires[child.id] for child in rule.children])
    return Judgement(every_path, list(fires.values()), decider, weights)


def model_support(losses: Floats) -> Floats:
    """How well the model's other pairs support each pair: its loss as a rank, from 0 (worst) to 1."""
    return 1 - rank_within(losses, np.zeros(len(losses), np.int32))


def confidence(weights: Floats, support: Floats) -> Floats:
    """Below 0.5 exactly where the weight is.

    There, each weight in use owns a band, in order, and support places a pair within its band. Above it
    no rule calls the pair noise, so support has most of the say.
    """
    levels, level_of = np.unique(weights, return_inverse=True)
    starts, widths = np.array([confidence_band(level, levels.tolist()) for level in levels]).T
    return np.asarray(starts[level_of] + widths[level_of] * support)


def confidence_band(weight: float, in_use: list[float]) -> tuple[float, float]:
    """Where the confidences of a weight start, and how far support can raise them."""
    if weight >= NOISY_BELOW:
        room = 1 - NOISY_BELOW
        return NOISY_BELOW + room * _WEIGHTS_SAY * weight, room * (1 - _WEIGHTS_SAY)
    noisy = sorted({level for level in in_use if level < NOISY_BELOW})
    return NOISY_BELOW * noisy.index(weight) / len(noisy), NOISY_BELOW / len(noisy)


def with_findings(rules: tuple[Rule, ...], matcher: PairMatcher) -> tuple[Rule, ...]:
    """The rules, each with its share of these pairs and the values that its percentiles have here."""
    judgement = judge(rules, matcher)

    def annotate(rule: Rule) -> Rule:
        condition = condition_of(rule)
        values = _percentiles(condition, matcher, of_events=False) if condition else ()
        percentiles = {name: value for name, value in values if np.isfinite(value)}
        share = round(float(judgement.fires[judgement.index_of(rule.id)].mean()), 6)
        found = Found(share=share, percentiles=percentiles)
        return rule.model_copy(update={"found": found, "children": tuple(map(annotate, rule.children))})

    return tuple(map(annotate, rules))


def _percentiles(condition: Condition, matcher: Matcher, of_events: bool) -> Iterator[tuple[str, float]]:
    match condition:
        case Junction(_, parts):
            for part in parts:
                yield from _percentiles(part, matcher, of_events)
        case OverEvents(_, inner):
            yield from _percentiles(inner, matcher.rows, of_events=True)
        case Comparison(value=Percentile()) if isinstance(value := matcher.fixed(condition).value, float):
            yield percentile_name(condition, of_events), value
