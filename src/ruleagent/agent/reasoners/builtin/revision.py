"""Proposals that rework the rules in force: other weights and thresholds, merges and retirements."""

from collections.abc import Iterator
from itertools import permutations

from ruleagent.agent.memory import Proposal
from ruleagent.agent.reasoners.builtin.growth import overlap
from ruleagent.agent.reasoners.builtin.weights import scaled
from ruleagent.agent.reasoners.builtin.wording import worded
from ruleagent.agent.trials.screening import Screen
from ruleagent.rules.conditions import Comparison, Condition, join, parts_of
from ruleagent.rules.editing import Tree, replaced, substituted
from ruleagent.rules.schema import Rule, condition_of, paths

_SIMILAR_PAIRS = 0.5
_NEARLY_ALL = 0.8


def _weighted(rules: Tree) -> Iterator[tuple[Rule, Rule | None, Condition, float]]:
    """Each rule that sets a weight, with its parent, its condition and that weight."""
    for *above, rule in paths(rules):
        if rule.weight is not None and (condition := condition_of(rule)):
            yield rule, above[-1] if above else None, condition, rule.weight


def _name(rule: Rule, parent: Rule | None) -> str:
    return f"{rule.when} (under {parent.when})" if parent else str(rule.when)


def adjustments(rules: Tree, screen: Screen) -> Iterator[Proposal]:
    for rule, parent, condition, weight in _weighted(rules):
        floor = max((child.weight for child in rule.children if child.weight is not None), default=-1)
        ceiling = 1 if parent is None or parent.weight is None else parent.weight
        for other in dict.fromkeys((scaled(weight, 0.65), scaled(weight, 1.5), scaled(weight, 0.25))):
            if other != weight and floor < other < ceiling:
                revised = worded(condition, other, parent, rule.children)
                yield Proposal(
                    replaced(rules, rule.id, revised),
                    f"move {_name(rule, parent)} from weight {weight:g} to {other:g}",
                )
        clauses = parts_of(condition, "and")
        for index, clause in enumerate(clauses):
            for moved in screen.neighbours(clause) if isinstance(clause, Comparison) and clause.side else ():
                revised = worded(
                    join("and", *clauses[:index], moved, *clauses[index + 1 :]), weight, parent, rule.children
                )
                yield Proposal(
                    replaced(rules, rule.id, revised), f"change {_name(rule, parent)} to {revised.when}"
                )


def simplifications(rules: Tree, screen: Screen) -> Iterator[Proposal]:
    for rule, parent, condition, weight in _weighted(rules):
        lifted = (
            worded(inner, child_weight, parent, child.children)
            for child, above, inner, child_weight in _weighted(rule.children)
            if above is None
        )
        yield Proposal(replaced(rules, rule.id, *lifted), f"retire {_name(rule, parent)}")
        for child in rule.children:
            # A child that covers nearly all of its parent is only the parent at another weight.
            if child.weight is not None and _shared(rule, child, screen) >= _NEARLY_ALL:
                siblings = tuple(other for other in rule.children if other is not child)
                absorbed = worded(condition, child.weight, parent, (*child.children, *siblings))
                yield Proposal(replaced(rules, rule.id, absorbed), f"merge {child.when} into {condition}")
        clauses = parts_of(condition, "and")
        for clause in clauses if len(clauses) > 1 else ():
            shorter = worded(
                join("and", *(kept for kept in clauses if kept != clause)), weight, parent, rule.children
            )
            yield Proposal(
                replaced(rules, rule.id, shorter), f"shorten {_name(rule, parent)} to {shorter.when}"
            )
    yield from _merges(rules, screen)


def _shared(first: Rule, second: Rule, screen: Screen) -> float:
    judgement = screen.judgement
    return overlap(*(judgement.fires[judgement.index_of(rule.id)] for rule in (first, second)))


def _either(first: Condition, second: Condition, screen: Screen) -> Condition:
    """Of two thresholds on one side of one signal, the broader says it all."""
    match first, second:
        case Comparison() as one, Comparison() as other if one.side and (one.term, one.side) == (
            other.term,
            other.side,
        ):
            return max(one, other, key=lambda threshold: screen.matcher.mask(threshold).sum())
    return join("or", first, second)


def _merges(rules: Tree, screen: Screen) -> Iterator[Proposal]:
    """Two siblings that say much the same become one rule, at the weight of either."""
    leaves = [entry for entry in _weighted(rules) if not entry[0].children]
    for (kept, parent, first, weight), (gone, other_parent, second, _) in permutations(leaves, 2):
        if parent == other_parent and _shared(kept, gone, screen) >= _SIMILAR_PAIRS:
            outcome: dict[str, Tree] = {
                kept.id: (worded(_either(first, second, screen), weight, parent),),
                gone.id: (),
            }
            yield Proposal(substituted(rules, outcome), f"merge {second} into {first}")
