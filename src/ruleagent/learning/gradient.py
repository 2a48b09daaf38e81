"""From a loss's slopes in the factors of an ALS, to its slopes in every pair's weight and in the penalty.

Each half sweep solves `A x = b`. Where `A z = slope of x`, the loss changes by `z'(db - dA x)`.
"""

import numpy as np

from ruleagent.core.arrays import Floats, Ints, kernel, unmanaged
from ruleagent.core.resources import spread
from ruleagent.logs.splits import Holdout
from ruleagent.models.als import Als, Side, divide_rows, multiply_in_place, roots_of, scratch_for
from ruleagent.models.base import Embeddings
from ruleagent.models.ranking import count_above, scored_blocks
from ruleagent.models.simd import add, aligned, dot, prefetch

_AHEAD = 8


class _Systems:
    """One side's, at factors that have settled. Arrays of pairs are in that side's order."""

    def __init__(self, side: Side, extra: Floats, other_side: Side, factors: Floats, penalty: float) -> None:
        self.side, self.extra = side, extra[side.pairs]
        _, inverse = roots_of(other_side.product(factors, factors) + penalty * np.eye(factors.shape[1]))
        self._inverse, self._whitened = (
            np.asfortranarray(inverse, factors.dtype),
            other_side.times(factors, inverse.T),
        )

    def divide(self, right_sides: Floats, steps: int) -> Floats:
        """The solutions, which take the place of the right sides."""
        side = self.side

        def block(rows: slice) -> None:
            some, pairs = right_sides[rows], (side.offsets_of(rows), side.others, self.extra)
            multiply_in_place(some, self._inverse, transposed=True)
            divide_rows(*pairs, self._whitened, some, scratch_for(some), steps)
            multiply_in_place(some, self._inverse)

        spread(block, side.blocks)
        return right_sides

    def gather(
        self, table: Floats, solved: Floats, adjoints: Floats, in_table: Floats, in_extra: Floats
    ) -> None:
        """Row by row of this side, which was held fixed, so that no two blocks write to one place."""

        def block(rows: slice) -> None:
            pairs = (self.side.offsets_of(rows), self.side.others, self.extra)
            _gather(*pairs, table[rows], solved, adjoints, in_table[rows], in_extra)

        spread(block, self.side.blocks)


def pull_back(
    model: Als, extra: Floats, penalty: float, slopes: Embeddings, sweeps: int, steps: int
) -> tuple[Floats, float]:
    """The slopes in `extra` and `penalty`, through the last sweeps of a model that has settled on them."""
    extra = extra.astype(model.items.dtype)
    sides, tables = (model.by_user, model.by_item), (model.users, model.items)
    systems = [_Systems(sides[n], extra, sides[1 - n], tables[1 - n], penalty) for n in (0, 1)]
    in_extra, in_penalty, incoming = np.zeros((2, len(extra)), extra.dtype), 0.0, aligned(slopes.users)
    for half in range(2 * sweeps):
        own, other = half % 2, 1 - half % 2
        adjoints = systems[own].divide(incoming, steps)
        cross = sides[own].product(adjoints, tables[own])
        in_penalty -= float(np.trace(cross))
        incoming = sides[other].times(tables[other], -(cross + cross.T))
        systems[other].gather(tables[other], tables[own], adjoints, incoming, in_extra[other])
        if half == 0:
            incoming += slopes.items
    in_extra[0, model.by_item.pairs] += in_extra[1]
    return in_extra[0], in_penalty


@unmanaged
def _gather(
    offsets: Ints,
    others: Ints,
    extra: Floats,
    table: Floats,
    solved: Floats,
    adjoints: Floats,
    in_table: Floats,
    in_extra: Floats,
) -> None:
    one = table.dtype.type(1)
    for row in range(len(table)):
        for k in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            ahead = others[min(k + np.uint64(_AHEAD), np.uint64(len(others) - 1))]
            prefetch(solved, ahead)
            prefetch(adjoints, ahead)
            if extra[k] > 0:
                miss, reach = one - dot(table, row, solved, others[k]), dot(table, row, adjoints, others[k])
                in_extra[k] += reach * miss
                add(in_table, row, adjoints, others[k], one + extra[k] * miss)
                add(in_table, row, solved, others[k], -extra[k] * reach)


# MERGED A smooth stand-in for NDCG on held-out pairs, and its slopes in the factors.
# MERGED
# MERGED A held-out item's rank is softened against its user's best unseen items. The softness follows the
# MERGED spread of
# MERGED their scores, so that making all scores larger gains nothing.

_RUN = 128
# A softer rank can be lowered by changing the spread of the scores, and not their order.
_SOFTNESS = 0.2
_HEAD_OF_LIST = 20.0
_USERS_PER_BLOCK = 256


def ranking_loss(model: Embeddings, holdout: Holdout, users: Ints) -> tuple[float, Embeddings]:
    """The sum of these users' losses, and its slopes."""
    slopes, held = Embeddings(np.zeros_like(model.users), np.zeros_like(model.items)), holdout.relevant
    tables = (model.users, model.items, slopes.users, slopes.items)
    # Each user has one vote, as in NDCG, and their pairs share it by value.
    values = np.ones(len(held)) if holdout.values is None else holdout.values
    wanted = (held.offsets, held.items, values / np.bincount(held.users, values)[held.users])
    blocks = scored_blocks(model, holdout.hidden, users, _USERS_PER_BLOCK, holdout.candidates)
    losses = [_soft_log_ranks(some, scores, *wanted, *tables) for some, scores in blocks]
    return sum(losses), slopes


@kernel
def _find_rivals(scores: Floats, row: int, highest: Floats, rivals: Ints) -> int:
    """Lists the best 90 or so items, in no order, which is far quicker than finding exactly so many."""
    count, found = scores.shape[1], 0
    highest[:] = -np.inf
    for start in range(0, count, _RUN):
        for lane in range(min(_RUN, count - start)):
            score = scores[row, np.uint32(start + lane)]
            highest[lane] = score if score > highest[lane] else highest[lane]
    # The middle one of the lanes' highest scores.
    threshold = np.float32(-np.inf)
    for lane in range(_RUN):
        if highest[lane] > threshold and count_above(highest, highest[lane]) >= _RUN // 2:
            threshold = highest[lane]
    for item in range(count):
        if scores[row, np.uint32(item)] > threshold and found < len(rivals):
            rivals[found], found = item, found + 1
    return found


@kernel
def _soft_log_ranks(
    scored: Ints,
    scores: Floats,
    offsets: Ints,
    held: Ints,
    shares: Floats,
    users: Floats,
    items: Floats,
    in_users: Floats,
    in_items: Floats,
) -> float:
    total, highest, rivals = 0.0, np.empty(_RUN, np.float32), np.empty(2 * _RUN, np.uint32)
    heights, odds, bends, in_heights = (
        np.empty(2 * _RUN),
        np.empty(2 * _RUN),
        np.empty(2 * _RUN),
        np.empty(2 * _RUN),
    )
    for row, user in enumerate(scored):
        count = _find_rivals(scores, row, highest, rivals)
        for k in range(count):
            heights[k] = scores[row, rivals[k]]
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
