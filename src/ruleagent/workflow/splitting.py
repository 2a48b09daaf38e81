"""Training, validation and test parts, and which of the held-out pairs count as relevant."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ruleagent.core.arrays import Mask
from ruleagent.core.settings import Settings, SplitKind
from ruleagent.data.events import Events, Pairs
from ruleagent.data.holdout import Holdout
from ruleagent.data.splits import TEST, TRAIN, VALID, inner_splits, split_events
from ruleagent.rules.conditions import Condition
from ruleagent.rules.matching import PairMatcher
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

    def facts(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "users": self.sample.pairs.interactions.n_users,
            "training_pairs": len(self.train),
            "validation": self.validation.counts(),
            "test": self.test.counts(),
        }


def split_inputs(inputs: Inputs, settings: Settings, most_pairs: int | None = None) -> Split:
    """With more than `most_pairs`, the parts hold a random sample of the users."""
    seed, sample = settings.seed, draw_sample(inputs, most_pairs, settings.seed)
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
    holdouts = _holdout(train, events.where(part == VALID), target), _holdout(seen, test, target)
    return Split(kind, seed, sample, train, seen, everything, target, *holdouts, inputs.valid is not None)


def inner_folds(split: Split) -> list[tuple[Pairs, Holdout]]:
    """More held-out pairs for the search and the choice of model, cut from the training part.

    None with a validation file: it may be cleaner than the log, and then it alone says what is good.
    """
    events, folds = split.train.events, []
    for part in () if split.validation_was_given else inner_splits(split.train, split.kind, split.seed):
        train = Pairs(events.where(part == TRAIN))
        folds.append((train, _holdout(train, events.where(part == VALID), split.target)))
    return [(train, holdout) for train, holdout in folds if holdout.scored_users >= LEAST_SCORED_USERS]


def _holdout(train: Pairs, events: Events, target: Condition | None) -> Holdout:
    held = Pairs(events)
    on_target: Mask = np.ones(len(held), bool)
    if target is not None and len(held):
        on_target = PairMatcher(SignalTable(held)).mask(target)
    return Holdout.between(train, held, on_target)
