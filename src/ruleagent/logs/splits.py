"""Splits a log's pairs into train, validation and test, and prepares held-out pairs to be scored."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from ruleagent.core.arrays import Floats, Ints, Mask, distinct, is_among
from ruleagent.core.errors import InputError
from ruleagent.core.random_streams import generator
from ruleagent.core.settings import SplitKind
from ruleagent.logs.events import Events, Interactions, Pairs, positions

TRAIN, VALID, TEST = 0, 1, 2
_NEVER = np.iinfo(np.int64).max


def split_events(pairs: Pairs, kind: SplitKind, seed: int, *, valid: bool = True, test: bool = True) -> Ints:
    """Assigns each event to TRAIN, VALID or TEST: 7:1:2 by pair, less any part that is not wanted.

    A pair belongs to the part of its first event. Under a split by time its later events can fall
    beyond a boundary, and then stay out of the signals of the part before it.
    """
    shares = np.array([7, 1 * valid, 2 * test]) / (7 + valid + 2 * test)
    # The shares of pairs that lie beyond the first and the second boundary.
    beyond = (shares[VALID] + shares[TEST], shares[TEST])
    if kind == "random":
        place = generator(seed, "split").permutation(len(pairs))[pairs.of_event]
        crossed = [place < round(share * len(pairs)) for share in beyond]
    else:
        times = pairs.events.times
        if times is None:
            raise InputError(f"--split {kind} needs a time column. Pass --time-col, or --split random.")
        groups = pairs.interactions.users if kind == "time" else np.zeros(len(pairs), np.int32)
        # Rounding each user's share up or down at random keeps 7:1:2 overall when histories are short.
        dither = generator(seed, "split").random(int(groups.max()) + 1)
        cutoffs = (_last_time_before(times[pairs.first_event], groups, share, dither) for share in beyond)
        crossed = [times > cutoff[groups][pairs.of_event] for cutoff in cutoffs]
    return np.asarray(crossed[0].astype(np.int8) + crossed[1])


def _last_time_before(starts: Ints, groups: Ints, share: float, dither: Floats) -> Ints:
    """For each group, the last instant before the latest `share` of its pairs begin.

    Pairs that begin at one time stay together on the earlier side.
    """
    sizes = np.bincount(groups)
    held = np.minimum(np.floor(sizes * share + dither).astype(np.int64), sizes - 1)
    last_kept = starts[np.lexsort((starts, groups))][np.cumsum(sizes) - held - 1]
    later = starts > last_kept[groups]
    boundary = np.full(len(sizes), _NEVER)
    np.minimum.at(boundary, groups[later], starts[later] - 1)
    return boundary


def sample_users(pairs: Pairs, most_pairs: int, seed: int) -> Mask:
    """Marks all the events of a random sample of users, who have about `most_pairs` pairs between them."""
    data = pairs.interactions
    order = generator(seed, "sample").permutation(data.n_users)
    sizes = np.diff(data.offsets)[order]
    chosen = np.zeros(data.n_users, bool)
    chosen[order] = np.cumsum(sizes) - sizes < most_pairs
    return np.asarray(chosen[data.users][pairs.of_event])


def inner_splits(train: Pairs, kind: SplitKind, seed: int) -> list[Ints]:
    """Validation folds within the training data. Each gives every event's part, where TEST means unused.

    By time, the latest pairs are held out, and then the latest of those that are left.
    """
    if kind == "random":
        quarter = generator(seed, "inner split").permutation(len(train))[train.of_event] % 4
        return [np.where(quarter == index, VALID, TRAIN) for index in range(4)]
    latest = split_events(train, kind, seed, valid=False) == TEST
    before = np.full(len(latest), TEST)
    earlier = split_events(Pairs(train.events.where(~latest)), kind, seed + 1, valid=False)
    before[~latest] = np.where(earlier == TEST, VALID, TRAIN)
    return [np.where(latest, VALID, TRAIN), before]


@dataclass(frozen=True, eq=False)
class Holdout:
    """Training pairs, and the held-out pairs that a model trained on them is scored by, numbered alike."""

    train: Interactions
    relevant: Interactions
    # Held-out pairs that are not scored, by cause.
    left_out: dict[str, int]
    # Whether a user's training items are ranked too.
    repeats: bool = False
    # The items that are ranked, unless all are.
    candidates: Mask | None = None
    # What each relevant pair is worth, unless all are worth the same.
    values: Floats | None = None
    # For a window of a backtest: its cutoff and its end, in microseconds.
    period: tuple[int, int] | None = None
    # The held-out pairs that meet the target and are still not scored, by cause.
    unscored_hits: dict[str, int] = field(default_factory=dict)
    # The training pairs and those that drop rules took: a returned item is not new.
    seen: Interactions | None = None

    @classmethod
    def between(
        cls,
        train: Pairs,
        held: Pairs,
        on_target: Mask,
        flagged: pa.Array | None = None,
        *,
        repeats: bool = False,
        candidates: Mask | None = None,
        values: Floats | None = None,
        dropped: Events | None = None,
    ) -> "Holdout":
        """Picks the `held` pairs that a model trained on `train` can be scored by, and counts the others.

        `on_target` and `values` have an entry for each held pair. The `flagged` accounts are not scored.
        `dropped` are the rows that drop rules took from `train`.
        """
        known, had = train.interactions, train.interactions if dropped is None else train.including(dropped)
        users = positions(held.user_ids, train.user_ids)[held.interactions.users]
        items = positions(held.item_ids, train.item_ids)[held.interactions.items]
        seen = is_among(known.keys_of(users, items), had.keys)
        # A pair counts under the first cause that applies to it.
        causes = {"new_user": users < 0, "new_item": items < 0, "already_in_training": seen & (not repeats)}
        causes["off_target"] = ~on_target
        if candidates is not None:
            causes["not_a_candidate"] = ~candidates[items]
        if values is not None:
            causes["no_value"] = ~(values > 0)
        if flagged is not None and len(flagged):
            causes["flagged_account"] = (positions(held.user_ids, flagged) >= 0)[held.interactions.users]
        scored, left_out, unscored_hits = np.ones(len(held), bool), {}, {}
        for cause, applies in causes.items():
            left_out[cause] = int((scored & applies).sum())
            unscored_hits[cause] = int((scored & applies & on_target).sum())
            scored &= ~applies
        del unscored_hits["off_target"]
        left_out = {"unknown_user_or_item": left_out.pop("new_user") + left_out.pop("new_item"), **left_out}
        # Both numberings follow the order of the IDs, so the pairs are still sorted.
        relevant = Interactions(users[scored], items[scored], known.n_users, known.n_items)
        values = None if values is None else values[scored]
        return cls(
            known, relevant, left_out, repeats, candidates, values, unscored_hits=unscored_hits, seen=had
        )

    @cached_property
    def hidden(self) -> Interactions:
        """The pairs whose item is not ranked for their user."""
        return self.train.without_pairs() if self.repeats else self.seen or self.train

    @cached_property
    def users(self) -> Ints:
        """The users who are scored."""
        return distinct(self.relevant.users)

    @property
    def scored_users(self) -> int:
        return len(self.users)

    def for_users(self, users: Ints) -> "Holdout":
        """The same training pairs, scored on these users alone."""
        held, kept = self.relevant, np.isin(self.relevant.users, users)
        relevant = replace(held, users=held.users[kept], items=held.items[kept])
        return replace(self, relevant=relevant, values=None if self.values is None else self.values[kept])

    def sample_users(self, count: int, key: int) -> "Holdout":
        """The same training pairs, scored on at most `count` users, drawn with the random key."""
        return self.for_users(generator(key).permutation(self.users)[:count])

    def counts(self) -> dict[str, int]:
        """How many users and pairs are scored, and how many pairs are left out for each cause."""
        return {"scored_users": self.scored_users, "scored_pairs": len(self.relevant), **self.left_out}


def clusters_of(holdouts: Sequence[Holdout]) -> tuple[Ints, Ints]:
    """For each scored user of each holdout in turn: a user number that holds across them, and the holdout."""
    ids = [holdout.train.user_ids.take(holdout.users) for holdout in holdouts if holdout.train.user_ids]
    places = np.repeat(np.arange(len(holdouts)), [holdout.scored_users for holdout in holdouts])
    return np.asarray(pa.concat_arrays(ids).dictionary_encode().indices), places
