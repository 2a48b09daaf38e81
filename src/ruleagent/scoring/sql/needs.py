"""What a set of rules requires of a log."""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property

from ruleagent.logs.arithmetic import Formula, parse_formula
from ruleagent.logs.casts import Cast
from ruleagent.logs.formats.column_names import match_case
from ruleagent.logs.inference import Hints
from ruleagent.logs.roles import Roles
from ruleagent.rules.conditions import Comparison, Condition, comparisons, signals_in
from ruleagent.rules.dropping import require_times
from ruleagent.rules.named_values import conditions_of, reading_hints
from ruleagent.rules.parser import parse_condition
from ruleagent.rules.schema import RuleSet, conditions_in, own_conditions
from ruleagent.rules.signals import catalogue
from ruleagent.rules.signals.columns import OVER_EVENTS
from ruleagent.rules.signals.rows import REVERSED
from ruleagent.rules.signals.terms import Column, Percentile, columns_of
from ruleagent.rules.types import ColumnFault, faults_of, resolve_types


class Requirements:
    """What a set of rules requires of a log: columns and their casts, times, and stored signals."""

    def __init__(
        self, rules: RuleSet, keep: Condition | None, formulas: list[Formula], tests: list[Comparison]
    ) -> None:
        """`tests` are all the rules' comparisons, and one for each column that a formula reads."""
        self.rules, self.keep, self.formulas, self.comparisons = rules, keep, formulas, tests
        names = dict.fromkeys(column.name for test in tests for column in columns_of(test.term))
        derived, signals = {formula.name for formula in formulas}, dict.fromkeys(signals_in(tests))
        # Those of the log itself.
        self.columns = [name for name in names if name not in derived]
        self.time_signals = list(filter(catalogue.needs_time, signals))
        self.row_signals = list(filter(catalogue.is_row_signal, signals))
        self.model_signals = list(filter(catalogue.needs_model, signals))
        # Those that SQL cannot compute, of a model and of accounts; and the columns that they read.
        self.stored_signals = list(filter(catalogue.is_stored, signals))
        self.account_signals = list(filter(catalogue.needs_accounts, signals))
        ratings = (column.name for signal in self.account_signals for column in columns_of(signal))
        self.rating_columns = list(dict.fromkeys(ratings))

    @classmethod
    def of(cls, rules: RuleSet, *further: Condition) -> "Requirements":
        """Collects the requirements of the rules, their `keep` and formulas, and any `further` conditions."""
        keep = None if rules.keep is None else parse_condition(rules.keep, columns_only=True)
        conditions = [*(rule.condition for rule in rules.drop), *conditions_in(rules.rules)]
        conditions += [*([keep] if keep else []), *further]
        found = list(comparisons(*conditions))
        # A formula that only the target used must not make its columns necessary.
        used, formulas = {column.name for test in found for column in columns_of(test.term)}, []
        for formula in map(parse_formula, reversed(rules.derive)):
            if formula.name in used:
                used |= set(formula.columns)
                found += [Comparison(Column(name), ">", 0.0) for name in formula.columns]
                formulas.append(formula)
        return cls(rules, keep, formulas[::-1], found)

    @cached_property
    def hints(self) -> Hints:
        """What the reader of a log must know of the rules, such as the columns and values that they name."""
        rules = self.rules
        filling, sides = rules.columns.fill_settings if rules.columns else None, rules.side_tables or {}
        hints = reading_hints(conditions_of(rules), ())
        return replace(hints, filling=filling, columns=self.columns, tested=self.columns, sides=sides)

    def casts(self, roles: Roles) -> list[tuple[str, Cast]]:
        """Each column of the log, with each type that the weights and the reasons read it as."""
        every = (
            (column.name, cast)
            for test in self.comparisons
            if not catalogue.is_row_signal(test.term)
            for cast in resolve_types(test, roles).casts
            for column in columns_of(test.term)
        )
        return sorted({(name, cast) for name, cast in every if name in self.columns and cast})

    def faults(self, roles: Roles) -> list[ColumnFault]:
        """The ways in which the cells of the log's columns could be unfit for the rules' comparisons."""
        return [fault for fault in faults_of(self.comparisons, roles) if fault.column in self.columns]

    def rules_needing_history(self, has_as_of: bool) -> list[str]:
        """The ids of the rules that look beyond a pair's own rows. A fixed age under `as_of` does not."""

        def looks_back(test: Comparison) -> bool:
            excused = [catalogue.AGE] if has_as_of and not isinstance(test.value, Percentile) else []
            return any(term.name not in OVER_EVENTS and term not in excused for term in signals_in([test]))

        returns = (
            rule for rule in self.rules.drop if REVERSED in (own.name for own in signals_in([rule.condition]))
        )
        weighing = (
            rule for rule in self.rules.walk() if any(map(looks_back, comparisons(*own_conditions(rule))))
        )
        return [*(rule.id for rule in returns), *(rule.id for rule in weighing)]

    def require(self, names: Collection[str], timed: bool) -> None:
        """Refuses a log with these columns if it lacks a needed column or times, or has a derived name."""
        for name in self.columns:
            if match_case(name, names) not in names:
                raise catalogue.missing_column_error(name, names)
        for formula in self.formulas:
            formula.require_new_name(names)
        require_times(self.rules, timed)
        if self.time_signals and not timed:
            raise catalogue.missing_time_error(self.time_signals[0].name)
