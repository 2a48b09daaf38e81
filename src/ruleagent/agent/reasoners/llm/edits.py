"""From the rules that a model lists to proposals: its whole tree, and each change in it alone.

One bad rule then does not sink a good one, and the model learns which was which.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ruleagent.agent.memory import Proposal, RuleMemory, Trial
from ruleagent.agent.profile import Profile
from ruleagent.agent.reasoners.llm.replies import ListedRule
from ruleagent.backtest.gate import ChangeKind, kind_of
from ruleagent.core.errors import InputError, one_line
from ruleagent.rules.conditions import terms_in
from ruleagent.rules.editing import Tree, add_rule, renumbered, replace_rule, update_by_id, without_factors
from ruleagent.rules.judgement import weights_of
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.parser import parse_condition
from ruleagent.rules.schema import Rule, paths
from ruleagent.rules.signals.terms import columns_of

# Each change costs a training.
_MOST_SINGLE_CHANGES = 16
# The bound also catches parents that form a circle.
_MOST_DEPTH = 4
_NO_PARENT = ("", "0", "none", "null", "root", "empty")

_Path = tuple[Rule, ...]
# The latest label and reason for each rule, by its conditions.
Labels = dict[tuple[str, ...], dict[str, str]]


def proposals_from(
    listed: Sequence[ListedRule], profile: Profile, memory: RuleMemory, matcher: PairMatcher
) -> tuple[list[Proposal], Labels]:
    """The proposals that a model's list of rules amounts to, and its labels, which need no trial."""
    in_force = memory.in_force
    tree, refused = _build_tree(listed, profile, matcher)
    changes = list(_single_changes(in_force, tree))[:_MOST_SINGLE_CHANGES]
    if refused:
        # A rule that is missing may have been meant to give way to a refused one.
        changes = [change for change in changes if not change.change.startswith("retire")]
    if len(changes) > 1:
        together = "; ".join(change.change for change in changes)
        changes.append(Proposal(renumbered(tree), f"all at once: {together}"))
    vetted = [replace(change, flaw=_why_not_worth_trying(change, memory, matcher)) for change in changes]
    named = (path for path in paths(tree) if path[-1].when and path[-1].label)
    labels = {_conditions_along(path): path[-1].model_dump(include={"label", "why"}) for path in named}
    return [*refused, *vetted], labels


def with_labels(rules: Tree, labels: Labels) -> Tree:
    """The rules with any label and why that the model has given to their conditions."""
    new = {path[-1].id: labels.get(_conditions_along(path)) for path in paths(rules) if path[-1].when}
    return update_by_id(
        rules, {rule.id: rule.model_copy(update=new.get(rule.id)) for *_, rule in paths(rules)}
    )


def is_carried_out(trial: Trial, in_force: Tree) -> bool:
    """Whether the rules that a trial would add are in force by now, and those it would retire are gone."""
    new, old, now = (set(_weighted_paths(rules)) for rules in (trial.proposal.rules, trial.against, in_force))
    return new - old <= now and not (old - new) & now


def _build_tree(
    listed: Sequence[ListedRule], profile: Profile, matcher: PairMatcher
) -> tuple[Tree, list[Proposal]]:
    """Builds a tree of the listed rules that can be used, and a refused proposal for each of the others."""
    first_with_id = {entry.id: index for index, entry in reversed(list(enumerate(listed)))}
    parents = [None if rule.parent in ("", rule.id) else first_with_id.get(rule.parent) for rule in listed]
    own_flaws = [_rule_flaw(entry, profile, matcher) for entry in listed]
    for index, entry in enumerate(listed):
        if entry.parent.lower() not in _NO_PARENT and entry.parent not in first_with_id:
            own_flaws[index] = own_flaws[index] or "its parent is not listed"

    def inherited_flaw(index: int) -> str | None:
        parent = parents[index]
        for _ in range(_MOST_DEPTH):
            if parent is None:
                return None
            if own_flaws[parent]:
                return "its parent was refused"
            parent = parents[parent]
        return f"rules nest at most {_MOST_DEPTH} deep, and never in a circle"

    flaws = [flaw or inherited_flaw(index) for index, flaw in enumerate(own_flaws)]

    def level(parent: int | None) -> Iterator[Rule]:
        for index, entry in enumerate(listed):
            if parents[index] != parent or flaws[index]:
                continue
            children = tuple(level(index))
            when = entry.when if entry.when.strip() else None
            weight = None if entry.weight == 1 or not when else 0.0
            if weight is not None or children:
                text = entry.model_dump(include={"label", "kind", "why"})
                # Ids that the model reuses are told apart until the tree is renumbered.
                yield Rule(id=f"{entry.id} #{index}", when=when, weight=weight, children=children, **text)
            else:
                flaws[index] = "a rule needs a condition and a weight below 1, or children"

    tree = tuple(level(None))
    return tree, [
        Proposal((), f"add {one_line(entry.when, 120) or 'a heading'}", flaw=flaw)
        for entry, flaw in zip(listed, flaws, strict=True)
        if flaw
    ]


