"""Evaluating conditions over all rows, or all pairs, at once."""

import operator
import re
from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.core.arrays import Floats, Mask
from ruleagent.core.errors import InputError
from ruleagent.data.events import Events
from ruleagent.data.moments import moments, start_with_a_year
from ruleagent.data.values import Numbers, Texts, Values, first_word, to_values
from ruleagent.io.cells import NUMBER_PATTERN
from ruleagent.rules.conditions import (
    Comparison,
    Condition,
    Constant,
    Junction,
    OverEvents,
    is_long_integer,
    join,
    write_value,
)
from ruleagent.signals.arithmetic import calculated
from ruleagent.signals.catalogue import CATALOGUE, absent_column, write_term
from ruleagent.signals.table import SignalTable
from ruleagent.signals.terms import Arithmetic, Column, Percentile, Signal, Term, columns_of

_NUMBER_ORDER = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_TEXT_ORDER = {"<": "less", "<=": "less_equal", ">": "greater", ">=": "greater_equal"}


class Matcher(ABC):
    """A missing value satisfies no comparison but `is null`."""

    def __init__(self, events: Events) -> None:
        self._events = events
        self._percentiles: dict[tuple[Term, Percentile], float] = {}

    @abstractmethod
    def values(self, term: Term) -> Values: ...

    @abstractmethod
    def times(self, term: Term) -> Floats:
        """A column, or its `min` or `max`, in microseconds. NaN where it holds no time."""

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
        if dates := condition.times(self._events.roles.time):
            return self._compare_times(condition, dates)
        return compare(self.values(condition.term), self.fixed(condition))

    def _compare_times(self, comparison: Comparison, dates: tuple[int, ...]) -> Mask:
        """A cell that is no time but starts with a year, such as a file's name, is compared as text."""
        times = Numbers(self.times(comparison.term))
        found = compare(times, replace(comparison, value=tuple(map(float, dates))))
        if isinstance(comparison.term, Column) and isinstance(values := self.values(comparison.term), Texts):
            as_text = compare(values, comparison) & np.append(start_with_a_year(values), False)[values.codes]
            return np.where(times.missing, as_text, found)
        return found

    def numbers(self, term: Term, needed_by: object) -> Floats:
        return _as_numbers(self.values(term), term, needed_by)

    def fixed(self, comparison: Comparison) -> Comparison:
        """With any percentile replaced by its value here."""
        if not isinstance(comparison.value, Percentile):
            return comparison
        key = (comparison.term, comparison.value)
        if key not in self._percentiles:
            self._percentiles[key] = comparison.value.of(self.numbers(comparison.term, comparison))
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
        self._times: dict[str, Floats] = {}

    def values(self, term: Term) -> Values:
        if isinstance(term, Arithmetic):
            return calculated(term, self.values)
        return self._events.columns[self._name_of(term)]

    def times(self, term: Term) -> Floats:
        if (name := self._name_of(term)) not in self._times:
            self._times[name] = moments(self._events, name)
        return self._times[name]

    def _name_of(self, term: Term) -> str:
        if not isinstance(term, Column):
            raise not_for_rows(write_term(term))
        if term.name not in self._events.columns:
            raise absent_column(term.name, self._events.columns)
        return term.name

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

    def values(self, term: Term) -> Values:
        return self.signals.values(term)

    def times(self, term: Term) -> Floats:
        of_events, pairs = self._rows.times(columns_of(term)[0]), self.signals.pairs
        fold = CATALOGUE[term.name].formula if isinstance(term, Signal) else None
        return fold(of_events, pairs) if fold else pairs.latest(of_events)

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


