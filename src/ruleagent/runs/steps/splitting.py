"""A log as folds for validation and for the test: rolling windows, or one of the other splits."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from ruleagent.backtest.folds import Fold, Objective
from ruleagent.backtest.windows import NO_BACKTEST, Period, Windows, plan_windows
from ruleagent.core.arrays import Ints, Mask
from ruleagent.core.errors import InputError
from ruleagent.core.random_streams import generator, stream
from ruleagent.core.settings import Settings, SplitKind
from ruleagent.logs.events import Events, Pairs, positions
from ruleagent.logs.splits import TEST, TRAIN, VALID, clusters_of, inner_splits, sample_users, split_events
from ruleagent.logs.values import Numbers
from ruleagent.rules.conditions import Condition
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.signals.in_duckdb import Rest
from ruleagent.rules.signals.table import SignalTable
from ruleagent.runs.steps.inputs import Inputs

# MERGED The users that a search and its verdict work on: all, or a random sample with all their pairs.

# The users outside a sample, up to a time if one is given.
RestUntil = Callable[[int | None], Rest]


@dataclass(frozen=True, eq=False)
class Sample:
    pairs: Pairs
    # Of the log's users.
    share: float = 1
    rest: RestUntil | None = None
    # Which of the log's events it holds, unless it holds all that are in memory.
    chosen: Mask | None = None

    @property
    def partial(self) -> bool:
        return self.share < 1

    def cut(self, held_out: Events) -> Events:
        """The events of the sampled users."""
        return held_out if self.chosen is None else held_out.where(self.holds(held_out))

    def holds(self, events: Events) -> Mask:
        return (positions(events.users.labels, self.pairs.user_ids) >= 0)[events.users.codes]


def draw_sample(inputs: Inputs, settings: Settings, most_pairs: int | None) -> Sample:
    pairs, events = inputs.pairs, inputs.pairs.events
    if inputs.on_cluster is not None:
        return Sample(pairs) if inputs.left_on_cluster is None else sample_of_spark(inputs, events, settings)
    if most_pairs is None or len(pairs) <= most_pairs:
        return Sample(pairs)
    if (chosen := sample_users(pairs, most_pairs, settings.seed)).all():
        return Sample(pairs)
    some = Pairs(events.where(chosen))
    share = some.interactions.n_users / pairs.interactions.n_users
    return Sample(some, share, rest_in_memory(events, ~chosen), chosen)


def rest_in_memory(events: Events, left_out: Mask) -> RestUntil:
    # DuckDB and sqlglot are slow to load, and a log that is searched whole needs neither here.
    from ruleagent.rules.signals.in_duckdb import rest_of

    return cache(partial(rest_of, events, left_out, _numeric(events)))


def sample_of_spark(inputs: Inputs, events: Events, reading: Settings) -> Sample:
    """`events` are the sample's, with the columns that `reading` derives."""
    from ruleagent.scoring.sql.spark import rest_on_cluster

    assert inputs.on_cluster is not None
    frame, pairs, share = inputs.left_on_cluster, inputs.pairs, inputs.on_cluster.share
    numeric = [name for name in _numeric(events) if name not in events.origins]
    habits = {"date_order": inputs.log.reading.date_order, "decimal": inputs.log.reading.decimal}
    rest = partial(
        rest_on_cluster,
        frame,
        events.roles,
        reading.filled(habits),
        inputs.log.sides,
        numeric,
        pairs.item_ids,
    )
    return Sample(pairs, share, cache(rest))


def _numeric(events: Events) -> list[str]:
    numeric = (name for name, values in events.columns.items() if isinstance(values, Numbers))
    return [name for name in numeric if name not in events.roles.names]


