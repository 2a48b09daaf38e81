"""The values of terms for one set of pairs, and which terms a search may use."""

from collections.abc import Callable, Collection
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from ruleagent.core.arrays import Floats, Ints, rank_within
from ruleagent.core.errors import RuleAgentError
from ruleagent.logs.arithmetic import calculate
from ruleagent.logs.casts import as_numbers
from ruleagent.logs.events import Pairs
from ruleagent.logs.values import Numbers, Texts, Values
from ruleagent.rules.signals.accounts import Suspicion
from ruleagent.rules.signals.behaviour import RECENT_SHARE, recent_share
from ruleagent.rules.signals.catalogue import (
    AGE,
    CATALOGUE,
    FIT,
    column_values,
    is_stored,
    missing_time_error,
    needs_time,
)
from ruleagent.rules.signals.columns import AGAINST_MEDIANS, GROUP_MEANS, OVER_EVENTS, listed_labels
from ruleagent.rules.signals.terms import Arithmetic, Column, Signal, Term, column_of

if TYPE_CHECKING:
    from ruleagent.rules.signals.in_duckdb import UnsampledTotals

# A text column with more distinct values is free text or an ID, and no category.
MOST_CATEGORIES = 50
# A column restates the time if their rank correlation is above this, on a sample of about so many rows.
_MOST_CORRELATION_WITH_TIME, _ROWS_TO_COMPARE = 0.95, 10_000
# A search reads every signal once, and those of its rules often. In a large log, only the latest are kept.
_MOST_CACHED_VALUES, _LEAST_CACHED_TERMS = 16_000_000, 8
# Of a side table's column, these are the column itself, or 0.
_REDUNDANT_SIGNALS = {"items": ("vs_item", "item_mean"), "users": ("vs_user", "user_mean")}


