"""Ranking over the full catalogue, a block of users at a time so that memory stays bounded.

Neither the `seen` pairs nor items outside the `candidates` are ranked.
Equal scores go to the lower item number.
"""

from collections.abc import Iterator

import numpy as np

from ruleagent.core.arrays import Floats, Ints, Mask, kernel
from ruleagent.core.resources import Workers, spread
from ruleagent.logs.events import Interactions
from ruleagent.logs.splits import Holdout
from ruleagent.models.base import Embeddings, Scorer
from ruleagent.models.metrics import Ranking

USERS_PER_BLOCK = 512
_MOST_SCORES_PER_BLOCK = 2**24
_BLOCKS_PER_JOB = 2
_USERS_PER_PART = 4 * USERS_PER_BLOCK
_LISTED = 20
# Few items enter a full list, so runs of this many are first tested at once.
_RUN = 64


def rank_held_out(holdout: Holdout, model: Scorer) -> Ranking:
    return Ranking.of([holdout], ranks_of(holdout, model))


def ranks_of(
    holdout: Holdout, model: Scorer, block: int = USERS_PER_BLOCK, listed: Mask | None = None
) -> Ints:
    """The rank, from 1, of each relevant pair. It marks in `listed` each item of these users' top 20."""
    ranks = np.empty(len(holdout.relevant), np.int32)
    rank_users(holdout, model, holdout.users, ranks, block, listed)
    return ranks


def rank_users(
    holdout: Holdout,
    model: Scorer,
    scored: Ints,
    ranks: Ints,
    block: int = USERS_PER_BLOCK,
    listed: Mask | None = None,
) -> None:
    """Fills in the ranks of these users' relevant pairs."""
    seen, wanted = holdout.hidden, holdout.relevant

    def rank(some: Ints) -> None:
        for users, scores in scored_blocks(model, seen, some, block, holdout.candidates):
            _count_ahead(scores, users, wanted.offsets, wanted.items, ranks)
            if listed is not None:
                items, values = _empty_lists(len(users), min(_LISTED, seen.n_items))
                _keep_best(scores, items, values)
                listed[items[items >= 0]] = True

    spread(rank, np.split(scored, range(_USERS_PER_PART, len(scored), _USERS_PER_PART)))


def _empty_lists(users: int, k: int) -> tuple[Ints, Floats]:
    return np.full((users, k), -1, np.int32), np.full((users, k), -np.inf, np.float32)


def top_k(
    model: Scorer,
    seen: Interactions,
    users: Ints,
    k: int,
    block: int = USERS_PER_BLOCK,
    threads: int = 1,
    candidates: Mask | None = None,
) -> tuple[Ints, Floats]:
    """Each user's best `k` items and their scores. A row ends in -1 where too few items are unseen."""
    items, values = _empty_lists(len(users), min(k, seen.n_items))
    job_size = len(users) if threads == 1 else block * _BLOCKS_PER_JOB

    def fill(row: int) -> None:
        for some, scores in scored_blocks(model, seen, users[row : row + job_size], block, candidates):
            _keep_best(scores, items[row : row + len(some)], values[row : row + len(some)])
            row += len(some)

    if threads == 1:
        fill(0)
    else:
        Workers(threads).map(fill, range(0, len(users), job_size))
    return items, values


def scored_blocks(
    model: Scorer, seen: Interactions, users: Ints, block: int, candidates: Mask | None = None
) -> Iterator[tuple[Ints, Floats]]:
    """Each block's scores overwrite the last one's."""
    block = max(min(block, len(users), _MOST_SCORES_PER_BLOCK // seen.n_items), 1)
    buffer = np.empty((block, seen.n_items), np.float32)
    for start in range(0, len(users), block):
        some = users[start : start + block]
        scores = buffer[: len(some)]
        model.score_into(some, scores)
        _hide_seen(scores, some, seen.offsets, seen.items)
        if candidates is not None:
            np.copyto(scores, -np.inf, where=~candidates)
        yield some, scores


@kernel
def _hide_seen(scores: Floats, users: Ints, offsets: Ints, seen: Ints) -> None:
    for row in range(len(users)):
        for item in seen[offsets[users[row]] : offsets[users[row] + 1]]:
            scores[row, item] = -np.inf


@kernel
def count_above(scores: Floats, threshold: np.float32) -> np.int32:
    # Held to 32 bits, so that the count takes as many vector lanes as the scores.
    count = np.int32(0)
    for index in range(len(scores)):
        count = np.int32(count + (scores[index] > threshold))
    return count


@kernel
def _count_ahead(scores: Floats, users: Ints, offsets: Ints, wanted: Ints, ranks: Ints) -> None:
    for row in range(len(users)):
        for pair in range(offsets[users[row]], offsets[users[row] + 1]):
            item = wanted[pair]
            own = scores[row, item]
            ahead = count_above(scores[row, :item], np.nextafter(own, np.float32(-np.inf)))
            ranks[pair] = 1 + ahead + count_above(scores[row, item:], own)


@kernel
def _sure_threshold(scores: Floats, k: int, highest: Floats) -> np.float32:
    """A value that at least `k` scores exceed, found in one vectorised pass. It spares most insertions."""
    if k > _RUN:
        return np.float32(-np.inf)
    highest[:] = -np.inf
    for start in range(0, len(scores) - _RUN + 1, _RUN):
        for lane in range(_RUN):
            score = scores[np.uint32(start + lane)]
            highest[lane] = score if score > highest[lane] else highest[lane]
    threshold = np.float32(-np.inf)
    for lane in range(_RUN):
        if highest[lane] > threshold and count_above(highest, highest[lane]) >= k:
            threshold = highest[lane]
    return threshold


@kernel
def _keep_best(scores: Floats, best_items: Ints, best_values: Floats) -> None:
    last, count = best_items.shape[1] - 1, scores.shape[1]
    highest = np.empty(_RUN, np.float32)
    for row in range(len(scores)):
        items, values = best_items[row], best_values[row]
        threshold = _sure_threshold(scores[row], last + 1, highest)
        for start in range(0, count, _RUN):
            if start + _RUN <= count:
                found = False
                for offset in range(_RUN):
                    found |= scores[row, np.uint32(start + offset)] > threshold
                if not found:
                    continue
            for item in range(start, min(start + _RUN, count)):
                score = scores[row, np.uint32(item)]
                if score > threshold:
                    place = last
                    while place > 0 and values[place - 1] < score:
                        items[place], values[place] = items[place - 1], values[place - 1]
                        place -= 1
                    items[place], values[place] = item, score
                    threshold = max(threshold, values[last])


# MERGED Quicker ranks for the search. In a sparse log, most users' held-out items are far down any list.
# MERGED
# MERGED A thinned catalogue tells that, and about how far. Only the other users are ranked in full.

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