LEAST_SCORED_USERS = 5
# With fewer distinct users in its validation windows, a backtest gives way, unless --split asks for one.
# Someone who names a horizon wants one too, so that takes fewer.
_LEAST_RETURNING_USERS, _WITH_HORIZON = 100, 20
# Settings are tuned on the latest windows, until they have this many users or training pairs.
_USERS_TO_TUNE, _PAIRS_TO_TUNE = 1500, 250_000
_PARTS_OF_VALIDATION = 4

# The IDs of the accounts that are flagged in a log as it stood at some time, or in the end.
Flagging = Callable[[int | None], pa.Array | None]


@dataclass(frozen=True, eq=False)
class Split:
    kind: SplitKind
    seed: int
    threads: int
    sample: Sample
    # What the last refit trains on: the log's events first, then those of any validation file.
    everything: Pairs
    objective: Objective
    # The latest first. The first has all the training pairs of the others.
    validation: list[Fold]
    # The oldest first. Only a backtest has more than one.
    test: list[Fold]
    # The accounts whose held-out pairs are not scored in validation.
    flagged: pa.Array | None
    # That of a backtest.
    horizon: str | None = None
    # For another split: the part of each of the sample's events.
    parts: Ints | None = None
    validation_was_given: bool = False
    # Whether this split stands in for a backtest, for which the log is too short or too few users return.
    fell_back: bool = False

    @property
    def target(self) -> Condition | None:
        return self.objective.target

    @property
    def train(self) -> Pairs:
        return self.validation[0].pairs

    @property
    def train_and_valid(self) -> Pairs:
        """All that precedes the test."""
        return self.test[0].pairs

    @cached_property
    def tuning(self) -> list[Fold]:
        """The first few of `validation`."""
        sizes = np.cumsum([(fold.holdout.scored_users, len(fold.pairs)) for fold in self.validation], axis=0)
        return self.validation[: 1 + int((sizes < (_USERS_TO_TUNE, _PAIRS_TO_TUNE)).all(axis=1).sum())]

    def search_folds(self, most_inner: int | None = None) -> list[Fold]:
        """`validation`, and unless it is a backtest's, up to so many folds cut from its training pairs.

        A validation file may be cleaner than the log, so then it alone says what is good. Where there are
        no further folds, validation's users are divided, as rules are fitted on some and judged on others.
        """
        folds, events = list(self.validation), self.train.events
        if self.kind != "backtest" and not self.validation_was_given:
            for part in inner_splits(self.train, self.kind, self.seed)[:most_inner]:
                train = self.matcher_on(Pairs(events.where(part == TRAIN)))
                fold = self.objective.fold(train, events.where(part == VALID), self.flagged)
                folds += [fold] * (fold.holdout.scored_users >= LEAST_SCORED_USERS)
        if len(folds) > 1 + (self.kind != "backtest"):
            return folds
        matcher, holdout = folds[0].matcher, folds[0].holdout
        users = generator(self.seed, "learning users").permutation(holdout.users)
        return [
            Fold(matcher, holdout.for_users(some)) for some in np.array_split(users, _PARTS_OF_VALIDATION)
        ]

    def matcher_on(self, pairs: Pairs) -> PairMatcher:
        return PairMatcher(SignalTable(pairs, threads=self.threads, rest=self.rest_beside(pairs)))

    def rest_beside(self, pairs: Pairs) -> Rest | None:
        """What the users outside the sample add to the signals of these pairs."""
        if self.sample.rest is None or (pairs is self.everything and self.sample.chosen is not None):
            return None
        # Past a cutoff, their pairs would tell which items are about to be popular.
        return self.sample.rest(self.cutoff_of(pairs))

    def cutoff_of(self, pairs: Pairs) -> int | None:
        """The time after which nothing of the log may be known beside these pairs, if there is one."""
        if self.kind not in ("backtest", "cutoff") or pairs is self.everything:
            return None
        return int(pairs.events.clock.max())

    def facts(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "horizon": self.horizon,
            "fell_back": self.fell_back,
            "users": self.sample.pairs.interactions.n_users,
            "share_of_users": self.sample.share,
            "training_pairs": len(self.train),
            "validation": pooled_counts(self.validation),
            "test": pooled_counts(self.test),
        }


