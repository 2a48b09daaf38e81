"""Evaluating conditions over all rows, or all pairs, at once."""

import operator
import re
from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.core.arrays import Floats, Mask
from ruleagent.core.errors import InputError, no_such_column
from ruleagent.data.events import Events
from ruleagent.data.values import Numbers, Texts, Values, first_word
from ruleagent.io.cells import NUMBER_PATTERN
from ruleagent.rules.conditions import (
    Comparison,
    Condition,
    Constant,
    Junction,
    OverEvents,
    join,
    write_value,
)
from ruleagent.signals.catalogue import write_term
from ruleagent.signals.table import SignalTable
from ruleagent.signals.terms import Column, Percentile, Term

_NUMBER_ORDER = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_TEXT_ORDER = {"<": "less", "<=": "less_equal", ">": "greater", ">=": "greater_equal"}


class Matcher(ABC):
    """A missing value satisfies no comparison but `is null`."""

    def __init__(self) -> None:
        self._percentiles: dict[tuple[Term, Percentile], float] = {}

    @abstractmethod
    def values(self, term: Term) -> Values: ...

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
        return _compare(self.values(condition.term), self.fixed(condition))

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
        super().__init__()
        self._columns = events.columns

    def values(self, term: Term) -> Values:
        if not isinstance(term, Column):
            raise not_for_rows(write_term(term))
        if term.name not in self._columns:
            raise no_such_column(term.name, self._columns)
        return self._columns[term.name]

    def _over_events(self, condition: OverEvents) -> Mask:
        raise not_for_rows(str(condition))

    @property
    def rows(self) -> Matcher:
        return self


class PairMatcher(Matcher):
    def __init__(self, signals: SignalTable) -> None:
        super().__init__()
        self.signals = signals
        self._rows = RowMatcher(signals.pairs.events)

    def values(self, term: Term) -> Values:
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


def _compare(values: Values, comparison: Comparison) -> Mask:
    symbol, value = comparison.operator, comparison.value
    if value is None:
        return values.missing if symbol == "is null" else ~values.missing
    assert not isinstance(value, Percentile)
    constants = value if isinstance(value, tuple) else (value,)
    if symbol not in _NUMBER_ORDER:
        equal = _equals_any(values, constants, comparison)
        return equal if symbol in ("=", "in") else ~equal & ~values.missing
    if isinstance(values, Texts) and isinstance(value, str):
        return _by_label(values, pc.call_function(_TEXT_ORDER[symbol], [values.labels, pa.scalar(value)]))
    numbers = _as_numbers(values, comparison.term, comparison)
    return np.asarray(_NUMBER_ORDER[symbol](numbers, as_number(constants[0], comparison)))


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
