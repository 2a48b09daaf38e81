"""Training, validation and test parts, and which of the held-out pairs count as relevant."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ruleagent.core.arrays import Ints, Mask
from ruleagent.core.random_streams import stream
from ruleagent.core.settings import Settings, SplitKind
from ruleagent.data.events import Events, Pairs
from ruleagent.data.holdout import Holdout
from ruleagent.data.splits import TEST, TRAIN, VALID, inner_splits, split_events
from ruleagent.rules.conditions import Condition
from ruleagent.rules.matching import PairMatcher
from ruleagent.signals.rest import Rest
from ruleagent.signals.table import SignalTable
from ruleagent.workflow.reading import Inputs
from ruleagent.workflow.sampling import Sample, draw_sample

LEAST_SCORED_USERS = 5


@dataclass(frozen=True, eq=False)
class Split:
    kind: SplitKind
    seed: int
    sample: Sample
    train: Pairs
    train_and_valid: Pairs
    # What the last refit trains on: the log's events first, then those of any validation file.
    everything: Pairs
    # With its percentiles frozen on train and validation.
    target: Condition | None
    validation: Holdout
    test: Holdout
    validation_was_given: bool
    # The part of each of the sample's events.
    parts: Ints
    # The accounts whose held-out pairs are not scored.
    flagged: pa.Array | None

    def rest_beside(self, pairs: Pairs) -> Rest | None:
        """What the users outside the sample add to the signals of these pairs."""
        if self.sample.rest is None or (pairs is self.everything and self.sample.chosen is not None):
            return None
        times = pairs.events.times
        # Past a cutoff, their pairs would tell which items are about to be popular.
        blind = self.kind == "cutoff" and pairs is not self.everything
        return self.sample.rest(int(times.max()) if blind and times is not None else None)

    def facts(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "users": self.sample.pairs.interactions.n_users,
            "share_of_users": self.sample.share,
            "training_pairs": len(self.train),
            "validation": self.validation.counts(),
            "test": self.test.counts(),
        }


def split_inputs(
    inputs: Inputs, settings: Settings, most_pairs: int | None = None, flagged: pa.Array | None = None
) -> Split:
    """With more than `most_pairs`, the parts hold a random sample of the users."""
    seed, sample = settings.seed, draw_sample(inputs, settings, most_pairs)
    events, everything = sample.pairs.events, inputs.pairs
    kind = settings.split or ("random" if events.times is None or settings.preset else "time")
    part = split_events(sample.pairs, kind, seed, valid=inputs.valid is None, test=inputs.test is None)
    if inputs.valid is not None:
        valid, name = inputs.valid.events(), inputs.valid.raw.name
        everything = Pairs(inputs.pairs.events.followed_by(valid, name))
        events = events.followed_by(sample.cut(valid), name)
        part = np.append(part, np.full(len(events) - len(part), VALID))
    train = Pairs(events.where(part == TRAIN))
    holds_all = (part != TEST).sum() == len(everything.events)
    seen = everything if holds_all else Pairs(events.where(part != TEST))
    target = inputs.target and PairMatcher(SignalTable(seen)).frozen(inputs.target)
    test = events.where(part == TEST) if inputs.test is None else sample.cut(inputs.test.events())
    holdouts = (
        _holdout(train, events.where(part == VALID), target, flagged),
        _holdout(seen, test, target, flagged),
    )
    given, parts = inputs.valid is not None, part[: len(sample.pairs.events)]
    return Split(kind, seed, sample, train, seen, everything, target, *holdouts, given, parts, flagged)


def whole_log_fold(inputs: Inputs, split: Split, most_users: int) -> tuple[Pairs, Holdout]:
    """Every user's training pairs, scored on users outside the sample. It has none of the test rows."""
    events, chosen, given = inputs.pairs.events, split.sample.chosen, inputs.valid
    assert chosen is not None
    part = split_events(inputs.pairs, split.kind, split.seed, valid=given is None, test=inputs.test is None)
    part[chosen] = split.parts
    train = Pairs(events.where(part == TRAIN))
    held = events.where(part == VALID) if given is None else given.events()
    held = held.where(~split.sample.holds(held))
    holdout = _holdout(train, held, split.target, split.flagged)
    return train, holdout.of_at_most(most_users, stream(split.seed, "whole log"))


def inner_folds(split: Split, most: int | None = None) -> list[tuple[Pairs, Holdout]]:
    """More held-out pairs for the search and the choice of model, cut from the training part.

    None with a validation file: it may be cleaner than the log, and then it alone says what is good.
    """
    events, folds = split.train.events, []
    for part in (
        () if split.validation_was_given else inner_splits(split.train, split.kind, split.seed)[:most]
    ):
        train = Pairs(events.where(part == TRAIN))
        folds.append((train, _holdout(train, events.where(part == VALID), split.target, split.flagged)))
    return [(train, holdout) for train, holdout in folds if holdout.scored_users >= LEAST_SCORED_USERS]


def _holdout(train: Pairs, events: Events, target: Condition | None, flagged: pa.Array | None) -> Holdout:
    held = Pairs(events)
    on_target: Mask = np.ones(len(held), bool)
    if target is not None and len(held):
        on_target = PairMatcher(SignalTable(held)).mask(target)
    return Holdout.between(train, held, on_target, flagged)
