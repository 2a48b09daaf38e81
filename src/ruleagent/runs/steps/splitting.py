"""A log as folds for validation and for the test: rolling windows, or one of the other splits."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from ruleagent.backtest.folds import Fold, Objective
from ruleagent.backtest.windows import NO_BACKTEST, Arrivals, Period, Windows, events_during, plan_windows
from ruleagent.core.arrays import Ints, Mask, distinct
from ruleagent.core.errors import InputError
from ruleagent.core.random_streams import generator
from ruleagent.core.settings import DAY_IN_SECONDS, Settings, SplitKind, horizon_in_seconds
from ruleagent.logs.events import Events, Pairs
from ruleagent.logs.splits import TEST, TRAIN, VALID, clusters_of, inner_splits, split_events
from ruleagent.rules.conditions import Condition
from ruleagent.rules.dropping import dropped_by
from ruleagent.rules.judgement import NO_RULE
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.schema import DropRule
from ruleagent.rules.signals.table import SignalTable
from ruleagent.runs.steps.inputs import Inputs
from ruleagent.runs.steps.sampling import Sample, draw_sample

if TYPE_CHECKING:
    from ruleagent.auditing.accounts import AccountSignals
    from ruleagent.auditing.audit import Audit
    from ruleagent.rules.signals.in_duckdb import UnsampledTotals

# Validation, the test and any further fold must each score at least so many users.
LEAST_SCORED_USERS = 5
# With fewer distinct users in its validation windows, a backtest gives way, unless --split asks for one.
# Someone who names a horizon wants one too, so that takes fewer.
_LEAST_RETURNING_USERS, _LEAST_WITH_HORIZON = 100, 20
# Settings are tuned on the latest windows, until they have this many users or training pairs.
_USERS_TO_TUNE, _PAIRS_TO_TUNE = 1500, 250_000
# Where validation is the search's only fold, its users are divided into this many.
_PARTS_OF_VALIDATION = 4


@dataclass(frozen=True, eq=False)
class Cleaning:
    """The drop rules for a run's folds, and the accounts that they do not score. By default, none."""

    rules: tuple[DropRule, ...] = ()
    # Of the rows before the test.
    suspicion: "AccountSignals | None" = None
    flagged: pa.Array | None = None
    flagged_in_test: pa.Array | None = None
    audit: "Audit | None" = None

    def dropped_by(self, events: Events, cutoff: int | None = None) -> Ints:
        """For each event, the place of the rule that drops it. Accounts are judged up to `cutoff`."""
        return dropped_by(self.rules, events, self.suspicion and self.suspicion.until(cutoff))

    def kept(self, events: Events) -> Events:
        return events.where(self.dropped_by(events) == NO_RULE)


# From a mask of the test rows in `inputs.all_pairs`, to the folds' cleaning and the last refit's pairs.
Cleans = Callable[[Mask], tuple[Cleaning, Pairs]]


