"""Train, validation and test, divided by pair."""

import numpy as np

from ruleagent.core.arrays import Floats, Ints, Mask
from ruleagent.core.errors import InputError
from ruleagent.core.random_streams import generator
from ruleagent.core.settings import SplitKind
from ruleagent.data.events import Pairs

TRAIN, VALID, TEST = 0, 1, 2
_NEVER = np.iinfo(np.int64).max


def split_events(pairs: Pairs, kind: SplitKind, seed: int, *, valid: bool = True, test: bool = True) -> Ints:
    """The part of each event: 7:1:2 by pair, less any part that is not wanted.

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
        crossed = [
            times > _last_time_before(times[pairs.first_event], groups, share, dither)[groups][pairs.of_event]
            for share in beyond
        ]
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
    """All events of random users, who have about `most_pairs` between them."""
    data = pairs.interactions
    order = generator(seed, "sample").permutation(data.n_users)
    sizes = np.diff(data.offsets)[order]
    chosen = np.zeros(data.n_users, bool)
    chosen[order] = np.cumsum(sizes) - sizes < most_pairs
    return np.asarray(chosen[data.users][pairs.of_event])


def inner_splits(train: Pairs, kind: SplitKind, seed: int) -> list[Ints]:
    """Ways to divide the training part itself: each event's part, where TEST is left unused.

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
