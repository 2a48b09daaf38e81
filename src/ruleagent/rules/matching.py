"""Evaluates conditions on arrays, for all the rows of a log, or all its user-item pairs, at once."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.core.arrays import Floats, Mask
from ruleagent.core.errors import InputError, Message, private_cell
from ruleagent.logs.arithmetic import calculate
from ruleagent.logs.casts import Cast, cast
from ruleagent.logs.events import Events
from ruleagent.logs.roles import Roles
from ruleagent.logs.values import Numbers, Texts, Values
from ruleagent.rules.conditions import (
    Comparison,
    Condition,
    Junction,
    OverEvents,
    comparisons,
    conditions_within,
    join,
    map_comparisons,
)
from ruleagent.rules.signals.catalogue import CATALOGUE, column_values, write_term
from ruleagent.rules.signals.table import SignalTable
from ruleagent.rules.signals.terms import Arithmetic, Column, Percentile, Signal, Term, columns_of
from ruleagent.rules.types import ColumnFault, faults_of, resolve_types

_NUMBER_ORDER = {"<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal}
_TEXT_ORDER = {"<": "less", "<=": "less_equal", ">": "greater", ">=": "greater_equal"}
# For each column and each condition of its faults that holds somewhere: in how many rows, and the first cell.
Findings = Mapping[tuple[str, Condition], tuple[int, str]]


class Matcher(ABC):
    """Gives the values of terms, and the masks of conditions, for all rows or for all pairs of a log.

    A missing value satisfies no comparison but `is null`. Types must have passed `require_types`.
    """

    def __init__(self) -> None:
        self._percentiles: dict[tuple[Term, Percentile], float] = {}

    @property
    @abstractmethod
    def events(self) -> Events:
        """The log's rows."""

    @property
    def roles(self) -> Roles:
        return self.events.roles

    @abstractmethod
    def values(self, term: Term, to: Cast = "cell") -> Values:
        """The term's value for each row or pair, cast to the type `to`."""

    @property
    def rows(self) -> "Matcher":
        """The matcher of single rows, for what stands inside `any` and `none`."""
        return self

    def mask(self, condition: Condition) -> Mask:
        """For each row or pair, whether the condition holds."""
        match condition:
            case Junction(word, parts):
                combine = np.logical_and if word == "and" else np.logical_or
                return np.asarray(combine.reduce([self.mask(part) for part in parts]))
            case OverEvents():
                raise pair_only_error(str(condition))
        if condition.cast is None:
            return self.mask(resolve_types(condition, self.roles).condition)
        return compare(self.values(condition.term, condition.cast), self.resolve_percentile(condition))

    def numbers(self, term: Term, to: Cast = "number") -> Floats:
        """The term's value for each row or pair as a float, and NaN where it is missing."""
        values = self.values(term, to)
        assert isinstance(values, Numbers)
        return values.values

    def percentile(self, term: Term, percentile: Percentile) -> float:
        """The value of a percentile of a term on this log."""
        if (term, percentile) not in self._percentiles:
            self._percentiles[term, percentile] = percentile.of(self.numbers(term))
        return self._percentiles[term, percentile]

    def resolve_percentile(self, comparison: Comparison) -> Comparison:
        """The comparison with its percentile, if it has one, replaced by its value on this log."""
        if not isinstance(comparison.value, Percentile):
            return comparison
        return replace(comparison, value=self.percentile(comparison.term, comparison.value))

    def freeze_percentiles(self, condition: Condition) -> Condition:
        """The condition with every percentile replaced by its value here, so that it suits other data too."""
        return map_comparisons(
            condition, lambda test, of_events: (self.rows if of_events else self).resolve_percentile(test)
        )

    def complement(self, condition: Condition) -> Condition:
        """A condition that holds here exactly where `condition` does not."""
        match condition:
            case Junction(word, parts):
                return join("or" if word == "and" else "and", *map(self.complement, parts))
            case Comparison(term, _, value) if value is not None and self.values(term).missing.any():
                return condition.opposite() | Comparison(term, "is null")
        return condition.opposite()


class RowMatcher(Matcher):
    """Evaluates conditions on the columns of each row of a log, as `--keep` does. It has no signals."""

    def __init__(self, events: Events) -> None:
        super().__init__()
        self._events = events
        self._casts: dict[tuple[Term, Cast], Values] = {}

    @property
    def events(self) -> Events:
        return self._events

    def values(self, term: Term, to: Cast = "cell") -> Values:
        if isinstance(term, Arithmetic):
            return Numbers(calculate(term, self.numbers))
        if not isinstance(term, Column):
            raise pair_only_error(write_term(term))
        if (term, to) not in self._casts:
            cells = column_values(self.events, term)
            self._casts[term, to] = cells if to == "cell" else cast(self.events, term.name, to)
        return self._casts[term, to]


