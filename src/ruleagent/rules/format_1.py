"""Conditions of format 1, rewritten so that they mean the same in every format."""

from dataclasses import replace

from ruleagent.core.errors import InputError
from ruleagent.rules.conditions import Comparison, Condition, Junction, OverEvents
from ruleagent.rules.parser import parse_condition, with_name_quoted
from ruleagent.signals.catalogue import FIT
from ruleagent.signals.terms import Column


def with_fit_as_column(text: str) -> str:
    """Format 1 has no such signal."""
    return with_name_quoted(text, FIT.name)


def with_dates_as_text(text: str, *, columns_only: bool = False) -> str:
    """Format 1 has no dates. Text that cannot be parsed is left for whoever reads it to refuse."""
    try:
        condition = parse_condition(text, columns_only=columns_only)
    except InputError:
        return text
    return text if (marked := _marked(condition)) == condition else str(marked)


def _marked(condition: Condition) -> Condition:
    match condition:
        case Junction(word, parts):
            return Junction(word, tuple(map(_marked, parts)))
        case OverEvents(quantifier, inner):
            return OverEvents(quantifier, _marked(inner))
    return replace(condition, as_text=True) if _may_be_read_as_dates(condition) else condition


def _may_be_read_as_dates(comparison: Comparison) -> bool:
    """As any column may turn out to be the time column."""
    try:
        return isinstance(comparison.term, Column) and bool(comparison.times(comparison.term.name))
    except InputError:
        return True
