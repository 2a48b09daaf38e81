"""All that `recommend` needs besides the model: the list, its share, and which items may be shown."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ruleagent.core.arrays import Floats, Ints, Mask
from ruleagent.logs.events import Interactions
from ruleagent.logs.splits import Holdout
from ruleagent.models.base import Scorer
from ruleagent.models.lists import BuyAgain, OneList, levels_of
from ruleagent.models.ranking import USERS_PER_BLOCK, rank_users, top_k
from ruleagent.runs.scorers import LISTED_ITEMS

# MERGED What a run serves: its model blended with a list, by one share.
# MERGED
# MERGED Both are first scaled so that a user's best items average 1. The share then means the same for a
# MERGED light user
# MERGED as for a heavy one, and for the last refit as for the smaller trainings that it was tuned on.

# The list's part in the blend.
SHARES = (0.0, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.95, 1.0)
_HEAD = 20
# Counts have a longer tail than a model's scores, so their square roots are blended.
_COUNT_POWER = 0.5
# Lower powers of 2 would soon be subnormal numbers, which are slow.
_LEAST_EXPONENT = -100
_SCORES_AT_ONCE = 2**20


@dataclass(frozen=True, eq=False)
class Blend:
    model: Scorer
    # Its scores are levels.
    listed: Scorer
    share: float
    # What is not ranked has no say in the scales.
    hidden: Interactions
    candidates: Mask | None

    def score_into(self, users: Ints, out: Floats) -> None:
        if self.share in (0, 1):
            (self.listed if self.share else self.model).score_into(users, out)
        else:
            self.scaled(users, self.share).score_into(users, out)

    def scaled(self, users: Ints, share: float) -> "_Scaled":
        return _Scaled(self._scaled_model(users), self._scaled_list(users), share)

    def _scaled_model(self, users: Ints) -> Floats:
        """The excess over the last of a user's listed items, which are all that is saved of some models."""
        items, best = top_k(self.model, self.hidden, users, LISTED_ITEMS, candidates=self.candidates)
        found = items >= 0
        last = best.min(axis=1, keepdims=True, where=found, initial=np.finfo(best.dtype).max)
        excess = _with_head_of_one(np.where(found, best.astype(float) - last, 0))
        scores, (rows, _) = np.zeros((len(users), self.hidden.n_items), np.float32), np.nonzero(found)
        scores[rows, items[found]] = excess[found]
        return scores

    def _scaled_list(self, users: Ints) -> Floats:
        _, best = top_k(self.listed, self.hidden, users, _HEAD, candidates=self.candidates)
        first = np.where(np.isfinite(best[:, :1]), best[:, :1], 0)
        scores = np.empty((len(users), self.hidden.n_items), np.float32)
        self.listed.score_into(users, scores)
        head, scores = (
            np.exp2(np.clip(_COUNT_POWER * (levels - first), _LEAST_EXPONENT, 0)) for levels in (best, scores)
        )
        return np.asarray(scores / head.mean(axis=1, keepdims=True))


@dataclass(frozen=True, eq=False)
class _Scaled:
    """The two sides of a blend, for one block of users."""

    model: Floats
    listed: Floats
    share: float

    def score_into(self, users: Ints, out: Floats) -> None:
        np.multiply(self.listed, self.share, out=out)
        out += (1 - self.share) * self.model


def _with_head_of_one(best: Floats) -> Floats:
    head = best[:, :_HEAD].mean(axis=1, keepdims=True)
    return np.asarray(best / np.where(head > 0, head, 1))


def ranks_by_share(holdout: Holdout, model: Scorer, listed: Scorer) -> Ints:
    """[share, relevant pair]. Each block of users is scaled once for all the shares."""
    ranks = np.empty((len(SHARES), len(holdout.relevant)), np.int32)
    blend = Blend(model, listed, 0, holdout.hidden, holdout.candidates)
    block = min(max(_SCORES_AT_ONCE // holdout.train.n_items, 1), USERS_PER_BLOCK)
    for users in np.split(holdout.users, range(block, holdout.scored_users, block)):
        scaled = blend.scaled(users, 0)
        for share, own in zip(SHARES, ranks, strict=True):
            scorer: Scorer = replace(blend, share=share) if share in (0, 1) else replace(scaled, share=share)
            rank_users(holdout, scorer, users, own, block)
    return ranks


@dataclass(frozen=True, eq=False)
class Serving:
    # As of the end of the log: the level of each item and, for a buy-again list, of each pair.
    trending_levels: Floats
    buy_again_levels: Floats | None = None
    share: float = 0.0
    repeats: bool = False
    candidates: Mask | None = None

    @classmethod
    def of(cls, listed: Scorer, share: float, repeats: bool, candidates: Mask | None) -> "Serving":
        if isinstance(listed, BuyAgain):
            return cls(listed.trending.scores, listed.levels, share, repeats, candidates)
        assert isinstance(listed, OneList)
        return cls(listed.scores, None, share, repeats, candidates)

    def hidden(self, seen: Interactions) -> Interactions:
        return seen.emptied() if self.repeats else seen

    def for_newcomer(self, own: Interactions) -> "Serving":
        """Each of their items counts once."""
        return self if self.buy_again_levels is None else replace(self, buy_again_levels=np.zeros(len(own)))

    def best(
        self, model: Scorer | None, seen: Interactions, users: Ints, k: int, threads: int = 1
    ) -> tuple[Ints, Floats]:
        """As `top_k` gives them. With no model they are the list's, with scores in proportion to counts."""
        trending, hidden = OneList(self.trending_levels), self.hidden(seen)
        listed = (
            trending if self.buy_again_levels is None else BuyAgain(seen, self.buy_again_levels, trending)
        )
        share = 1 if model is None else self.share
        blend = Blend(model or listed, listed, share, hidden, self.candidates)
        items, scores = top_k(blend, hidden, users, k, threads=threads, candidates=self.candidates)
        if share < 1:
            return items, scores
        # Levels of buy again count from a user's last item, and could be too high to raise.
        first = 0 if listed is trending else np.maximum(scores[:, :1], 0)
        return items, np.exp2(scores - first)

    def arrays(self) -> dict[str, NDArray[Any]]:
        arrays = {name: getattr(self, name) for name in ("trending_levels", "buy_again_levels", "candidates")}
        return {name: array for name, array in arrays.items() if array is not None}

    def facts(self) -> dict[str, Any]:
        return {"share": self.share, "repeats": self.repeats, "arrays": list(self.arrays())}

    @classmethod
    def read(
        cls, facts: dict[str, Any] | None, load: Callable[[str], Any], seen: Interactions, weights: Floats
    ) -> "Serving":
        """A folder with no `facts` holds a plain model, and its list counts the items' weights."""
        if facts is None:
            return cls(levels_of(np.bincount(seen.items, weights, seen.n_items) / seen.n_users))
        lengths = {"trending_levels": seen.n_items, "buy_again_levels": len(seen), "candidates": seen.n_items}
        arrays = {name: load(name) for name in lengths if name in facts["arrays"]}
        if any(array.shape != (lengths[name],) for name, array in arrays.items()):
            raise ValueError("the arrays in model/ do not fit together")
        return cls(share=float(facts["share"]), repeats=bool(facts["repeats"]), **arrays)
