"""Typed conditions. `str` of one gives text that parses back to it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from ruleagent.logs.casts import Cast
from ruleagent.logs.values import format_number
from ruleagent.rules.signals.catalogue import needs_losses, write_term
from ruleagent.rules.signals.terms import Percentile, Signal, Term, operands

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
_LONGEST_SHOWN_LIST = 5


@dataclass(frozen=True)
class Comparison:
    term: Term
    operator: Operator
    value: Constant | Percentile | tuple[Constant, ...] | None = None
    # What the term is read as, once types are settled.
    cast: Cast | None = None

    def __str__(self) -> str:
        return f"{write_term(self.term)} {self.test}"

    @property
    def brief(self) -> str:
        """With a long list only counted."""
        if (count := len(self.constants)) > _LONGEST_SHOWN_LIST:
            return f"{write_term(self.term)} {self.operator} [{count:,} values]"
        return str(self)

    @property
    def test(self) -> str:
        """All but the term: `<= 5`."""
        if self.value is None:
            return self.operator + " ?" * self.is_open
        return f"{self.operator} {write_value(self.value)}"

    @property
    def side(self) -> Literal["low", "high"] | None:
        """Which end of its term's range a threshold selects."""
        return "low" if self.operator in ("<", "<=") else "high" if self.operator in (">", ">=") else None

    @property
    def is_open(self) -> bool:
        """Whether it is a threshold that is yet to be learned. No rule holds one."""
        return self.value is None and self.side is not None

    @property
    def constants(self) -> tuple[Constant, ...]:
        if self.value is None or isinstance(self.value, Percentile):
            return ()
        return self.value if isinstance(self.value, tuple) else (self.value,)

    @property
    def tests_part(self) -> bool:
        return self.operator in ("contains", "not contains")

    def opposite(self) -> "Comparison":
        """True where this is false, missing values aside."""
        return replace(self, operator=_OPPOSITE[self.operator])


@dataclass(frozen=True)
class OverEvents:
    """Whether any, or none, of a pair's events satisfies a condition on columns."""

    quantifier: Literal["any", "none"]
    condition: "Condition"

    def __str__(self) -> str:
        return f"{self.quantifier}({self.condition})"

    @property
    def brief(self) -> str:
        return f"{self.quantifier}({self.condition.brief})"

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

    @property
    def brief(self) -> str:
        briefs = (f"({part.brief})" if isinstance(part, Junction) else part.brief for part in self.parts)
        return f" {self.word} ".join(briefs)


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


def terms_in(conditions: Iterable[Condition | None]) -> list[Term]:
    return [test.term for condition in conditions if condition for test in comparisons(condition)]


def signals_in(conditions: Iterable[Condition | None]) -> list[Signal]:
    return [each for term in terms_in(conditions) for each in operands(term) if isinstance(each, Signal)]


def read_losses(conditions: Iterable[Condition]) -> bool:
    return any(map(needs_losses, terms_in(conditions)))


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
