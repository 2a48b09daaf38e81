"""From a model's `try_rules` call to a whole tree of rules, with every number filled in.

The paper's rule reflection edits rules this way too. A call is first read and checked, so one that cannot be
understood costs no trial. Rules keep their ids.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ruleagent.agent.memory import Proposal
from ruleagent.agent.tools.arguments import Change, TryRules
from ruleagent.agent.tools.view import LogView
from ruleagent.backtest.gate import ChangeKind, kind_of
from ruleagent.backtest.trials import Weighting
from ruleagent.core.errors import InputError, one_line
from ruleagent.learning.proposals import Assessor, ProposedRule
from ruleagent.learning.shadows import ShadowCriterion
from ruleagent.learning.writing import is_fittable, kind_for, rounded
from ruleagent.rules.conditions import Condition, comparisons, join, parts_of, terms_in
from ruleagent.rules.curves import Curve, check_curve
from ruleagent.rules.editing import Tree, add_rule, update_by_id, without_factors
from ruleagent.rules.judgement import weights_of
from ruleagent.rules.labels import label_of
from ruleagent.rules.schema import (
    NO_FACTOR,
    NOISE_KINDS,
    Kind,
    Rule,
    condition_of,
    factors_of,
    own_conditions,
    paths,
    term_of,
)
from ruleagent.rules.signals.catalogue import write_term
from ruleagent.rules.signals.terms import Term
from ruleagent.rules.vocabulary import Vocabulary

# A lower weight counts as 0, or a tiny one would get round the limit on removal.
_AS_GOOD_AS_REMOVED = 0.02
_LONGEST_LABEL = 120
_NUMBER = re.compile(r"(?<![\w.])\d+(?:,\d{3})*(?:\.\d+)?")


@dataclass(frozen=True, eq=False)
class RuleChange:
    """One parsed entry of a `try_rules` call: a rule to add or change, whose numbers may be unknown."""

    id: str
    asked: Change
    # The rule that it changes, after its ancestors.
    path: tuple[Rule, ...]
    when: Condition | None
    by: Term | None
    # The rules in force that it is, or will be, beneath.
    ancestors: tuple[Rule, ...]

    @property
    def former(self) -> Rule | None:
        """The rule in force that it changes, or None if it adds one."""
        return self.path[-1] if self.path else None

    @property
    def in_a_tree(self) -> bool:
        """Whether the rule has a parent or children. There the lowest weight decides, so none is learned."""
        return bool(self.ancestors or self.asked.parent or (self.former and self.former.children))

    @property
    def only_renames(self) -> bool:
        """Whether it changes only a rule's label, why or kind, and so needs no training."""
        former, asked = self.former, self.asked
        if former is None or not (asked.label or asked.why or asked.kind):
            return False
        same_numbers = asked.weight in (None, former.weight) and asked.curve in (None, former.curve)
        return same_numbers and (self.when, self.by) == (condition_of(former), term_of(former))

    def numbers(self, inherit: bool) -> tuple[float | None, Curve | None]:
        """Its weight and its curve: as given or, with `inherit`, those of the rule that it changes."""
        weight, curve, former = self.asked.weight, self.asked.curve, self.former
        if weight is not None and not (former and weight == former.weight):
            return weight * (weight >= _AS_GOOD_AS_REMOVED), None
        if curve is not None and not (former and curve == former.curve):
            return None, tuple((x, y * (y >= _AS_GOOD_AS_REMOVED)) for x, y in curve)
        if inherit and former and self.by == term_of(former):
            return former.weight, former.curve
        return weight, curve

    def as_rule(self, inherit: bool) -> Rule | None:
        """The rule that it makes, once its thresholds are known. None if its factors are still unknown."""
        (weight, curve), (when, by), former = self.numbers(inherit), self._as_text, self.former
        if weight is None and curve is None:
            if inherit and former and former.half_life and by == former.by:
                return Rule(id=self.id, when=when, by=by, half_life=former.half_life, floor=former.floor)
            return None
        return Rule(id=self.id, when=when, weight=weight, by=by, curve=curve)

    @property
    def _as_text(self) -> tuple[str | None, str | None]:
        """Its `when` and its `by`, as a rule file writes them."""
        return str(self.when) if self.when else None, write_term(self.by) if self.by else None

    def __str__(self) -> str:
        when, by = self._as_text
        return " where ".join(filter(None, (by and f"a curve on {by}", when))) or f"rule {self.id}"


