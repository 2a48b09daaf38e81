"""Ranking over the full catalogue, and its metrics. Users go a block at a time, so memory stays bounded.

Neither the `seen` pairs nor items outside the `candidates` are ranked.
Equal scores go to the lower item number.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ruleagent.core.arrays import Floats, Ints, Mask, kernel
from ruleagent.core.resources import Workers, map_on_idle_cores
from ruleagent.logs.events import Interactions
from ruleagent.logs.splits import Holdout
from ruleagent.models.base import Embeddings, Scorer
from ruleagent.models.products import multiply, packed

# The rank at which the log-rank levels off.
HEAD_OF_LIST = 50
USERS_PER_BLOCK = 128
_USERS_PER_JOB = 8 * USERS_PER_BLOCK
# These bound the memory of a block of scores, over the full catalogue and over a thinned one.
_MOST_SCORES_PER_BLOCK, _MOST_THINNED_SCORES = 2**24, 2**19
# Coverage counts the items in lists of this length.
_LISTED = 20
# Few items enter a full list, so runs of this many are first tested at once.
_RUN = 64
# Rough ranks score every 16th item, in a catalogue of at least so many.
_THINNING, _LEAST_ITEMS = 16, 4096
# Past this rank, an estimate's error hardly moves the log-rank, and never NDCG@20.
_FAR = 400


@dataclass(frozen=True, eq=False)
class Ranking:
    """The rank (from 1) of each relevant held-out pair, and its user. Metrics have one value a user."""

    users: Ints
    ranks: Ints
    # What each pair counts for, unless all count 1.
    values: Floats | None = None

    @classmethod
    def of(cls, holdouts: Sequence[Holdout], ranks: Ints) -> "Ranking":
        """Builds one from the ranks of each holdout's pairs in turn. A user counts once in each holdout."""
        starts = np.cumsum([0, *(holdout.train.n_users for holdout in holdouts)])
        users = [holdout.relevant.users + start for holdout, start in zip(holdouts, starts, strict=False)]
        values = [holdout.values for holdout in holdouts if holdout.values is not None]
        return cls(np.concatenate(users), ranks, np.concatenate(values) if values else None)

    @cached_property
    def _dense_user_numbers(self) -> Ints:
        return np.unique(self.users, return_inverse=True)[1]

    @cached_property
    def _pair_values(self) -> Floats:
        return np.ones(len(self.ranks)) if self.values is None else self.values

    def _user_totals(self, scores: Floats | Ints | int) -> Floats:
        """For each user, the sum of their pairs' scores, each times the pair's value."""
        return np.asarray(np.bincount(self._dense_user_numbers, self._pair_values * scores), float)

    def recall(self, k: int) -> Floats:
        return self.value(k) / self._user_totals(1)

    def value(self, k: int) -> Floats:
        """For each user, the total value of their hits among the first `k` items."""
        return self._user_totals((self.ranks <= k).astype(int))

    def ndcg(self, k: int) -> Floats:
        """Each scored user's NDCG@k, in which a hit counts by its pair's value."""
        order, sizes = np.lexsort((-self._pair_values, self.users)), np.bincount(self._dense_user_numbers)
        ideal = np.empty(len(order), np.int64)
        ideal[order] = 1 + np.arange(len(order)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        gained, most = (self._user_totals((at <= k) / np.log2(at + 1)) for at in (self.ranks, ideal))
        return gained / most

    def log_rank(self, head: int = HEAD_OF_LIST) -> Floats:
        """The mean of log(rank / (rank + head)); lower is better.

        Every held-out pair moves it, so it shows changes too small for NDCG@20. It levels off far down
        the list, where a plain log-rank rewards moves that no user would see.
        """
        return self._user_totals(np.log(self.ranks / (self.ranks + head))) / self._user_totals(1)

    def reported(self) -> dict[str, float]:
        """Mean recall and NDCG, and value if pairs have one, at 10 and at 20."""
        metrics = {"recall": self.recall, "ndcg": self.ndcg}
        metrics |= {} if self.values is None else {"value": self.value}
        return {f"{name}@{k}": float(metric(k).mean()) for name, metric in metrics.items() for k in (10, 20)}


def rank_held_out(holdout: Holdout, model: Scorer) -> Ranking:
    return Ranking.of([holdout], ranks_of(holdout, model))


def ranks_of(holdout: Holdout, model: Scorer) -> Ints:
    """The rank, from 1, of each relevant pair."""
    ranks = np.empty(len(holdout.relevant), np.int32)
    rank_users(holdout, model, holdout.users, ranks)
    return ranks


def rank_users(
    holdout: Holdout,
    model: Scorer,
    scored: Ints,
    ranks: Ints,
    block: int = USERS_PER_BLOCK,
    listed: Mask | None = None,
) -> None:
    """Writes into `ranks` the ranks of the relevant pairs of the `scored` users."""
    seen, wanted = holdout.hidden, holdout.relevant

    def rank(some: Ints) -> None:
        for users, scores in scored_blocks(model, seen, some, block, holdout.candidates):
            _fill_ranks(scores, users, wanted.offsets, wanted.items, ranks)
            if listed is not None:
                items, _ = _best_items(scores, min(_LISTED, seen.n_items))
                listed[items[items >= 0]] = True

    map_on_idle_cores(rank, np.split(scored, range(_USERS_PER_JOB, len(scored), _USERS_PER_JOB)))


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
    shape = (len(users), min(k, seen.n_items))
    items, values = np.empty(shape, np.int32), np.empty(shape, np.float32)
    job_size = len(users) if threads == 1 else _USERS_PER_JOB

    def fill(row: int) -> None:
        for some, scores in scored_blocks(model, seen, users[row : row + job_size], block, candidates):
            items[row : row + len(some)], values[row : row + len(some)] = _best_items(scores, shape[1])
            row += len(some)

    if threads == 1:
        fill(0)
    else:
        Workers(threads).map(fill, range(0, len(users), job_size))
    return items, values


def scored_blocks(
    model: Scorer, seen: Interactions, users: Ints, block: int, candidates: Mask | None = None
) -> Iterator[tuple[Ints, Floats]]:
    """Yields blocks of users with their scores, -inf where unranked. Each block overwrites the last."""
    block = max(min(block, len(users), _MOST_SCORES_PER_BLOCK // seen.n_items), 1)
    buffer = np.empty((block, seen.n_items), np.float32)
    for start in range(0, len(users), block):
        some = users[start : start + block]
        scores = buffer[: len(some)]
        model.score_into(some, scores)
        _mask_seen_items(scores, some, seen.offsets, seen.items)
        if candidates is not None:
            np.copyto(scores, -np.inf, where=~candidates)
        yield some, scores


def rough_ranks(holdout: Holdout, model: Scorer, listed: Mask | None = None) -> Ints:
    """The rank of each relevant pair: exact for users with one near the top, and estimated for the others.

    Metrics at 20 are exact. In a sparse log, most users' held-out items are far down any list, so this is
    much quicker. It marks in `listed` each item of the users' top 20, which takes all their scores.
    """
    ranks = np.empty(len(holdout.relevant), np.int32)
    near = users_near_the_top(holdout, model, holdout.users, ranks)
    rank_users(holdout, model, near, ranks, listed=listed)
    if listed is not None and len(far := np.setdiff1d(holdout.users, near)):
        # Their estimates stand, so that all arms' log-ranks are measured alike.
        rank_users(holdout, model, far, ranks.copy(), listed=listed)
    return ranks


def users_near_the_top(holdout: Holdout, model: Scorer, users: Ints, ranks: Ints | None = None) -> Ints:
    """Those of `users` who may have a highly ranked held-out item. The others' estimates go into `ranks`."""
    held = holdout.relevant
    if not isinstance(model, Embeddings) or held.n_items < _LEAST_ITEMS or holdout.candidates is not None:
        return users
    ranks = np.empty(len(held), np.int32) if ranks is None else ranks
    thinned, seen = model.items[::_THINNING], np.diff(holdout.hidden.offsets)
    panels = packed(thinned)
    at_once, wanted = max(_MOST_THINNED_SCORES // len(thinned), 1), (held.offsets, held.items, ranks)

    def near(some: Ints) -> Ints:
        scores = np.empty((len(some), len(thinned)), thinned.dtype)
        multiply(model.users[some], panels, scores)
        return np.asarray(some[_estimate_ranks(scores, some, model.users, model.items, seen, wanted)])

    return np.concatenate(map_on_idle_cores(near, np.split(users, range(at_once, len(users), at_once))))


@kernel
def _estimate_ranks(
    scores: Floats, scored: Ints, users: Floats, items: Floats, seen: Ints, wanted: tuple[Ints, Ints, Ints]
) -> Mask:
    """Estimates held-out pairs' ranks from a thinned catalogue's `scores`. Marks who needs exact ones."""
    offsets, held, ranks = wanted
    near = np.zeros(len(scored), np.bool_)
    for row, user in enumerate(scored):
        for pair in range(offsets[user], offsets[user + 1]):
            own = np.float32(0)
            for k in range(items.shape[1]):
                own += users[user, k] * items[held[pair], k]
            # The user's training items are not ranked, and may all be ahead.
            ranks[pair] = _THINNING * _count_above(scores[row], own) - seen[user]
            if ranks[pair] <= _FAR:
                near[row] = True
                break
    return near


@kernel
def _mask_seen_items(scores: Floats, users: Ints, offsets: Ints, seen: Ints) -> None:
    for row in range(len(users)):
        for item in seen[offsets[users[row]] : offsets[users[row] + 1]]:
            scores[row, item] = -np.inf


@kernel
def _count_above(scores: Floats, threshold: np.float32) -> np.int32:
    # Held to 32 bits, so that the count takes as many vector lanes as the scores.
    count = np.int32(0)
    for index in range(len(scores)):
        count = np.int32(count + (scores[index] > threshold))
    return count


@kernel
def _fill_ranks(scores: Floats, users: Ints, offsets: Ints, wanted: Ints, ranks: Ints) -> None:
    """Writes the rank of each of these users' `wanted` items, by counting the scores ahead of it."""
    for row in range(len(users)):
        for pair in range(offsets[users[row]], offsets[users[row] + 1]):
            item = wanted[pair]
            own = scores[row, item]
            ahead = _count_above(scores[row, :item], np.nextafter(own, np.float32(-np.inf)))
            ranks[pair] = 1 + ahead + _count_above(scores[row, item:], own)


@kernel
def top_k_threshold(scores: Floats, k: int, highest: Floats) -> np.float32:
    """A value that at least `k` scores exceed, or -inf, from one vectorised pass. `highest` is scratch."""
    lanes, threshold = len(highest), np.float32(-np.inf)
    if k > lanes:
        return threshold
    highest[:] = -np.inf
    for start in range(0, len(scores), lanes):
        for lane in range(min(lanes, len(scores) - start)):
            score = scores[np.uint32(start + lane)]
            highest[lane] = score if score > highest[lane] else highest[lane]
    for lane in range(lanes):
        if highest[lane] > threshold and _count_above(highest, highest[lane]) >= k:
            threshold = highest[lane]
    return threshold


@kernel
def _best_items(scores: Floats, k: int) -> tuple[Ints, Floats]:
    """Each row's `k` best columns and their scores, best first. Where too few are finite, -1 and -inf."""
    count, highest = scores.shape[1], np.empty(_RUN, np.float32)
    best_items = np.full((len(scores), k), -1, np.int32)
    best_values = np.full((len(scores), k), -np.inf, np.float32)
    for row in range(len(scores)):
        items, values = best_items[row], best_values[row]
        # This spares most insertions.
        threshold = top_k_threshold(scores[row], k, highest)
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
                    place = k - 1
                    while place > 0 and values[place - 1] < score:
                        items[place], values[place] = items[place - 1], values[place - 1]
                        place -= 1
                    items[place], values[place] = item, score
                    threshold = max(threshold, values[k - 1])
    return best_items, best_values
