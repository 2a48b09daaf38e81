"""What the user is told of a log and a request: notes, and refusals where nothing could be measured."""

from collections.abc import Iterator

import numpy as np

from ruleagent.backtest.windows import NO_BACKTEST
from ruleagent.core.errors import InputError, Message, Private, private_list, shell_quoted
from ruleagent.logs.events import Events
from ruleagent.logs.log import Log, notes_on_skipped
from ruleagent.logs.times import as_iso, end_of_log, notes_on_strays
from ruleagent.logs.values import Numbers
from ruleagent.rules.conditions import Condition, comparisons, signals_in, terms_in
from ruleagent.rules.editing import Tree
from ruleagent.rules.judgement import Judgement
from ruleagent.rules.matching import PairMatcher, RowMatcher
from ruleagent.rules.named_values import notes_on_unmatched, suggest_target, unmatched_values
from ruleagent.rules.schema import conditions_in
from ruleagent.rules.signals.catalogue import (
    BARE_NAMES,
    is_stored,
    missing_time_error,
    needs_time,
    write_term,
)
from ruleagent.rules.signals.terms import Column, columns_of, operands
from ruleagent.rules.types import resolve_types
from ruleagent.runs.steps.inputs import Inputs
from ruleagent.runs.steps.splitting import LEAST_SCORED_USERS, Split, pooled_counts

# These decide only whether a note is shown. With fewer scored users or pairs a user, results are rough.
_FEW_SCORED_USERS, _FEW_PAIRS = 100, 4
# A target that matches a share of the pairs outside these bounds tells few of them apart.
_NEARLY_NONE, _NEARLY_ALL = 0.02, 0.98
# How far a rule's share of pairs, or a curve's mean factor, may differ between training pairs and all pairs.
_NOTABLE_SHIFT, _NOTABLE_RATIO = 0.1, 2


def describe_inputs(inputs: Inputs) -> str:
    """One line that says what was read: the log's name, its counts and its columns' roles."""
    facts = inputs.describe()
    roles = ", ".join(f"{role} = {name}" for role, name in facts["columns"].items() if name is not None)
    counts = "{rows:,} rows, {users:,} users, {items:,} items, {pairs:,} pairs".format(**facts)
    return f"Read {inputs.log.raw.name}: {counts} ({roles})."


def describe_split(split: Split) -> str | None:
    """One line that describes a backtest's windows, or why there are none. None for any other split."""
    if split.fell_back:
        return f"{NO_BACKTEST}. Each user's latest pairs are held out instead."
    if (period := split.validation[-1].holdout.period) is None:
        return None
    test = f"{len(split.test)} for the test" if split.test[0].holdout.period else "the given test rows"
    return (
        f"Backtest with a horizon of {split.horizon}, from {as_iso(period[0])[:10]}: "
        f"{len(split.validation)} window(s) for validation, and then {test}."
    )


def notes_on_inputs(split: Split) -> Iterator[str]:
    """All warnings on the log, its split and the target."""
    inputs, horizon = split.inputs, split.settings.horizon
    for log in filter(None, (inputs.log, inputs.valid, inputs.test)):
        yield from (*log.notes, *inputs.large.notes()) if inputs.large else notes_on_reading(log)
    if (times := inputs.pairs.events.times) is not None:
        end = end_of_log(times)
        yield from notes_on_strays(int((times > end).sum()), end, int(times.max()))
        if times.min() == times.max():
            yield _equal_times_message(inputs.pairs.events)
    for name in inputs.pairs.events.columns:
        if name in BARE_NAMES:
            yield f'{name} is both a column and a signal. In a rule, the column is written "{name}".'
    if horizon and split.horizon not in (horizon, None):
        yield f"The log has no room for four windows of {horizon}, so they are {split.horizon} long."
    yield from _notes_on_sample(inputs, split)
    yield from _notes_on_target(inputs)
    yield from _notes_on_size(inputs, split)


def notes_on_reading(log: Log) -> Iterator[str]:
    """The warnings from reading one log, and a note on any rows that were skipped."""
    yield from log.notes
    yield from notes_on_skipped(log.raw.name, log.skipped_by_cause(), log.first_skipped())


