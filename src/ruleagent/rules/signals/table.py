"""The signals of one set of pairs, each computed when first asked for."""

from collections.abc import Callable, Collection
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from ruleagent.core.arrays import Floats, Ints, rank_within
from ruleagent.core.errors import InputError, RuleAgentError
from ruleagent.logs.casts import as_numbers
from ruleagent.logs.events import Pairs
from ruleagent.logs.values import Numbers, Texts, Values
from ruleagent.rules.signals.accounts import AccountSignals
from ruleagent.rules.signals.behaviour import RECENT_SHARE, recent_share
from ruleagent.rules.signals.catalogue import (
    AGE,
    BARE_NAMES,
    CATALOGUE,
    FIT,
    absent_column,
    needs_time,
    no_time_for,
)
from ruleagent.rules.signals.columns import AGAINST_MEDIANS, GROUP_MEANS, OVER_EVENTS, listed_labels
from ruleagent.rules.signals.terms import Arithmetic, Column, Signal, Term, column_of

if TYPE_CHECKING:
    from ruleagent.rules.signals.in_duckdb import Rest


# MERGED Arithmetic on the values of pairs, or of rows.

# From here on a number counts as missing, on every engine.
TOO_LARGE = 1e308
_OPERATIONS = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide}


def calculated(whole: Arithmetic, numbers_of: Callable[[Column | Signal], Floats]) -> Numbers:
    def walk(term: Term | float) -> Floats:
        if isinstance(term, Arithmetic):
            left, right = walk(term.left), walk(term.right)
            right = np.where(right == 0, np.nan, right) if term.sign == "/" else right
            return np.asarray(_OPERATIONS[term.sign](left, right))
        return numbers_of(term) if isinstance(term, Column | Signal) else np.array(term)

    with np.errstate(all="ignore"):
        result = walk(whole)
        return Numbers(np.where(np.abs(result) < TOO_LARGE, result, np.nan))


MOST_CATEGORIES = 50
# A rank correlation with the time, on about so many rows.
_LIKE_THE_CLOCK, _ROWS_TO_COMPARE = 0.95, 10_000
# Of a side table's column, these are the column itself, or 0.
_IDLE_FORMS = {"items": ("vs_item", "item_mean"), "users": ("vs_user", "user_mean")}


