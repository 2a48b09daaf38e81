"""A rule file's rules, as they are wanted on another log."""

from ruleagent.core.errors import InputError
from ruleagent.rules.conditions import (
    Comparison,
    Condition,
    Junction,
    OverEvents,
    comparisons,
    percentile_name,
)
from ruleagent.rules.editing import Tree
from ruleagent.rules.schema import Rule, RuleSet, condition_of, factors_of, needs_of
from ruleagent.signals.catalogue import is_stored
from ruleagent.signals.terms import Percentile


def frozen(rules: RuleSet) -> RuleSet:
    """With each percentile replaced by the value that it had where the rule was found."""

    def fixed(condition: Condition, rule: Rule, of_events: bool = False) -> Condition:
        match condition:
            case Junction(word, parts):
                return Junction(word, tuple(fixed(part, rule, of_events) for part in parts))
            case OverEvents(quantifier, inner):
                return OverEvents(quantifier, fixed(inner, rule, True))
        if not isinstance(condition.value, Percentile):
            return condition
        name, known = percentile_name(condition, of_events), rule.found.percentiles if rule.found else {}
        if name not in known:
            raise InputError(
                f"--freeze needs the value that {name} had, and rule {rule.id} has none. "
                "Use the rules.yaml that `ruleagent check --out` writes, or write the number in."
            )
        return Comparison(condition.term, condition.operator, known[name])

    def rewritten(rule: Rule) -> Rule:
        condition, children = condition_of(rule), tuple(map(rewritten, rule.children))
        return rule.model_copy(
            update={"when": condition and str(fixed(condition, rule)), "children": children}
        )

    return rules.model_copy(update={"rules": tuple(map(rewritten, rules.rules))})


def without_model_rules(rules: RuleSet) -> tuple[RuleSet, list[str]]:
    """Less each rule that reads a stored signal, with its children; and the ids of all that went."""

    def pruned(tree: Tree) -> Tree:
        kept = (
            rule.model_copy(update={"children": pruned(rule.children)})
            for rule in tree
            if not any(is_stored(each.term) for test in needs_of(rule) for each in comparisons(test))
        )
        return tuple(rule for rule in kept if factors_of(rule) or rule.children)

    left = rules.model_copy(update={"rules": pruned(rules.rules)})
    staying = {rule.id for rule in left.walk()}
    return left, [rule.id for rule in rules.walk() if rule.id not in staying]
