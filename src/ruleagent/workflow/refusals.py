"""Requests on which nothing could be measured. They are refused before any training."""

import numpy as np

from ruleagent.core.errors import InputError
from ruleagent.core.messages import Message, Private, listed
from ruleagent.data.times import as_iso
from ruleagent.data.values import Numbers
from ruleagent.rules.conditions import Condition, comparisons, signals_in
from ruleagent.rules.editing import Tree
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.named_values import notes_on_unmatched, unmatched
from ruleagent.rules.schema import conditions_in
from ruleagent.rules.types import typed
from ruleagent.signals.catalogue import needs_model, write_term
from ruleagent.signals.terms import columns_of
from ruleagent.workflow.notes import equal_times
from ruleagent.workflow.reading import Inputs
from ruleagent.workflow.splitting import LEAST_SCORED_USERS, Split, pooled_counts


def require_matching_target(inputs: Inputs, as_typed: str | None) -> None:
    if (
        (target := inputs.objective.target) is not None
        and inputs.on_target is not None
        and not inputs.on_target.any()
    ):
        notes = notes_on_unmatched(unmatched([target], inputs.pairs.events), inputs.pairs.events)
        values = (Message(each, " ") for each in notes or [_describe_values(target, inputs.matcher)])
        raise InputError(f"The target {as_typed!r} matches no pair. ", *values, "Loosen --target.")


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
    """Reading a signal raises if the log lacks what it takes, such as times."""
    for signal in signals_in(conditions_in(rules)):
        if not needs_model(signal):
            matcher.values(signal)


def _describe_values(target: Condition, matcher: PairMatcher) -> str:
    first, roles = next(comparisons(target)), matcher.signals.pairs.events.roles
    name, columns = write_term(first.term), columns_of(first.term)
    source = columns[0].name if len(columns) == 1 else None
    dated = "time" in typed(first, roles).casts and not matcher.values(first.term, "time").missing.all()
    values = matcher.values(first.term, "time" if dated else "cell")
    if values.missing.all():
        return f"{name} is empty."
    if isinstance(values, Numbers):
        ends = (
            as_iso(int(each))[:10] if dated else f"{each:g}"
            for each in (np.nanmin(values.values), np.nanmax(values.values))
        )
        return Message(f"{name} runs from ", Private(" to ".join(ends), source), ".")
    return Message(
        f"{name} has values such as ", listed(map(repr, values.labels[:6].to_pylist()), source), "."
    )