@dataclass(frozen=True, eq=False)
class Split:
    """A log divided into validation folds and test folds."""

    kind: SplitKind
    inputs: Inputs
    settings: Settings
    sample: Sample
    # What the last refit trains on: what the drops leave of the log, and then of any validation file.
    all_pairs: Pairs
    objective: Objective
    # The latest first. The first has all the training pairs of the others.
    validation: list[Fold] = field(default_factory=list)
    # The oldest first. Only a backtest has more than one.
    test: list[Fold] = field(default_factory=list)
    cleaning: Cleaning = field(default_factory=Cleaning)
    # For a fold's training pairs: the IDs of the rows that were dropped from them, and each one's rule.
    dropped: dict[Pairs, tuple[Events, Ints]] = field(default_factory=dict)
    # The length of a backtest's windows.
    horizon: str | None = None
    # For another split: whether each of the sample's events is in TRAIN, VALID or TEST.
    parts: Ints | None = None
    # Whether this split stands in for a backtest, for which the log is too short or too few users return.
    fell_back: bool = False

    @property
    def target(self) -> Condition | None:
        return self.objective.target

    @property
    def horizon_days(self) -> float | None:
        return horizon_in_seconds(self.horizon) / DAY_IN_SECONDS if self.horizon else None

    @property
    def train(self) -> Pairs:
        """The training pairs of the latest validation fold."""
        return self.validation[0].pairs

    @property
    def train_and_valid(self) -> Pairs:
        """The pairs that precede the test."""
        return self.test[0].pairs

    @cached_property
    def tuning(self) -> list[Fold]:
        """The latest few validation folds, on which a model's settings are tuned."""
        sizes = np.cumsum([(fold.holdout.scored_users, len(fold.pairs)) for fold in self.validation], axis=0)
        return self.validation[: 1 + int((sizes < (_USERS_TO_TUNE, _PAIRS_TO_TUNE)).all(axis=1).sum())]

    def search_folds(self, most_inner: int | None = None) -> list[Fold]:
        """The folds of a search: `validation` and, outside a backtest, folds cut from its training pairs.

        A validation file may be cleaner than the log, so then it alone says what is good. Where there are
        no further folds, validation's users are divided, as rules are fitted on some and judged on others.
        """
        folds, events, seed = list(self.validation), self.train.events, self.settings.seed
        if self.kind != "backtest" and self.inputs.valid is None:
            for part in inner_splits(self.train, self.kind, seed)[:most_inner]:
                train = self.matcher_on(self.train.where(part == TRAIN))
                dropped, _ = self.dropped.get(self.train, (None, None))
                fold = self.objective.fold(
                    train, events.where(part == VALID), self.cleaning.flagged, None, dropped
                )
                folds += [fold] * (fold.holdout.scored_users >= LEAST_SCORED_USERS)
        if len(folds) > 1 + (self.kind != "backtest"):
            return folds
        matcher, holdout = folds[0].matcher, folds[0].holdout
        users = generator(seed, "learning users").permutation(holdout.users)
        groups = np.array_split(users, _PARTS_OF_VALIDATION)
        return [Fold(matcher, holdout.for_users(group)) for group in groups]

    def training_matcher(self, whole: Pairs, rows: Mask, cutoff: int | None = None) -> PairMatcher:
        """A matcher on what the drop rules leave of a fold's training `rows`. They see no other rows."""
        kept, dropped = rows, None
        if self.cleaning.rules:
            dropped_by = self.cleaning.dropped_by(events := whole.events.where(rows), cutoff)
            if (taken := dropped_by != NO_RULE).any():
                kept, dropped = rows.copy(), (events.only_ids().where(taken), dropped_by[taken])
                kept[rows] = ~taken
        if not kept.any():
            raise InputError("The drop rules take every training row. Loosen them, or pass --drop none.")
        holds_all = np.count_nonzero(rows) == len(self.inputs.all_pairs.events)
        pairs = self.all_pairs if holds_all else whole.where(kept)
        if dropped:
            self.dropped[pairs] = dropped
        return self.matcher_on(pairs)

    def fold(
        self, train: PairMatcher, held_out: Events, flagged: pa.Array | None, period: Period | None = None
    ) -> Fold:
        """A fold of a `training_matcher`, and of what the drop rules leave of these held-out rows."""
        dropped, _ = self.dropped.get(train.signals.pairs, (None, None))
        return self.objective.fold(train, self.cleaning.kept(held_out), flagged, period, dropped)

    def cleaned_by(self, cleaner: Cleans | None, is_test: Mask) -> "Split":
        """This blank split with a run's cleaning, in which these of the log's events have no say."""
        if cleaner is None:
            return replace(self, all_pairs=self.inputs.all_pairs)
        of_valid_file = np.zeros(len(self.inputs.all_pairs.events) - len(is_test), bool)
        cleaning, all_pairs = cleaner(np.append(is_test, of_valid_file))
        return replace(self, all_pairs=all_pairs, cleaning=cleaning, dropped={})

    def matcher_on(self, pairs: Pairs) -> PairMatcher:
        """A matcher for conditions on these pairs, whose signals count the users outside the sample too."""
        return PairMatcher(
            SignalTable(pairs, threads=self.settings.thread_count, rest=self.unsampled_aggregates(pairs))
        )

    def unsampled_aggregates(self, pairs: Pairs) -> "UnsampledTotals | None":
        """What the users outside the sample add to the signals of these pairs."""
        if self.sample.rest is None or (pairs is self.all_pairs and self.sample.chosen is not None):
            return None
        # Past a cutoff, their pairs would tell which items are about to be popular.
        return self.sample.rest(self.cutoff_of(pairs), self.cleaning)

    def cutoff_of(self, pairs: Pairs) -> int | None:
        """The time after which nothing of the log may be known beside these pairs, if there is one."""
        if self.kind not in ("backtest", "cutoff") or pairs is self.all_pairs:
            return None
        return int(pairs.events.known_times.max())

    def describe(self) -> dict[str, Any]:
        """The split's kind and counts, for the summary."""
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
    """The folds' counts of scored and left-out pairs, summed. A user who is in several counts once."""
    counts = [fold.holdout.counts() for fold in folds]
    totals = {name: sum(other.get(name, 0) for other in counts) for own in counts for name in own}
    users = clusters_of([fold.holdout for fold in folds])[0] if folds else np.zeros(0, int)
    return totals | {"scored_users": len(distinct(users)), "folds": len(folds)}


