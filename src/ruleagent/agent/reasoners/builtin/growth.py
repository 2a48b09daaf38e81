"""Proposals that add to the rules: new rules, conjunctions, children and narrower conditions."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ruleagent.agent.memory import Proposal
from ruleagent.agent.profile import Profile
from ruleagent.agent.reasoners.builtin.weights import scaled
from ruleagent.agent.reasoners.builtin.wording import worded
from ruleagent.agent.trials.screening import Screen
from ruleagent.core.arrays import Mask
from ruleagent.rules.conditions import Comparison, Condition, join, parts_of
from ruleagent.rules.editing import Tree, added, replaced
from ruleagent.rules.judgement import NO_RULE
from ruleagent.rules.schema import Rule, condition_of
from ruleagent.signals.catalogue import CATALOGUE
from ruleagent.signals.columns import OVER_EVENTS
from ruleagent.signals.terms import Column, Term, column_of

_LEAST_SCREEN_Z = 2.0
_SAME_PAIRS = 0.8
_CONJUNCTION_STEMS = 3
# A conjunction must look this much better than its first clause alone.
_CONJUNCTION_Z = 4.0
_MOST_CLAUSES = 3
_MOST_DEPTH = 3
_SMALL_SHARE = 0.15
# A child that would touch less of the total weight than this is not worth its line.
_LEAST_WEIGHT_MOVED = 0.015
# Signals of a family tend to agree, so each further condition from it counts for less.
_REPEAT_DISCOUNT = 0.7


@dataclass(frozen=True, eq=False)
class _Idea:
    # The rule to refine, after its ancestors; empty for a new rule at the top.
    path: tuple[Rule, ...]
    condition: Condition
    pairs: Mask
    promise: float
    # Halve the weight wherever the condition holds, whichever rule set it.
    everywhere: bool = False


def additions(rules: Tree, profile: Profile, screen: Screen) -> Iterator[Proposal]:
    """The most promising first."""
    judgement = screen.judgement
    untouched = judgement.decider == NO_RULE
    ideas = _ideas((), untouched, screen)
    for stem in ideas[:_CONJUNCTION_STEMS]:
        ideas += [
            _Idea(
                (), join("and", stem.condition, idea.condition), idea.pairs, min(stem.promise, idea.promise)
            )
            for idea in _ideas((), stem.pairs, screen)[:2]
            if idea.promise > _CONJUNCTION_Z and not _restates(idea.condition, stem.condition)
        ]
    for index, path in enumerate(judgement.paths):
        ideas += _ideas(path, judgement.decider == index, screen)
    if rules:
        everyone = np.ones(len(untouched), bool)
        ideas += [
            replace(idea, everywhere=True)
            for idea in _ideas((), everyone, screen.by_weight())
            if not any(np.array_equal(idea.pairs, fires) for fires in judgement.fires)
        ]
    if profile.off_target is not None and profile.allows(profile.off_target):
        # Influence is a weak guide to this one, and it is the first thing that a user would try.
        off_target = screen.matcher.mask(profile.off_target) & untouched
        if off_target.any():
            ideas.append(_Idea((), profile.off_target, off_target, np.inf))
    for idea in _distinct(ideas):
        if idea.everywhere:
            yield _halved_everywhere(rules, idea, screen)
        else:
            yield from _refinements(rules, idea) if idea.path else _new_rules(rules, idea, profile, screen)


def gradings(rules: Tree, profile: Profile, screen: Screen) -> Iterator[Proposal]:
    """A signal that pays at one threshold often pays by degrees: a stricter child, or a milder parent."""
    judgement = screen.judgement
    for index, path in enumerate(judgement.paths):
        threshold = condition_of(path[-1])
        if not (isinstance(threshold, Comparison) and threshold.side):
            continue
        for grade in screen.grades(threshold):
            pairs = screen.matcher.mask(grade)
            if pairs.sum() < screen.matcher.mask(threshold).sum():
                yield from _refinements(rules, _Idea(path, grade, pairs & judgement.fires[index], np.inf))
            elif len(path) == 1:
                yield from _new_rules(rules, _Idea((), grade, pairs, np.inf), profile, screen)


def _ideas(path: tuple[Rule, ...], scope: Mask, screen: Screen) -> list[_Idea]:
    screened = [found for found in screen.best_conditions(scope) if found.z >= _LEAST_SCREEN_Z]
    from_family: Counter[Column | str] = Counter()
    ideas = []
    for found in screened:
        family = _family(found.term)
        promise = found.z * _REPEAT_DISCOUNT ** from_family[family]
        from_family[family] += 1
        ideas.append(_Idea(path, found.condition, scope & screen.matcher.mask(found.condition), promise))
    return sorted(ideas, key=lambda idea: -idea.promise)


def _family(term: Term) -> Column | str:
    """The log's own columns read best, so each is a family to itself, and is never held back by another."""
    if isinstance(term, Column):
        return term
    column = column_of(term)
    return column if column and term.name in OVER_EVENTS else CATALOGUE[term.name].needs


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


