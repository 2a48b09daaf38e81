"""Quicker ranks for the search. In a sparse log, most users' held-out items are far down any list.

A thinned catalogue tells that, and about how far. Only the other users are ranked in full.
"""

import numpy as np

from ruleagent.core.arrays import Floats, Ints, Mask, kernel
from ruleagent.data.holdout import Holdout
from ruleagent.evaluation.ranking import count_above, rank_users
from ruleagent.models.base import Embeddings, Scorer

_THINNING, _LEAST_ITEMS = 16, 4096
# Past this rank, an estimate's error hardly moves the log-rank, and never NDCG@20.
_FAR = 400
_SCORES_AT_ONCE = 2**19


def rough_ranks(holdout: Holdout, model: Scorer) -> Ints:
    ranks = np.empty(len(holdout.relevant), np.int32)
    near = near_the_top(holdout, model, holdout.users, ranks)
    rank_users(holdout, model, near, ranks)
    return ranks


def near_the_top(holdout: Holdout, model: Scorer, users: Ints, ranks: Ints | None = None) -> Ints:
    """Those of `users` who may have a held-out item there. The others' estimates go into `ranks`."""
    held = holdout.relevant
    if not isinstance(model, Embeddings) or held.n_items < _LEAST_ITEMS or holdout.candidates is not None:
        return users
    ranks = np.empty(len(held), np.int32) if ranks is None else ranks
    thinned, seen = np.ascontiguousarray(model.items[::_THINNING]), np.diff(holdout.hidden.offsets)
    near, at_once = np.empty(len(users), bool), max(_SCORES_AT_ONCE // len(thinned), 1)
    for start in range(0, len(users), at_once):
        some = users[start : start + at_once]
        factors = model.users[some]
        pairs = (some, held.offsets, held.items, seen)
        _estimate(factors @ thinned.T, factors, model.items, *pairs, ranks, near[start : start + at_once])
    return users[near]


@kernel
def _estimate(
    scores: Floats,
    factors: Floats,
    items: Floats,
    users: Ints,
    offsets: Ints,
    held: Ints,
    seen: Ints,
    ranks: Ints,
    near: Mask,
) -> None:
    for row, user in enumerate(users):
        near[row] = False
        for pair in range(offsets[user], offsets[user + 1]):
            own = np.float32(0)
            for f in range(items.shape[1]):
                own += factors[row, f] * items[held[pair], f]
            # The user's training items are not ranked, and may all be ahead.
            ranks[pair] = _THINNING * count_above(scores[row], own) - seen[user]
            if ranks[pair] <= _FAR:
                near[row] = True
                break
