"""Evaluating conditions over all rows, or all pairs, at once."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.core.arrays import Floats, Mask
from ruleagent.core.errors import InputError, Message, quoted
from ruleagent.logs.casts import Cast, cast
from ruleagent.logs.events import Events
from ruleagent.logs.values import Numbers, Texts, Values
from ruleagent.rules.conditions import Comparison, Condition, Junction, OverEvents, comparisons, join
from ruleagent.rules.signals.catalogue import BARE_NAMES, CATALOGUE, absent_column, write_term
from ruleagent.rules.signals.table import SignalTable, calculated
from ruleagent.rules.signals.terms import Arithmetic, Column, Percentile, Signal, Term, columns_of
from ruleagent.rules.types import Fault, faults_of, typed

_NUMBER_ORDER = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_TEXT_ORDER = {"<": "less", "<=": "less_equal", ">": "greater", ">=": "greater_equal"}
# For each column and each condition of its faults that holds somewhere: in how many rows, and the first cell.
Findings = Mapping[tuple[str, Condition], tuple[int, str]]


class Matcher(ABC):
    """A missing value satisfies no comparison but `is null`. Types must have passed `require_types`."""

    def __init__(self, events: Events) -> None:
        self._events = events
        self._percentiles: dict[tuple[Term, Percentile], float] = {}

    @abstractmethod
    def values(self, term: Term, to: Cast = "cell") -> Values: ...

    @abstractmethod
    def _over_events(self, condition: OverEvents) -> Mask: ...

    @property
    @abstractmethod
    def rows(self) -> "Matcher":
        """The matcher for what stands inside `any` and `none`."""

    def mask(self, condition: Condition) -> Mask:
        match condition:
            case Junction(word, parts):
                combine = np.logical_and if word == "and" else np.logical_or
                return np.asarray(combine.reduce([self.mask(part) for part in parts]))
            case OverEvents():
                return self._over_events(condition)
        if condition.cast is None:
            return self.mask(typed(condition, self._events.roles).condition)
        return compare(self.values(condition.term, condition.cast), self.fixed(condition))

    def numbers(self, term: Term, to: Cast = "number") -> Floats:
        values = self.values(term, to)
        assert isinstance(values, Numbers)
        return values.values

    def fixed(self, comparison: Comparison) -> Comparison:
        """With any percentile replaced by its value here."""
        if not isinstance(comparison.value, Percentile):
            return comparison
        key = (comparison.term, comparison.value)
        if key not in self._percentiles:
            self._percentiles[key] = comparison.value.of(self.numbers(comparison.term))
        return replace(comparison, value=self._percentiles[key])

    def frozen(self, condition: Condition) -> Condition:
        """With every percentile replaced by its value here, so that it means the same on other data."""
        match condition:
            case Junction(word, parts):
                return Junction(word, tuple(map(self.frozen, parts)))
            case OverEvents(quantifier, inner):
                return OverEvents(quantifier, self.rows.frozen(inner))
        return self.fixed(condition)

    def complement(self, condition: Condition) -> Condition:
        """A condition that holds here exactly where `condition` does not."""
        match condition:
            case Junction(word, parts):
                return join("or" if word == "and" else "and", *map(self.complement, parts))
            case Comparison(term, _, value) if value is not None and self.values(term).missing.any():
                return join("or", condition.opposite(), Comparison(term, "is null"))
        return condition.opposite()


class RowMatcher(Matcher):
    def __init__(self, events: Events) -> None:
        super().__init__(events)
        self._casts: dict[tuple[Term, Cast], Values] = {}

    def values(self, term: Term, to: Cast = "cell") -> Values:
        if isinstance(term, Arithmetic):
            return calculated(term, self.numbers)
        if not isinstance(term, Column):
            raise not_for_rows(write_term(term))
        if self._events.column(term.name) is None:
            raise absent_column(term.name, self._events.columns, BARE_NAMES)
        if (term, to) not in self._casts:
            self._casts[term, to] = cast(self._events, term.name, to)
        return self._casts[term, to]

    def _over_events(self, condition: OverEvents) -> Mask:
        raise not_for_rows(str(condition))

    @property
    def rows(self) -> Matcher:
        return self


class PairMatcher(Matcher):
    def __init__(self, signals: SignalTable) -> None:
        super().__init__(signals.pairs.events)
        self.signals = signals
        self._rows = RowMatcher(signals.pairs.events)

    def values(self, term: Term, to: Cast = "cell") -> Values:
        """A column is cast first, so of events that tie for last, the greatest cast value counts."""
        pairs = self.signals.pairs
        if isinstance(term, Column) and self.signals.event_values(term) is not self._rows.values(term, to):
            return pairs.latest_values(self._rows.values(term, to))
        if isinstance(term, Signal) and to == "time" and (fold := CATALOGUE[term.name].formula):
            return Numbers(fold(self._rows.numbers(columns_of(term)[0], to), pairs))
        return self.signals.values(term)

    def _over_events(self, condition: OverEvents) -> Mask:
        found = self.signals.pairs.any_event(self._rows.mask(condition.condition))
        return found if condition.quantifier == "any" else ~found

    @property
    def rows(self) -> Matcher:
        return self._rows


def not_for_rows(what: str) -> InputError:
    return InputError(
        f"--keep tests one row at a time, but {what} describes a pair. Test the columns directly."
    )


def compare(values: Values, test: Comparison) -> Mask:
    """With constants of the values' own type."""
    symbol, constants = test.operator, test.constants
    if test.value is None:
        return values.missing if symbol == "is null" else ~values.missing
    if symbol == "!=" or symbol.startswith("not "):
        return ~compare(values, test.opposite()) & ~values.missing
    if isinstance(values, Numbers):
        ordered: Any = _NUMBER_ORDER.get(symbol)
        return np.asarray(
            ordered(values.values, constants[0]) if ordered else np.isin(values.values, constants)
        )
    if symbol in _TEXT_ORDER:
        found = pc.call_function(_TEXT_ORDER[symbol], [values.labels, pa.scalar(test.value)])
    elif symbol in ("contains", "matches"):
        found = (pc.match_substring if test.tests_part else pc.match_substring_regex)(
            values.labels, test.value
        )
    else:
        found = pc.is_in(values.labels, pa.array(constants, values.labels.type))
    # The extra entry is the one that a missing value's code of -1 picks.
    return np.append(found.to_numpy(zero_copy_only=False), False)[values.codes]