class SignalTable:
    def __init__(
        self,
        pairs: Pairs,
        losses: Callable[[], Floats] | None = None,
        threads: int = 1,
        fit: Callable[[], Floats] | None = None,
        rest: "Rest | None" = None,
        accounts: AccountSignals | None = None,
    ) -> None:
        """`losses` and `fit` train a model, so each is called only if its signals are read.

        With `rest`, these pairs are a sample's, and their signals are those of the whole log.
        """
        self.pairs = pairs
        self._losses = losses
        self._threads = threads
        self._fit = fit
        self._rest = rest
        self._accounts = accounts or AccountSignals(pairs)
        self._values: dict[Term, Values] = {}
        self._behaviour: dict[str, Floats] = {}

    def with_model(
        self, losses: Callable[[], Floats], fit: Callable[[], Floats], accounts: AccountSignals | None
    ) -> "SignalTable":
        """The same signals, and those that take a model. What is computed already is shared."""
        table = SignalTable(self.pairs, losses, self._threads, fit, self._rest, accounts)
        table._behaviour = self._behaviour
        return table

    def __len__(self) -> int:
        return len(self.pairs)

    @cached_property
    def loss_history(self) -> Floats:
        if self._losses is None:
            raise RuleAgentError("Loss history was read where no model gives it.")
        return self._losses()

    def release_loss_history(self) -> None:
        """The signals that were computed from it stay."""
        vars(self).pop("loss_history", None)

    def release_values(self) -> None:
        """Any that is read again is computed again."""
        self._values, self._behaviour = {}, {}

    def values(self, term: Term) -> Values:
        if term not in self._values:
            if isinstance(term, Column):
                self._values[term] = self.pairs.latest_values(self.event_values(term))
            elif isinstance(term, Arithmetic):
                self._values[term] = calculated(term, self._numbers)
            else:
                own = np.asarray(self._compute(term), np.float64)
                self._values[term] = Numbers(self._rest.joined(term, own, self.pairs) if self._rest else own)
        return self._values[term]

    def event_values(self, column: Column) -> Values:
        if (values := self.pairs.events.column(column.name)) is None:
            raise absent_column(column.name, self.pairs.events.columns, BARE_NAMES)
        return values

    def _numbers(self, term: Column | Signal) -> Floats:
        if isinstance(values := self.values(term), Numbers):
            return values.values
        assert isinstance(term, Column)
        return self.pairs.latest(as_numbers(self.event_values(term)).values)

    def varies_within_pairs(self, column: Column) -> bool:
        return len(self.pairs) < len(self.pairs.events) and bool(
            self.pairs.varies(self.event_values(column)).any()
        )

    def unused_columns(self, ignored: Collection[str]) -> dict[str, str]:
        """Those that have no role and that a search passes over, each with why."""
        events = self.pairs.events
        others = {name: values for name, values in events.columns.items() if name not in events.roles.names}
        barred = dict.fromkeys(events.title_columns, "the items' titles") | dict.fromkeys(ignored, "ignored")
        found = {
            name: barred.get(name) or _objection(values, events.times) for name, values in others.items()
        }
        return {name: why for name, why in found.items() if why}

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
                idle = _IDLE_FORMS[events.origins[name].side] if name in events.origins else ()
                terms += [Signal(form, (column,)) for form in (*over_events, *forms) if form not in idle]
        available = ("log", "losses") if events.times is None else ("log", "time", "losses")
        for needs in available:
            for signal in CATALOGUE.values():
                if signal.needs == needs:
                    terms += [Signal(signal.name, arguments) for arguments in signal.searched_with]
        return terms

    def _compute(self, signal: Signal) -> Floats:
        if signal == FIT:
            if self._fit is None:
                raise RuleAgentError("The signal fit was read where no model gives it.")
            return self._fit()
        definition = CATALOGUE[signal.name]
        if needs_time(signal) and self.pairs.events.times is None:
            raise no_time_for(signal.name)
        if definition.needs == "accounts":
            if (ratings := column_of(signal)) and isinstance(self.event_values(ratings), Texts):
                raise InputError(f"{ratings.name} holds text, so it is no rating.")
            return self._accounts.on(self.pairs, signal)
        if signal.name == RECENT_SHARE:
            ages, (days,) = self.values(AGE), signal.arguments
            assert isinstance(ages, Numbers) and isinstance(days, float | int)
            return recent_share(ages.values, self.pairs.interactions.items, days)
        if definition.formula is None:
            if signal.name not in self._behaviour:
                # DuckDB and sqlglot are slow to load, and conditions on columns need neither.
                from ruleagent.rules.signals.in_duckdb import behaviour_signals

                self._behaviour |= behaviour_signals(self.pairs, self._threads, signal.name)
            return self._behaviour[signal.name]
        match signal.arguments:
            case (Column() as column,):
                return definition.formula(as_numbers(self.event_values(column)).values, self.pairs)
        return definition.formula(self.loss_history, self.pairs.interactions, *signal.arguments)


def _objection(values: Values, times: Ints | None) -> str | None:
    distinct = len(np.unique(values.codes if isinstance(values, Texts) else values.values))
    if distinct <= 1:
        return "empty" if values.missing.all() else "the same in every row"
    if (
        isinstance(values, Texts)
        and distinct > MOST_CATEGORIES
        and not listed_labels(values, MOST_CATEGORIES)
    ):
        return f"text with {distinct:,} values, over the {MOST_CATEGORIES} of a category"
    return "it rises with the time, which age_days covers" if _follows_the_clock(values, times) else None


def _follows_the_clock(values: Values, times: Ints | None) -> bool:
    """As a date or a serial number does. A rule on it would stand in for age, and go stale by tomorrow."""
    if times is None or isinstance(values, Texts):
        return False
    some = np.flatnonzero(~values.missing)
    some = some[:: len(some) // _ROWS_TO_COMPARE + 1]
    both = (values.values[some], times[some].astype(float))
    own, clock = (rank_within(each, np.zeros_like(some)) - 0.5 for each in both)
    return bool(own @ clock > _LIKE_THE_CLOCK * np.sqrt((own @ own) * (clock @ clock)))
