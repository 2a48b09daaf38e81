"""Requests on which nothing could be measured. They are refused before any training."""

import numpy as np

from ruleagent.core.errors import InputError
from ruleagent.data.values import Numbers
from ruleagent.rules.conditions import Condition, comparisons
from ruleagent.rules.editing import Tree
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.named_values import notes_on_unmatched
from ruleagent.rules.schema import conditions_in
from ruleagent.signals.catalogue import needs_model, write_term
from ruleagent.signals.terms import operands
from ruleagent.workflow.notes import equal_times
from ruleagent.workflow.reading import Inputs
from ruleagent.workflow.splitting import LEAST_SCORED_USERS, Split, pooled_counts


def require_matching_target(inputs: Inputs, as_typed: str | None) -> None:
    if (
        (target := inputs.objective.target) is not None
        and inputs.on_target is not None
        and not inputs.on_target.any()
    ):
        events = inputs.log.rows
        unmatched = notes_on_unmatched([target], events.columns.get, events.roles.time)
        values = " ".join(unmatched) or _describe_values(target, inputs.matcher)
        raise InputError(f"The target {as_typed!r} matches no pair. {values} Loosen --target.")


def require_candidates(inputs: Inputs, split: Split) -> None:
    chosen = split.objective.candidate_items(inputs.matcher)
    if chosen is not None and not chosen.any():
        raise InputError(
            f"At the end of the log no item meets --candidates {split.objective.candidates}, "
            "so there would be nothing to recommend. Loosen it."
        )


def require_scored_users(split: Split) -> None:
    for name, folds in (("validation", split.validation), ("test", split.test)):
        counts = pooled_counts(folds)
        if (users := counts.pop("scored_users")) >= LEAST_SCORED_USERS:
            continue
        events = split.sample.pairs.events
        if split.kind != "random" and events.times is not None and not np.ptp(events.times):
            raise InputError(equal_times(events))
        if counts.get("no_value") and not users:
            raise InputError(f"No hit in {name} has a --value above 0. Pass another, or leave it out.")
        del counts["scored_pairs"], counts["folds"]
        causes = [f"{count:,} {cause.replace('_', ' ')}" for cause, count in counts.items() if count]
        detail = f" (held-out pairs left out: {', '.join(causes)})" if causes else ""
        more = (
            "Raise --max-search-pairs, or use"
            if split.sample.partial
            else "Use more rows, with several items each, or"
        )
        blamed = {
            "--horizon": split.horizon,
            "--candidates": split.objective.candidates,
            "--value": split.objective.value,
        }
        flags = ["--split", *(flag for flag, given in blamed.items() if given)]
        raise InputError(
            f"Too few rows to split: of {len(split.sample.pairs):,} pairs, only {users} "
            f"user(s) can be scored in {name}, and {LEAST_SCORED_USERS} are needed{detail}. "
            f"{more} another {', '.join(flags)} or --target."
        )


def require_usable_rules(rules: Tree, matcher: PairMatcher) -> None:
    """Evaluating a comparison raises if its column is missing, or of the wrong kind."""
    for condition in conditions_in(rules):
        for comparison in comparisons(condition):
            if not needs_model(comparison.term):
                matcher.mask(comparison)
                continue
            for term in operands(comparison.term):
                if not needs_model(term):
                    matcher.numbers(term, write_term(comparison.term))


def _describe_values(target: Condition, matcher: PairMatcher) -> str:
    first = next(comparisons(target))
    name = write_term(first.term)
    if first.times(matcher.signals.pairs.events.roles.time):
        times = matcher.times(first.term)
        if len(days := times[~np.isnan(times)].astype("datetime64[us]").astype("datetime64[D]")):
            return f"{name} runs from {days.min()} to {days.max()}."
    values = matcher.values(first.term)
    if values.missing.all():
        return f"{name} is empty."
    if isinstance(values, Numbers):
        return f"{name} runs from {np.nanmin(values.values):g} to {np.nanmax(values.values):g}."
    return f"{name} has values such as {', '.join(map(repr, values.labels[:6].to_pylist()))}."