def read_changes(call: TryRules, in_force: Tree, view: LogView, new_ids: Iterator[str]) -> list[RuleChange]:
    """Parses and checks the rules of a call. Raises `InputError` for a bad id, condition or form."""
    if not (call.rules or call.retire):
        raise InputError("Give rules to add or change, drop rules, or the ids of some to retire.")
    ids = [*filter(None, (asked.id for asked in call.rules)), *call.retire]
    for named in ids:
        *above, _ = path_of(named, in_force)
        if ids.count(named) > 1:
            raise InputError(f"Rule {named} is named twice. Change it or retire it, once.")
        if named not in call.retire and any(rule.id in call.retire for rule in above):
            raise InputError(f"Rule {named} would go with the rule above it. Add it as a new rule instead.")
    return [_read_change(asked, in_force, view, new_ids) for asked in call.rules]


def path_of(rule_id: str, rules: Tree) -> tuple[Rule, ...]:
    """The rule with this id, after its ancestors. If there is none, `InputError` lists the ids."""
    known = {path[-1].id: path for path in paths(rules)}
    if rule_id not in known:
        there = f"The ids are {', '.join(known)}." if known else "There are none."
        raise InputError(f"No rule in force has the id {rule_id[:40]!r}. {there} A new rule needs no id.")
    return known[rule_id]


def _clauses_of(*rules: Rule) -> list[Condition]:
    """The parts that `and` joins in the conditions of these rules."""
    return [part for when in map(condition_of, rules) if when for part in parts_of(when, "and")]


def _read_change(asked: Change, in_force: Tree, view: LogView, new_ids: Iterator[str]) -> RuleChange:
    """Parses one entry of a call. What it leaves out is taken from the rule that it changes."""
    path = path_of(asked.id, in_force) if asked.id else ()
    if not view.shows(*path):
        raise InputError(f"Rule {asked.id} reads a withheld column. It can be retired, but not changed.")
    when = view.condition(asked.when, may_be_open=True) if asked.when else None
    by = view.term(asked.by, numeric=True) if asked.by else None
    if path:
        when = when or condition_of(path[-1])
        by = by or (term_of(path[-1]) if asked.weight is None else None)
    _check_form(asked, when, by)
    by_name = {name: own for own in paths(in_force) for name in (own[-1].label, own[-1].id)}
    ancestors = path[:-1] if path else by_name.get(asked.parent, ()) if asked.parent else ()
    if not view.shows(*ancestors):
        raise InputError(f"Rule {asked.parent} reads a withheld column, so no rule can go under it.")
    change = RuleChange(asked.id or next(new_ids), asked, path, when, by, ancestors)
    if change.in_a_tree and not change.only_renames and change.numbers(inherit=True) == (None, None):
        raise InputError(f"Rule {change.id} is part of a tree, so give its weight or its curve.")
    return change


def _check_form(asked: Change, when: Condition | None, by: Term | None) -> None:
    """Raises `InputError` unless `when`, `by`, `weight` and `curve` go together, and the curve is valid."""
    if asked.id and asked.weight is not None and not when:
        raise InputError(f"Rule {asked.id} has no condition to give a weight to. Give 'when', or 'curve'.")
    if not (when or by or asked.id):
        raise InputError("A rule needs 'when', a condition such as a / b < ?, or 'by', for a curve.")
    if by and when and any(test.is_open for test in comparisons(when)):
        raise InputError("Give 'by' for a curve, or a threshold of ? in 'when', but not both.")
    if (by and asked.weight is not None) or (asked.curve is not None and not by):
        raise InputError("A weight goes with 'when' alone, and a curve goes with 'by'.")
    try:
        if asked.curve is not None:
            check_curve(asked.curve)
    except ValueError as error:
        raise InputError(f"Bad curve: {error}.") from None


def _with_rule_added(rules: Tree, new: Rule, change: RuleChange) -> Tree:
    """Adds a new rule at the top level, or under its parent. A heading is made when it is first named."""
    if change.ancestors or not (heading := one_line(change.asked.parent or "", 60)):
        return add_rule(rules, new, change.ancestors[-1].id if change.ancestors else None)
    if group := next((rule for rule in rules if rule.label == heading), None):
        return add_rule(rules, new, group.id)
    return add_rule(rules, Rule(id=f"{new.id}-group", kind=new.kind, label=heading, children=(new,)))


def relabelled(
    path: tuple[Rule, ...], label: str | None, why: str | None, vocabulary: Vocabulary
) -> tuple[Rule, str | None]:
    """The path's last rule with a model's label and why, and a remark if the label states a false number."""
    rule, label, remark = path[-1], one_line(label or "", 1000), None
    texts = [f"{above.when} {above.by} {above.curve} {above.half_life}" for above in path]
    stated = _numbers_in(" ".join([label_of(path, vocabulary), *texts]))
    true = {*stated, *factors_of(rule), *(1 - factor for factor in factors_of(rule))}
    if "?" in label or not _numbers_in(label) <= {round(n * scale, 6) for n in true for scale in (1, 100)}:
        label, remark = "", f"The label {label!r} was not taken, as its numbers are not the rule's."
    elif len(label) > _LONGEST_LABEL:
        label, remark = "", f"A label was not taken, as it has over {_LONGEST_LABEL} characters."
    words = {"label": label, "why": one_line(why or "", 300)}
    return rule.model_copy(update={key: text for key, text in words.items() if text}), remark


