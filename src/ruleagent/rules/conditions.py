"""Typed conditions. `str` of one gives text that parses back to it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from ruleagent.data.values import format_number
from ruleagent.signals.catalogue import needs_losses, write_term
from ruleagent.signals.terms import Percentile, Term

Constant = float | str | bool
Operator = Literal["<", "<=", ">", ">=", "=", "!=", "in", "not in", "is null", "is not null"]

_OPPOSITE: dict[Operator, Operator] = {
    "<": ">=",
    "<=": ">",
    "=": "!=",
    "in": "not in",
    "is null": "is not null",
}
_OPPOSITE |= {second: first for first, second in _OPPOSITE.items()}


@dataclass(frozen=True)
class Comparison:
    term: Term
    operator: Operator
    value: Constant | Percentile | tuple[Constant, ...] | None = None

    def __str__(self) -> str:
        return f"{write_term(self.term)} {self.test}"

    @property
    def test(self) -> str:
        """All but the term: `<= 5`."""
        return self.operator if self.value is None else f"{self.operator} {write_value(self.value)}"

    @property
    def side(self) -> Literal["low", "high"] | None:
        """Which end of its term's range a threshold selects."""
        return "low" if self.operator in ("<", "<=") else "high" if self.operator in (">", ">=") else None

    def opposite(self) -> "Comparison":
        """True where this is false, missing values aside."""
        return Comparison(self.term, _OPPOSITE[self.operator], self.value)


@dataclass(frozen=True)
class OverEvents:
    """Whether any, or none, of a pair's events satisfies a condition on columns."""

    quantifier: Literal["any", "none"]
    condition: "Condition"

    def __str__(self) -> str:
        return f"{self.quantifier}({self.condition})"

    def opposite(self) -> "OverEvents":
        return OverEvents("none" if self.quantifier == "any" else "any", self.condition)


@dataclass(frozen=True)
class Junction:
    word: Literal["and", "or"]
    parts: tuple["Condition", ...]

    def __str__(self) -> str:
        return f" {self.word} ".join(
            f"({part})" if isinstance(part, Junction) else str(part) for part in self.parts
        )


Condition = Comparison | OverEvents | Junction


def write_value(value: Constant | Percentile | tuple[Constant, ...]) -> str:
    match value:
        case bool():
            return str(value).lower()
        case str():
            return "'" + value.replace("'", "''") + "'"
        case tuple():
            return f"[{', '.join(map(write_value, value))}]"
        case Percentile():
            return str(value)
    return format_number(value)


def read_losses(conditions: Iterable[Condition]) -> bool:
    return any(needs_losses(each.term) for condition in conditions for each in comparisons(condition))


def percentile_name(comparison: Comparison, of_events: bool) -> str:
    """Under which a rule file keeps the value that the comparison's percentile had."""
    return f"{write_term(comparison.term)} {comparison.value}" + (" of events" if of_events else "")


def parts_of(condition: Condition, word: Literal["and", "or"]) -> tuple[Condition, ...]:
    return condition.parts if isinstance(condition, Junction) and condition.word == word else (condition,)


def join(word: Literal["and", "or"], *conditions: Condition) -> Condition:
    parts = tuple(part for condition in conditions for part in parts_of(condition, word))
    return parts[0] if len(parts) == 1 else Junction(word, parts)


def comparisons(condition: Condition, *, within_events: bool = True) -> Iterator[Comparison]:
    match condition:
        case Comparison():
            yield condition
        case OverEvents() if within_events:
            yield from comparisons(condition.condition)
        case Junction():
            for part in condition.parts:
                yield from comparisons(part, within_events=within_events)
