"""From a model's wishes to a whole tree of rules, with every number filled in. Rules keep their ids."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from ruleagent.agent.learning import Learning
from ruleagent.agent.tools.view import View
from ruleagent.agent.tools.wishes import Wish, clauses_of, path_of
from ruleagent.agent.tools.wording import worded
from ruleagent.learning.ideas import Assessor, Idea
from ruleagent.learning.shadows import Bar
from ruleagent.learning.writing import kind_for, rounded
from ruleagent.rules.editing import Tree, with_each
from ruleagent.rules.judgement import weights_of
from ruleagent.rules.schema import NOISE_KINDS, Kind, Rule, factors_of, paths, term_of

# Its children stay, within its condition.
_NO_FACTOR = {"weight": None, "by": None, "curve": None, "label": "", "why": ""}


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


@dataclass(frozen=True, eq=False)
class Drafter:
    view: View
    in_force: Tree
    learning: Learning
    assessor_beside: Callable[[Tree], Assessor]
    bar: Bar

    def draft(self, wishes: Sequence[Wish], retire: Sequence[str]) -> Draft:
        """A wish that fails is left out, so that it does not sink the others."""
        made, doubts = self._made([wish for wish in wishes if not wish.only_renames], retire)
        made |= {wish: wish.path[-1] for wish in wishes if wish.only_renames}
        refusals = tuple((str(wish), why) for wish, why in doubts.items())
        # What is retired may have been meant to give way to what failed.
        if doubts and (retire or not made):
            return Draft(self.in_force, refusals=refusals)
        # The others were learned as if the rule that it changes had gone.
        if any(wish.former for wish in doubts):
            rest = self.draft(list(made), ())
            return replace(rest, refusals=(*refusals, *rest.refusals))
        return replace(self._assembled(made, retire), refusals=refusals)

    def _made(self, wishes: list[Wish], retire: Sequence[str]) -> tuple[dict[Wish, Rule], dict[Wish, str]]:
        """Rules with their numbers; and for the other wishes, why they are not worth a training."""
        made, doubts, unnumbered = dict[Wish, Rule](), dict[Wish, str](), dict[Wish, Idea]()
        if not wishes:
            return made, doubts
        emptied = {wish.id: wish.former.model_copy(update=_NO_FACTOR) for wish in wishes if wish.former}
        rest = with_each(self.in_force, emptied | dict.fromkeys(retire))
        assessor = self.assessor_beside(rest)
        for wish in wishes:
            above = [clause for rule in wish.path[:-1] for clause in clauses_of(rule)]
            idea = assessor.idea([*above, *wish.clauses], wish.by)
            filled = replace(wish, clauses=tuple(each.clause for each in idea.ladders[len(above) :]))
            known = {part for rule in wish.path for part in (*clauses_of(rule), term_of(rule)) if part}
            if (rule := filled.as_rule(inherit=True)) and self._narrows(rule, wish.former):
                made[wish] = rule
            elif why := assessor.doubt(idea, known, self.bar):
                doubts[wish] = why
            elif rule := filled.as_rule(inherit=wish.in_a_tree):
                made[wish] = rule
            else:
                unnumbered[wish] = idea
        given = tuple(made.values())
        for wish, rule in zip(unnumbered, assessor.learned(list(unnumbered.values()), given), strict=True):
            rule = rule and rounded(self.learning.at_best_strength(rule, (*rest, *given)))
            if rule and min(factors_of(rule)) < 1:
                made[wish] = rule.model_copy(update={"id": wish.id})
            else:
                doubts[wish] = "the learner found no weight below 1 that helps"
        return made, doubts

    def _narrows(self, rule: Rule, former: Rule | None) -> bool:
        """Whether it gives the former rule's factors to fewer pairs, and to no others."""
        if former is None or (rule.weight, rule.by, rule.curve) != (former.weight, former.by, former.curve):
            return False
        new, old = (weights_of((_alone(each),), self.view.matcher) for each in (rule, former))
        return bool(((new == old) | (new == 1)).all() and (new != old).any())

    def _assembled(self, made: Mapping[Wish, Rule], retire: Sequence[str]) -> Draft:
        name, rules, remarks = self.view.name_of, dict[str, Rule](), list[str]()
        changes = [f"retire {name(path_of(each, self.in_force)[-1])}" for each in retire]
        for wish, bare in made.items():
            path = (*wish.path[:-1], bare.model_copy(update={"kind": self._kind(bare, wish)}))
            rules[wish.id], remark = worded(path, wish.change.label, wish.change.why, self.view.vocabulary)
            remarks += filter(None, [remark])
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
