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
from ruleagent.rules.editing import Tree, added, renumbered, replaced, with_each, without
from ruleagent.rules.judgement import weights_of
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.parser import parse_condition
from ruleagent.rules.schema import Rule, paths
from ruleagent.rules.signals.terms import columns_of

_MOST_SINGLE_CHANGES = 16
_MOST_DEPTH = 4
_NO_PARENT = ("", "0", "none", "null", "root", "empty")

_Path = tuple[Rule, ...]
# The latest label and reason for each rule, by its conditions.
Words = dict[tuple[str, ...], dict[str, str]]


def proposals_from(
    listed: Sequence[ListedRule], by: str, profile: Profile, memory: RuleMemory, matcher: PairMatcher
) -> tuple[list[Proposal], Words]:
    """New words need no trial."""
    in_force = memory.in_force
    tree, refused = _tree_of(listed, profile, matcher)
    changes = list(_single_changes(in_force, tree))[:_MOST_SINGLE_CHANGES]
    if refused:
        # A rule that is missing may have been meant to give way to a refused one.
        changes = [change for change in changes if not change.change.startswith("retire")]
    if len(changes) > 1:
        together = "; ".join(change.change for change in changes)
        changes.append(Proposal(renumbered(tree), f"all at once: {together}"))
    vetted = [replace(change, flaw=_futility(change, memory, matcher)) for change in changes]
    named = (path for path in paths(tree) if path[-1].when and path[-1].label)
    words = {_place(path): path[-1].model_dump(include={"label", "why"}) for path in named}
    return [replace(proposal, by=by) for proposal in (*refused, *vetted)], words


def with_words(rules: Tree, words: Words) -> Tree:
    named = (path for path in paths(rules) if path[-1].when and _place(path) in words)
    return with_each(rules, {path[-1].id: path[-1].model_copy(update=words[_place(path)]) for path in named})


def is_carried_out(trial: Trial, in_force: Tree) -> bool:
    """Whether all that it would add is in force by now, and all that it would retire has gone."""
    new, old, now = (
        {_place(path) for path in paths(rules) if path[-1].weight is not None}
        for rules in (trial.proposal.rules, trial.against, in_force)
    )
    return new - old <= now and not (old - new) & now


def _tree_of(
    listed: Sequence[ListedRule], profile: Profile, matcher: PairMatcher
) -> tuple[Tree, list[Proposal]]:
    """The rules that can be used, and a refusal for each of the others."""
    first_with_id = {entry.id: index for index, entry in reversed(list(enumerate(listed)))}
    parents = [
        None if entry.parent in ("", entry.id) else first_with_id.get(entry.parent) for entry in listed
    ]
    own_flaws = [
        _flaw(entry, profile, matcher)
        or (
            None
            if entry.parent.lower() in _NO_PARENT or entry.parent in first_with_id
            else "its parent is not listed"
        )
        for entry in listed
    ]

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


def _flaw(entry: ListedRule, profile: Profile, matcher: PairMatcher) -> str | None:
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


def _place(path: _Path) -> tuple[str, ...]:
    """A rule is known by its conditions, since the model may renumber it, or put it under a heading."""
    return tuple(rule.when for rule in path if rule.when)


def _name(path: _Path) -> str:
    *above, when = _place(path)
    under = f" (under {' and '.join(above)})" if above else ""
    return f"{when}{under}"


def _single_changes(in_force: Tree, tree: Tree) -> Iterator[Proposal]:
    old, new = (
        {_place(path): path for path in paths(rules) if path[-1].weight is not None}
        for rules in (in_force, tree)
    )
    gone = {path[-1].id: path for place, path in old.items() if place not in new}
    for place, path in new.items():
        rule = path[-1]
        former = old.get(place)
        if former is None and (namesake := gone.get(rule.id.rpartition(" #")[0])):
            former = namesake if _place(namesake)[:-1] == place[:-1] else None
        if former and former[-1].when != rule.when:
            revised = rule.model_copy(update={"children": former[-1].children})
            yield Proposal(
                replaced(in_force, former[-1].id, revised), f"change {_name(former)} to {_name(path)}"
            )
        if place not in old:
            yield Proposal(_grafted(in_force, path), f"add {_name(path)}")
    for path in gone.values():
        yield Proposal(renumbered(without(in_force, {path[-1].id})), f"retire {_name(path)}")


def _grafted(rules: Tree, path: _Path) -> Tree:
    """The path's last rule under the deepest of its ancestors in force. The others come along as groups."""

    def address(rules: _Path) -> tuple[str, ...]:
        return (*_place(rules), "" if rules[-1].when else rules[-1].label)

    present = {address(found): found[-1] for found in paths(rules)}
    branch = path[-1].model_copy(update={"children": ()})
    for depth in range(len(path) - 1, 0, -1):
        if parent := present.get(address(path[:depth])):
            return added(rules, parent, branch)
        branch = path[depth - 1].model_copy(update={"weight": None, "children": (branch,)})
    return added(rules, None, branch)


def _futility(proposal: Proposal, memory: RuleMemory, matcher: PairMatcher) -> str | None:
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