class SignalTable:
    """The values of columns and signals for a set of user-item pairs, each computed when first asked for.

    `losses` and `fit` train a model, so each is called only if its signals are read.
    With `rest`, these pairs are a sample's, and their signals are those of the whole log.
    """

    def __init__(
        self,
        pairs: Pairs,
        losses: Callable[[], Floats] | None = None,
        threads: int = 1,
        fit: Callable[[], Floats] | None = None,
        rest: "UnsampledTotals | None" = None,
        accounts: Suspicion | None = None,
    ) -> None:
        self.pairs = pairs
        self._losses = losses
        self._threads = threads
        self._fit = fit
        self._rest = rest
        self._accounts = accounts
        self._values: dict[Term, Values] = {}
        self._behaviour: dict[str, Floats] = {}

    def with_model(
        self, losses: Callable[[], Floats], fit: Callable[[], Floats], accounts: Suspicion | None
    ) -> "SignalTable":
        """A table of these pairs that also has the signals of a model. It shares the behaviour signals."""
        table = SignalTable(self.pairs, losses, self._threads, fit, self._rest, accounts)
        table._behaviour = self._behaviour
        return table

    def __len__(self) -> int:
        return len(self.pairs)

    @cached_property
    def loss_history(self) -> Floats:
        """Each pair's training loss at each snapshot of the reference model."""
        if self._losses is None:
            raise RuleAgentError("Loss history was read where no model gives it.")
        return self._losses()

    def release_loss_history(self) -> None:
        """Frees the memory of the loss history. The signals that were computed from it stay."""
        vars(self).pop("loss_history", None)

    def release_values(self) -> None:
        """Frees the memory of all cached values. Any that is read again is computed again."""
        self._values.clear()
        self._behaviour.clear()
        self.pairs.release_events()

    def values(self, term: Term) -> Values:
        """The term's value for each pair."""
        # The dictionary is in order of last use.
        if (values := self._values.get(term)) is not None:
            self._values[term] = self._values.pop(term, values)
            return values
        values = self._values[term] = self._compute(term)
        # A model's or a detector's signal costs too much to forget.
        forgettable = [own for own in list(self._values) if not is_stored(own)]
        for own in forgettable[: -max(_MOST_CACHED_VALUES // max(len(self), 1), _LEAST_CACHED_TERMS)]:
            self._values.pop(own, None)
        return values

    def _compute(self, term: Term) -> Values:
        if isinstance(term, Column):
            return self.pairs.latest_values(self.event_values(term))
        if isinstance(term, Arithmetic):
            return Numbers(calculate(term, self._numeric_values))
        own = np.asarray(self._compute_signal(term), np.float64)
        return Numbers(self._rest.correct_signal(term, own, self.pairs) if self._rest else own)

    def event_values(self, column: Column) -> Values:
        """A column's value at each event, before a pair's events are reduced to one."""
        return column_values(self.pairs.events, column)

    def _numeric_values(self, term: Column | Signal) -> Floats:
        """The term's value for each pair as a number. A column of text is cast first."""
        if isinstance(term, Column) and isinstance(cells := self.event_values(term), Texts):
            return self.pairs.latest(as_numbers(cells).values)
        return as_numbers(self.values(term)).values

    def varies_within_pairs(self, column: Column) -> bool:
        """Whether the events of some pair differ in this column."""
        has_repeats = len(self.pairs) < len(self.pairs.events)
        return has_repeats and self.pairs.varies(self.event_values(column))

    def unused_columns(self, ignored: Collection[str]) -> dict[str, str]:
        """The columns that have no role and that a search passes over, each with the reason."""
        events = self.pairs.events
        barred = dict.fromkeys(events.title_columns, "the items' titles") | dict.fromkeys(ignored, "ignored")
        return {
            name: why
            for name, values in events.columns.items()
            if name not in events.roles.names
            if (why := barred.get(name) or _why_not_searchable(values, events.times))
        }

    def searchable(self, ignored: Collection[str]) -> list[Term]:
        """The terms that a search may use on this log: its own columns first, as they read best."""
        events = self.pairs.events
        terms: list[Term] = []
        unused = self.unused_columns(ignored)
        for name, values in events.columns.items():
            if name in unused or name in events.roles.names:
                continue
            column = Column(name)
            terms.append(column)
            if isinstance(values, Numbers):
                forms = GROUP_MEANS if values.boolean else (*AGAINST_MEDIANS, *GROUP_MEANS)
                over_events = OVER_EVENTS if self.varies_within_pairs(column) and not values.boolean else ()
                redundant = _REDUNDANT_SIGNALS[events.origins[name].side] if name in events.origins else ()
                terms += [Signal(form, (column,)) for form in over_events + forms if form not in redundant]
        for needs in ("log", "losses") if events.times is None else ("log", "time", "losses"):
            offered = (signal for signal in CATALOGUE.values() if signal.needs == needs)
            terms += [Signal(signal.name, given) for signal in offered for given in signal.searched_with]
        return terms

    def _compute_signal(self, signal: Signal) -> Floats:
        """A signal's value for each pair, from the source that its entry in the catalogue names."""
        if signal == FIT:
            if self._fit is None:
                raise RuleAgentError("The signal fit was read where no model gives it.")
            return self._fit()
        definition = CATALOGUE[signal.name]
        if needs_time(signal) and self.pairs.events.times is None:
            raise missing_time_error(signal.name)
        if definition.needs == "accounts":
            if self._accounts is None:
                raise RuleAgentError("An account's suspicion was read where no detector gives it.")
            return self._accounts(signal, self.pairs.user_ids)[self.pairs.interactions.users]
        if signal.name == RECENT_SHARE:
            (days,) = signal.arguments
            assert isinstance(days, float | int)
            return recent_share(self._numeric_values(AGE), self.pairs.interactions.items, days)
        if definition.formula is None:
            if signal.name not in self._behaviour:
                # DuckDB and sqlglot are slow to load, and conditions on columns need neither.
                from ruleagent.rules.signals.in_duckdb import behaviour_signals

                if len(found := behaviour_signals(self.pairs, self._threads, signal.name)) == 1:
                    return found[signal.name]
                self._behaviour |= found
            return self._behaviour[signal.name]
        if column := column_of(signal):
            return definition.formula(as_numbers(self.event_values(column)).values, self.pairs)
        return definition.formula(self.loss_history, self.pairs.interactions, *signal.arguments)


def _why_not_searchable(values: Values, times: Ints | None) -> str | None:
    """Why a search should pass over a column: it is constant, free text, or a stand-in for the time."""
    cells = values.codes if isinstance(values, Texts) else values.values
    if values.missing.all():
        return "empty"
    if (cells == cells[0]).all():
        return "the same in every row"
    if isinstance(values, Numbers):
        like_time = times is not None and _rises_with_time(values, times)
        return "it rises with the time, which age_days covers" if like_time else None
    if len(values.labels) < MOST_CATEGORIES:
        return None
    distinct = np.count_nonzero(np.bincount(values.codes + 1))
    if distinct > MOST_CATEGORIES and not listed_labels(values, MOST_CATEGORIES):
        return f"text with {distinct:,} values, over the {MOST_CATEGORIES} of a category"
    return None


def _rises_with_time(values: Numbers, times: Ints) -> bool:
    """Whether a column follows the time, as a serial number does. A rule on it would be stale by tomorrow."""
    some = np.flatnonzero(~values.missing)
    some = some[:: len(some) // _ROWS_TO_COMPARE + 1]
    both = (values.values[some], times[some].astype(float))
    own, clock = (rank_within(numbers, np.zeros_like(some)) - 0.5 for numbers in both)
    return bool(own @ clock > _MOST_CORRELATION_WITH_TIME * np.sqrt((own @ own) * (clock @ clock)))
