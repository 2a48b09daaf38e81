"""What a model asks of the rules, read and checked. A call that cannot be understood costs no trial."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ruleagent.agent.tools.arguments import Change, TryRules
from ruleagent.agent.tools.view import View
from ruleagent.core.errors import InputError, one_line
from ruleagent.learning.proposals import Assessor, Idea, is_open
from ruleagent.learning.shadows import Bar
from ruleagent.learning.writing import kind_for, rounded
from ruleagent.rules.conditions import Condition, join, parts_of, terms_in
from ruleagent.rules.curves import Curve, check_curve
from ruleagent.rules.editing import Tree, with_each, without
from ruleagent.rules.judgement import weights_of
from ruleagent.rules.labels import Vocabulary, label_of
from ruleagent.rules.schema import (
    NO_FACTOR,
    NOISE_KINDS,
    Kind,
    Rule,
    condition_of,
    factors_of,
    needs_of,
    paths,
    term_of,
)
from ruleagent.rules.signals.catalogue import write_term
from ruleagent.rules.signals.terms import Term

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


# MERGED A model's words for a rule. They are free, so long as its label states no number that the rule lacks.

_LONGEST_LABEL, _LONGEST_WHY = 120, 300
_NUMBER = re.compile(r"(?<![\w.])\d+(?:,\d{3})*(?:\.\d+)?")


def worded(
    path: tuple[Rule, ...], label: str | None, why: str | None, vocabulary: Vocabulary
) -> tuple[Rule, str | None]:
    """The path's last rule with these words; and a remark, if some were not taken."""
    rule, label, remark = path[-1], one_line(label or "", _LONGEST_LABEL), None
    own = [
        label_of(path, vocabulary),
        *(f"{each.when} {each.by} {each.curve} {each.half_life}" for each in path),
    ]
    true = {*_numbers_in(" ".join(own)), *factors_of(rule), *(1 - each for each in factors_of(rule))}
    if "?" in label or not _numbers_in(label) <= {round(each * by, 6) for each in true for by in (1, 100)}:
        label, remark = "", f"The label {label!r} was not taken, as its numbers are not the rule's."
    words = {"label": label, "why": one_line(why or "", _LONGEST_WHY)}
    return rule.model_copy(update={key: text for key, text in words.items() if text}), remark


def _numbers_in(text: str) -> set[float]:
    return {round(float(each.replace(",", "")), 6) for each in _NUMBER.findall(text)}


def with_words_of(tree: Tree, then: Tree, now: Tree) -> Tree:
    """`tree` was made from `then`, whose rules have since been given the words of `now`."""
    latest = {_own(old[-1]): new[-1] for old, new in zip(paths(then), paths(now), strict=True)}
    untouched = (path[-1] for path in paths(tree) if _own(path[-1]) in latest)
    return with_each(tree, {rule.id: latest[_own(rule)] for rule in untouched})


def _own(rule: Rule) -> str:
    return rule.model_dump_json(exclude={"children"})


# MERGED From a model's wishes to a whole tree of rules, with every number filled in. Rules keep their ids.


