"""Shadows: copies of a signal, shuffled among pairs, or among users or items if it describes those.

All users share one model, so a meaningless signal can show a gain that a test over users calls sure.
Its shadows show the same.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ruleagent.core.arrays import Floats, Ints, Mask
from ruleagent.core.random_streams import generator
from ruleagent.learning.descent import LearningFold
from ruleagent.logs.events import Interactions

# A gain this many times the best of so many shadows needs no more of them.
_BEYOND_DOUBT, _ENOUGH_TO_TELL = 6, 40
# A signal describes users or items, if no more of its variance lies within them.
_VARIANCE_WITHIN = 0.25


@dataclass(frozen=True)
class Bar:
    """A gain must be `margin` times the best of so many shadows."""

    shadows: int
    margin: float = 1.0


def beats_shadows(
    gain: float,
    gain_at: Callable[[list[Floats]], float],
    places: Floats,
    folds: Sequence[LearningFold],
    bar: Bar,
    key: int,
    owners: Ints | None = None,
    by_activity: bool = False,
) -> bool:
    """`places` are the first fold's, and `gain_at` takes each fold's.

    A shadow is the same in every fold, as a column is. With `by_activity`, it is shuffled only among items
    that are about as popular, or among users or their pairs that are about as busy.
    """
    data, random, best = folds[0].holdout.train, generator(key), 0.0
    owners = _owners(places, data) if owners is None else owners
    of_owner, strata = np.empty(owners.max() + 1, places.dtype), np.zeros(owners.max() + 1, np.int8)
    of_owner[owners] = places
    if by_activity:
        groups = data.items if owners is data.items else data.users
        strata[owners] = 2 * np.log2(np.bincount(groups))[groups]
    order = np.argsort(strata, kind="stable")
    parts = np.split(of_owner[order], np.flatnonzero(np.diff(strata[order])) + 1)
    place_of_owner = np.argsort(order)
    owners_by_fold = [place_of_owner[owners[fold.rows]] for fold in folds]
    for drawn in range(bar.shadows):
        # Turning a shuffled list is as good as shuffling it again, and far quicker.
        turn = drawn % _ENOUGH_TO_TELL
        if turn == 0 and drawn and gain > _BEYOND_DOUBT * best:
            return True
        for part in parts if turn == 0 else ():
            random.shuffle(part)
        shadow = np.concatenate([np.roll(part, random.integers(len(part))) for part in parts])
        best = max(best, gain_at([shadow.take(each) for each in owners_by_fold]))
        if gain <= bar.margin * best:
            return False
    return True


def main_owners(places: Floats | Mask, data: Interactions) -> Ints:
    """As `_owners`, but a few exceptions do not count: a log may spell an item's name in two ways."""
    for groups in (data.users, data.items):
        sizes = np.bincount(groups)
        apart = places - (np.bincount(groups, places) / np.maximum(sizes, 1))[groups]
        if apart @ apart <= _VARIANCE_WITHIN * places.var() * (len(places) - np.count_nonzero(sizes)):
            return groups
    return np.arange(len(places))


def _owners(places: Floats, data: Interactions) -> Ints:
    """What each pair has its value from: its user, its item, or else itself."""
    for groups in (data.users, data.items):
        of_group = np.empty(groups.max() + 1, places.dtype)
        of_group[groups] = places
        if np.array_equal(of_group[groups], places):
            return groups
    return np.arange(len(places))
