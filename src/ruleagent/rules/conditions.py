"""Typed conditions. `str` of one gives text that parses back to it."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from ruleagent.core.errors import InputError
from ruleagent.data.dates import YEAR_FIRST, is_date, iso_microseconds
from ruleagent.data.values import format_number
from ruleagent.signals.catalogue import needs_losses, write_term
from ruleagent.signals.terms import Column, Percentile, Signal, Term

Constant = float | str | bool
Operator = Literal[
    "<", "<=", ">", ">=", "=", "!=", "in", "not in", "contains", "not contains", "is null", "is not null"
]

_OPPOSITE: dict[Operator, Operator] = {
    "<": ">=",
    "<=": ">",
    "=": "!=",
    "in": "not in",
    "contains": "not contains",
    "is null": "is not null",
}
_OPPOSITE |= {second: first for first, second in _OPPOSITE.items()}
_MONTH = re.compile(r"[0-9]{4}-[0-9][0-9]")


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
    def exact(self) -> bool:
        return not self.tests_part and any(map(is_long_integer, self.constants))

    @property
    def tests_part(self) -> bool:
        return self.operator in ("contains", "not contains")

    def times(self, time_column: str | None) -> tuple[int, ...]:
        """Its dates in microseconds, if it compares times. Only the time column is equated as a time."""
        match self.term:
            case Column(name) | Signal("min" | "max", (Column(name),)) if not self.tests_part:
                surely = name == time_column or isinstance(self.term, Signal)
            case _:
                return ()
        times = [self._time(each, surely) for each in self.constants] if surely or self.side else []
        return () if None in times else tuple(each for each in times if each is not None)

    def _time(self, constant: Constant, of_times: bool) -> int | None:
        if not isinstance(constant, str):
            return None
        text = f"{constant}-01" if _MONTH.fullmatch(constant) and self.operator in ("<", ">=") else constant
        time = iso_microseconds(text)
        must_be_date = time is None and of_times and self.side and not constant.isdigit()
        if must_be_date and (YEAR_FIRST.fullmatch(text) or is_date(text)):
            raise InputError(f"In {self}, write a real date as '2015-01-31', or '2015-01-31 18:30'.")
        return time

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


def is_long_integer(constant: Constant) -> bool:
    """Such a one is kept as text, as a double would round it."""
    return isinstance(constant, str) and bool(re.fullmatch(r"-?[1-9][0-9]{15,27}", constant))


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