def split_inputs(
    inputs: Inputs, settings: Settings, most_pairs: int | None = None, cleaner: Cleans | None = None
) -> Split:
    """Splits the log into folds. With more than `most_pairs`, they hold a random sample of the users.

    A backtest that was not asked for gives way to a split within users if too few can be scored.
    """
    kind, sample = _choose_split_kind(inputs, settings), draw_sample(inputs, settings, most_pairs)
    blank = Split(kind, inputs, settings, sample, inputs.pairs, inputs.objective)
    if kind != "backtest":
        return _split_once(blank, cleaner)
    if windows := _plan_windows(blank):
        split = _split_into_windows(blank, windows, cleaner)
        users = pooled_counts(split.validation)["scored_users"] / sample.share
        if settings.split or users >= (_LEAST_WITH_HORIZON if settings.horizon else _LEAST_RETURNING_USERS):
            return split
    if settings.split:
        raise InputError(f"{NO_BACKTEST}. Use a longer log, or pass --split time.")
    return _split_once(replace(blank, kind="time", fell_back=True), cleaner)


def _choose_split_kind(inputs: Inputs, settings: Settings) -> SplitKind:
    """The kind of split that the settings ask for or the log suggests. Refuses settings that conflict."""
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


def _plan_windows(split: Split) -> Windows | None:
    """The periods of a backtest's rolling windows, or None if the log has no room for them."""
    sampled, objective = split.sample.pairs, split.objective
    arrivals, data = Arrivals(sampled), sampled.interactions

    def scored_users(period: Period) -> int:
        """Counts the users that a window would score, ignoring candidates and values, without its fold."""
        pairs, cutoff = arrivals.active(period), period[0]
        users, items = data.users[pairs], data.items[pairs]
        scored = (arrivals.users[users] <= cutoff) & (arrivals.items[items] <= cutoff)
        scored &= objective.repeats | (arrivals.pairs[pairs] > cutoff)
        if objective.target:
            held = Pairs(events_during(sampled.events, period))
            scored &= objective.on_target(PairMatcher(SignalTable(held)))
        return len(distinct(users[scored]))

    return plan_windows(arrivals, split.settings.horizon, scored_users, split.inputs.test is None)


def _split_into_windows(split: Split, windows: Windows, cleaner: Cleans | None) -> Split:
    """Fills a blank split with a fold for each planned window, trained on all events up to its cutoff."""
    pairs, times = split.sample.pairs, split.inputs.pairs.events.known_times
    events = pairs.events
    test_start = windows.test[0][0] if windows.test else times.max()
    split = split.cleaned_by(cleaner, times > test_start)
    cleaning, trains = split.cleaning, {}
    for cutoff, _ in (*windows.validation, *windows.test):
        # A later test window also knows of the accounts that the earlier ones gave away.
        judged_until = cutoff if cutoff > test_start else None
        trains[cutoff] = split.training_matcher(pairs, events.known_times <= cutoff, judged_until)
    seen = trains[test_start] if windows.test else split.training_matcher(pairs, np.ones(len(events), bool))
    split = replace(split, objective=split.objective.with_fixed_percentiles(seen), horizon=windows.horizon)

    def folds(periods: list[Period], flagged: pa.Array | None) -> list[Fold]:
        made = [split.fold(trains[span[0]], events_during(events, span), flagged, span) for span in periods]
        return [fold for fold in made if fold.holdout.scored_users] or made[-1:]

    if (given := split.inputs.test) is None:
        test = folds(windows.test, cleaning.flagged_in_test)
    else:
        test = [split.fold(seen, split.sample.restrict(given.events()), cleaning.flagged)]
    return replace(split, validation=folds(windows.validation, cleaning.flagged)[::-1], test=test)


def _split_once(split: Split, cleaner: Cleans | None) -> Split:
    """Fills a blank split with one validation fold and one test fold, cut from the log or given."""
    inputs, sample, events = split.inputs, split.sample, split.sample.pairs.events
    part = split_events(
        sample.pairs, split.kind, split.settings.seed, valid=not inputs.valid, test=not inputs.test
    )
    is_test = np.zeros(len(inputs.pairs.events), bool)
    is_test[slice(None) if sample.chosen is None else sample.chosen] = part == TEST
    split = replace(split.cleaned_by(cleaner, is_test), parts=part)
    if inputs.valid is not None:
        events = events.concat(sample.restrict(inputs.valid.events()), inputs.valid.raw.name)
        part = np.append(part, np.full(len(events) - len(part), VALID))
    pairs = sample.pairs if inputs.valid is None else Pairs(events)
    train, seen = (split.training_matcher(pairs, rows) for rows in (part == TRAIN, part != TEST))
    split = replace(split, objective=split.objective.with_fixed_percentiles(seen))
    test_events = events.where(part == TEST) if inputs.test is None else sample.restrict(inputs.test.events())
    validation = [split.fold(train, events.where(part == VALID), split.cleaning.flagged)]
    test = [split.fold(seen, test_events, split.cleaning.flagged_in_test)]
    return replace(split, validation=validation, test=test)
