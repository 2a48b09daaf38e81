"""What a set of rules needs of a log: its columns and their casts, times, and a model's signals."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

from ruleagent.core.errors import InputError
from ruleagent.logs.casts import Cast
from ruleagent.logs.derive import Formula, parse_formula
from ruleagent.logs.formats.column_names import as_spelled
from ruleagent.logs.roles import Roles
from ruleagent.logs.survey import Hints
from ruleagent.rules.conditions import Comparison, Condition, comparisons, signals_in
from ruleagent.rules.named_values import conditions_of, hints_for
from ruleagent.rules.parser import parse_condition
from ruleagent.rules.schema import RuleSet, conditions_in
from ruleagent.rules.signals.catalogue import absent_column, is_stored, needs_model, needs_time, no_time_for
from ruleagent.rules.signals.terms import Column, Signal, columns_of
from ruleagent.rules.types import Fault, faults_of, typed


@dataclass(frozen=True)
class Needs:
    rules: RuleSet
    keep: Condition | None
    formulas: tuple[Formula, ...]
    # With one for each column that a formula reads.
    comparisons: tuple[Comparison, ...]

    @classmethod
    def of(cls, rules: RuleSet, *further: Condition) -> "Needs":
        keep = None if rules.keep is None else parse_condition(rules.keep, columns_only=True)
        conditions = [*conditions_in(rules.rules), *([keep] if keep else []), *further]
        found = [each for condition in conditions for each in comparisons(condition)]
        # A formula that only the target used must not make its columns necessary.
        used, formulas = {column.name for each in found for column in columns_of(each.term)}, []
        for formula in map(parse_formula, reversed(rules.derive)):
            if formula.name in used:
                used |= set(formula.columns)
                found += [Comparison(Column(name), ">", 0.0) for name in formula.columns]
                formulas.append(formula)
        return cls(rules, keep, tuple(reversed(formulas)), tuple(found))

    @cached_property
    def columns(self) -> list[str]:
        """Those of the log itself."""
        names = [column.name for each in self.comparisons for column in columns_of(each.term)]
        derived = {formula.name for formula in self.formulas}
        return [name for name in dict.fromkeys(names) if name not in derived]

    @cached_property
    def hints(self) -> Hints:
        rules = self.rules
        filling, sides = rules.columns.filling if rules.columns else None, rules.side_tables or {}
        hints = hints_for(conditions_of(rules), ())
        return replace(hints, filling=filling, columns=self.columns, tested=self.columns, sides=sides)

    def casts(self, roles: Roles) -> list[tuple[str, Cast]]:
        """That the weights and the reasons read, of the log's own columns."""
        every = (
            (column.name, cast)
            for each in self.comparisons
            for cast in typed(each, roles).casts
            for column in columns_of(each.term)
        )
        return sorted({(name, cast) for name, cast in every if name in self.columns and cast})

    def faults(self, roles: Roles) -> list[Fault]:
        return [fault for fault in faults_of(self.comparisons, roles) if fault.column in self.columns]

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

    def require(self, names: Collection[str], timed: bool) -> None:
        for name in self.columns:
            if as_spelled(name, names) not in names:
                raise absent_column(name, names)
        for formula in self.formulas:
            if formula.name in names:
                raise InputError(f"--derive would replace the column {formula.name!r}. Choose a new name.")
        if self.time_signals and not timed:
            raise no_time_for(self.time_signals[0].name)

    @cached_property
    def _signals(self) -> list[Signal]:
        return list(dict.fromkeys(signals_in(self.comparisons)))