def require_types(conditions: Iterable[Condition], events: Events, usable: Mask | bool = True) -> list[str]:
    """Refuses a comparison that does not suit its column. Gives notes on the cells that one passes over."""
    faults = faults_of((test for condition in conditions for test in comparisons(condition)), events.roles)
    return refuse_faults(faults, [find_faults(faults, RowMatcher(events), usable)])


def find_faults(faults: list[Fault], matcher: RowMatcher, usable: Mask | bool) -> Findings:
    found = {}
    for name, condition in dict.fromkeys(
        (fault.column, each) for fault in faults for each in fault.conditions
    ):
        if (rows := matcher.mask(condition) & usable).any():
            first = matcher.values(Column(name)).take(np.array([rows.argmax()]))
            found[name, condition] = (
                int(rows.sum()),
                str(first.decode()[0]) if isinstance(first, Texts) else f"{first.values[0]:g}",
            )
    return found


def refuse_faults(faults: list[Fault], pieces: list[Findings]) -> list[str]:
    """From what was found in each piece of a log. Gives the notes of the faults that do not refuse."""
    notes = []
    for fault in faults:
        found = {
            each: [piece[fault.column, each] for piece in pieces if (fault.column, each) in piece]
            for each in fault.conditions
        }
        if all(found[each] for each in fault.present) and not (fault.absent and found[fault.absent]):
            first = found[fault.present[0]] if fault.present else []
            message = Message(fault.problem, *(quoted(cell, fault.column) for _, cell in first[:1]))
            if fault.refuses:
                raise InputError(message, fault.remedy)
            notes.append(Message(message, f", in {sum(rows for rows, _ in first):,} row(s)", fault.remedy))
    return list[str](notes)