@dataclass(frozen=True)
class Draft:
    tree: Tree
    # Of the rules that it adds or changes.
    ids: tuple[str, ...] = ()
    changes: tuple[str, ...] = ()
    # Each wish that was left out, and why.
    refusals: tuple[tuple[str, str], ...] = ()
    remarks: tuple[str, ...] = ()
    # Whether it only narrows rules, or leaves fewer.
    simplifies: bool = False
    # By id, each rule whose numbers were learned, as each half of the folds has it.
    halves: Mapping[str, Sequence[Rule]] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Drafter:
    view: View
    in_force: Tree
    assessor_beside: Callable[[Tree], Assessor]
    bar: Bar

    def draft(self, wishes: Sequence[Wish], retire: Sequence[str]) -> Draft:
        """A wish that fails is left out, so that it does not sink the others."""
        made, halves, doubts = self._made([wish for wish in wishes if not wish.only_renames], retire)
        made |= {wish: wish.path[-1] for wish in wishes if wish.only_renames}
        refusals = tuple((str(wish), why) for wish, why in doubts.items())
        # What is retired may have been meant to give way to what failed.
        if doubts and (retire or not made):
            return Draft(self.in_force, refusals=refusals)
        # The others were learned as if the rule that it changes had gone.
        if any(wish.former for wish in doubts):
            rest = self.draft(list(made), ())
            return replace(rest, refusals=(*refusals, *rest.refusals))
        return replace(self._assembled(made, retire), refusals=refusals, halves=halves)

    def _made(
        self, wishes: list[Wish], retire: Sequence[str]
    ) -> tuple[dict[Wish, Rule], dict[str, list[Rule]], dict[Wish, str]]:
        """Rules with their numbers, the halves of learned ones, and why the others are not worth training."""
        made, doubts, unnumbered = dict[Wish, Rule](), dict[Wish, str](), dict[Wish, Idea]()
        halves: dict[str, list[Rule]] = {}
        if not wishes:
            return made, halves, doubts
        rest = without(
            with_each(self.in_force, dict.fromkeys(retire)), [wish.id for wish in wishes if wish.former]
        )
        assessor = self.assessor_beside(rest)
        for wish in wishes:
            above = [clause for rule in wish.path[:-1] for clause in clauses_of(rule)]
            idea = assessor.idea([*above, *wish.clauses], wish.by)
            filled = replace(wish, clauses=tuple(each.clause for each in idea.ladders[len(above) :]))
            known = {part for rule in wish.path for part in (*clauses_of(rule), term_of(rule)) if part}
            narrows = self._narrows(filled.as_rule(inherit=True), wish.former)
            if narrows and (why := self._doubt_of_narrowing(wish, idea, assessor)):
                doubts[wish] = why
            elif not narrows and (why := assessor.doubt(idea, known, self.bar)):
                doubts[wish] = why + self.view.advice_on_overlap(idea.condition, rest)
            elif rule := filled.as_rule(inherit=narrows or wish.in_a_tree):
                made[wish] = rule
            else:
                unnumbered[wish] = idea
        given = tuple(made.values())
        for wish, fits in zip(unnumbered, assessor.learned(list(unnumbered.values()), given), strict=True):
            if fits and min(factors_of(mean := rounded(fits[0]))) < 1:
                made[wish], halves[wish.id] = mean.model_copy(update={"id": wish.id}), fits[1:]
            else:
                condition = unnumbered[wish].condition
                advice = self.view.advice_on_overlap(condition, rest)
                doubts[wish] = f"no weight below 1 helps{f' for {condition}' if condition else ''}{advice}"
        return made, halves, doubts

    def _doubt_of_narrowing(self, wish: Wish, idea: Idea, assessor: Assessor) -> str | None:
        """A threshold on what the rule tests already is never doubted."""
        matcher, target = self.view.matcher, self.view.profile.target
        tested = set(terms_in(each for rule in wish.path for each in needs_of(rule)))
        clauses = (each.clause for each in idea.ladders)
        new = [each for each in clauses if not set(terms_in([each])) <= tested]
        everywhere = np.ones(len(matcher.signals), bool)
        masks = [everywhere, *(matcher.mask(each) for rule in wish.path for each in clauses_of(rule))]
        on_target = matcher.mask(target) if target else everywhere
        return assessor.doubt_of_narrowing(idea, new, np.all(masks, axis=0), on_target, self.bar)

    def _narrows(self, rule: Rule | None, former: Rule | None) -> bool:
        """Whether it gives the former rule's factors to fewer pairs, and to no others."""
        if rule is None or former is None:
            return False
        if any(getattr(rule, name) != getattr(former, name) for name in NO_FACTOR):
            return False
        new, old = (weights_of((_alone(each),), self.view.matcher) for each in (rule, former))
        return bool(((new == old) | (new == 1)).all() and (new != old).any())

    def _assembled(self, made: Mapping[Wish, Rule], retire: Sequence[str]) -> Draft:
        name, rules, remarks = self.view.name_of, dict[str, Rule](), list[str]()
        changes = [f"retire {name(path_of(each, self.in_force)[-1])}" for each in retire]
        for wish, bare in made.items():
            kind = self._kind(bare, wish)
            path = (*wish.path[:-1], bare.model_copy(update={"kind": kind}))
            rules[wish.id], remark = worded(path, wish.change.label, wish.change.why, self.view.vocabulary)
            remarks += filter(None, [remark])
            if wish.change.kind not in (None, kind):
                remarks.append(
                    f"Rule {wish.id} stays {kind}: it is about age or emphasis, and doubts no row."
                )
            how = (
                "add {1}" if wish.former is None else "rename {1}" if wish.only_renames else "change {} to {}"
            )
            changes.append(how.format(wish.former and name(wish.former), name(bare)))
        added = (rules[wish.id] for wish in made if wish.former is None)
        tree = (*with_each(self.in_force, rules | dict.fromkeys(retire)), *added)
        narrows = all(wish.only_renames or self._narrows(rule, wish.former) for wish, rule in made.items())
        fewer = len(list(paths(tree))) < len(list(paths(self.in_force)))
        return Draft(tree, tuple(rules), tuple(changes), (), tuple(remarks), narrows or fewer)

    def _kind(self, rule: Rule, wish: Wish) -> Kind:
        """A rule that is about age or emphasis is not called noise on a model's word."""
        former, asked = wish.former, wish.change.kind
        if former and (wish.only_renames or self._narrows(rule, former)):
            found = former.kind
        else:
            found = kind_for(rule, self.view.matcher, self.view.profile.off_target)
        return asked if asked and (found in NOISE_KINDS or asked not in NOISE_KINDS) else found


def _alone(rule: Rule) -> Rule:
    return rule.model_copy(update={"children": ()})
