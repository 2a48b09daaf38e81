"""A first-order estimate of how much each training pair harms validation. Cheap, and easily fooled."""

import numpy as np

from ruleagent.core.arrays import Floats, Ints, kernel
from ruleagent.core.random_streams import stream
from ruleagent.data.holdout import Holdout
from ruleagent.evaluation.metrics import HEAD_OF_LIST
from ruleagent.models.base import Embeddings
from ruleagent.models.sampling import draw_unseen

_RIVALS_PER_HELD_OUT_PAIR = 128
_NEGATIVES_PER_TRAINING_PAIR = 8


def influence_on_validation(model: Embeddings, holdout: Holdout, weights: Floats, key: int) -> Floats:
    """For each training pair, the rise in validation log-rank when it is trained on a little more."""
    train, held = holdout.train, holdout.relevant

    def unseen(users: Ints, count: int, purpose: str) -> Ints:
        repeated = np.repeat(users, count)
        drawn = draw_unseen(repeated, train.offsets, train.items, train.n_items, stream(key, purpose))
        return drawn.reshape(-1, count)

    user_slope, item_slope = _log_rank_gradient(
        model.users,
        model.items,
        held.users,
        held.items,
        unseen(held.users, _RIVALS_PER_HELD_OUT_PAIR, "rivals"),
        1 / np.diff(held.offsets)[held.users],
    )
    # A row that many pairs pull on gives way less: its training weight stands in for the curvature.
    user_slope /= 1 + np.bincount(train.users, weights, train.n_users)[:, None]
    item_slope /= (
        1 + weights.sum() / train.n_items + np.bincount(train.items, weights, train.n_items)[:, None]
    )
    negatives = unseen(train.users, _NEGATIVES_PER_TRAINING_PAIR, "negatives")
    return _along_steps(model.users, model.items, user_slope, item_slope, train.users, train.items, negatives)


@kernel
def _chance_ahead(user: Floats, positive: Floats, negative: Floats) -> float:
    """sigmoid(s(u, j) - s(u, i))"""
    margin = np.float32(0)
    for k in range(len(user)):
        margin += user[k] * (positive[k] - negative[k])
    return float(1 / (1 + np.exp(min(float(margin), 60.0))))


@kernel
def _log_rank_gradient(
    user_table: Floats, item_table: Floats, users: Ints, items: Ints, rivals: Ints, shares: Floats
) -> tuple[Floats, Floats]:
    """Of the sum of share * log-rank, with rank smoothed to 1 + the expected number of items ahead."""
    user_slope, item_slope = np.zeros_like(user_table), np.zeros_like(item_table)
    count = rivals.shape[1]
    stands_for = len(item_table) / count
    ahead = np.empty(count)
    for pair in range(len(users)):
        u, i = users[pair], items[pair]
        for draw in range(count):
            ahead[draw] = _chance_ahead(user_table[u], item_table[i], item_table[rivals[pair, draw]])
        rank = 1 + stands_for * ahead.sum()
        per_rival = shares[pair] * stands_for * (1 / rank - 1 / (rank + HEAD_OF_LIST))
        for draw in range(count):
            j = rivals[pair, draw]
            slope = np.float32(per_rival * ahead[draw] * (1 - ahead[draw]))
            for k in range(user_table.shape[1]):
                user_slope[u, k] += slope * (item_table[j, k] - item_table[i, k])
                item_slope[j, k] += slope * user_table[u, k]
                item_slope[i, k] -= slope * user_table[u, k]
    return user_slope, item_slope


@kernel
def _along_steps(
    user_table: Floats,
    item_table: Floats,
    user_slope: Floats,
    item_slope: Floats,
    users: Ints,
    items: Ints,
    negatives: Ints,
) -> Floats:
    """The given slopes, dotted with the BPR step that each pair would take."""
    result = np.zeros(len(users))
    for pair in range(len(users)):
        u, i = users[pair], items[pair]
        for j in negatives[pair]:
            if j < 0:
                continue
            change = np.float32(0)
            for k in range(user_table.shape[1]):
                change += user_slope[u, k] * (item_table[i, k] - item_table[j, k])
                change += user_table[u, k] * (item_slope[i, k] - item_slope[j, k])
            result[pair] += _chance_ahead(user_table[u], item_table[i], item_table[j]) * change
    result /= negatives.shape[1]
    return result
