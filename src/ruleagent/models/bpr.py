"""Kernels for the BPR loss, -log sigmoid(s(u, i) - s(u, j))."""

import numpy as np

from ruleagent.core.arrays import Floats, Ints, kernel
from ruleagent.models.base import Triples
from ruleagent.models.simd import prefetch

# A step that would move its own margin further is shortened. Without this, a high rate and a large
# weight overshoot, and the next step overshoots by more.
_MOST_MARGIN_PER_STEP = np.float32(8)
# In triples. A step mostly waits for its three random rows.
_PREFETCH_DISTANCE = 4


@kernel
def sgd_steps(user_table: Floats, item_table: Floats, triples: Triples, rate: float, penalty: float) -> None:
    """One gradient step for each triple in turn, on its loss plus `penalty / 2 * (|u|^2 + |i|^2 + |j|^2)`.

    A triple with weight 0 or no negative is passed over, penalty and all.
    """
    users, positives, negatives, weights, scales = triples
    shrink = np.float32(1 - rate * penalty)
    for step in range(len(users)):
        soon = min(step + _PREFETCH_DISTANCE, len(users) - 1)
        prefetch(user_table, users[soon])
        prefetch(item_table, positives[soon])
        prefetch(item_table, negatives[soon])
        if weights[step] == 0 or negatives[step] < 0:
            continue
        u, i, j = np.uint32(users[step]), np.uint32(positives[step]), np.uint32(negatives[step])
        scale = scales[step]
        margin = leverage = np.float32(0)
        for k in range(user_table.shape[1]):
            user, gap = user_table[u, k], item_table[i, k] - scale * item_table[j, k]
            margin += user * gap
            leverage += np.float32(2) * user * user + gap * gap
        pull = np.float32(rate) * weights[step] / (np.float32(1) + np.exp(min(margin, np.float32(60))))
        if pull * leverage > _MOST_MARGIN_PER_STEP:
            pull = _MOST_MARGIN_PER_STEP / leverage
        for k in range(user_table.shape[1]):
            user, positive, negative = user_table[u, k], item_table[i, k], item_table[j, k]
            user_table[u, k] = shrink * user + pull * (positive - scale * negative)
            item_table[i, k] = shrink * positive + pull * user
            item_table[j, k] = shrink * negative - pull * scale * user


@kernel
def add_bpr_gradient(table: Floats, gradient: Floats, triples: Triples) -> None:
    """Adds the gradient of the triples' losses to `gradient`. Users and items are rows of one table."""
    users, positives, negatives, weights, scales = triples
    for step in range(len(users)):
        soon = min(step + _PREFETCH_DISTANCE, len(users) - 1)
        for row in (users[soon], positives[soon], negatives[soon]):
            prefetch(table, row)
            prefetch(gradient, row)
        u, i, j = np.uint32(users[step]), np.uint32(positives[step]), np.uint32(negatives[step])
        scale, margin = scales[step], np.float32(0)
        for k in range(table.shape[1]):
            margin += table[u, k] * (table[i, k] - scale * table[j, k])
        pull = weights[step] / (np.float32(1) + np.exp(min(margin, np.float32(60))))
        for k in range(table.shape[1]):
            gradient[u, k] -= pull * (table[i, k] - scale * table[j, k])
        for k in range(table.shape[1]):
            gradient[i, k] -= pull * table[u, k]
        for k in range(table.shape[1]):
            gradient[j, k] += pull * scale * table[u, k]


@kernel
def margins(user_table: Floats, item_table: Floats, users: Ints, positives: Ints, negatives: Ints) -> Floats:
    """s(u, i) - s(u, j) for each triple; infinite where there is no negative, which makes its loss 0."""
    result = np.empty(len(users), np.float32)
    for index in range(len(users)):
        u, i, j = users[index], positives[index], negatives[index]
        margin = np.float32(0)
        for k in range(user_table.shape[1]):
            margin += user_table[u, k] * (item_table[i, k] - item_table[j, k])
        result[index] = margin if j >= 0 else np.inf
    return result


@kernel
def scores(user_table: Floats, item_table: Floats, users: Ints, items: Ints) -> Floats:
    """s(u, i) for each pair: the dot product of its two rows."""
    result = np.empty(len(users), np.float32)
    for index in range(len(users)):
        u, i, score = np.uint32(users[index]), np.uint32(items[index]), np.float32(0)
        for k in range(user_table.shape[1]):
            score += user_table[u, k] * item_table[i, k]
        result[index] = score
    return result


def bpr_loss(margin: Floats) -> Floats:
    """`-log sigmoid(margin)`, which stays finite at any finite margin."""
    return np.asarray(np.maximum(-margin, 0) + np.log1p(np.exp(-np.abs(margin))))
