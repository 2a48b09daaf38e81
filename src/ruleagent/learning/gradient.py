"""A smooth stand-in for NDCG on held-out pairs, and its gradient through ALS in every pair's weight.

A held-out item's rank is softened against its user's best unseen items. The softness follows the spread of
their scores, so that making all scores larger gains nothing. Below, `in_x` is the gradient in `x`.
"""

import numpy as np

from ruleagent.core.arrays import Floats, Ints, inline_kernel, kernel
from ruleagent.logs.splits import Holdout
from ruleagent.models.als import Als, Side, cholesky_pair, multiply_triangle, sides_of, solve_rows, workspace
from ruleagent.models.base import Embeddings
from ruleagent.models.ranking import scored_blocks, top_k_threshold
from ruleagent.models.simd import Csr, add, cache_aligned_copy, dot, prefetch

# In pairs. The backward pass mostly waits for random rows.
_PREFETCH_DISTANCE = 8
# A user's rivals are the 90 or so items above the median of so many lanes' highest scores. That is far
# quicker than finding an exact number of them.
_LANES = 128
# A softer rank can be lowered by changing the spread of the scores, and not their order.
_SOFTNESS = 0.2
# The loss levels off where NDCG@20 stops counting.
_HEAD_OF_LIST = 20.0


def ranking_loss(model: Embeddings, holdout: Holdout, users: Ints) -> tuple[float, Embeddings]:
    """The sum of these users' soft log-ranks of held-out items, and its gradient in the embeddings."""
    gradient, held = Embeddings(np.zeros_like(model.users), np.zeros_like(model.items)), holdout.relevant
    tables = (model.users, model.items, gradient.users, gradient.items)
    # Each user has one vote, as in NDCG, and their pairs share it by value.
    values = np.ones(len(held)) if holdout.values is None else holdout.values
    wanted = (held.offsets, held.items, values / np.bincount(held.users, values)[held.users])
    blocks = scored_blocks(model, holdout.hidden, users, block=256, candidates=holdout.candidates)
    return sum([_soft_log_ranks(some, scores, wanted, tables) for some, scores in blocks]), gradient