def _numbers_in(text: str) -> set[float]:
    return {round(float(number.replace(",", "")), 6) for number in _NUMBER.findall(text)}


@dataclass(frozen=True)
class Draft:
    """The rules as a model's call would leave them, with the changes in words and what was refused."""

    tree: Tree
    # Of the rules that it adds or changes.
    ids: tuple[str, ...] = ()
    changes: tuple[str, ...] = ()
    # Each change that was left out, and why.
    refusals: tuple[tuple[str, str], ...] = ()
    remarks: tuple[str, ...] = ()
    # Whether it only narrows rules, or leaves fewer that read nothing new.
    simplifies: bool = False
    # By id, each rule whose numbers were learned, as each half of the folds has it.
    halves: Mapping[str, Sequence[Rule]] = field(default_factory=dict)

    def __str__(self) -> str:
        return "; ".join(self.changes or (change for change, _ in self.refusals))

    def proposals(self, in_force: Weighting, by: str, tries: int | None = None) -> list[Proposal]:
        """For the agent: a refused proposal for each change that was left out, and last the draft itself."""
        refused = [Proposal(in_force.rules, f"add {name}", flaw=why, by=by) for name, why in self.refusals]
        kind = ChangeKind.SIMPLIFICATION if self.simplifies else ChangeKind.NEW_RULE
        weighting = in_force.with_rules(self.tree, self.halves)
        return refused + [Proposal(self.tree, str(self), kind, weighting, by=by, tries=tries)] * bool(
            self.changes
        )