def pooled_counts(folds: list[Fold]) -> dict[str, int]:
    """Summed over the folds, but for the users, who count once."""
    counts = [fold.holdout.counts() for fold in folds]
    totals = {name: sum(own.get(name, 0) for own in counts) for each in counts for name in each}
    users = clusters_of([fold.holdout for fold in folds])[0] if folds else ()
    return totals | {"scored_users": len(np.unique(users)), "folds": len(folds)}


def split_inputs(
    inputs: Inputs, settings: Settings, most_pairs: int | None = None, flagging: Flagging = lambda _: None
) -> Split:
    """With more than `most_pairs`, the folds hold a random sample of the users."""
    kind, sample = _kind_of_split(inputs, settings), draw_sample(inputs, settings, most_pairs)
    blank = Split(
        kind, settings.seed, settings.thread_count, sample, inputs.pairs, inputs.objective, [], [], None
    )
    if kind != "backtest":
        return _by_parts(blank, inputs, flagging(None))
    split = _by_windows(blank, inputs, settings.horizon, flagging)
    users = pooled_counts(split.validation)["scored_users"] / sample.share if split else 0
    if split and (settings.split or users >= (_WITH_HORIZON if settings.horizon else _LEAST_RETURNING_USERS)):
        return split
    if settings.split:
        raise InputError(f"{NO_BACKTEST}. Use a longer log, or pass --split time.")
    return _by_parts(replace(blank, kind="time", fell_back=True), inputs, flagging(None))


def _kind_of_split(inputs: Inputs, settings: Settings) -> SplitKind:
    timed, given = inputs.pairs.events.times is not None, inputs.valid is not None
    default: SplitKind = "random" if settings.preset or not timed else "time" if given else "backtest"
    kind = settings.split or ("backtest" if settings.horizon else default)
    flag = "--horizon" if settings.horizon else "--split backtest"
    if settings.horizon and kind != "backtest":
        raise InputError(f"--horizon is the length of a backtest's windows. Leave it out, or --split {kind}.")
    if kind == "backtest" and not timed:
        remembered = ' If it comes from the rule file, pass --horizon "".' * bool(settings.horizon)
        raise InputError(f"{flag} needs a time column. Pass --time-col, or leave it out.{remembered}")
    if kind == "backtest" and given:
        raise InputError(f"{flag} makes its own validation windows. Leave it out, or --valid.")
    if settings.repeats and kind == "random" and not (given and inputs.test):
        raise InputError(
            "--repeats needs a split by time, as a random one holds out whole pairs and so has no repeats. "
            "Use times or another --split, pass --valid and --test, or pass --no-repeats."
        )
    return kind


def _by_windows(split: Split, inputs: Inputs, horizon: str | None, flagging: Flagging) -> Split | None:
    sampled, objective = split.sample.pairs, split.objective
    events = sampled.events

    def scored_users(period: Period) -> int:
        """Quicker than making the fold. It takes no account of candidates and values."""
        held = Pairs(_within(events, period))
        users = positions(held.user_ids, sampled.user_ids)[held.interactions.users]
        items = positions(held.item_ids, sampled.item_ids)[held.interactions.items]
        known = (user_starts[users] <= period[0]) & (item_starts[items] <= period[0])
        pairs = np.searchsorted(keys, users.astype(np.int64) * data.n_items + items)
        new = objective.repeats | (starts[pairs] > period[0])
        return len(np.unique(users[known & new & objective.on_target(PairMatcher(SignalTable(held)))]))

    data, starts = sampled.interactions, events.clock[sampled.first_event]
    keys = data.users.astype(np.int64) * data.n_items + data.items
    user_starts, item_starts = _earliest(data.users, starts), _earliest(data.items, starts)
    if (windows := plan_windows(sampled, horizon, scored_users, inputs.test is None)) is None:
        return None
    return _with_folds(replace(split, horizon=windows.horizon), inputs, windows, flagging)


