"""Taking IDs and cells out of a run's own words, for a report with no examples."""

import re
from collections.abc import Callable
from typing import Any

from ruleagent.rules.conditions import comparisons, write_value
from ruleagent.rules.parser import parse_condition
from ruleagent.rules.schema import RuleSet, conditions_in
from ruleagent.signals.terms import Column, Percentile

_GAP = "…"
# The ways in which a note on the input quotes a cell.
_QUOTED_CELL = re.compile(
    r"""(such as |holds both |' and |the comma in |\()('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
)


def without_cells(note: str) -> str:
    return _QUOTED_CELL.sub(rf"\1{_GAP}", note)


def id_remover(rules: RuleSet, summary: dict[str, Any], start: RuleSet | None) -> Callable[[str], str]:
    """The only IDs outside the example rows are those that someone wrote into a condition."""
    roles = summary["data"]["columns"]
    conditions = conditions_in(rules.rules + (start.rules if start else ()))
    conditions += [parse_condition(text, columns_only=True) for text in (rules.keep, rules.target) if text]
    spellings = {
        spelling
        for condition in conditions
        for test in comparisons(condition)
        if test.term in (Column(roles["user"]), Column(roles["item"]))
        for value in (test.value if isinstance(test.value, tuple) else (test.value,))
        if value not in (None, "") and not isinstance(value, Percentile)
        for spelling in (
            (value, value.replace("'", "''")) if isinstance(value, str) else (write_value(value),)
        )
    }
    if not spellings:
        return str
    longest_first = sorted(spellings, key=len, reverse=True)
    pattern = re.compile(rf"(?<![\w.])({'|'.join(map(re.escape, longest_first))})(?!\w|\.\d)")
    return lambda text: pattern.sub(_GAP, text)
