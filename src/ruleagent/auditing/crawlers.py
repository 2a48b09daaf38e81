"""Accounts that take many items with no regard to what is popular, and with no taste."""

import numpy as np
import pyarrow.compute as pc

from ruleagent.auditing.activity import Activity, rows_of
from ruleagent.auditing.detection import Detection
from ruleagent.core.arrays import Floats, Ints, Mask

_LEAST_ITEMS, _LEAST_FOR_PEERS, _LEAST_IN_A_ROW = 50, 20, 100
# Its leaning to popular items is under this share of what three quarters of the accounts reach.
_BLIND = 0.25
# Its items go together this much more often than random ones, so it has a taste.
_TASTE = 1.2
_MOST_PAIRS_TO_COMPARE = 20_000
# Shares of items whose next ID is there too: for a walk, and for other accounts if they are episodes.
_IN_A_ROW, _SERIES = 0.9, 0.4
_RARE, _ON_THE_WAY = 0.01, 1.5


def detect(activity: Activity) -> Detection:
    sizes, catalogue = activity.sizes, len(activity.counts)
    leaning = _leaning(activity)
    strength = _blindness(activity, leaning)
    # Where many go through most of the catalogue, and others are on their way there, it is a small one.
    most = sizes > catalogue / 2
    if most.sum() > max(_RARE * len(sizes), 1) and (sizes > catalogue / 4).sum() > _ON_THE_WAY * most.sum():
        strength[most] = 0
    strength[_with_taste(activity, strength >= 1, leaning)] = 0
    reasons = _reasons(activity, np.flatnonzero(strength >= 1))
    in_a_row, of_others = _in_a_row(activity)
    walks = (in_a_row >= _IN_A_ROW) & (of_others < _SERIES)
    for user in np.flatnonzero(walks).tolist():
        reasons[user] = (
            f"{sizes[user]:,} items, {in_a_row[user]:.0%} of them with the next ID as well, "
            f"against {of_others[user]:.0%} for their other accounts"
        )
    return Detection(np.maximum(strength, walks * sizes / _LEAST_IN_A_ROW), reasons)


def _leaning(activity: Activity) -> Floats:
    """The mean popularity of each account's items, in standard deviations. It is 0 for random ones."""
    data, popularity = activity.by_user, np.log1p(activity.counts)
    # To one of an item's accounts, which does not count itself.
    standard = (np.log(activity.counts) - popularity.mean()) / (popularity.std() or np.inf)
    return np.asarray(np.bincount(data.users, standard[data.items]) / activity.sizes / _room(activity))


def _room(activity: Activity) -> Floats:
    """Whoever has much of the catalogue must have obscure items too."""
    return np.asarray(np.maximum(1 - activity.sizes / len(activity.counts), 0.1))


def _blindness(activity: Activity, leaning: Floats) -> Floats:
    """The lesser of how little it leans to popular items, and how sure that is."""
    sizes, peers = activity.sizes, activity.sizes >= _LEAST_FOR_PEERS
    usual, own = max(float(np.quantile(leaning[peers], 0.25)), 0) if peers.any() else 0, leaning.clip(0)
    sureness = sizes * _room(activity) * usual * (usual / 2 - own) / np.log(len(sizes) + 1)
    blindness = _BLIND * usual / (own + 0.01)
    return np.asarray(np.minimum(sureness, blindness).clip(0) * (sizes >= _LEAST_ITEMS))


def _with_taste(activity: Activity, suspects: Mask, leaning: Floats) -> Ints:
    """Fans of obscure things pick items that other accounts have together. Hits are left out."""
    data, plain = activity.by_user, activity.not_hits
    judges = ~suspects[data.users] & plain[data.items]
    sizes = np.bincount(data.users[judges]).astype(float)
    counts = np.bincount(data.items[judges], minlength=data.n_items)
    together = (sizes * (sizes - 1)).sum() / max(sizes.sum(), 1) ** 2

    def has_taste(user: int) -> bool:
        items = data.items[data.offsets[user] : data.offsets[user + 1]]
        items = items[plain[items]]
        items = items[:: counts[items].sum() // _MOST_PAIRS_TO_COMPARE + 1]
        others = activity.by_item.items[rows_of(activity.by_item, items)]
        shared = np.unique(others[~suspects[others]], return_counts=True)[1]
        by_chance = together * float(shared.sum()) ** 2
        # The most obscure items go together anyway, in the few accounts that have any.
        allowed = _TASTE + 2 * max(-leaning[user], 0)
        return bool((shared * (shared - 1)).sum() > allowed * by_chance + 4 * np.sqrt(by_chance + 1))

    return np.array([user for user in np.flatnonzero(suspects).tolist() if has_taste(user)], np.int64)


def _in_a_row(activity: Activity) -> tuple[Floats, Floats]:
    """How often a large account has an item's next ID too, and how often its items' other accounts do."""
    data, sizes = activity.by_user, activity.sizes
    # Shorter IDs come first, as numbers do.
    places = np.argsort(np.argsort(pc.utf8_length(activity.pairs.item_ids).to_numpy(), kind="stable"))
    keys = data.users.astype(np.int64) * (data.n_items + 1) + places[data.items]
    order, followed = np.argsort(keys, kind="stable"), np.zeros(len(data), bool)
    followed[order[:-1]] = np.diff(keys[order]) == 1
    own = np.bincount(data.users, followed) / sizes * (sizes >= _LEAST_IN_A_ROW) * (sizes <= data.n_items / 2)
    others = (own < _IN_A_ROW)[data.users]
    hits, chances = (np.bincount(data.items, each)[data.items] for each in (others & followed, others))
    return own, np.bincount(data.users, hits) / np.bincount(data.users, chances).clip(1)


def _reasons(activity: Activity, users: Ints) -> dict[int, str]:
    data, sizes = activity.by_user, activity.sizes
    obscure = activity.counts <= np.median(activity.counts)
    shares = np.bincount(data.users, obscure[data.items]) / sizes
    return {
        user: f"{sizes[user]:,} items, picked as if at random: {shares[user]:.0%} are from the less popular "
        f"half of the catalogue, against {obscure[data.items].mean():.0%} in the whole log"
        for user in users.tolist()
    }
