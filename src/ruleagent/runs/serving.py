"""What a run serves: its model blended with a trending or buy-again list.

The scores of both are first scaled so that a user's best items average 1. The list's share then means the
same for a light user as for a heavy one, and for the final refit as for the smaller trainings that tuned it.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ruleagent.backtest.lists import BuyAgain, GlobalScorer, ListSettings
from ruleagent.core.arrays import Floats, Ints, Mask
from ruleagent.core.errors import InputError
from ruleagent.core.resources import map_on_idle_cores
from ruleagent.logs.events import Interactions
from ruleagent.logs.splits import Holdout
from ruleagent.models.base import Scorer
from ruleagent.models.ranking import USERS_PER_BLOCK, rank_users, top_k

# The list's shares of the blend that are tried on validation.
SHARES = (0.0, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.95, 1.0)
# Of a model that cannot be stored, so many items are kept for each user. A blend reads no more of any model.
LISTED_ITEMS = 100
# The best items that set the scale of the model's scores, and of the list's: those that NDCG@20 sees.
_HEAD = 20
# Counts have a longer tail than a model's scores, so their square roots are blended.
_COUNT_POWER = 0.5
# Lower powers of 2 would soon be subnormal numbers, which are slow.
_LEAST_EXPONENT = -100
# Bounds the memory of one block of users' scores.
_SCORES_AT_ONCE = 2**21


@dataclass(frozen=True)
class Serving:
    """The settings of what a run serves: of its model, of its list, and the list's share."""

    model: Any
    listed: ListSettings
    share: float


@dataclass(frozen=True, eq=False)
class Blend:
    """A scorer that mixes a model's scores with those of a popularity list, which has the given `share`."""

    model: Scorer
    # Its scores are levels: log2 of counts.
    listed: Scorer
    share: float
    # Hidden pairs, and items that are no candidates, are not ranked and do not affect the scales.
    hidden: Interactions
    candidates: Mask | None

    def score_into(self, users: Ints, out: Floats) -> None:
        """Writes the users' blended scores for all items into `out`."""
        if self.share in (0, 1):
            (self.listed if self.share else self.model).score_into(users, out)
        else:
            for rows in _blocks(len(users), self.hidden.n_items):
                self.scaled(users[rows]).score_into(users[rows], out[rows])

    def best_items(self, users: Ints, k: int, threads: int = 1) -> tuple[Ints, Floats]:
        """Each user's top `k` items and scores. At a `share` of 1, scores follow the list's counts."""
        if k < 1:
            raise InputError(f"Cannot recommend {k} items. Ask for 1 or more.")
        items, scores = top_k(self, self.hidden, users, k, threads=threads, candidates=self.candidates)
        if self.share < 1:
            return items, scores
        # Buy-again levels count up from a user's last item, and could overflow as powers of 2.
        first = np.maximum(scores[:, :1], 0) if isinstance(self.listed, BuyAgain) else 0
        return items, np.exp2(scores - first)

    def scaled(self, users: Ints) -> "_ScaledBlock":
        """This blend for one block of users, with the model's and the list's scores already scaled."""
        return _ScaledBlock(*self._scaled_model_scores(users), self._scaled_list_scores(users), self.share)

    def _scaled_model_scores(self, users: Ints) -> tuple[tuple[Ints, Ints], Floats]:
        """The cells of the users' listed items, and the scaled excess of their scores over the last one's."""
        items, best = top_k(self.model, self.hidden, users, LISTED_ITEMS, candidates=self.candidates)
        found = items >= 0
        last = best.min(axis=1, keepdims=True, where=found, initial=np.finfo(best.dtype).max)
        excess = np.where(found, best.astype(float) - last, 0)
        head = excess[:, :_HEAD].mean(axis=1, keepdims=True)
        scores = (excess / np.where(head > 0, head, 1)).astype(np.float32)
        return (np.nonzero(found)[0], items[found]), scores[found]

    def _scaled_list_scores(self, users: Ints) -> Floats:
        """The square roots of the list's counts, scaled so that each user's best items average 1."""
        _, best = top_k(self.listed, self.hidden, users, _HEAD, candidates=self.candidates)
        first = np.where(np.isfinite(best[:, :1]), best[:, :1], 0)
        head = _relative_roots(best, first).mean(axis=1, keepdims=True)
        if isinstance(self.listed, GlobalScorer):
            # All users have one list, and nearly all the same first item.
            firsts, of_user = np.unique(first.ravel(), return_inverse=True)
            scores = _relative_roots(self.listed.scores.astype(np.float32), firsts[:, None])[of_user]
        else:
            self.listed.score_into(users, levels := np.empty((len(users), self.hidden.n_items), np.float32))
            scores = _relative_roots(levels, first)
        scores /= head
        return scores


def _relative_roots(levels: Floats, first: Floats) -> Floats:
    """The square roots of the counts at these levels, as shares of that at the level `first`."""
    return np.asarray(np.exp2(np.clip(_COUNT_POWER * (levels - first), _LEAST_EXPONENT, 0)))


def _blocks(users: int, items: int) -> list[slice]:
    """So many users in blocks, whose scores for so many items stay in the processor's cache."""
    size = min(max(_SCORES_AT_ONCE // items, 1), USERS_PER_BLOCK)
    return [slice(start, start + size) for start in range(0, users, size)]


@dataclass(frozen=True, eq=False)
class _ScaledBlock:
    """A scorer that holds the model's and the list's scaled scores, for one block of users."""

    # The model scores only these rows and columns.
    cells: tuple[Ints, Ints]
    model: Floats
    listed: Floats
    share: float

    def score_into(self, users: Ints, out: Floats) -> None:
        """Writes the model's and the list's scores, mixed by `share`, into `out`."""
        np.multiply(self.listed, self.share, out=out)
        out[self.cells] += (1 - self.share) * self.model


def ranks_by_share(holdout: Holdout, model: Scorer, listed: Scorer) -> Ints:
    """The ranks of the held-out pairs under a blend at each of `SHARES`, as [share, pair]."""
    ranks = np.empty((len(SHARES), len(holdout.relevant)), np.int32)
    blend = Blend(model, listed, 0, holdout.hidden, holdout.candidates)

    def rank(rows: slice) -> None:
        users = holdout.users[rows]
        # Scaled once for all the shares.
        scaled = blend.scaled(users)
        for share, own in zip(SHARES, ranks, strict=True):
            scorer: Scorer = replace(blend, share=share) if share in (0, 1) else replace(scaled, share=share)
            rank_users(holdout, scorer, users, own)

    map_on_idle_cores(rank, _blocks(holdout.scored_users, holdout.train.n_items))
    return ranks
