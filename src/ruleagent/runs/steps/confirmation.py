"""Confirms rules that were learned on a sample of users: trains on all users, and scores the others."""

from dataclasses import replace
from functools import partial

import numpy as np

from ruleagent.backtest.folds import Fold
from ruleagent.backtest.gate import ChangeKind
from ruleagent.backtest.trials import Trials
from ruleagent.backtest.windows import events_during
from ruleagent.core.arrays import Ints
from ruleagent.core.errors import Message, Private
from ruleagent.core.random_streams import stream_key
from ruleagent.logs.events import Events, Pairs
from ruleagent.logs.splits import TRAIN, VALID, split_events
from ruleagent.rules.editing import renumbered, without_factors
from ruleagent.rules.schema import RuleSet, paths
from ruleagent.runs.steps.prepare import PreparedRun
from ruleagent.runs.steps.sampling import Sample
from ruleagent.runs.steps.search import SearchResult, build_rule_set
from ruleagent.runs.steps.splitting import LEAST_SCORED_USERS, Split
from ruleagent.runs.steps.whole_log import whole_training_pairs

# Bounds the cost of ranking.
_MOST_USERS = 30_000


def confirm_on_whole_log(found: SearchResult) -> SearchResult:
    """If the rules were learned on a sample of the users, keeps only those that hold on the whole log."""
    prepared = found.plain.prepared
    if not found.rules or (prepared.split.sample.chosen is None and prepared.inputs.large is None):
        return found
    prepared.reporter.tell("doing", "Confirming the rules on the whole log")
    found.plain.release_signals()
    if prepared.inputs.large is None:
        fold = fold_in_memory(prepared.split)
    else:
        fold = fold_on_disk(prepared, build_rule_set(found.plain, found.rules))
    if fold.holdout.scored_users < LEAST_SCORED_USERS:
        prepared.reporter.note("Too few users outside the sample can be scored to confirm the rules on them.")
        return found
    holdout = fold.holdout.sample_users(_MOST_USERS, stream_key(prepared.settings.seed, "whole log"))
    return confirm_rules_on_fold(found, replace(fold, holdout=holdout))


def confirm_rules_on_fold(found: SearchResult, fold: Fold) -> SearchResult:
    """Tests rules on a fold: drops each top-level one that adds nothing, and all unless they beat none."""
    plain, prepared, learned = found.plain, found.plain.prepared, found.weighting
    rules, backbone, seed = learned.rules, plain.backbone, prepared.settings.seed
    # A training that is cut short favours weights that only speed it up.
    effort = replace(prepared.effort, confirming_epochs=backbone.with_losses.epochs, runs_from_scratch=1)
    if prepared.inputs.large is None:
        fold = replace(fold, matcher=plain.add_model_signals(fold.matcher))
    workers = plain.workers.limit_jobs(1 if prepared.inputs.large else None)
    trials = Trials([fold], [fold], backbone.for_search, 0, seed, workers, effort)
    prepared.reporter.tell("doing", "Confirming the rules: tuning the model under them")
    trials.start_from(trials.tuned(learned))
    for number, rule in enumerate(reversed(rules), 1):
        prepared.reporter.tell("doing", f"Confirming the rules: leaving one out, {number} of {len(rules)}")
        ids = {path[-1].id for path in paths((rule,))}
        fewer = trials.in_force.edited(partial(without_factors, ids=ids))
        if trials.judge(fewer, ChangeKind.SIMPLIFICATION, 1)[1] is None:
            trials.adopt(fewer)
    kept = trials.in_force
    prepared.reporter.tell("doing", "Confirming the rules: tuning the model without any")
    trials.start_from(trials.tuned(replace(learned, rules=())))
    if not kept.rules or trials.judge(kept, ChangeKind.LEARNED, 1)[1]:
        kept = trials.in_force
    for rule in (rule for rule in rules if rule not in kept.rules):
        subject = f"the curve on {rule.by}" if rule.by else rule.when or rule.label or f"rule {rule.id}"
        prepared.reporter.note(
            Message(
                "Dropped a rule that held on the sample, but not on the whole log: ", Private(subject), "."
            )
        )
    counts = {"training_pairs": len(fold.pairs), "rules_dropped": len(rules) - len(kept.rules)}
    return replace(
        found, rules=renumbered(kept.rules), whole_log=counts, refit_settings=kept.als or kept.settings
    )


def fold_in_memory(split: Split) -> Fold:
    """A fold that trains on every user's training pairs and scores users outside the sample."""
    inputs, seed = split.inputs, split.settings.seed
    events, chosen, given = inputs.pairs.events, split.sample.chosen, inputs.valid
    assert chosen is not None
    if period := split.validation[0].holdout.period:
        train, held = events.known_times <= period[0], events_during(events, period)
    else:
        part = split_events(inputs.pairs, split.kind, seed, valid=given is None, test=not inputs.test)
        assert split.parts is not None
        part[chosen] = split.parts
        train = part == TRAIN
        held = events.where(part == VALID) if given is None else given.events()
    # All users' rows are here, so no signal needs the totals of others.
    whole = replace(split, sample=Sample(inputs.pairs), dropped={})
    return whole.fold(
        whole.training_matcher(inputs.pairs, train),
        held.where(~split.sample.is_sampled(held)),
        split.cleaning.flagged,
    )


def fold_on_disk(prepared: PreparedRun, rules: RuleSet) -> Fold:
    """The same fold of a log on disk. Its matcher knows only what these rules read."""
    split, objective = prepared.split, prepared.split.objective
    cutoff = split.cutoff_of(split.train)
    held, not_training = _held_out_rows(prepared, cutoff)
    matcher, dropped = whole_training_pairs(prepared, rules, cutoff, not_training)
    return objective.fold(matcher, split.cleaning.kept(held), None, None, dropped)


def _held_out_rows(prepared: PreparedRun, cutoff: int | None) -> tuple[Events, Ints]:
    """Enough validation events of users outside the sample.

    Without a `cutoff`, it also gives the places in the log of the rows that may not be trained on.
    """
    split, large, seed = prepared.split, prepared.large_log, prepared.settings.seed
    period = split.validation[0].holdout.period
    end = period[1] if period else split.cutoff_of(split.train_and_valid)

    def divide(events: Events, rows: Ints) -> tuple[Events, Ints]:
        if cutoff is not None and end is not None:
            return events_during(events, (cutoff, end)), rows[:0]
        part = split_events(Pairs(events), split.kind, seed)
        return events.where(part == VALID), rows[part != TRAIN]

    held: Events | None = None
    places: list[Ints] = [np.zeros(0, np.int64)]
    for events, rows in large.map("Choosing users to confirm the rules on", divide, outside_sample=True):
        held, places = events if held is None else held.concat(events, "the log"), [*places, rows]
        # Twice as many, as some have nothing to be scored on.
        if np.count_nonzero(np.bincount(held.users.codes)) >= 2 * _MOST_USERS:
            break
    sampled = prepared.inputs.pairs.events
    held = sampled.where(np.zeros(len(sampled), bool)) if held is None else held
    if cutoff is None:
        places.append(large.sample_rows[prepared.inputs.log.usable][split.parts != TRAIN])
    return held, np.concatenate(places)
