"""A run's records as they may be shared. The copy is built from what is known to be harmless.

No text is searched for IDs. Whatever a person or a model wrote is left out, or made anew from the rules.
"""

from dataclasses import dataclass, replace

from ruleagent.core.errors import GAP
from ruleagent.core.settings import LlmOptions
from ruleagent.logs.derive import parse_formula
from ruleagent.report import Json
from ruleagent.report.distributions import only_tested
from ruleagent.rules.conditions import Comparison, Condition, Junction, OverEvents, terms_in
from ruleagent.rules.editing import Tree, renumbered
from ruleagent.rules.labels import Vocabulary, label_of
from ruleagent.rules.parser import parse_condition, parse_term
from ruleagent.rules.schema import Rule, RuleSet, condition_of, needs_of, paths
from ruleagent.rules.signals.catalogue import write_term
from ruleagent.rules.signals.terms import Arithmetic, Column, Percentile, Signal, Term, columns_of

_OF_ROWS = {"target": True, "keep": True, "candidates": False}


@dataclass(frozen=True)
class Redactor:
    # The columns whose values stay out.
    private: frozenset[str]
    # Without a record of those from the run, no text is trusted.
    hides_text: bool

    @classmethod
    def of(cls, summary: Json, evidence: Json) -> "Redactor":
        roles, recorded = summary["data"]["columns"], evidence.get("private_columns")
        names = (
            [roles["user"], roles["item"], *summary["settings"]["ignore"]] if recorded is None else recorded
        )
        return cls(frozenset(map(str.casefold, names)), recorded is None)

    def hides(self, term: Term) -> bool:
        return any(column.name.casefold() in self.private for column in columns_of(term))

    def rules(self, rules: RuleSet, labels: Json) -> RuleSet:
        """`labels` are those that the run would have made, by id."""

        def shared(*above: Rule, rule: Rule) -> Rule:
            condition = condition_of(rule)
            when = None if condition is None else str(self.condition(condition))
            by = rule.by and write_term(self.term(parse_term(rule.by)))
            found = None if self._reads_private(rule) else rule.found
            own = rule.model_copy(update={"when": when, "by": by, "why": "", "found": found})
            children = tuple(shared(*above, own, rule=child) for child in rule.children)
            path = (*above, own := own.model_copy(update={"children": children}))
            if any(
                self._reads_private(each) or GAP in (each.when or "")
                for each in (*above, *(p[-1] for p in paths((own,))))
            ):
                label = f"A factor that follows {by}" if by else label_of(path, Vocabulary())
            else:
                label = labels.get(rule.id) or label_of(path, Vocabulary())
            return own.model_copy(update={"label": label})

        tree: Tree = tuple(shared(rule=rule) for rule in rules.rules)
        return RuleSet().model_copy(update={"rules": renumbered(tree)})

    def condition(self, condition: Condition) -> Condition:
        match condition:
            case Junction(word, parts):
                return Junction(word, tuple(map(self.condition, parts)))
            case OverEvents(quantifier, inner):
                return OverEvents(quantifier, self.condition(inner))
            case Comparison(value=None | Percentile()):
                return replace(condition, term=self.term(condition.term))
        if not (self.hides(condition.term) or (self.hides_text and str in map(type, condition.constants))):
            return condition
        value = (GAP,) if isinstance(condition.value, tuple) else GAP
        return replace(condition, term=self.term(condition.term), value=value)

    def term(self, term: Term) -> Term:
        """In `salary - 5000 > 0`, the number is as telling as a threshold."""

        def hidden(part: Term | float) -> Term:
            if isinstance(part, Arithmetic):
                return replace(part, left=hidden(part.left), right=hidden(part.right))
            return part if isinstance(part, Column | Signal) else Column(GAP)

        return hidden(term) if self.hides(term) else term

    def summary(self, summary: Json, rules: RuleSet, notes: list[str]) -> Json:
        """`rules` are the shared ones."""
        settings = {
            name: value
            for name, value in summary["settings"].items()
            if name not in LlmOptions.__optional_keys__
        }
        settings["llm"] = summary["settings"].get("llm") and GAP
        for name, columns_only in _OF_ROWS.items():
            if settings.get(name):
                settings[name] = str(
                    self.condition(parse_condition(settings[name], columns_only=columns_only))
                )
        formulas = zip(settings["derive"], map(parse_formula, settings["derive"]), strict=True)
        settings["derive"] = [
            f"{each.name} = {GAP}" if any(map(self.hides, map(Column, each.columns))) else text
            for text, each in formulas
        ]
        data = summary["data"] | {
            "first_skipped": dict.fromkeys(summary["data"]["first_skipped"], GAP),
            "side_tables": {
                side: table | {"name": GAP} for side, table in summary["data"].get("side_tables", {}).items()
            },
        }
        figures = zip(summary["rules"], rules.walk(), strict=True)
        return summary | {
            "settings": settings,
            "data": data,
            "notes": notes,
            "llm": summary["llm"] and summary["llm"] | {"model": GAP},
            "rules": [own | rule.model_dump(include={"id", "label", "when", "by"}) for own, rule in figures],
        }

    def evidence(self, evidence: Json, rules: RuleSet, shared: RuleSet) -> Json:
        ids = {old.id: new.id for old, new in zip(rules.walk(), shared.walk(), strict=True)}

        def details(own: Json) -> Json:
            spreads = (each for each in own["distributions"] if not self.hides(parse_term(each["signal"])))
            return own | {
                "distributions": [
                    only_tested(each) for each in spreads if not (self.hides_text and "labels" in each)
                ],
                "overlaps": [(ids[other], share) for other, share in own["overlaps"] or ()],
            }

        inputs = {name: path and name.upper() for name, path in evidence["request"]["inputs"].items()}
        return evidence | {
            "request": {"command": evidence["request"]["command"], "name": "a log", "inputs": inputs},
            "rules": {ids[name]: details(own) for name, own in evidence["rules"].items()},
            "bands": {ids[name]: band for name, band in evidence.get("bands", {}).items()},
            "examples": None,
        }

    def _reads_private(self, rule: Rule) -> bool:
        return any(map(self.hides, terms_in(needs_of(rule))))


def without_words(step: Json) -> Json:
    """Of an action, only what the chart of the search shows."""
    trials = [{"kept": trial["kept"]} for trial in step["trials"]]
    return {"step": step["step"], "validation": step["validation"], "trials": trials}
