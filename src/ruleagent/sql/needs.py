"""What a set of rules needs of a log: its columns and their kinds, times, and a model's signals."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal

from ruleagent.core.errors import InputError
from ruleagent.data.derive import Formula, parse_formula
from ruleagent.io.cells import NUMBER_PATTERN
from ruleagent.rules.conditions import Comparison, Condition, comparisons
from ruleagent.rules.named_values import conditions_of, named_values
from ruleagent.rules.parser import parse_condition
from ruleagent.rules.schema import RuleSet, conditions_in
from ruleagent.signals.catalogue import (
    absent_column,
    is_stored,
    needs_model,
    needs_time,
    no_time_for,
)
from ruleagent.signals.terms import Column, Signal, columns_of, operands

Kind = Literal["number", "text"]


@dataclass(frozen=True)
class Needs:
    keep: Condition | None
    formulas: tuple[Formula, ...]
    comparisons: tuple[Comparison, ...]
    # For each column, the texts that the rule file equates it with.
    named: dict[str, set[str]]

    @classmethod
    def of(cls, rules: RuleSet, *further: Condition) -> "Needs":
        keep = None if rules.keep is None else parse_condition(rules.keep, columns_only=True)
        conditions = [*conditions_in(rules.rules), *([keep] if keep else []), *further]
        found = tuple(each for condition in conditions for each in comparisons(condition))
        # A formula that only the target used must not make its columns necessary.
        used, formulas = {column.name for each in found for column in columns_of(each.term)}, []
        for formula in map(parse_formula, reversed(rules.derive)):
            if formula.name in used:
                used |= set(formula.columns)
                formulas.append(formula)
        return cls(keep, tuple(reversed(formulas)), found, named_values(conditions_of(rules)))

    @property
    def columns(self) -> list[str]:
        """Those of the log itself."""
        names = [column.name for each in self.comparisons for column in columns_of(each.term)]
        names += [name for formula in self.formulas for name in formula.columns]
        derived = {formula.name for formula in self.formulas}
        return [name for name in dict.fromkeys(names) if name not in derived]

    @property
    def model_signals(self) -> list[Signal]:
        return [signal for signal in self._signals if needs_model(signal)]

    @property
    def stored_signals(self) -> list[Signal]:
        """Those of a model, and of accounts."""
        return [signal for signal in self._signals if is_stored(signal)]

    @property
    def time_signals(self) -> list[Signal]:
        return [signal for signal in self._signals if needs_time(signal)]

    def dated(self, time_column: str | None) -> list[str]:
        """The columns that are compared as times."""
        dated = {columns_of(each.term)[0].name for each in self.comparisons if each.times(time_column)}
        return [name for name in self.columns if name in dated]

    def require(self, names: Collection[str], timed: bool) -> None:
        for name in self.columns:
            if name not in names:
                raise absent_column(name, names)
        for formula in self.formulas:
            if formula.name in names:
                raise InputError(f"--derive would replace the column {formula.name!r}. Choose a new name.")
        if self.time_signals and not timed:
            raise no_time_for(self.time_signals[0].name)

    def likely_kind(self, name: str) -> Kind:
        """From how the rules use the column, for where its type is not known."""
        if self.computed_with(name):
            return "number"
        tests = [each for each in self._on(name) if each.value is not None]
        with_text = any(isinstance(value, str) for value in self._constants(name))
        return "number" if tests and not with_text else "text"

    def computed_with(self, name: str) -> bool:
        terms = [each.term for each in self.comparisons if not each.times(None)]
        return any(name in formula.columns for formula in self.formulas) or any(
            not isinstance(term, Column) and Column(name) in columns_of(term) for term in terms
        )

    def ranked(self, name: str) -> bool:
        """Whether a threshold that is a number is set on it."""
        return any(each.side and not isinstance(each.value, str) for each in self._on(name))

    def exact(self, name: str) -> bool:
        """Whether it is compared with an integer that a double cannot hold."""
        return any(each.exact for each in self._on(name))

    def compared_with_words(self, name: str) -> bool:
        """Or searched for a part, which makes text of digits too."""
        values = (value for each in self._on(name) if not each.times(None) for value in each.constants)
        return any(each.tests_part for each in self._on(name)) or any(
            isinstance(value, str) and not re.match(NUMBER_PATTERN, value) for value in values
        )

    def may_be_boolean(self, name: str) -> bool:
        return self.computed_with(name) or any(isinstance(value, bool) for value in self._constants(name))

    @property
    def _signals(self) -> list[Signal]:
        terms = (term for each in self.comparisons for term in operands(each.term))
        return list(dict.fromkeys(term for term in terms if isinstance(term, Signal)))

    def _on(self, name: str) -> Iterator[Comparison]:
        return (each for each in self.comparisons if each.term == Column(name))

    def _constants(self, name: str) -> Iterator[object]:
        return (value for each in self._on(name) for value in each.constants)
