"""The syntax tree of conditions. `str` of one gives text that parses back to it."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from ruleagent.logs.casts import Cast
from ruleagent.logs.values import format_number
from ruleagent.rules.signals.catalogue import is_row_signal, needs_losses, write_term
from ruleagent.rules.signals.rows import REVERSED
from ruleagent.rules.signals.terms import ConditionBase, Percentile, Signal, Term, columns_of, operands

Constant = float | str | bool
Operator = Literal[
    "<",
    "<=",
    ">",
    ">=",
    "=",
    "!=",
    "in",
    "not in",
    "contains",
    "not contains",
    "is null",
    "is not null",
    # Of a regular expression. Only `rules/types.py` writes these.
    "matches",
    "not matches",
]

_OPPOSITE: dict[Operator, Operator] = {
    "<": ">=",
    "<=": ">",
    "=": "!=",
    "in": "not in",
    "contains": "not contains",
    "matches": "not matches",
    "is null": "is not null",
}
_OPPOSITE |= {second: first for first, second in _OPPOSITE.items()}
# A longer list would swamp the reason or the error that quotes it.
_LONGEST_SHOWN_LIST = 5


class _ConditionNode(ConditionBase):
    """What every condition can do: be written as text, and be joined to another with `&` or `|`."""

    def __str__(self: Any) -> str:
        return _write_condition(self, longest_list=math.inf)

    @property
    def brief(self: Any) -> str:
        """The condition as text, with each long list replaced by its count of values."""
        return _write_condition(self, _LONGEST_SHOWN_LIST)

    def __and__(self: Any, other: "Condition") -> "Condition":
        return join("and", self, other)

    def __or__(self: Any, other: "Condition") -> "Condition":
        return join("or", self, other)


@dataclass(frozen=True)
class Comparison(_ConditionNode):
    """A test of one term against a constant, a percentile or a list, or for null: `rating <= 5`."""

    term: Term
    operator: Operator
    value: Constant | Percentile | tuple[Constant, ...] | None = None
    # What the term is read as, once types are resolved.
    cast: Cast | None = None

    @property
    def test(self) -> str:
        """The operator and the value as text, without the term: `<= 5`."""
        if self.value is None:
            return self.operator + " ?" * self.is_open
        return f"{self.operator} {write_value(self.value)}"

    @property
    def side(self) -> Literal["low", "high"] | None:
        """Which end of its term's range a threshold selects. None for any other comparison."""
        return "low" if self.operator in ("<", "<=") else "high" if self.operator in (">", ">=") else None

    @property
    def is_open(self) -> bool:
        """Whether it is a threshold that is yet to be learned, as in `x < ?`. No rule holds one."""
        return self.value is None and self.side is not None

    @property
    def constants(self) -> tuple[Constant, ...]:
        """The literal values that the term is compared with."""
        if self.value is None or isinstance(self.value, Percentile):
            return ()
        return self.value if isinstance(self.value, tuple) else (self.value,)

    @property
    def is_containment(self) -> bool:
        """Whether it looks within a cell, for a substring or an element of a list."""
        return self.operator in ("contains", "not contains")

    def opposite(self) -> "Comparison":
        """The comparison that is true where this one is false, missing values aside."""
        return replace(self, operator=_OPPOSITE[self.operator])


@dataclass(frozen=True)
class OverEvents(_ConditionNode):
    """The condition that any, or none, of a user-item pair's events satisfies a condition on columns."""

    quantifier: Literal["any", "none"]
    condition: "Condition"

    def opposite(self) -> "OverEvents":
        return OverEvents("none" if self.quantifier == "any" else "any", self.condition)


@dataclass(frozen=True)
class Junction(_ConditionNode):
    """A conjunction or a disjunction of conditions."""

    word: Literal["and", "or"]
    parts: tuple["Condition", ...]


Condition = Comparison | OverEvents | Junction


def _write_condition(condition: Condition, longest_list: float) -> str:
    """A condition as text. A list of more than `longest_list` values is only counted."""
    match condition:
        case Junction(word, parts):
            texts = ((part, _write_condition(part, longest_list)) for part in parts)
            return f" {word} ".join(
                f"({text})" if isinstance(part, Junction) else text for part, text in texts
            )
        case OverEvents(quantifier, inner):
            return f"{quantifier}({_write_condition(inner, longest_list)})"
    if is_row_signal(condition.term):
        return write_term(condition.term)
    if (count := len(condition.constants)) > longest_list:
        return f"{write_term(condition.term)} {condition.operator} [{count:,} values]"
    return f"{write_term(condition.term)} {condition.test}"