def _new_rules(rules: Tree, idea: _Idea, profile: Profile, screen: Screen) -> Iterator[Proposal]:
    weights = (0.25, 0.0) if idea.pairs.mean() < _SMALL_SHARE else (0.5, 0.25)
    for weight in (0.0,) if profile.removal_only else weights:
        new = worded(idea.condition, weight)
        # A stricter threshold on the same signal belongs under the new rule.
        adopted = {
            rule.id: worded(condition, rule.weight, new, rule.children)
            for rule in rules
            if (condition := condition_of(rule))
            and rule.weight is not None
            and rule.weight < weight
            and _restates(idea.condition, condition)
            and screen.matcher.mask(idea.condition)[screen.matcher.mask(condition)].all()
        }
        others = tuple(rule for rule in rules if rule.id not in adopted)
        tree = added(others, None, new.model_copy(update={"children": tuple(adopted.values())}))
        yield Proposal(tree, f"add {idea.condition} at weight {weight:g}")


def _halved_everywhere(rules: Tree, idea: _Idea, screen: Screen) -> Proposal:
    """The lowest weight wins, so a second cause acts on the pairs of a rule only as that rule's child."""
    judgement = screen.judgement

    def extended(rule: Rule) -> Rule:
        children = tuple(map(extended, rule.children))
        shared = idea.pairs & (judgement.decider == judgement.index_of(rule.id))
        if rule.weight and rule.weight * shared.mean() >= _LEAST_WEIGHT_MOVED:
            children += (worded(idea.condition, scaled(rule.weight, 0.5), rule),)
        return rule.model_copy(update={"children": children})

    tree = added(tuple(map(extended, rules)), None, worded(idea.condition, 0.5))
    return Proposal(tree, f"halve the weight wherever {idea.condition}")


def _refinements(rules: Tree, idea: _Idea) -> Iterator[Proposal]:
    *above, rule = idea.path
    condition, parent = condition_of(rule), above[-1] if above else None
    if condition is None or rule.weight is None:
        return
    if rule.weight > 0 and len(idea.path) < _MOST_DEPTH:
        lower = scaled(rule.weight, 0.35)
        change = f"under {condition}, add {idea.condition} at weight"
        yield Proposal(added(rules, rule, worded(idea.condition, lower, rule)), f"{change} {lower:g}")
        lower, higher = scaled(rule.weight, 0.55), scaled(rule.weight, 1.5)
        eased = worded(condition, higher, parent, (*rule.children, worded(idea.condition, lower, rule)))
        yield Proposal(replaced(rules, rule.id, eased), f"{change} {lower:g}, and the rest at {higher:g}")
    if (
        not rule.children
        and len(parts_of(condition, "and")) < _MOST_CLAUSES
        and not _restates(idea.condition, condition)
    ):
        narrower = worded(join("and", condition, idea.condition), scaled(rule.weight, 0.65), parent)
        yield Proposal(
            replaced(rules, rule.id, narrower),
            f"narrow {condition} to {narrower.when} at weight {narrower.weight:g}",
        )
