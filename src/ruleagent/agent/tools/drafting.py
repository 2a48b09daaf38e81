"""From a model's wishes to a whole tree of rules, with every number filled in. Rules keep their ids."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ruleagent.agent.tools.view import View
from ruleagent.agent.tools.wishes import Wish, clauses_of, path_of
from ruleagent.agent.tools.wording import worded
from ruleagent.learning.ideas import Assessor, Idea
from ruleagent.learning.shadows import Bar
from ruleagent.learning.writing import kind_for, rounded
from ruleagent.rules.conditions import terms_in
from ruleagent.rules.editing import Tree, with_each, without
from ruleagent.rules.judgement import weights_of
from ruleagent.rules.schema import NO_FACTOR, NOISE_KINDS, Kind, Rule, factors_of, needs_of, paths, term_of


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
