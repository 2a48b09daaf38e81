"""Baselines that need no training. An item's level is log2 of its count, so that no decay can underflow."""

from dataclasses import dataclass

import numpy as np

from ruleagent.core.arrays import Floats, Ints
from ruleagent.logs.events import Interactions

# The level of a count of 0: below any other, and above the items that ranking hides.
UNCOUNTED = -1e30
# The first trending item stands at an eighth of the count of a user's last own item.
_LEVELS_BEHIND = 3


def log_counts(counts: Floats) -> Floats:
    """log2 of each count, or `UNCOUNTED` for a count of 0."""
    return np.asarray(np.log2(counts, out=np.full(len(counts), UNCOUNTED), where=counts > 0))


@dataclass(frozen=True, eq=False)
class GlobalScorer:
    """A scorer that gives every user the same item scores, such as popularity."""

    scores: Floats

    def score_into(self, users: Ints, out: Floats) -> None:
        out[:] = self.scores


@dataclass(frozen=True, eq=False)
class BuyAgain:
    """A scorer that ranks each user's own items by their log-counts, and the trending items behind them."""

    pairs: Interactions
    levels: Floats
    trending: GlobalScorer

    def score_into(self, users: Ints, out: Floats) -> None:
        out[:] = self.trending.scores - self.trending.scores.max()
        for row, user in zip(out, users, strict=True):
            own = slice(*self.pairs.offsets[user : user + 2])
            counted = self.levels[own] > UNCOUNTED / 2
            if len(levels := self.levels[own][counted]):
                row[self.pairs.items[own][counted]] = levels - levels.min() + _LEVELS_BEHIND
