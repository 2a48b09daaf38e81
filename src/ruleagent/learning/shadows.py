"""Permutation tests. A feature's shadows are copies shuffled among the pairs, users or items it describes.

All users share one model, so a meaningless signal can show a gain that a test over users calls sure.
Its shadows show the same.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from ruleagent.core.arrays import Floats, Ints, Mask
from ruleagent.core.random_streams import generator
from ruleagent.learning.descent import LearningFold
from ruleagent.logs.events import Interactions

# Shadows come in rounds. After a round, a gain this many times the best so far needs no more of them.
_SHADOWS_PER_ROUND, _DECISIVE_RATIO = 40, 6
# A signal describes users or items, if no more of its variance lies within them.
_VARIANCE_WITHIN = 0.25


@dataclass(frozen=True)
class ShadowCriterion:
    """The criterion of a permutation test: a gain must be over `margin` times the best of so many shadows."""

    shadows: int
    margin: float = 1.0

    def is_met(self, gain: float, shadow_gains: Iterable[float]) -> bool:
        """Whether the real gain beats its shadows' gains. It draws only as many of those as it needs."""
        best = 0.0
        for drawn, shadow_gain in enumerate(islice(shadow_gains, self.shadows), 1):
            best = max(best, shadow_gain)
            if gain <= self.margin * best:
                return False
            if drawn % _SHADOWS_PER_ROUND == 0 and gain > _DECISIVE_RATIO * best:
                break
        return True


def draw_shadows(
    values: Floats, folds: Sequence[LearningFold], key: int, units: Ints | None = None, stratify: bool = False
) -> Iterator[list[Floats]]:
    """Endless shuffles of a feature, from its `values` in the first fold. Each is yielded for every fold.

    `units` numbers what each pair is shuffled with: its user, its item or itself. With `stratify`, values are
    shuffled only among items that are about as popular, or among users or their pairs that are about as busy.
    """
    data, random = folds[0].holdout.train, generator(key)
    units = shuffle_units(values, data, tolerance=0) if units is None else units
    of_unit, strata = np.empty(units.max() + 1, values.dtype), np.zeros(units.max() + 1, np.int8)
    of_unit[units] = values
    if stratify:
        groups = data.items if units is data.items else data.users
        strata[units] = 2 * np.log2(np.bincount(groups))[groups]
    order = np.argsort(strata, kind="stable")
    parts = np.split(of_unit[order], np.flatnonzero(np.diff(strata[order])) + 1)
    sorted_units = np.argsort(order)[units]
    units_by_fold = [sorted_units[fold.rows] for fold in folds]
    while True:
        for part in parts:
            random.shuffle(part)
        # Rotating a shuffled list is as good as shuffling it again, and far quicker.
        for _ in range(_SHADOWS_PER_ROUND):
            shadow = np.concatenate([np.roll(part, random.integers(len(part))) for part in parts])
            yield [shadow.take(own) for own in units_by_fold]


def shuffle_units(values: Floats | Mask, data: Interactions, tolerance: float = _VARIANCE_WITHIN) -> Ints:
    """Each pair's user or item, if the feature is nearly constant within those; or else the pair's index.

    `tolerance` is the share of its variance that may lie within them, as a log may spell a name in two ways.
    """
    for groups in (data.users, data.items):
        sizes = np.bincount(groups)
        apart = values - (np.bincount(groups, values) / np.maximum(sizes, 1))[groups]
        if apart @ apart <= tolerance * values.var() * (len(values) - np.count_nonzero(sizes)):
            return groups
    return np.arange(len(values))