@dataclass(frozen=True, eq=False)
class Drafter:
    """Turns a model's rule changes into a draft: it learns missing numbers, and refuses what fails `bar`."""

    view: LogView
    weighting: Weighting
    assessor_beside: Callable[[Tree], Assessor]
    bar: ShadowCriterion

    @property
    def in_force(self) -> Tree:
        return self.weighting.rules

    def draft(self, changes: Sequence[RuleChange], retire: Sequence[str]) -> Draft:
        """Applies the changes and retirements to the rules in force. A change that fails is left out."""
        renames = {change: change.path[-1] for change in changes if change.only_renames}
        made, halves, refused = self._fill_in_numbers([new for new in changes if new not in renames], retire)
        made |= renames
        refusals = tuple((str(change), why) for change, why in refused.items())
        # What is retired may have been meant to give way to what failed.
        if refused and (retire or not made):
            return Draft(self.in_force, refusals=refusals)
        # The others were learned as if the rule that it changes had gone.
        if any(change.former for change in refused):
            rest = self.draft(list(made), ())
            return replace(rest, refusals=(*refusals, *rest.refusals))
        return replace(self._assemble(made, retire), refusals=refusals, halves=halves)

    def _fill_in_numbers(
        self, changes: list[RuleChange], retire: Sequence[str]
    ) -> tuple[dict[RuleChange, Rule], dict[str, list[Rule]], dict[RuleChange, str]]:
        """Returns the finished rules, the halves of the learned ones, and why each of the rest is refused."""
        made, refused = dict[RuleChange, Rule](), dict[RuleChange, str]()
        unnumbered, halves = dict[RuleChange, ProposedRule](), dict[str, list[Rule]]()
        if not changes:
            return made, halves, refused
        changed = [change.id for change in changes if change.former]
        rest = without_factors(update_by_id(self.in_force, dict.fromkeys(retire)), changed)
        assessor = self.assessor_beside(rest)
        for change in changes:
            above = _clauses_of(*change.ancestors)
            own = parts_of(change.when, "and") if change.when else ()
            idea = assessor.fill_thresholds([*above, *own], change.by)
            clauses = [grid.clause for grid in idea.grids[len(above) :]]
            filled = replace(change, when=join("and", *clauses) if clauses else None)
            settled = (*change.ancestors, *change.path)
            known = {part for rule in settled for part in (*_clauses_of(rule), term_of(rule)) if part}
            narrows = self._narrows(filled.as_rule(inherit=True), change.former)
            if narrows and (why := self._objection_to_narrowing(change, idea, assessor)):
                refused[change] = why
            elif not narrows and (why := assessor.objection(idea, known, self.bar)):
                refused[change] = why + self.view.advice_on_overlap(idea.condition, rest)
            elif rule := filled.as_rule(inherit=narrows or change.in_a_tree):
                made[change] = rule
            else:
                unnumbered[change] = replace(idea, earlier_fits=self._earlier_fits(filled))
        fitted = assessor.fit_weights(list(unnumbered.values()), beside=tuple(made.values()))
        for (change, idea), fits in zip(unnumbered.items(), fitted, strict=True):
            if fits and min(factors_of(mean := rounded(fits[0]))) < 1:
                made[change], halves[change.id] = mean.model_copy(update={"id": change.id}), fits[1:]
            else:
                condition = idea.condition
                advice = self.view.advice_on_overlap(condition, rest)
                refused[change] = f"no weight below 1 helps{f' for {condition}' if condition else ''}{advice}"
        return made, halves, refused

    def _earlier_fits(self, change: RuleChange) -> tuple[Rule, ...]:
        """A rule that is to be learned afresh, as each half of the folds has it now. Empty for any other."""
        former = change.former
        if not (former and is_fittable(former)) or change.by != term_of(former):
            return ()
        halves = self.weighting.halves or (self.weighting,) * 2
        fits = tuple(half.rules[self.in_force.index(former)] for half in halves)
        return fits if change.when == condition_of(former) else ()

    def _objection_to_narrowing(
        self, change: RuleChange, idea: ProposedRule, assessor: Assessor
    ) -> str | None:
        """Why a rule's added clauses do no better than random ones, or None. Moved thresholds are exempt."""
        matcher, target = self.view.matcher, self.view.profile.target
        tested = set(terms_in(test for rule in change.path for test in own_conditions(rule)))
        new = [grid.clause for grid in idea.grids if not set(terms_in([grid.clause])) <= tested]
        everywhere = np.ones(len(matcher.signals), bool)
        masks = [everywhere, *map(matcher.mask, _clauses_of(*change.path))]
        on_target = matcher.mask(target) if target else everywhere
        return assessor.narrowing_objection(idea, new, np.all(masks, axis=0), on_target, self.bar)

    def _narrows(self, rule: Rule | None, former: Rule | None) -> bool:
        """Whether a rule gives the former one's factors to fewer pairs, and to no others."""
        if rule is None or former is None:
            return False
        if any(getattr(rule, name) != getattr(former, name) for name in NO_FACTOR):
            return False
        childless = (version.model_copy(update={"children": ()}) for version in (rule, former))
        new, old = (weights_of((version,), self.view.matcher) for version in childless)
        return bool(((new == old) | (new == 1)).all() and (new != old).any())

    def _assemble(self, made: Mapping[RuleChange, Rule], retire: Sequence[str]) -> Draft:
        """Builds the draft: it gives each finished rule its kind and label, and puts it into the tree."""
        name, rules, remarks = self.view.name_of, dict[str, Rule](), list[str]()
        changes = [f"retire {name(path_of(rule_id, self.in_force)[-1])}" for rule_id in retire]
        for change, bare in made.items():
            kind, asked = self._kind_to_give(bare, change), change.asked
            path = (*change.ancestors, bare.model_copy(update={"kind": kind}))
            rules[change.id], remark = relabelled(path, asked.label, asked.why, self.view.vocabulary)
            remarks += filter(None, [remark])
            if asked.kind not in (None, kind):
                remarks += [f"Rule {change.id} stays {kind}: nothing shows that its rows are noise."]
            verb = f"change {name(change.former)} to" if change.former else "add"
            changes.append(f"{'rename' if change.only_renames else verb} {name(bare)}")
        tree = self.in_force
        for change in (change for change in made if change.former is None):
            tree = _with_rule_added(tree, rules[change.id], change)
        tree = update_by_id(tree, rules | dict.fromkeys(retire))
        narrows = all(
            change.only_renames or self._narrows(rule, change.former) for change, rule in made.items()
        )
        fewer = kind_of(tree, self.in_force) is ChangeKind.SIMPLIFICATION
        return Draft(tree, tuple(rules), tuple(changes), (), tuple(remarks), narrows or fewer)

    def _kind_to_give(self, rule: Rule, change: RuleChange) -> Kind:
        """The kind that the model asked for, unless that would call rows noise without evidence."""
        former, asked = change.former, change.asked.kind
        if former and (change.only_renames or self._narrows(rule, former)):
            found = former.kind
        elif self.view.profile.removal_only:
            # The paper calls whatever its rules remove noise.
            found = "noisy"
        else:
            found = kind_for(rule, self.view.matcher, self.view.profile.off_target)
        return asked if asked and (found in NOISE_KINDS or asked not in NOISE_KINDS) else found
