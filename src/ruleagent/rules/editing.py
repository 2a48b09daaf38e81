"""Changes to a tree of rules. Each returns a new tree, most of them numbered 1, 1.1, 2 ... afresh."""

from collections.abc import Collection, Mapping

from ruleagent.rules.schema import NO_FACTOR, Rule, factors_of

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
