"""What a model may see and name of a log's training pairs."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ruleagent.agent.profile import Profile
from ruleagent.agent.tools.privacy import OPT_IN
from ruleagent.core.errors import InputError, suggest
from ruleagent.rules.conditions import Comparison, Condition, comparisons
from ruleagent.rules.editing import Tree
from ruleagent.rules.judgement import judge, weights_of
from ruleagent.rules.labels import Vocabulary, labelled
from ruleagent.rules.matching import PairMatcher, require_types
from ruleagent.rules.parser import parse_condition, parse_term
from ruleagent.rules.schema import NOISE_KINDS, Rule, needs_of, paths
from ruleagent.signals.catalogue import BARE_NAMES, needs_accounts, write_term
from ruleagent.signals.terms import Term, columns_of

_ALREADY_LOWERED = 0.7
_WITHHELD_RULE = "It reads a column that is withheld."


@dataclass(frozen=True, eq=False)
class View:
    matcher: PairMatcher
    # Its ignored columns include the withheld ones.
    profile: Profile
    shows_rows: bool

    @cached_property
    def columns(self) -> list[str]:
        every = self.matcher.signals.pairs.events.columns
        return [name for name in every if name not in self.profile.ignored_columns]

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.of(self.matcher)

    def condition(self, text: str, may_be_open: bool = False) -> Condition:
        condition = parse_condition(_printable(text), may_be_open=may_be_open)
        for each in comparisons(condition):
            self._check(each)
        return condition

    def term(self, text: str, numeric: bool = False) -> Term:
        term = parse_term(_printable(text))
        self._check(Comparison(term, ">=", 0.0) if numeric else Comparison(term, "is null"))
        return term

    def shows(self, *path: Rule) -> bool:
        return all(self.profile.allows(condition) for rule in path for condition in needs_of(rule))

    def rules(self, tree: Tree) -> list[dict[str, Any]]:
        fires = judge(tree, self.matcher).fires
        return [
            self._rule(path) | {"covers": round(float(mask.mean()), 4)}
            for path, mask in zip(paths(labelled(tree, self.vocabulary)), fires, strict=True)
        ]

    def name_of(self, rule: Rule) -> str:
        if not self.shows(rule):
            return f"rule {rule.id}"
        if rule.by is not None:
            return f"a curve on {rule.by}" + (f" where {rule.when}" if rule.when else "")
        at = "" if rule.weight is None else f" at weight {rule.weight:g}"
        return f"{rule.when or f'rule {rule.id}'}{at}"

    def advice_on_overlap(self, condition: Condition | None, rules: Tree) -> str:
        """To follow a failure. A rule on a stand-in for a cause leaves no gain for the cause itself."""
        inside = self.matcher.mask(condition) if condition else None
        if inside is None or inside.all() or not inside.any():
            return ""
        factors = {rule.id: weights_of((rule,), self.matcher) for rule in rules if rule.kind in NOISE_KINDS}
        ratios = {key: own[inside].mean() / max(own[~inside].mean(), 1e-9) for key, own in factors.items()}
        if min(ratios.values(), default=1) > _ALREADY_LOWERED:
            return ""
        rival = min(ratios, key=ratios.__getitem__)
        return (
            f". Rule {rival} lowers these pairs already. To try this in its place, retire it in the same call"
        )

    def _rule(self, path: tuple[Rule, ...]) -> dict[str, Any]:
        rule = path[-1]
        if not self.shows(*path, *(each[-1] for each in paths(rule.children) if rule.weight is None)):
            return {"id": rule.id, "label": _WITHHELD_RULE}
        keys = {"id", "kind", "label", "when", "weight", "by", "curve", "half_life", "floor"}
        return rule.model_dump(mode="json", include=keys, exclude_none=True)

    def _check(self, comparison: Comparison) -> None:
        term = comparison.term
        for column in columns_of(term):
            if column.name not in self.columns:
                raise InputError(self._not_offered(column.name))
        if objection := self.profile.objection(term):
            raise InputError(f"A rule cannot use {write_term(term)} here: {objection}.")
        if needs_accounts(term):
            raise InputError(
                f"{write_term(term)} is policy, which no trial judges. The owner can drop flagged accounts."
            )
        test = Comparison(term, ">=", 0.0) if comparison.is_open else comparison
        require_types([test], self.matcher.signals.pairs.events)
        self.matcher.mask(test)

    def _not_offered(self, name: str) -> str:
        events = self.matcher.signals.pairs.events
        if name in events.roles.names:
            return (
                f"Rules do not use {name!r}, an ID or the time. Use signals such as user_pairs or age_days."
            )
        if name in events.columns:
            remedy = "" if self.shows_rows else f" Only the owner can open such columns, with {OPT_IN}."
            return f"The column {name!r} is ignored or withheld.{remedy}"
        if name in BARE_NAMES:
            return (
                f"There is no column {name!r}. For the signal, write it without quotes, and outside any(...)."
            )
        known = [*self.columns, *sorted(BARE_NAMES)]
        return f"There is no column or signal {name[:80]!r}. {suggest(name[:80], known)}"


def _printable(text: str) -> str:
    if not "".join(text.split()).isprintable():
        raise InputError("The expression holds characters that cannot be printed.")
    return text