def _equal_times_message(events: Events) -> str:
    return f"The times in {events.roles.time!r} are all equal, so none is later. Pass --split random."


def _notes_on_sample(inputs: Inputs, split: Split) -> Iterator[str]:
    """A note that the run uses only a random sample of the users, if it does."""
    sample = split.sample
    if sample.chosen is not None:
        yield (
            f"The search and the verdict use a random {sample.pairs.interactions.n_users:,} of the "
            f"{inputs.pairs.interactions.n_users:,} users, with counts and averages from all of them. "
            "To use more, raise --max-search-pairs. For a verdict on them all, use train --rules."
        )
    elif inputs.large is not None:
        yield (
            "The log has more rows than --max-rows-in-memory, so it is kept on disk. The search and the "
            f"verdict use a random {len(sample.pairs.user_ids):,} of its {len(inputs.large.user_ids):,} "
            "users, with counts and averages from all of them. To use more, raise --max-search-pairs."
        )
    elif sample.partial:
        yield (
            f"This run is of a random {sample.share:.2%} of the Spark frame's users, with counts and "
            "averages from all of them. Its rows and its model are the sample's, and its rules are not "
            "confirmed on the whole frame. A sample breaks up rings of accounts. To weight every row, pass "
            "its rules and the frame to apply."
        )


def _notes_on_target(inputs: Inputs) -> Iterator[str]:
    """Suggests a target if there is none, or warns of one that is ambiguous or tells little apart."""
    if (target := inputs.objective.target) is None or inputs.on_target is None:
        if (hint := suggest_target(inputs.matcher)) is not None:
            text = Private(shell_quoted(str(hint)), columns_of(terms_in([hint])[0])[0].name)
            warning = "With no target, every held-out pair counts as good, noise included."
            yield Message(f"{warning} Try --target ", text, ".")
        return
    yield from notes_on_bare_columns([target], inputs.matcher)
    if not _NEARLY_NONE <= (share := inputs.on_target.mean()) <= _NEARLY_ALL:
        extent = "none" if share < _NEARLY_NONE else "all"
        effect = "there is little to score" if share < _NEARLY_NONE else "it changes little"
        yield f"Nearly {extent} of the pairs ({share:.1%}) match the target, so {effect}."


def _notes_on_size(inputs: Inputs, split: Split) -> Iterator[str]:
    """Warns if users have too few pairs, or if few of them can be scored."""
    if (short := (np.diff(inputs.pairs.interactions.offsets) < _FEW_PAIRS).mean()) > 0.5:
        yield (
            f"Most users ({short:.0%}) have under {_FEW_PAIRS} pairs, often too few to be scored. "
            "If they are sessions, name a more lasting ID with --user-col."
        )
    scored, in_test = (pooled_counts(folds)["scored_users"] for folds in (split.validation, split.test))
    users = split.sample.pairs.interactions.n_users
    if scored < LEAST_SCORED_USERS:
        yield f"Too few users can be scored in validation ({scored}) to train or to discover rules."
    elif scored < _FEW_SCORED_USERS:
        yield f"Only {scored} users can be scored in validation, so only large effects can be found."
    elif in_test < _FEW_SCORED_USERS and split.kind == "backtest":
        yield f"Only {in_test} users can be scored in the test windows, so the verdict is rough."
    elif in_test < users / 4 and split.kind != "backtest":
        yield f"Only {in_test:,} of {users:,} users can be scored in test; the verdict is about them alone."


def notes_on_bare_columns(conditions: list[Condition], matcher: PairMatcher) -> Iterator[str]:
    """Warns of each column that a condition reads with no aggregate, though it varies within pairs."""
    terms = [found.term for found in comparisons(*conditions, within_events=False)]
    for term in dict.fromkeys(operand for whole in terms for operand in operands(whole)):
        if isinstance(term, Column) and matcher.signals.varies_within_pairs(term):
            name, numeric = write_term(term), isinstance(matcher.values(term), Numbers)
            forms = f"min({name}), max({name}), sum({name}), " if numeric else ""
            yield (
                f"{name} varies within pairs, and on its own means the last event's value. "
                f"The alternatives are {forms}any({name} ...) and none({name} ...)."
            )


