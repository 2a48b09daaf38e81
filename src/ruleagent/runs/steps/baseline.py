"""The rules that the user has today, as an arm of the verdict.

Their `derive` and `keep` hold for that arm alone, so naming a baseline changes nothing else in a run.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from ruleagent.core.arrays import Floats, Mask
from ruleagent.core.errors import InputError
from ruleagent.core.settings import Settings
from ruleagent.logs.derive import derive_column, parse_formula
from ruleagent.logs.events import Events, Pairs
from ruleagent.models import model_for
from ruleagent.rules.conditions import comparisons, read_losses
from ruleagent.rules.judgement import judge
from ruleagent.rules.matching import PairMatcher, RowMatcher, require_types
from ruleagent.rules.named_values import conditions_of
from ruleagent.rules.parser import parse_condition
from ruleagent.rules.schema import Columns, RuleSet, conditions_in
from ruleagent.rules.signals.catalogue import needs_model
from ruleagent.rules.signals.in_duckdb import Rest
from ruleagent.rules.signals.table import SignalTable
from ruleagent.runs.steps.notes import require_usable_rules
from ruleagent.runs.steps.prepare import PlainModel, Prepared
from ruleagent.runs.steps.splitting import rest_in_memory, sample_of_spark


def require_usable_baseline(prepared: Prepared) -> None:
    """It trains nothing, so that a mistake in the file does not cost a search."""
    if (baseline := prepared.request.baseline) is None:
        return
    split, conditions = prepared.split, conditions_in(baseline.rules)
    with _blaming_the_baseline():
        if baseline.columns is not None:
            _require_same_roles(baseline.columns, prepared.inputs.pairs.events)
        if baseline.reference is not None and read_losses(conditions):
            model_for(baseline.reference)
        events, _ = _events_as_it_reads(baseline, prepared.settings, prepared.inputs.pairs.events)
        prepared.reporter.note(
            *require_types(conditions_of(baseline.model_copy(update={"target": None})), events)
        )
        rest_beside = _rest_as_it_reads(baseline, prepared)
        for pairs in (fold.pairs for fold in (*split.tuning, *split.test)):
            own, _ = _pairs_as_it_reads(baseline, prepared.settings, pairs)
            matcher = PairMatcher(SignalTable(own, threads=prepared.workers.threads, rest=rest_beside(pairs)))
            require_usable_rules(baseline.rules, matcher)
            if not any(needs_model(each.term) for condition in conditions for each in comparisons(condition)):
                _weights(baseline, matcher)


def baseline_weights(baseline: RuleSet, prepared: Prepared, plain: PlainModel) -> list[list[Floats]]:
    """Of the tuning folds, and of the test folds. A pair that its `keep` leaves no row of has weight 0."""

    def weigh(pairs: Pairs) -> Floats:
        own, kept = _pairs_as_it_reads(baseline, prepared.settings, pairs)
        weights = np.zeros(len(pairs))
        signals = SignalTable(own, threads=prepared.workers.threads, rest=rest_beside(pairs))
        # Both numberings follow the order of the IDs.
        weights[kept] = _weights(baseline, source.completed(PairMatcher(signals)))
        return weights

    with _blaming_the_baseline():
        rest_beside = _rest_as_it_reads(baseline, prepared)
        source = replace(plain, reference=baseline.reference or plain.reference)
        parts = (prepared.split.tuning, prepared.split.test)
        return [plain.workers.map(weigh, [fold.pairs for fold in folds]) for folds in parts]


def _rest_as_it_reads(baseline: RuleSet, prepared: Prepared) -> Callable[[Pairs], Rest | None]:
    split, settings, inputs = prepared.split, prepared.settings, prepared.inputs
    if not split.sample.partial or (baseline.keep, baseline.derive) == (settings.keep, settings.derive):
        return split.rest_beside
    events, kept = _events_as_it_reads(baseline, settings, inputs.pairs.events)
    if split.sample.chosen is not None:
        sample = replace(split.sample, rest=rest_in_memory(events, kept & ~split.sample.chosen))
    else:
        keep = " and ".join(f"({each})" for each in dict.fromkeys((settings.keep, baseline.keep)) if each)
        derive = {parse_formula(each).name: each for each in (*settings.derive, *baseline.derive)}
        reading = settings.model_copy(update={"keep": keep or None, "derive": tuple(derive.values())})
        sample = sample_of_spark(inputs, events, reading)
    return replace(split, sample=sample).rest_beside


def _weights(baseline: RuleSet, matcher: PairMatcher) -> Floats:
    weights = judge(baseline.rules, matcher).weights
    if not weights.any():
        raise InputError("Its rules give every pair weight 0, which leaves nothing to train on.")
    return weights


def _pairs_as_it_reads(baseline: RuleSet, settings: Settings, pairs: Pairs) -> tuple[Pairs, Mask]:
    """The pairs with its columns and without the rows that it skips, and which of `pairs` those are."""
    events, kept = _events_as_it_reads(baseline, settings, pairs.events)
    return Pairs(events.where(kept)), pairs.any_event(kept)


def _events_as_it_reads(baseline: RuleSet, settings: Settings, events: Events) -> tuple[Events, Mask]:
    redefined = _derived(settings.derive) & _derived(baseline.derive)
    columns = {name: values for name, values in events.columns.items() if name not in redefined}
    for definition in baseline.derive:
        name, values = derive_column(definition, columns, len(events))
        columns[name] = values
    events, kept = replace(events, columns=columns), np.ones(len(events), bool)
    # The run's own `keep` has been applied, and a percentile in it would cut a second time.
    applied = baseline.keep == settings.keep and (not redefined or baseline.derive == settings.derive)
    if baseline.keep is not None and not applied:
        kept = RowMatcher(events).mask(parse_condition(baseline.keep, columns_only=True))
        if not kept.any():
            raise InputError(f"Its keep, {baseline.keep}, matches no training row.")
    return events, kept


def _derived(definitions: tuple[str, ...]) -> set[str]:
    return {parse_formula(definition).name for definition in definitions}


def _require_same_roles(remembered: Columns, events: Events) -> None:
    """A column that this log lacks may only have been renamed."""
    for role in ("user", "item", "time"):
        theirs, ours = getattr(remembered, role), getattr(events.roles, role)
        if theirs in events.columns and ours not in (theirs, None):
            raise InputError(
                f"Its {role} column is {theirs!r}, but this run's is {ours!r}. "
                f"Pass --{role}-col, or change 'columns' in the file."
            )


@contextmanager
def _blaming_the_baseline() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError("Cannot use the baseline. ", error.message) from None
