"""Applies drop rules to the rows of a log in memory, before any pair is formed."""

from collections.abc import Sequence

import numpy as np

from ruleagent.core.arrays import Floats, Ints, Mask
from ruleagent.logs.casts import Cast
from ruleagent.logs.events import Events
from ruleagent.logs.values import Numbers, Values
from ruleagent.rules.conditions import Condition, conditions_within, signals_in
from ruleagent.rules.judgement import NO_RULE
from ruleagent.rules.matching import RowMatcher
from ruleagent.rules.schema import DropRule, RuleSet
from ruleagent.rules.signals.accounts import Suspicion
from ruleagent.rules.signals.catalogue import is_row_signal, missing_time_error, needs_accounts, needs_time
from ruleagent.rules.signals.rows import ACTION_BURST, DUPLICATE, REVERSED, TWIN, RowSignals
from ruleagent.rules.signals.terms import Signal, Term, columns_of, numbers_of


class DropMatcher(RowMatcher):
    """Evaluates the conditions of drop rules in turn, each on the rows that the earlier ones have `left`."""

    def __init__(
        self, events: Events, suspicion: Suspicion | None, signals: RowSignals | None = None
    ) -> None:
        super().__init__(events)
        self._suspicion, self.signals = suspicion, signals or RowSignals(events)
        self.left = np.ones(len(events), bool)

    def take(self, condition: Condition) -> Mask:
        """Marks the rows that a rule with this condition drops. They are then no longer left."""
        dropped = self.mask(condition) & self.left
        self.left = self.left & ~dropped
        return dropped

    def values(self, term: Term, to: Cast = "cell") -> Values:
        if not isinstance(term, Signal):
            return super().values(term, to)
        if needs_time(term) and self.events.times is None:
            raise missing_time_error(term.name)
        if needs_accounts(term):
            assert self._suspicion is not None
            users = self.events.users
            return Numbers(self._suspicion(term, users.labels)[users.codes])
        return Numbers(self._row_signal(term).astype(np.float32))

    def _row_signal(self, signal: Signal) -> Mask:
        """For each row, whether a row signal such as `is_duplicate()` holds."""
        signals, numbers = self.signals, numbers_of(signal)
        if signal.name in (DUPLICATE, TWIN):
            columns = [self.values(column) for column in columns_of(signal)]
            later, earlier = signals.repeats(columns, self.left, within=sum(numbers))
            return signals.mask_of(later if signal.name == DUPLICATE else np.append(later, earlier))
        if signal.name == REVERSED:
            return signals.is_reversed(self.signed_amounts(signal), self.left)
        least, seconds = numbers
        runs = signals.runs(seconds, signal.name == ACTION_BURST, self.left)
        return signals.mask_of(runs.rows[runs.sizes[runs.run_of] >= least])

    def signed_amounts(self, signal: Signal) -> Floats:
        """For `is_reversed`, each row's amount: above 0 for an order, and below 0 for a return."""
        given = [self.numbers(column) for column in columns_of(signal)]
        if not (tests := conditions_within(signal)):
            return given[0]
        orders, returns = map(self.mask, tests)
        sizes = np.where(np.isnan(given[0]), 1, np.abs(given[0])) if given else 1.0
        return np.asarray(np.where(returns, -1, orders) * sizes)


def dropped_by(rules: Sequence[DropRule], events: Events, suspicion: Suspicion | None) -> Ints:
    """For each event, the place of the first rule that drops it, or `NO_RULE`."""
    places = np.full(len(events), NO_RULE, np.int16)
    if rules and len(events):
        matcher = DropMatcher(events, suspicion)
        for place, rule in enumerate(rules):
            places[matcher.take(rule.condition)] = place
    return places


def require_times(rules: RuleSet, timed: bool) -> None:
    """Refuses a log without times if the row signals expect them, as every repeat would be a copy."""
    if rules.columns and rules.columns.time and not timed:
        for signal in filter(is_row_signal, signals_in(rule.condition for rule in rules.drop)):
            raise missing_time_error(signal.name)
