"""The rules that the user has today, as an arm of the verdict.

Their `derive`, `keep` and drop rules hold for that arm alone, so a baseline changes nothing else in a run.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial

import numpy as np

from ruleagent.backtest.folds import Fold
from ruleagent.core.arrays import Floats, Mask
from ruleagent.core.errors import InputError
from ruleagent.core.settings import Settings
from ruleagent.logs.arithmetic import derive_column, parse_formula
from ruleagent.logs.events import Events, Pairs
from ruleagent.models import model_for
from ruleagent.rules.conditions import any_reads_losses, comparisons
from ruleagent.rules.dropping import dropped_by
from ruleagent.rules.judgement import NO_RULE, weights_of
from ruleagent.rules.matching import PairMatcher, RowMatcher, require_types
from ruleagent.rules.named_values import conditions_of
from ruleagent.rules.parser import parse_condition
from ruleagent.rules.schema import Columns, RuleSet, conditions_in
from ruleagent.rules.signals.catalogue import is_stored
from ruleagent.rules.signals.table import SignalTable
from ruleagent.runs.steps.notes import require_usable_rules
from ruleagent.runs.steps.prepare import PlainModel, PreparedRun
from ruleagent.runs.steps.sampling import rest_in_memory, sample_of_large_log, sample_of_spark


def require_usable_baseline(prepared: PreparedRun) -> None:
    """Refuses a baseline that does not fit the log. It trains nothing, so a mistake costs no search."""
    if (baseline := prepared.request.baseline) is None:
        return
    split, conditions = prepared.split, conditions_in(baseline.rules)
    with _prefixing_errors():
        if baseline.columns is not None:
            _require_same_roles(baseline.columns, prepared.inputs.pairs.events)
        if baseline.reference is not None and any_reads_losses(conditions):
            model_for(baseline.reference)
        events, _ = _events_for_baseline(baseline, prepared.settings, prepared.inputs.pairs.events)
        without_target = baseline.model_copy(update={"target": None})
        prepared.reporter.note(*require_types(conditions_of(without_target), events))
        match = _baseline_matching(baseline, prepared)
        for fold in (*split.tuning, *split.test):
            matcher, _ = match(fold.pairs)
            require_usable_rules(baseline.rules, matcher)
            if not any(is_stored(test.term) for test in comparisons(*conditions)):
                _nonzero_weights(baseline, matcher)


def baseline_weights(baseline: RuleSet, prepared: PreparedRun, plain: PlainModel) -> list[list[Floats]]:
    """The baseline's weights on the tuning folds and on the test folds. Pairs that it skips get 0."""

    def weigh(fold: Fold) -> Floats:
        matcher, kept = match(fold.pairs)
        weights = np.zeros(len(fold.pairs))
        # Both numberings follow the order of the IDs.
        weights[kept] = _nonzero_weights(baseline, source.add_model_signals(matcher))
        return weights

    with _prefixing_errors():
        match = _baseline_matching(baseline, prepared)
        source = replace(plain, reference=baseline.reference or plain.reference)
        return [plain.workers.map(weigh, folds) for folds in (prepared.split.tuning, prepared.split.test)]


def _baseline_matching(
    baseline: RuleSet, prepared: PreparedRun
) -> Callable[[Pairs], tuple[PairMatcher, Mask]]:
    """A function from pairs to a matcher on them as the baseline reads them, and which of them it keeps."""
    split, settings, inputs = prepared.split, prepared.settings, prepared.inputs
    # The users outside a sample must be read in the baseline's way too.
    if split.sample.partial and (baseline.keep, baseline.derive) != (settings.keep, settings.derive):
        events, kept = _events_for_baseline(baseline, settings, inputs.pairs.events)
        if split.sample.chosen is not None:
            sample = replace(split.sample, rest=rest_in_memory(events, kept & ~split.sample.chosen))
        elif inputs.large is not None:
            sample = sample_of_large_log(inputs, partial(_events_for_baseline, baseline, settings))
        else:
            keep = " and ".join(f"({text})" for text in dict.fromkeys((settings.keep, baseline.keep)) if text)
            derive = {parse_formula(text).name: text for text in (*settings.derive, *baseline.derive)}
            reading = settings.model_copy(update={"keep": keep or None, "derive": tuple(derive.values())})
            sample = sample_of_spark(inputs, events, reading)
        split = replace(split, sample=sample)

    assert split.cleaning.suspicion is not None
    accounts = cache(split.cleaning.suspicion.until)

    def match(pairs: Pairs) -> tuple[PairMatcher, Mask]:
        events, kept = _events_for_baseline(baseline, settings, pairs.events)
        kept[kept] = (
            dropped_by(baseline.drop, events.where(kept), accounts(split.cutoff_of(pairs))) == NO_RULE
        )
        if not kept.any():
            raise InputError("Its drop rules take every training row.")
        own, rest = Pairs(events.where(kept)), split.unsampled_aggregates(pairs)
        return PairMatcher(SignalTable(own, threads=settings.thread_count, rest=rest)), pairs.any_event(kept)

    return match


def _nonzero_weights(baseline: RuleSet, matcher: PairMatcher) -> Floats:
    """The baseline's weight for each pair. Refuses rules that make all of them 0."""
    weights = weights_of(baseline.rules, matcher)
    if not weights.any():
        raise InputError("Its rules give every pair weight 0, which leaves nothing to train on.")
    return weights


def _events_for_baseline(baseline: RuleSet, settings: Settings, events: Events) -> tuple[Events, Mask]:
    """The events with the baseline's derived columns, and a mask of those that its `keep` keeps."""
    redefined = _derived_names(settings.derive) & _derived_names(baseline.derive)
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


def _derived_names(definitions: tuple[str, ...]) -> set[str]:
    """The names of the columns that these `derive` formulas define."""
    return {parse_formula(definition).name for definition in definitions}


def _require_same_roles(remembered: Columns, events: Events) -> None:
    """Refuses a baseline whose user, item or time column is another of this log's columns."""
    for role in ("user", "item", "time"):
        theirs, ours = getattr(remembered, role), getattr(events.roles, role)
        if theirs in events.columns and ours not in (theirs, None):
            raise InputError(
                f"Its {role} column is {theirs!r}, but this run's is {ours!r}. "
                f"Pass --{role}-col, or change 'columns' in the file."
            )


@contextmanager
def _prefixing_errors() -> Iterator[None]:
    """Makes any `InputError` within say that the baseline is at fault."""
    try:
        yield
    except InputError as error:
        raise InputError("Cannot use the baseline. ", error.message) from None
