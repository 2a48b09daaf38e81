"""Ranking over the full catalogue, a few users at a time so that memory stays bounded.

An item that the user has a training pair with is never ranked. Equal scores go to the lower item number.
"""

import numpy as np

from ruleagent.arrays import Floats, Ints, kernel
from ruleagent.data.events import Interactions
from ruleagent.models.base import Embeddings

USERS_PER_BLOCK = 16
_ITEMS_PER_PANEL = 512
_UNROLL = 8


def ranks_of(
    model: Embeddings, seen: Interactions, wanted: Interactions, block: int = USERS_PER_BLOCK
) -> Ints:
    """The rank, from 1, that the model gives to each wanted pair."""
    users = np.unique(wanted.users)
    tables = (_padded(model.users[users]), _panels(model.items), seen.n_items)
    return _ranks(*tables, users, seen.offsets, seen.items, wanted.offsets, wanted.items, block)


def top_k(
    model: Embeddings, seen: Interactions, users: Ints, k: int, block: int = USERS_PER_BLOCK
) -> tuple[Ints, Floats]:
    """Each user's best `k` items and their scores. A row ends in -1 where too few items are unseen."""
    tables = (_padded(model.users[users]), _panels(model.items), seen.n_items)
    return _top_k(*tables, users, seen.offsets, seen.items, min(k, seen.n_items), block)


def _padded(table: Floats) -> Floats:
    return np.pad(table, ((0, 0), (0, -table.shape[1] % _UNROLL)))


def _panels(items: Floats) -> Floats:
    """Items as [panel, dimension, item]: scoring then runs along items, within the cache."""
    padded = np.pad(_padded(items), ((0, -len(items) % _ITEMS_PER_PANEL), (0, 0)))
    return np.ascontiguousarray(padded.reshape(-1, _ITEMS_PER_PANEL, padded.shape[1]).transpose(0, 2, 1))


@kernel
def _score(vectors: Floats, panels: Floats, users: Ints, offsets: Ints, seen: Ints, scores: Floats) -> None:
    total = np.empty(_ITEMS_PER_PANEL, np.float32)
    for panel in range(len(panels)):
        p = panels[panel]
        for row in range(len(users)):
            total[:] = 0
            for k in range(0, vectors.shape[1], _UNROLL):
                v = vectors[row, k : k + _UNROLL]
                a, b, c, d, e, f, g, h = v[0], v[1], v[2], v[3], v[4], v[5], v[6], v[7]
                q = p[k : k + _UNROLL].reshape(_UNROLL * _ITEMS_PER_PANEL)
                n = _ITEMS_PER_PANEL
                for x in range(n):
                    total[x] += (a * q[x] + b * q[n + x] + c * q[2 * n + x] + d * q[3 * n + x]) + (
                        e * q[4 * n + x] + f * q[5 * n + x] + g * q[6 * n + x] + h * q[7 * n + x]
                    )
            target = scores[row, panel * _ITEMS_PER_PANEL :]
            for x in range(_ITEMS_PER_PANEL):
                target[x] = total[x]
    for row in range(len(users)):
        for item in seen[offsets[users[row]] : offsets[users[row] + 1]]:
            scores[row, item] = -np.inf


@kernel
def _ranks(
    vectors: Floats,
    panels: Floats,
    n_items: int,
    users: Ints,
    offsets: Ints,
    seen: Ints,
    wanted_offsets: Ints,
    wanted: Ints,
    block: int,
) -> Ints:
    ranks = np.empty(len(wanted), np.int32)
    scores = np.empty((block, len(panels) * _ITEMS_PER_PANEL), np.float32)
    for start in range(0, len(users), block):
        some = users[start : start + block]
        _score(vectors[start : start + block], panels, some, offsets, seen, scores)
        for row in range(len(some)):
            for pair in range(wanted_offsets[some[row]], wanted_offsets[some[row] + 1]):
                item = wanted[pair]
                own, before, after = scores[row, item], scores[row, :item], scores[row, item:n_items]
                ahead = 0
                for x in range(len(before)):
                    ahead += before[x] >= own
                for x in range(len(after)):
                    ahead += after[x] > own
                ranks[pair] = ahead + 1
    return ranks


@kernel
def _top_k(
    vectors: Floats, panels: Floats, n_items: int, users: Ints, offsets: Ints, seen: Ints, k: int, block: int
) -> tuple[Ints, Floats]:
    best_items = np.full((len(users), k), -1, np.int32)
    best_scores = np.full((len(users), k), -np.inf, np.float32)
    scores = np.empty((block, len(panels) * _ITEMS_PER_PANEL), np.float32)
    for start in range(0, len(users), block):
        some = users[start : start + block]
        _score(vectors[start : start + block], panels, some, offsets, seen, scores)
        for row in range(len(some)):
            items, values = best_items[start + row], best_scores[start + row]
            for item in range(n_items):
                score = scores[row, item]
                if score > values[k - 1]:
                    place = k - 1
                    while place > 0 and values[place - 1] < score:
                        items[place], values[place] = items[place - 1], values[place - 1]
                        place -= 1
                    items[place], values[place] = item, score
    return best_items, best_scores