def _rule_flaw(entry: ListedRule, profile: Profile, matcher: PairMatcher) -> str | None:
    """Why a listed rule's weight or condition cannot be used, or None if they can."""
    if not 0 <= entry.weight <= 1:
        return "a weight lies between 0 and 1"
    if not entry.when.strip():
        return None
    if not "".join(entry.when.split()).isprintable():
        return "its condition holds characters that cannot be printed"
    try:
        condition = parse_condition(entry.when)
    except InputError as error:
        # The proposal's name already quotes the condition.
        return str(error).removeprefix(f"Cannot read the condition {entry.when[:200]!r}: ")
    if not profile.allows(condition) or any(map(columns_of, terms_in([condition]))):
        return "only the loss signals that are listed may be used"
    try:
        matcher.mask(condition)
    except InputError:
        return "it compares a signal with text"
    return None


def _conditions_along(path: _Path) -> tuple[str, ...]:
    """The conditions from the root down to a rule. They identify it, as the model may renumber rules."""
    return tuple(rule.when for rule in path if rule.when)


def _weighted_paths(rules: Tree) -> dict[tuple[str, ...], _Path]:
    """The path to each rule that has a weight, by the conditions along it."""
    return {_conditions_along(path): path for path in paths(rules) if path[-1].weight is not None}


def _rule_name(path: _Path) -> str:
    """Names a rule by its condition, and by those of the rules above it."""
    *above, when = _conditions_along(path)
    under = f" (under {' and '.join(above)})" if above else ""
    return f"{when}{under}"


def _single_changes(in_force: Tree, tree: Tree) -> Iterator[Proposal]:
    """Yields a proposal for each rule that `tree` changes, adds or retires, as against the rules in force."""
    old, new = _weighted_paths(in_force), _weighted_paths(tree)
    gone = {path[-1].id: path for key, path in old.items() if key not in new}
    for key, path in new.items():
        if key in old:
            continue
        former = gone.get(path[-1].id.rpartition(" #")[0])
        if former and _conditions_along(former)[:-1] == key[:-1] and former[-1].when != path[-1].when:
            revised = path[-1].model_copy(update={"children": former[-1].children})
            change = f"change {_rule_name(former)} to {_rule_name(path)}"
            yield Proposal(replace_rule(in_force, former[-1].id, revised), change)
        yield Proposal(_with_path_added(in_force, path), f"add {_rule_name(path)}")
    for path in gone.values():
        yield Proposal(renumbered(without_factors(in_force, {path[-1].id})), f"retire {_rule_name(path)}")


def _with_path_added(rules: Tree, path: _Path) -> Tree:
    """Adds the path's last rule under its deepest ancestor in `rules`. Missing ancestors come as groups."""

    def address(rules: _Path) -> tuple[str, ...]:
        return (*_conditions_along(rules), "" if rules[-1].when else rules[-1].label)

    present = {address(found): found[-1] for found in paths(rules)}
    branch = path[-1].model_copy(update={"children": ()})
    for depth in range(len(path) - 1, 0, -1):
        if parent := present.get(address(path[:depth])):
            return add_rule(rules, parent, branch)
        branch = path[depth - 1].model_copy(update={"weight": None, "children": (branch,)})
    return add_rule(rules, None, branch)


def _why_not_worth_trying(proposal: Proposal, memory: RuleMemory, matcher: PairMatcher) -> str | None:
    """A reason to refuse a proposal untrained: it changes no weight, or has failed before. Else None."""
    new, old = (weights_of(rules, matcher) for rules in (proposal.rules, memory.in_force))
    if (new == old).all() and kind_of(proposal.rules, memory.in_force) is not ChangeKind.SIMPLIFICATION:
        return "it changes no weight: it matches no pair, or only pairs whose weight is already as low"
    # A second trial of the same change would only be a second chance at luck.
    if any(
        trial.tried and not trial.outranked
        for trial in memory.trials
        if (trial.proposal.change, trial.against) == (proposal.change, memory.in_force)
    ):
        return "it has been tried, and did not pay"
    return None