@kernel
def _soft_log_ranks(scored: Ints, scores: Floats, wanted: Csr, tables: tuple[Floats, ...]) -> float:
    """The `scored` users' summed loss. `tables` are the two embeddings, and the gradients that it adds to."""
    (offsets, held, shares), (users, items, in_users, in_items) = wanted, tables
    total, highest, rivals = 0.0, np.empty(_LANES, np.float32), np.empty(2 * _LANES, np.uint32)
    heights, odds = np.empty(len(rivals)), np.empty(len(rivals))
    bends, in_heights = np.empty(len(rivals)), np.empty(len(rivals))
    for row, user in enumerate(scored):
        count, threshold = 0, top_k_threshold(scores[row], _LANES // 2, highest)
        for item in range(scores.shape[1]):
            if scores[row, np.uint32(item)] > threshold and count < len(rivals):
                rivals[count], heights[count] = item, scores[row, np.uint32(item)]
                count += 1
        spread = heights[:count].std() if count > 1 else 0.0
        if spread < 1e-7:
            continue
        centre, width = heights[:count].mean(), _SOFTNESS * spread
        for k in range(count):
            heights[k] = (heights[k] - centre) / width
            odds[k], in_heights[k] = np.exp(np.float32(heights[k])), 0.0
        in_width = 0.0
        for pair in range(offsets[user], offsets[user + 1]):
            item, share = held[pair], shares[pair]
            own = min(max((scores[row, item] - centre) / width, -40.0), 40.0)
            own_odds, rank = np.exp(own), 1.0
            for k in range(count):
                ahead = (rivals[k] != item) * odds[k] / (odds[k] + own_odds)
                bends[k], rank = ahead * (1 - ahead), rank + ahead
            total += share * np.log(rank / (rank + _HEAD_OF_LIST))
            in_rank, in_own = share * (1 / rank - 1 / (rank + _HEAD_OF_LIST)) / width, 0.0
            for k in range(count):
                slope = in_rank * bends[k]
                in_heights[k] += slope
                in_own -= slope
                in_width -= slope * (heights[k] - own)
            add(in_users, user, items, item, in_own)
            add(in_items, item, users, user, in_own)
        for k in range(count):
            slope = in_heights[k] + in_width * _SOFTNESS**2 * heights[k] / count
            add(in_users, user, items, rivals[k], slope)
            add(in_items, rivals[k], users, user, slope)
    return total


class _AdjointSide:
    """One side (users or items) of a converged ALS in the backward pass, with its `extra` in row order."""

    def __init__(self, side: Side, factors: Floats, extra: Floats, penalty: float) -> None:
        self.side, self.factors, self.extra = side, factors, extra[side.order]
        self.in_extra = np.zeros_like(extra)
        _, inverse = cholesky_pair(side.cross_product(factors, factors) + penalty * np.eye(factors.shape[1]))
        self.inverse, self.whitened = np.asfortranarray(inverse, extra.dtype), side.matmul(factors, inverse.T)

    def backward(self, fixed: "_AdjointSide", adjoints: Floats, steps: int) -> tuple[Floats, float]:
        """From the gradient in this side's factors, which it overwrites, to that in `fixed` and the penalty.

        A half sweep solves `A x = b`. Where `A z` is the gradient in x, the loss changes by `z'(db - dA x)`.
        """

        def solve(pairs: Csr, rows: slice) -> None:
            block = adjoints[rows]
            multiply_triangle(block, fixed.inverse, transposed=True)
            solve_rows(pairs, fixed.whitened, block, workspace(block), steps)
            multiply_triangle(block, fixed.inverse)

        def gather(pairs: Csr, rows: slice) -> None:
            _gather_pairs(pairs, fixed.factors[rows], in_fixed[rows], self.factors, adjoints, fixed.in_extra)

        self.side.map_blocks(solve, self.extra)
        cross = self.side.cross_product(adjoints, self.factors)
        in_fixed = fixed.side.matmul(fixed.factors, -(cross + cross.T))
        # By the rows of the fixed side, so that no two blocks write to one place.
        fixed.side.map_blocks(gather, fixed.extra)
        return in_fixed, -float(np.trace(cross))


def backpropagate_als(
    model: Als, extra: Floats, penalty: float, gradient: Embeddings, sweeps: int, steps: int
) -> tuple[Floats, float]:
    """From a gradient in a converged model's factors to that in `extra` and `penalty`, over some sweeps."""
    extra, (by_user, by_item) = extra.astype(model.items.dtype), sides_of(model.data)
    users = _AdjointSide(by_user, model.users, extra, penalty)
    items = _AdjointSide(by_item, model.items, extra, penalty)
    in_factors, in_penalty = cache_aligned_copy(gradient.users), 0.0
    for half, (solved, fixed) in enumerate([(users, items), (items, users)] * sweeps):
        in_factors, part = solved.backward(fixed, in_factors, steps)
        in_penalty += part
        if half == 0:
            in_factors += gradient.items
    users.in_extra[by_item.order] += items.in_extra
    return users.in_extra, in_penalty


@inline_kernel
def _gather_pairs(
    pairs: Csr, table: Floats, in_table: Floats, solved: Floats, adjoints: Floats, in_extra: Floats
) -> None:
    """Adds each pair's term of a half sweep's gradient to the fixed side's `in_table`, and to `in_extra`."""
    offsets, others, extra = pairs
    one = table.dtype.type(1)
    for row in range(len(table)):
        for k in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            ahead = others[min(k + np.uint64(_PREFETCH_DISTANCE), np.uint64(len(others) - 1))]
            prefetch(solved, ahead)
            prefetch(adjoints, ahead)
            if extra[k] > 0:
                miss, reach = one - dot(table, row, solved, others[k]), dot(table, row, adjoints, others[k])
                in_extra[k] += reach * miss
                add(in_table, row, adjoints, others[k], one + extra[k] * miss)
                add(in_table, row, solved, others[k], -extra[k] * reach)