def notes_on_drift(searched: Judgement, final: Judgement, max_drop: float) -> list[str]:
    """Warns of rules that act otherwise on the whole log than on the pairs that they were judged on."""
    notes = [
        f"Rule {rule.id} covers {after.mean():.0%} of all pairs, but {before.mean():.0%} of the "
        "training pairs that it was judged on. The verdict may not carry over."
        for rule, before, after in zip(final.rules, searched.fires, final.fires, strict=True)
        if abs(after.mean() - before.mean()) > _NOTABLE_SHIFT
    ]
    # A curve may cover every pair of both, and still meet them at other places.
    for index in (index for index, rule in enumerate(final.rules) if rule.by):
        before, after = searched.mean_factor(index), final.mean_factor(index)
        if max(before, after) > _NOTABLE_RATIO * min(before, after):
            notes.append(
                f"Rule {final.rules[index].id} has a mean factor of {after:.2g} on all pairs, but "
                f"{before:.2g} on the training pairs that it was judged on. The verdict may not carry over."
            )
    if (dropped := (final.weights == 0).mean()) > max_drop:
        notes += [f"On the whole log the rules remove {dropped:.1%} of the pairs, which is over --max-drop."]
    return notes


def require_matching_target(inputs: Inputs, as_typed: str | None) -> None:
    """Refuses a target that matches no pair, and says what values the log has instead."""
    if (target := inputs.objective.target) and inputs.on_target is not None and not inputs.on_target.any():
        events = inputs.pairs.events
        notes = notes_on_unmatched(unmatched_values([target], RowMatcher(events)), events)
        values = (Message(note, " ") for note in notes or [_describe_values(target, inputs.matcher)])
        raise InputError(f"The target {as_typed!r} matches no pair. ", *values, "Loosen --target.")


def require_scored_users(split: Split) -> None:
    """Refuses a split in which too few users can be scored, and names the likely causes."""
    for name, folds in (("validation", split.validation), ("test", split.test)):
        counts = pooled_counts(folds)
        if (users := counts.pop("scored_users")) >= LEAST_SCORED_USERS:
            continue
        events = split.sample.pairs.events
        if split.kind != "random" and events.times is not None and not np.ptp(events.times):
            raise InputError(_equal_times_message(events))
        if counts.get("no_value") and not users:
            raise InputError(f"No hit in {name} has a --value above 0. Pass another, or leave it out.")
        del counts["scored_pairs"], counts["folds"]
        causes = [f"{count:,} {cause.replace('_', ' ')}" for cause, count in counts.items() if count]
        detail = f" (held-out pairs left out: {', '.join(causes)})" if causes else ""
        more = "Use more rows, with several items each, or"
        if split.sample.partial:
            more = "Raise --max-search-pairs, or use"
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
    """Refuses rules whose signals need what the log lacks, such as times, by computing those signals."""
    for signal in signals_in(conditions_in(rules)):
        if needs_time(signal) and matcher.events.times is None:
            raise missing_time_error(signal.name)
        if not is_stored(signal):
            matcher.values(signal)


def _describe_values(target: Condition, matcher: PairMatcher) -> str:
    """A sentence on the range or the typical values of the first term that the target tests."""
    first, roles = next(comparisons(target)), matcher.signals.pairs.events.roles
    name, columns = write_term(first.term), columns_of(first.term)
    source = columns[0].name if len(columns) == 1 else None
    dated = (
        "time" in resolve_types(first, roles).casts and not matcher.values(first.term, "time").missing.all()
    )
    values = matcher.values(first.term, "time" if dated else "cell")
    if values.missing.all():
        return f"{name} is empty."
    if isinstance(values, Numbers):
        least, most = np.nanmin(values.values), np.nanmax(values.values)
        ends = (as_iso(int(end))[:10] if dated else f"{end:g}" for end in (least, most))
        return Message(f"{name} runs from ", Private(" to ".join(ends), source), ".")
    examples = private_list(map(repr, values.labels[:6].to_pylist()), source)
    return Message(f"{name} has values such as ", examples, ".")
