"""Proposals that add to the rules, from the screen: new rules, conjunctions and narrower conditions."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ruleagent.agent.memory import Proposal
from ruleagent.agent.profile import Profile
from ruleagent.agent.reasoners.builtin.weights import scaled
from ruleagent.agent.trials.screening import Screen
from ruleagent.core.arrays import Mask
from ruleagent.rules.conditions import Comparison, Condition, join, parts_of, read_losses
from ruleagent.rules.editing import Tree, added, replaced, rewritten
from ruleagent.rules.schema import Rule, condition_of

_LEAST_SCREEN_Z = 2.0
_SAME_PAIRS = 0.8
_CONJUNCTION_STEMS = 3
# A conjunction must look this much better than its first clause alone.
_CONJUNCTION_Z = 4.0
_MOST_CLAUSES = 3
_SMALL_SHARE = 0.15
# Loss signals tend to agree, so each further condition counts for less.
_REPEAT_DISCOUNT = 0.7


@dataclass(frozen=True, eq=False)
class _Idea:
    condition: Condition
    pairs: Mask
    promise: float
    # The rule that it narrows, if it is not a new one.
    narrows: Rule | None = None


def additions(rules: Tree, profile: Profile, screen: Screen) -> Iterator[Proposal]:
    """The most promising first."""
    judgement = screen.judgement
    on_losses = [
        (rule, fires)
        for rule, fires in zip(judgement.rules, judgement.fires, strict=True)
        if rule.weight is not None and read_losses(filter(None, [condition_of(rule)]))
    ]
    untouched = np.logical_and.reduce([judgement.weights > 0, *(~fires for _, fires in on_losses)])
    ideas = _ideas(untouched, screen)
    for stem in ideas[:_CONJUNCTION_STEMS]:
        ideas += [
            _Idea(join("and", stem.condition, idea.condition), idea.pairs, min(stem.promise, idea.promise))
            for idea in _ideas(stem.pairs, screen)[:2]
            if idea.promise > _CONJUNCTION_Z and not _restates(idea.condition, stem.condition)
        ]
    for rule, fires in on_losses:
        ideas += _ideas(fires, screen, rule)
    for idea in _distinct(ideas):
        yield from _narrowed(rules, idea.narrows, idea) if idea.narrows else _new_rules(rules, idea, profile)


def _ideas(scope: Mask, screen: Screen, narrows: Rule | None = None) -> list[_Idea]:
    screened = (found for found in screen.best_conditions(scope) if found.z >= _LEAST_SCREEN_Z)
    return [
        _Idea(
            each.condition, scope & screen.matcher.mask(each.condition), each.z * _REPEAT_DISCOUNT**n, narrows
        )
        for n, each in enumerate(screened)
    ]


def _distinct(ideas: list[_Idea]) -> Iterator[_Idea]:
    chosen: list[_Idea] = []
    for idea in sorted(ideas, key=lambda idea: -idea.promise):
        if all(overlap(idea.pairs, other.pairs) < _SAME_PAIRS for other in chosen):
            chosen.append(idea)
            yield idea


def overlap(first: Mask, second: Mask) -> float:
    """Jaccard's index."""
    return int((first & second).sum()) / max(int((first | second).sum()), 1)


def _restates(clause: Condition, condition: Condition) -> bool:
    return isinstance(clause, Comparison) and any(
        isinstance(other, Comparison) and (other.term, other.side) == (clause.term, clause.side)
        for other in parts_of(condition, "and")
    )


def _new_rules(rules: Tree, idea: _Idea, profile: Profile) -> Iterator[Proposal]:
    weights = (0.25, 0.0) if idea.pairs.mean() < _SMALL_SHARE else (0.5, 0.25)
    for weight in (0.0,) if profile.removal_only else weights:
        new = Rule(id="new", when=str(idea.condition), weight=weight)
        yield Proposal(added(rules, None, new), f"add {idea.condition} at weight {weight:g}")


def _narrowed(rules: Tree, rule: Rule, idea: _Idea) -> Iterator[Proposal]:
    condition = condition_of(rule)
    if condition is None or rule.weight is None or rule.children:
        return
    if len(parts_of(condition, "and")) < _MOST_CLAUSES and not _restates(idea.condition, condition):
        narrower = rewritten(rule, join("and", condition, idea.condition), scaled(rule.weight, 0.65))
        change = f"narrow {condition} to {narrower.when} at weight {narrower.weight:g}"
        yield Proposal(replaced(rules, rule.id, narrower), change)