def compare(values: Values, comparison: Comparison) -> Mask:
    symbol, value = comparison.operator, comparison.value
    if value is None:
        return values.missing if symbol == "is null" else ~values.missing
    constants = comparison.constants
    if comparison.tests_part:
        return _contains(values, comparison)
    if comparison.exact and (comparison.side or (isinstance(values, Numbers) and values.lost is not None)):
        return _compare_exactly(values, comparison)
    if symbol not in _NUMBER_ORDER:
        equal = _equals_any(values, constants, comparison)
        return equal if symbol in ("=", "in") else ~equal & ~values.missing
    if isinstance(values, Texts) and isinstance(value, str):
        return _by_label(values, pc.call_function(_TEXT_ORDER[symbol], [values.labels, pa.scalar(value)]))
    numbers = _as_numbers(values, comparison.term, comparison)
    return np.asarray(_NUMBER_ORDER[symbol](numbers, as_number(constants[0], comparison)))


def _compare_exactly(values: Values, comparison: Comparison) -> Mask:
    """With integers that a double cannot hold."""
    numbers, symbol = _as_numbers(values, comparison.term, comparison), comparison.operator
    if isinstance(values, Texts):
        labels = to_values(values.labels.cast(pa.decimal256(60, 0), safe=False))
        values = labels.take(np.maximum(values.codes, 0))
    lost = 0 if not isinstance(values, Numbers) or values.lost is None else values.lost
    signs = []
    for constant in comparison.constants:
        rounded = as_number(constant, comparison)
        own = int(constant) - int(rounded) if is_long_integer(constant) else 0
        signs.append(np.where(numbers == rounded, lost - own, numbers - rounded))
    if symbol in _NUMBER_ORDER:
        return np.asarray(_NUMBER_ORDER[symbol](signs[0], 0))
    equal = (np.array(signs) == 0).any(axis=0)
    return np.asarray(equal if symbol in ("=", "in") else ~equal & ~np.isnan(numbers))


def _contains(values: Values, comparison: Comparison) -> Mask:
    if isinstance(values, Numbers):
        if not values.missing.all():
            raise no_text_for(comparison)
        return ~values.missing
    found = pc.match_substring(values.labels, comparison.value)
    return _by_label(values, found if comparison.operator == "contains" else pc.invert(found))


def no_text_for(comparison: Comparison) -> InputError:
    return InputError(
        f"In {comparison}, {write_term(comparison.term)} holds numbers, and contains looks within text. "
        "Compare it with a number."
    )


def _equals_any(values: Values, constants: tuple[Constant, ...], comparison: Comparison) -> Mask:
    if isinstance(values, Numbers):
        return np.isin(values.values, [as_number(constant, comparison) for constant in constants])
    return _by_label(values, pc.is_in(values.labels, pa.array(as_texts(constants), values.labels.type)))


def as_texts(constants: tuple[Constant, ...]) -> list[str]:
    """What they equal in a column of text. A frame writes whole numbers as 7.0 once one is missing."""
    texts = [constant if isinstance(constant, str) else write_value(constant) for constant in constants]
    return texts + [f"{each:.1f}" for each in constants if isinstance(each, float) and each.is_integer()]


def _by_label(values: Texts, matches: pa.Array) -> Mask:
    # The extra entry is the one that a missing value's code of -1 picks.
    return np.append(matches.to_numpy(zero_copy_only=False), False)[values.codes]


def as_number(constant: Constant, comparison: Comparison) -> float:
    if isinstance(constant, str) and not re.match(NUMBER_PATTERN, constant):
        raise InputError(
            f"In {comparison}, {write_term(comparison.term)} holds numbers. Compare it with a number."
        )
    return float(constant)


def _as_numbers(values: Values, term: Term, needed_by: object) -> Floats:
    if isinstance(values, Numbers):
        return values.values
    if (word := first_word(values)) is not None:
        raise InputError(
            f"{needed_by} needs numbers, but {write_term(term)} holds text such as "
            f"{word[:80]!r}. Correct those cells, or compare it with 'quoted text'."
        )
    return np.append(values.labels.cast(pa.float64()).to_numpy(), np.nan)[values.codes]
