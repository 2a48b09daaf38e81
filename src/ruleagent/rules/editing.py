"""Changes to a tree of rules. Each returns a new tree, most of them numbered 1, 1.1, 2 ... afresh."""

from collections.abc import Collection, Mapping

from ruleagent.core.errors import InputError
from ruleagent.rules.conditions import (
    Comparison,
    Condition,
    Junction,
    OverEvents,
    comparisons,
    percentile_name,
)
from ruleagent.rules.schema import NO_FACTOR, Rule, RuleSet, condition_of, conditions_in, factors_of, needs_of
from ruleagent.rules.signals.catalogue import is_stored, needs_accounts
from ruleagent.rules.signals.terms import Percentile

Tree = tuple[Rule, ...]
# Why a change was not kept, where nothing spoke against it. Saved runs hold these very words.
OUTRANKED = "promising, but other changes went first"


def renumbered(rules: Tree, prefix: str = "") -> Tree:
    return tuple(
        rule.model_copy(update={"id": f"{prefix}{n}", "children": renumbered(rule.children, f"{prefix}{n}.")})
        for n, rule in enumerate(rules, 1)
    )


def without_findings(rules: Tree) -> Tree:
    """Less what a run noted of them, which is of that run's log."""
    return tuple(
        rule.model_copy(update={"found": None, "children": without_findings(rule.children)}) for rule in rules
    )


def without_words(rules: Tree) -> Tree:
    """What is left decides every weight."""
    blank = {"label": "", "why": "", "kind": "noisy"}
    return tuple(
        rule.model_copy(update={**blank, "children": without_words(rule.children)}) for rule in rules
    )


def without(rules: Tree, ids: Collection[str]) -> Tree:
    """Those rules give no factor, but still narrow their children. Ids stay as they are."""
    rebuilt = (
        rule.model_copy(
            update={"children": without(rule.children, ids), **(NO_FACTOR if rule.id in ids else {})}
        )
        for rule in rules
    )
    return tuple(rule for rule in rebuilt if rule.children or factors_of(rule))


def substituted(rules: Tree, replacements: Mapping[str, Tree]) -> Tree:
    """Each rule whose id is listed gives way to the rules listed for it, which may be none.

    A rule that is left with no factor and no children goes too.
    """

    def rewrite(level: Tree) -> Tree:
        rebuilt = (rule.model_copy(update={"children": rewrite(rule.children)}) for rule in level)
        result = (new for rule in rebuilt for new in replacements.get(rule.id, (rule,)))
        return tuple(rule for rule in result if rule.children or factors_of(rule))

    return renumbered(rewrite(rules))


def with_each(rules: Tree, new: Mapping[str, Rule | None]) -> Tree:
    """A listed rule goes, or else takes the new one's fields and keeps its children. Ids stay as they are."""
    rebuilt = (
        own.model_copy(update={"children": with_each(rule.children, new)})
        for rule in rules
        if (own := new.get(rule.id, rule))
    )
    return tuple(rule for rule in rebuilt if rule.children or factors_of(rule))


def replaced(rules: Tree, rule_id: str, *replacements: Rule) -> Tree:
    return substituted(rules, {rule_id: replacements})


def added(rules: Tree, parent: Rule | None, new: Rule) -> Tree:
    if parent is None:
        return renumbered((*rules, new))
    return replaced(rules, parent.id, parent.model_copy(update={"children": (*parent.children, new)}))


# MERGED A rule file's rules, as they are wanted on another log.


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


# MERGED Rules on accounts alone. They are policy, so they need not show a gain.


def is_policy(rule: Rule) -> bool:
    tests = (test for condition in conditions_in((rule,)) for test in comparisons(condition))
    return rule.kind == "malicious" and all(needs_accounts(test.term) for test in tests)