def write_value(value: Constant | Percentile | tuple[Constant, ...]) -> str:
    """The right side of a comparison, as text that the parser reads back."""
    match value:
        case bool() | Percentile():
            return str(value).lower()
        case str():
            return "'" + value.replace("'", "''") + "'"
        case tuple():
            return f"[{', '.join(map(write_value, value))}]"
    return format_number(value)


def holds(signal: Signal) -> Comparison:
    """A row signal, such as `is_duplicate()`, as a condition."""
    return Comparison(signal, "=", 1.0, "number")


def conditions_within(term: Term) -> list[Condition]:
    """The conditions on single events that a term's signals take, as in `count(event = 'view')`."""
    arguments = (given for part in operands(term) if isinstance(part, Signal) for given in part.arguments)
    return [argument for argument in arguments if isinstance(argument, Comparison | Junction)]


def _columns_read_by_row_signal(term: Term) -> list[Comparison]:
    """A stand-in test for each column that a row signal takes: of an amount, or else of any text."""
    if not (isinstance(term, Signal) and is_row_signal(term)):
        return []
    if term.name == REVERSED:
        return [Comparison(column, ">", 0.0) for column in columns_of(term)]
    return [Comparison(column, "is not null", None, "text") for column in columns_of(term)]


def terms_in(conditions: Iterable[Condition | None]) -> list[Term]:
    return [test.term for condition in conditions if condition for test in comparisons(condition)]


def signals_in(conditions: Iterable[Condition | None]) -> list[Signal]:
    return [part for term in terms_in(conditions) for part in operands(term) if isinstance(part, Signal)]


def any_reads_losses(conditions: Iterable[Condition]) -> bool:
    """Whether any of the conditions reads a signal of training loss."""
    return any(map(needs_losses, terms_in(conditions)))


def percentile_name(comparison: Comparison, of_events: bool) -> str:
    """The key, such as `dwell p40`, under which a rule file keeps the value of a comparison's percentile."""
    return f"{write_term(comparison.term)} {comparison.value}" + (" of events" if of_events else "")


def parts_of(condition: Condition, word: Literal["and", "or"]) -> tuple[Condition, ...]:
    """The conditions that `word` joins at the top level of this one, or else the condition alone."""
    return condition.parts if isinstance(condition, Junction) and condition.word == word else (condition,)


def is_tighter(one: Condition, other: Condition) -> bool:
    """Whether both are thresholds on the same side of one term, and the first is known to be the stricter."""
    if not (isinstance(one, Comparison) and isinstance(other, Comparison) and one.side):
        return False
    if (one.term, one.side, type(one.value)) != (other.term, other.side, type(other.value)):
        return False
    cut, other_cut = (getattr(test.value, "rank", test.value) for test in (one, other))
    if cut == other_cut:
        return len(one.operator) < len(other.operator)
    # A percentile is compared by its rank. Texts may be dates in any form, which do not sort as text.
    return (
        isinstance(cut, float) and isinstance(other_cut, float) and (cut < other_cut) == (one.side == "low")
    )


def join(word: Literal["and", "or"], *conditions: Condition) -> Condition:
    """The conditions joined by `word` into one flat junction."""
    parts = tuple(part for condition in conditions for part in parts_of(condition, word))
    return parts[0] if len(parts) == 1 else Junction(word, parts)


def comparisons(*conditions: Condition, within_events: bool = True) -> Iterator[Comparison]:
    """Every comparison in the conditions. `within_events` takes in those inside `any` or a signal."""
    for condition in conditions:
        match condition:
            case Comparison():
                yield condition
                if within_events:
                    yield from _columns_read_by_row_signal(condition.term)
                    yield from comparisons(*conditions_within(condition.term))
            case OverEvents() if within_events:
                yield from comparisons(condition.condition)
            case Junction():
                yield from comparisons(*condition.parts, within_events=within_events)


def map_comparisons(
    condition: Condition, change: Callable[[Comparison, bool], Comparison], of_events: bool = False
) -> Condition:
    """Rebuilds a condition with each comparison changed. `change` is told if it is inside `any` or `none`."""
    match condition:
        case Junction(word, parts):
            return Junction(word, tuple(map_comparisons(part, change, of_events) for part in parts))
        case OverEvents(quantifier, inner):
            return OverEvents(quantifier, map_comparisons(inner, change, of_events=True))
    return change(condition, of_events)
