"""Taking IDs and cells out of a run's own words, for a report with no examples."""

import re
from collections.abc import Iterable
from typing import Any

from ruleagent.data.side_names import qualified
from ruleagent.rules.amounts import number_in_words
from ruleagent.rules.conditions import Comparison, comparisons, write_value
from ruleagent.rules.parser import parse_condition
from ruleagent.rules.schema import RuleSet, conditions_in, term_of
from ruleagent.signals.catalogue import write_term
from ruleagent.signals.terms import Column, Term

_GAP = "…"
# The ways in which a note on the input quotes a cell.
_QUOTED_CELL = re.compile(
    r"""(such as |holds both |' and |the comma in |\()('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
)
_UNMATCHED = re.compile(r"(?s)^(No cell of .*? (?:is|contains)) .*")
# Outside a condition, such an ID cannot be told from a threshold, a weight or a rule's number.
_SMALL_NUMBER = re.compile(r"\d{1,3}")


def without_cells(note: str) -> str:
    return _QUOTED_CELL.sub(rf"\1{_GAP}", _UNMATCHED.sub(rf"\1 {_GAP}", note))


class IdRemover:
    """The only IDs outside the example rows are those that someone wrote into a condition."""

    def __init__(
        self, rules: RuleSet, roles: dict[str, Any], start: RuleSet | None, title: str | None = None
    ) -> None:
        """The column `title` names items too."""
        titles = (title, qualified("items", title)) if title else ()
        self._ids = tuple(map(Column, (roles["user"], roles["item"], *titles)))
        typed = {
            text: parse_condition(text, columns_only=True) for text in (rules.keep, rules.target) if text
        }
        typed |= {rules.candidates: parse_condition(rules.candidates)} if rules.candidates else {}
        tests = [
            test
            for condition in (*conditions_in(rules.rules + (start.rules if start else ())), *typed.values())
            for test in comparisons(condition)
            if self.reads_ids(test.term) and test.value is not None
        ]
        tests += [
            Comparison(term, "in", tuple(float(value) for value, _ in rule.curve))
            for rule in rules.walk()
            if rule.curve and (term := term_of(rule)) in self._ids and term
        ]
        self._typed = {text: str(condition) for text, condition in typed.items()}
        self._tests = {str(test): f"{write_term(test.term)} {test.operator} {_GAP}" for test in tests}
        ids = {spelling for test in tests for spelling in _spellings(test)}
        self._in_conditions, self._every = _any_of(self._tests), _any_of(ids)
        self._telling = _any_of(each for each in ids if not _SMALL_NUMBER.fullmatch(each))

    def reads_ids(self, term: Term | None) -> bool:
        return term in self._ids

    def __call__(self, text: str) -> str:
        text = self._in_conditions.sub(lambda found: self._tests[found[0]], self._typed.get(text, text))
        return self._telling.sub(_GAP, text)

    def from_prose(self, text: str) -> str:
        """For a rule's label and explanation, where any number may be an ID."""
        return self._every.sub(_GAP, text)


def _spellings(test: Comparison) -> list[str]:
    """As each value is in a cell, a condition and a label."""
    spellings = []
    for value in test.constants:
        if isinstance(value, str):
            spellings += [value, write_value(value)[1:-1]]
        elif isinstance(value, float):
            spellings += [write_value(value), number_in_words(value)]
    return list(filter(None, spellings))


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """As whole words, which an underscore ends too."""
    options = "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"
    return re.compile(rf"(?<![^\W_])(?<!\d\.)(?:{options})(?![^\W_]|\.\d)")
