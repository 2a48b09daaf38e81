"""A smooth stand-in for NDCG on held-out pairs, and its slopes in the factors.

A held-out item's rank is softened against its user's best unseen items. The softness follows the spread of
their scores, so that making all scores larger gains nothing.
"""

import numpy as np

from ruleagent.core.arrays import Floats, Ints, kernel
from ruleagent.data.holdout import Holdout
from ruleagent.evaluation.ranking import count_above, scored_blocks
from ruleagent.models.base import Embeddings
from ruleagent.models.lanes import add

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
