"""A fold: pairs to train on, and the later or held-out rows that count as hits."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from ruleagent.backtest.windows import Period
from ruleagent.core.arrays import Floats, Mask
from ruleagent.core.errors import InputError
from ruleagent.core.settings import Settings
from ruleagent.logs.events import Events, Interactions, Pairs
from ruleagent.logs.splits import Holdout
from ruleagent.rules.conditions import Comparison, Condition, OverEvents, signals_in
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.parser import parse_condition, parse_term
from ruleagent.rules.signals.catalogue import write_term
from ruleagent.rules.signals.columns import OVER_EVENTS
from ruleagent.rules.signals.table import SignalTable
from ruleagent.rules.signals.terms import Signal, Term, operands

# These depend on a pair's own rows alone, so a held-out pair has them too.
_OF_ONE_PAIR = (*OVER_EVENTS, "count")


@dataclass(frozen=True, eq=False)
class Fold:
    """One split of a log: training pairs that rules can be matched on, and the held-out pairs to score."""

    # On the training pairs, with their signals as of the cutoff.
    matcher: PairMatcher
    holdout: Holdout

    @property
    def pairs(self) -> Pairs:
        return self.matcher.signals.pairs


@dataclass(frozen=True)
class Objective:
    """What the user wants of a list: which held-out pairs are hits, for how much, and among which items."""

    target: Condition | None = None
    repeats: bool = False
    value: Term | None = None
    candidates: Condition | None = None

    @classmethod
    def of(cls, settings: Settings) -> "Objective":
        """Parses and checks `--target`, `--repeats`, `--value` and `--candidates`."""
        target = None if settings.target is None else parse_condition(settings.target, columns_only=True)
        value = None if settings.value is None else parse_term(settings.value)
        candidates = None if settings.candidates is None else parse_condition(settings.candidates)
        value_test = Comparison(value, ">", 0.0) if value else None
        for flag, condition in (("--target", target), ("--value", value_test)):
            for signal in (used for used in signals_in([condition]) if used.name not in _OF_ONE_PAIR):
                raise InputError(
                    f"{flag} cannot use {write_term(signal)}, which depends on other pairs. "
                    f"Use columns, with min, max, sum, count{', any or none' * (flag == '--target')}."
                )
        for signal in (used for used in signals_in([candidates]) if not used.name.startswith("item_")):
            raise InputError(
                f"--candidates cannot use {write_term(signal)}, which does not describe an item. "
                "Use columns, or signals such as item_age_days and item_pairs."
            )
        return cls(target, settings.repeats, value, candidates)

    def with_fixed_percentiles(self, seen: PairMatcher) -> "Objective":
        """A copy whose target has its percentiles fixed on these pairs, to mean the same in every fold."""
        return replace(self, target=self.target and seen.freeze_percentiles(self.target))

    def fold(
        self,
        train: PairMatcher,
        held_out: Events,
        flagged: pa.Array | None,
        period: Period | None = None,
        dropped: Events | None = None,
    ) -> Fold:
        """Builds a fold from training pairs and held-out events. The `flagged` accounts are not scored."""
        held = PairMatcher(SignalTable(Pairs(held_out)))
        holdout = Holdout.between(
            train.signals.pairs,
            held.signals.pairs,
            self.on_target(held),
            flagged,
            repeats=self.repeats,
            candidates=self.candidate_items(train),
            values=self.values(held),
            dropped=dropped,
        )
        return Fold(train, replace(holdout, period=period))

    def hidden_pairs(self, pairs: Pairs, dropped: Events | None) -> Interactions:
        """What is never recommended, unless repeats are: the pairs, and those of the rows `dropped`."""
        if self.repeats:
            return pairs.interactions.without_pairs()
        return pairs.interactions if dropped is None else pairs.including(dropped)

    def on_target(self, matcher: PairMatcher) -> Mask:
        """Which pairs meet the target. Without a target, all do."""
        count = len(matcher.signals)
        return matcher.mask(self.target) if self.target and count else np.ones(count, bool)

    def values(self, matcher: PairMatcher) -> Floats | None:
        """Each pair's `--value`. Under a target such as `any(event = 'buy')`, only those rows add up."""
        pairs = matcher.signals.pairs
        if self.value is None or not len(pairs):
            return None if self.value is None else np.zeros(0)
        if any(isinstance(operand, Signal) for operand in operands(self.value)):
            return matcher.numbers(self.value)
        amounts = np.nan_to_num(matcher.rows.numbers(self.value))
        if isinstance(self.target, OverEvents) and self.target.quantifier == "any":
            amounts = amounts * matcher.rows.mask(self.target.condition)
        # Rounded, or an order that was returned in full could be left with a last digit.
        return np.asarray(np.bincount(pairs.of_event, amounts, len(pairs)).round(9), float)

    def candidate_items(self, matcher: PairMatcher) -> Mask | None:
        """Which items meet `--candidates`, or None without it. A column is read at the item's latest row."""
        if self.candidates is None:
            return None
        pairs = matcher.signals.pairs
        times, last = pairs.events.times, pairs.last_event
        in_order = np.argsort(last) if times is None else np.lexsort((last, times[last]))
        chosen = np.zeros(pairs.interactions.n_items, np.int64)
        np.maximum.at(chosen, pairs.interactions.items[in_order], np.arange(len(pairs)))
        return np.asarray(matcher.mask(self.candidates)[in_order[chosen]])
