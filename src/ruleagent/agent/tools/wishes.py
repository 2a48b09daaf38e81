"""What a model asks of the rules, read and checked. A call that cannot be understood costs no trial."""

from collections.abc import Iterator
from dataclasses import dataclass

from ruleagent.agent.tools.calls import Change, TryRules
from ruleagent.agent.tools.view import View
from ruleagent.core.errors import InputError
from ruleagent.learning.thresholds import is_open
from ruleagent.rules.conditions import Condition, join, parts_of
from ruleagent.rules.curves import Curve, check_curve
from ruleagent.rules.editing import Tree
from ruleagent.rules.schema import Rule, condition_of, paths, term_of
from ruleagent.signals.catalogue import write_term
from ruleagent.signals.terms import Term

# Or a tiny weight would get round the limit on removal.
_AS_GOOD_AS_REMOVED = 0.02


@dataclass(frozen=True, eq=False)
class Wish:
    id: str
    change: Change
    # The rule that it changes, after its ancestors.
    path: tuple[Rule, ...]
    clauses: tuple[Condition, ...]
    by: Term | None

    @property
    def former(self) -> Rule | None:
        return self.path[-1] if self.path else None

    @property
    def condition(self) -> Condition | None:
        return join("and", *self.clauses) if self.clauses else None

    @property
    def in_a_tree(self) -> bool:
        """There the lowest weight decides, so no gradient can set one."""
        return len(self.path) > 1 or bool(self.former and self.former.children)

    @property
    def only_renames(self) -> bool:
        former, change = self.former, self.change
        if former is None or not (change.label or change.why or change.kind):
            return False
        same_numbers = change.weight in (None, former.weight) and change.curve in (None, former.curve)
        return same_numbers and (self.condition, self.by) == (condition_of(former), term_of(former))

    def numbers(self, inherit: bool) -> tuple[float | None, Curve | None]:
        """Its weight and its curve: as given, or else those of the former rule, if it had this form."""
        weight, curve, former = self.change.weight, self.change.curve, self.former
        if weight is not None and not (former and weight == former.weight):
            return weight * (weight >= _AS_GOOD_AS_REMOVED), None
        if curve is not None and not (former and curve == former.curve):
            return None, tuple((x, y * (y >= _AS_GOOD_AS_REMOVED)) for x, y in curve)
        if inherit and former and self.by == term_of(former):
            return former.weight, former.curve
        return weight, curve

    def as_rule(self, inherit: bool) -> Rule | None:
        """Once its thresholds are filled in. None if a weight or a curve is still to be learned."""
        (weight, curve), (when, by), former = self.numbers(inherit), self._written, self.former
        if weight is None and curve is None:
            if inherit and former and former.half_life and by == former.by:
                return Rule(id=self.id, when=when, by=by, half_life=former.half_life, floor=former.floor)
            return None
        return Rule(id=self.id, when=when, weight=weight, by=by, curve=curve)

    @property
    def _written(self) -> tuple[str | None, str | None]:
        return str(self.condition) if self.clauses else None, write_term(self.by) if self.by else None

    def __str__(self) -> str:
        when, by = self._written
        return " where ".join(filter(None, (by and f"a curve on {by}", when))) or f"rule {self.id}"


def wishes_in(call: TryRules, in_force: Tree, view: View, new_ids: Iterator[str]) -> list[Wish]:
    if not (call.rules or call.retire):
        raise InputError("Give rules to add or change, or the ids of some to retire.")
    ids = [*filter(None, (change.id for change in call.rules)), *call.retire]
    for each in ids:
        *above, _ = path_of(each, in_force)
        if ids.count(each) > 1:
            raise InputError(f"Rule {each} is named twice. Change it or retire it, once.")
        if each not in call.retire and any(rule.id in call.retire for rule in above):
            raise InputError(f"Rule {each} would go with the rule above it. Add it as a new rule instead.")
    return [_wish(change, in_force, view, new_ids) for change in call.rules]


def path_of(rule_id: str, rules: Tree) -> tuple[Rule, ...]:
    known = {path[-1].id: path for path in paths(rules)}
    if rule_id not in known:
        there = f"The ids are {', '.join(known)}." if known else "There are none."
        raise InputError(f"No rule in force has the id {rule_id[:40]!r}. {there} A new rule needs no id.")
    return known[rule_id]


def clauses_of(rule: Rule) -> tuple[Condition, ...]:
    condition = condition_of(rule)
    return parts_of(condition, "and") if condition else ()


def _wish(change: Change, in_force: Tree, view: View, new_ids: Iterator[str]) -> Wish:
    path = path_of(change.id, in_force) if change.id else ()
    if not view.shows(*path):
        raise InputError(f"Rule {change.id} reads a withheld column. It can be retired, but not changed.")
    when = view.condition(change.when, may_be_open=True) if change.when else None
    by = view.term(change.by, numeric=True) if change.by else None
    if path:
        when = when or condition_of(path[-1])
        by = by or (term_of(path[-1]) if change.weight is None else None)
    _check_form(change, when, by)
    wish = Wish(change.id or next(new_ids), change, path, parts_of(when, "and") if when else (), by)
    if wish.in_a_tree and not wish.only_renames and wish.numbers(inherit=True) == (None, None):
        raise InputError(f"Rule {change.id} is part of a tree, so give its weight or its curve.")
    return wish


def _check_form(change: Change, when: Condition | None, by: Term | None) -> None:
    if change.id and change.weight is not None and not when:
        raise InputError(f"Rule {change.id} has no condition to give a weight to. Give 'when', or 'curve'.")
    if not (when or by or change.id):
        raise InputError("A rule needs 'when', a condition such as a / b < ?, or 'by', for a curve.")
    if by and when and is_open(when):
        raise InputError("Give 'by' for a curve, or a threshold of ? in 'when', but not both.")
    if (by and change.weight is not None) or (change.curve is not None and not by):
        raise InputError("A weight goes with 'when' alone, and a curve goes with 'by'.")
    try:
        if change.curve is not None:
            check_curve(change.curve)
    except ValueError as error:
        raise InputError(f"Bad curve: {error}.") from None