def _with_folds(split: Split, inputs: Inputs, windows: Windows, flagging: Flagging) -> Split | None:
    events, test_start = split.sample.pairs.events, windows.test[0][0] if windows.test else None
    trains = {
        period: split.matcher_on(Pairs(events.where(events.clock <= period[0])))
        for period in (*windows.validation, *windows.test)
    }
    seen = trains[windows.test[0]] if windows.test else split.matcher_on(split.sample.pairs)
    objective = split.objective.frozen(seen)

    def folds(periods: list[Period], flagged: pa.Array | None) -> list[Fold]:
        made = [
            objective.fold(trains[period], _within(events, period), flagged, period) for period in periods
        ]
        return [fold for fold in made if fold.holdout.scored_users] or made[-1:]

    # Test rows must not decide even whose rows are scored in validation.
    flagged = flagging(test_start)
    if inputs.test is None:
        test = folds(windows.test, flagging(None))
    else:
        test = [objective.fold(seen, split.sample.cut(inputs.test.events()), flagged)]
    validation = folds(windows.validation, flagged)[::-1]
    return replace(split, objective=objective, validation=validation, test=test, flagged=flagged)


def _by_parts(split: Split, inputs: Inputs, flagged: pa.Array | None) -> Split:
    sample, events, everything = split.sample, split.sample.pairs.events, inputs.pairs
    part = split_events(sample.pairs, split.kind, split.seed, valid=not inputs.valid, test=not inputs.test)
    if inputs.valid is not None:
        valid, name = inputs.valid.events(), inputs.valid.raw.name
        everything = Pairs(inputs.pairs.events.followed_by(valid, name))
        events = events.followed_by(sample.cut(valid), name)
        part = np.append(part, np.full(len(events) - len(part), VALID))
    split = replace(split, everything=everything, parts=part[: len(sample.pairs.events)], flagged=flagged)
    holds_all = (part != TEST).sum() == len(everything.events)
    train = split.matcher_on(Pairs(events.where(part == TRAIN)))
    seen = split.matcher_on(everything if holds_all else Pairs(events.where(part != TEST)))
    objective = split.objective.frozen(seen)
    test = events.where(part == TEST) if inputs.test is None else sample.cut(inputs.test.events())
    return replace(
        split,
        objective=objective,
        validation=[objective.fold(train, events.where(part == VALID), flagged)],
        test=[objective.fold(seen, test, flagged)],
        validation_was_given=inputs.valid is not None,
    )


def whole_log_fold(inputs: Inputs, split: Split, most_users: int) -> Fold:
    """Every user's training pairs, scored on users outside the sample. It has none of the test rows."""
    events, chosen, given = inputs.pairs.events, split.sample.chosen, inputs.valid
    assert chosen is not None
    if period := split.validation[0].holdout.period:
        train, held = events.where(events.clock <= period[0]), _within(events, period)
    else:
        part = split_events(inputs.pairs, split.kind, split.seed, valid=given is None, test=not inputs.test)
        assert split.parts is not None
        part[chosen] = split.parts
        train, held = (
            events.where(part == TRAIN),
            events.where(part == VALID) if given is None else given.events(),
        )
    matcher = PairMatcher(SignalTable(Pairs(train), threads=split.threads))
    fold = split.objective.fold(matcher, held.where(~split.sample.holds(held)), split.flagged)
    return replace(fold, holdout=fold.holdout.of_at_most(most_users, stream(split.seed, "whole log")))


def _within(events: Events, period: Period) -> Events:
    return events.where((events.clock > period[0]) & (events.clock <= period[1]))


def _earliest(groups: Ints, times: Ints) -> Ints:
    earliest = np.full(groups.max() + 1, times.max())
    np.minimum.at(earliest, groups, times)
    return earliest
