"""Changes to rules. Each function returns new rules, and leaves those that it was given as they are."""

from collections.abc import Callable, Collection, Iterable, Mapping

from ruleagent.core.errors import InputError
from ruleagent.rules.conditions import Comparison, comparisons, map_comparisons, percentile_name, terms_in
from ruleagent.rules.schema import (
    NO_FACTOR,
    DropRule,
    Rule,
    RuleSet,
    condition_of,
    factors_of,
    is_bare_group,
    own_conditions,
    paths,
)
from ruleagent.rules.signals.accounts import KIND_OF
from ruleagent.rules.signals.catalogue import is_stored
from ruleagent.rules.signals.terms import Percentile, Signal

Tree = tuple[Rule, ...]
# Why a change was not kept, where nothing spoke against it. Saved runs hold these very words.
OUTRANKED = "promising, but other changes went first"


def update_every_rule(rules: Tree, new_fields: Callable[[Rule], Mapping[str, object]]) -> Tree:
    """Copies of the rules, at every depth, with the fields that `new_fields` gives for each."""
    return tuple(
        rule.model_copy(update={"children": update_every_rule(rule.children, new_fields), **new_fields(rule)})
        for rule in rules
    )


def _substitute_and_prune(rules: Tree, substitutes: Callable[[Rule], Iterable[Rule]]) -> Tree:
    """Replaces each rule by its substitutes, children first, and drops any with no factor and no children."""
    rebuilt = (
        rule.model_copy(update={"children": _substitute_and_prune(rule.children, substitutes)})
        for rule in rules
    )
    return tuple(new for rule in rebuilt for new in substitutes(rule) if new.children or factors_of(new))


def renumbered(rules: Tree, prefix: str = "") -> Tree:
    """The rules with the ids 1, 1.1, 2 and so on, by their places."""
    return tuple(
        rule.model_copy(update={"id": f"{prefix}{n}", "children": renumbered(rule.children, f"{prefix}{n}.")})
        for n, rule in enumerate(rules, 1)
    )


def without_findings(rules: Tree) -> Tree:
    """The rules without `found`, the statistics that a run measured on its own log."""
    return update_every_rule(rules, lambda _: {"found": None})


def without_labels(rules: Tree) -> Tree:
    """The rules without their labels, explanations and kinds, none of which changes a weight."""
    return update_every_rule(rules, lambda _: {"label": "", "why": "", "kind": "noisy"})


def without_factors(rules: Tree, ids: Collection[str]) -> Tree:
    """Takes away the factors of the rules with these ids. They still narrow their children, and ids stay."""
    return _substitute_and_prune(
        rules, lambda rule: [rule.model_copy(update=NO_FACTOR) if rule.id in ids else rule]
    )


def update_by_id(rules: Tree, new: Mapping[str, Rule | None]) -> Tree:
    """Gives each listed rule the fields of its new one, but not its children, or removes it for None."""

    def substitutes(rule: Rule) -> list[Rule]:
        own = new.get(rule.id, rule)
        return [own.model_copy(update={"children": rule.children})] if own else []

    return _substitute_and_prune(rules, substitutes)


def add_rule(rules: Tree, new: Rule, parent_id: str | None = None) -> Tree:
    """The rules with a new one as the last child of a parent, or else at the top level. Ids stay."""
    if parent_id is None:
        return (*rules, new)
    return update_every_rule(
        rules, lambda rule: {"children": (*rule.children, new)} if rule.id == parent_id else {}
    )


def freeze_percentiles(rules: RuleSet) -> RuleSet:
    """The rules with each percentile replaced by the value that it had on the log where they were found."""

    def frozen_condition(rule: Rule) -> dict[str, object]:
        def with_stored_value(test: Comparison, of_events: bool) -> Comparison:
            if not isinstance(test.value, Percentile):
                return test
            name = percentile_name(test, of_events)
            if not rule.found or name not in rule.found.percentiles:
                raise InputError(
                    f"--freeze needs the value that {name} had, and rule {rule.id} has none. "
                    "Use the rules.yaml that `ruleagent check --out` writes, or write the number in."
                )
            return Comparison(test.term, test.operator, rule.found.percentiles[name])

        condition = condition_of(rule)
        return {"when": condition and str(map_comparisons(condition, with_stored_value))}

    return rules.model_copy(update={"rules": update_every_rule(rules.rules, frozen_condition)})


def without_model_rules(rules: RuleSet) -> tuple[RuleSet, list[str]]:
    """Removes each rule that reads a signal SQL cannot compute, with its children. Also gives their ids."""
    kept = _substitute_and_prune(
        rules.rules, lambda rule: [] if any(map(is_stored, terms_in(own_conditions(rule)))) else [rule]
    )
    stored = [rule for rule in rules.drop if any(map(is_stored, terms_in([rule.condition])))]
    drop = tuple(rule for rule in rules.drop if rule not in stored)
    left = rules.model_copy(update={"drop": drop, "rules": kept})
    staying = {rule.id for rule in left.walk()}
    return left, [
        *(rule.id for rule in stored),
        *(rule.id for rule in rules.walk() if rule.id not in staying),
    ]


def with_accounts_dropped(rules: RuleSet) -> RuleSet:
    """Turns each rule that only gives suspected accounts weight 0 into the drop rule that it amounts to.

    Their rows must leave before signals are made, or they would still count in those of real rows.
    """
    moved = list[DropRule]()
    for *above, rule in paths(rules.rules):
        condition = condition_of(rule)
        if condition and rule.weight == 0 and not rule.children and all(map(is_bare_group, above)):
            tests = list(comparisons(condition))
            kinds = [KIND_OF.get(test.term.name) if isinstance(test.term, Signal) else None for test in tests]
            if all(kinds) and not any(isinstance(test.value, Percentile) for test in tests):
                fields = rule.model_dump(include=set(DropRule.model_fields))
                moved.append(DropRule.model_validate(fields | {"issue": kinds[0]}))
    kept = without_factors(rules.rules, {rule.id for rule in moved})
    return rules.model_copy(update={"drop": (*rules.drop, *moved), "rules": kept}) if moved else rules
