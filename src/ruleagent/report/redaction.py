"""A run's records as they may be shared. The copy is built from what is known to be harmless.

No text is searched for IDs. Whatever a person or a model wrote is left out, or made anew from the rules.
"""

from dataclasses import dataclass, replace

from ruleagent.core.errors import REDACTED
from ruleagent.core.settings import LlmOptions
from ruleagent.logs.arithmetic import Arithmetic, fold_arithmetic, parse_formula
from ruleagent.report import Json
from ruleagent.report.histograms import hide_untested_labels
from ruleagent.rules.conditions import Comparison, Condition, conditions_within, map_comparisons, terms_in
from ruleagent.rules.editing import renumbered
from ruleagent.rules.labels import label_of
from ruleagent.rules.parser import parse_condition, parse_term
from ruleagent.rules.schema import Rule, RuleSet, condition_of, own_conditions, paths
from ruleagent.rules.signals.catalogue import write_term
from ruleagent.rules.signals.terms import Column, Percentile, Signal, Term, columns_of
from ruleagent.rules.vocabulary import Vocabulary


@dataclass(frozen=True)
class Redactor:
    """Removes IDs and the values of private columns from a run's records, for a report to share."""

    # The columns whose values stay out, in case-folded form.
    private: frozenset[str]
    # Whether every text value in a condition stays out too.
    hides_text: bool

    def hides(self, term: Term) -> bool:
        """Whether the term reads a private column."""
        terms = (term, *terms_in(conditions_within(term)))
        return any(column.name.casefold() in self.private for own in terms for column in columns_of(own))

    def redact_rules(self, rules: RuleSet, labels: Json) -> RuleSet:
        """The rules, renumbered, without private values or anyone's words. `labels` are safe ones, by ID."""

        def redact(rule: Rule, above: tuple[Rule, ...] = ()) -> Rule:
            condition = condition_of(rule)
            when = None if condition is None else str(self.redact_condition(condition))
            by = rule.by and write_term(self.redact_term(parse_term(rule.by)))
            found = None if self._reads_private(rule) else rule.found
            own = rule.model_copy(update={"when": when, "by": by, "why": "", "found": found})
            children = tuple(redact(child, (*above, own)) for child in rule.children)
            own = own.model_copy(update={"children": children})
            related = (*above, *(path[-1] for path in paths((own,))))
            if any(self._reads_private(other) or REDACTED in (other.when or "") for other in related):
                label = f"A factor that follows {by}" if by else label_of((*above, own), Vocabulary())
            else:
                label = labels.get(rule.id) or label_of((*above, own), Vocabulary())
            return own.model_copy(update={"label": label})

        return RuleSet().model_copy(update={"rules": renumbered(tuple(map(redact, rules.rules)))})

    def redact_condition(self, condition: Condition) -> Condition:
        """The condition with a gap in place of each value that is compared with a private column."""

        def redact(test: Comparison, _: bool) -> Comparison:
            is_private = self.hides(test.term) or (self.hides_text and str in map(type, test.constants))
            if is_private and not isinstance(test.value, Percentile | None):
                test = replace(test, value=(REDACTED,) if isinstance(test.value, tuple) else REDACTED)
            return replace(test, term=self.redact_term(test.term))

        return map_comparisons(condition, redact)

    def redact_term(self, term: Term) -> Term:
        """The term with gaps for its constants if it reads a private column, as in `salary - 5000`."""

        def redact(operand: Term) -> Term:
            counted = tuple(map(self.redact_condition, conditions_within(operand)))
            return replace(operand, arguments=counted) if counted and isinstance(operand, Signal) else operand

        hidden: Term = fold_arithmetic(term, redact, lambda _: Column(REDACTED), Arithmetic)
        return hidden if self.hides(term) else term

    def redact_summary(self, summary: Json, rules: RuleSet, notes: list[str]) -> Json:
        """The summary without private values, file names or model names. `rules` are the redacted ones."""
        given = summary["settings"]
        settings = {name: value for name, value in given.items() if name not in LlmOptions.__optional_keys__}
        settings["llm"] = given["llm"] and REDACTED
        for name in filter(given.get, ("target", "keep", "candidates")):
            condition = parse_condition(given[name], columns_only=name != "candidates")
            settings[name] = str(self.redact_condition(condition))
        formulas = zip(given["derive"], map(parse_formula, given["derive"]), strict=True)
        settings["derive"] = [
            f"{formula.name} = {REDACTED}" if any(map(self.hides, map(Column, formula.columns))) else text
            for text, formula in formulas
        ]
        sides = summary["data"].get("side_tables", {})
        data = summary["data"] | {
            "first_skipped": dict.fromkeys(summary["data"]["first_skipped"], REDACTED),
            "side_tables": {side: table | {"name": REDACTED} for side, table in sides.items()},
        }
        figures = zip(summary["rules"], rules.walk(), strict=True)
        return summary | {
            "settings": settings,
            "data": data,
            "notes": notes,
            "llm": summary["llm"] and summary["llm"] | {"model": REDACTED},
            "rules": [own | rule.model_dump(include={"id", "label", "when", "by"}) for own, rule in figures],
        }

    def redact_evidence(self, evidence: Json, rules: RuleSet, shared: RuleSet) -> Json:
        """The evidence without example rows, paths or private histograms, under the `shared` rules' IDs."""
        ids = {old.id: new.id for old, new in zip(rules.walk(), shared.walk(), strict=True)}

        def details(own: Json) -> Json:
            histograms = [
                hide_untested_labels(histogram)
                for histogram in own["distributions"]
                if not self.hides(parse_term(histogram["signal"]))
                and not (self.hides_text and "labels" in histogram)
            ]
            overlaps = [(ids[other], share) for other, share in own["overlaps"] or ()]
            return own | {"distributions": histograms, "overlaps": overlaps}

        inputs = {name: path and name.upper() for name, path in evidence["request"]["inputs"].items()}
        return evidence | {
            "request": {"command": evidence["request"]["command"], "name": "a log", "inputs": inputs},
            "rules": {ids[name]: details(own) for name, own in evidence["rules"].items()},
            "bands": {ids[name]: band for name, band in evidence["bands"].items()},
            "labels": {},
            "examples": None,
        }

    def _reads_private(self, rule: Rule) -> bool:
        """Whether the rule's condition or curve reads a private column."""
        return any(map(self.hides, terms_in(own_conditions(rule))))


def redact_action(step: Json) -> Json:
    """One action of the search, reduced to the numbers that the chart of the search shows."""
    trials = [{"kept": trial["kept"]} for trial in step["trials"]]
    return {"step": step["step"], "validation": step["validation"], "trials": trials}