class PairMatcher(Matcher):
    """Evaluates conditions on the columns and the signals of each user-item pair of a log."""

    def __init__(self, signals: SignalTable) -> None:
        super().__init__()
        self.signals = signals

    @property
    def events(self) -> Events:
        return self.signals.pairs.events

    @cached_property
    def rows(self) -> Matcher:
        return RowMatcher(self.events)

    def values(self, term: Term, to: Cast = "cell") -> Values:
        pairs = self.signals.pairs
        if counted := conditions_within(term):
            if isinstance(term, Arithmetic):
                return Numbers(calculate(term, self.numbers))
            events = pairs.of_event[self.rows.mask(counted[0])]
            return Numbers(np.bincount(events, minlength=len(pairs)).astype(float))
        # A column is cast first, so of events that tie for last, the greatest cast value counts.
        if isinstance(term, Column) and self.signals.event_values(term) is not self.rows.values(term, to):
            return pairs.latest_values(self.rows.values(term, to))
        if isinstance(term, Signal) and to == "time" and (fold := CATALOGUE[term.name].formula):
            return Numbers(fold(self.rows.numbers(columns_of(term)[0], to), pairs))
        return self.signals.values(term)

    def mask(self, condition: Condition) -> Mask:
        if not isinstance(condition, OverEvents):
            return super().mask(condition)
        found = self.signals.pairs.any_event(self.rows.mask(condition.condition))
        return found if condition.quantifier == "any" else ~found


def pair_only_error(what: str) -> InputError:
    """The error for a `--keep` that tests something which only a user-item pair has."""
    return InputError(
        f"--keep tests one row at a time, but {what} describes a pair. Test the columns directly."
    )


def compare(values: Values, test: Comparison) -> Mask:
    """Where the values satisfy a comparison whose constants are of their own type."""
    symbol, constants = test.operator, test.constants
    if test.value is None:
        return values.missing if symbol == "is null" else ~values.missing
    if symbol == "!=" or symbol.startswith("not "):
        return ~compare(values, test.opposite()) & ~values.missing
    if isinstance(values, Numbers):
        order = _NUMBER_ORDER.get(symbol)
        return np.asarray(order(values.values, constants[0]) if order else np.isin(values.values, constants))
    if symbol in _TEXT_ORDER:
        found = pc.call_function(_TEXT_ORDER[symbol], [values.labels, pa.scalar(test.value)])
    elif symbol in ("contains", "matches"):
        search = pc.match_substring if test.is_containment else pc.match_substring_regex
        found = search(values.labels, test.value)
    else:
        found = pc.is_in(values.labels, pa.array(constants, values.labels.type))
    # The extra entry is the one that a missing value's code of -1 picks.
    return np.append(found.to_numpy(zero_copy_only=False), False)[values.codes]


def require_types(conditions: Iterable[Condition], events: Events, usable: Mask | bool = True) -> list[str]:
    """Raises if a comparison does not suit its column's cells. Returns notes on cells that are ignored."""
    faults = faults_of(comparisons(*conditions), events.roles)
    return refuse_faults(faults, [find_faults(faults, RowMatcher(events), usable)])


def find_faults(faults: list[ColumnFault], matcher: RowMatcher, usable: Mask | bool) -> Findings:
    """For each condition of the faults that some usable row meets: how many do, and the first such cell."""
    found = {}
    for name, test in dict.fromkeys((fault.column, test) for fault in faults for test in fault.conditions):
        if (rows := matcher.mask(test) & usable).any():
            first = matcher.values(Column(name)).take(np.array([rows.argmax()]))
            cell = str(first.decode()[0]) if isinstance(first, Texts) else f"{first.values[0]:g}"
            found[name, test] = (int(rows.sum()), cell)
    return found


def refuse_faults(faults: list[ColumnFault], pieces: list[Findings]) -> list[str]:
    """Raises for a column fault that was found, over all pieces of a log, or returns a note if it is mild."""
    notes: list[str] = []
    for fault in faults:
        found = {
            test: [piece[fault.column, test] for piece in pieces if (fault.column, test) in piece]
            for test in fault.conditions
        }
        if all(found[test] for test in fault.present) and not (fault.absent and found[fault.absent]):
            first = found[fault.present[0]] if fault.present else []
            message = Message(fault.problem, *(private_cell(cell, fault.column) for _, cell in first[:1]))
            if fault.refuses:
                raise InputError(message, fault.remedy)
            notes.append(Message(message, f", in {sum(rows for rows, _ in first):,} row(s)", fault.remedy))
    return notes
