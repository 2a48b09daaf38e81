"""Detects crawlers: accounts that take many items at random, or in the order of their IDs."""

import numpy as np
import pyarrow.compute as pc

from ruleagent.auditing.activity import LONGEST_BURST_PAUSE, Activity, pair_indices
from ruleagent.auditing.detection import Detection
from ruleagent.core.arrays import Floats, Ints, Mask
from ruleagent.logs.times import DAY

# Fewer items are too small a sample: to flag random picks, to show the usual bias, and to flag a walk.
_LEAST_ITEMS, _LEAST_FOR_PEERS, _LEAST_FOR_WALK = 50, 20, 100
# A crawler's popularity bias is under this share of what three quarters of the accounts reach.
_BLIND = 0.25
# An account whose items co-occur this much more often than random ones has a taste.
_TASTE = 1.2
# Beyond this, an account's items are thinned out, which bounds the cost of that test.
_MOST_PAIRS_TO_COMPARE = 20_000
# Shares of items whose next ID is there too: for a walk, and for other accounts if they are episodes.
_WALK_SHARE, _SERIES_SHARE = 0.9, 0.4
# In a small catalogue, over this share of accounts have half of it, and this many times more a quarter.
_RARE, _ON_THE_WAY = 0.01, 1.5
# With more items than this to each action, an account fills baskets. A crawler fetches one at a time.
_MOST_ITEMS_AT_ONCE = 4
# An account meets the target if its pairs do at this share of the log's rate.
_MEETS_TARGET = 0.5


def detect(activity: Activity) -> Detection:
    """Flags the large accounts whose items follow neither popularity nor a taste, or follow the IDs."""
    data, sizes, catalogue = activity.by_user, activity.user_degrees, len(activity.item_degrees)
    bias, strength = _popularity_blindness(activity)
    most = sizes > catalogue / 2
    if most.sum() > max(_RARE * len(sizes), 1) and (sizes > catalogue / 4).sum() > _ON_THE_WAY * most.sum():
        strength[most] = 0
    strength[_suspects_with_taste(activity, strength >= 1, bias)] = 0
    obscure = (activity.item_degrees <= np.median(activity.item_degrees))[data.items]
    shares = np.bincount(data.users, obscure) / sizes
    reasons = {
        user: f"{sizes[user]:,} items, picked as if at random: {shares[user]:.0%} are from the less popular "
        f"half of the catalogue, against {obscure.mean():.0%} in the whole log"
        for user in np.flatnonzero(strength >= 1).tolist()
    }
    consecutive, of_others = _consecutive_id_shares(activity)
    walks = (consecutive >= _WALK_SHARE) & (of_others < _SERIES_SHARE)
    for user in np.flatnonzero(walks).tolist():
        reasons[user] = (
            f"{sizes[user]:,} items, {consecutive[user]:.0%} of them with the next ID as well, "
            f"against {of_others[user]:.0%} for their other accounts"
        )
    found = Detection(np.maximum(strength, walks * sizes / _LEAST_FOR_WALK), reasons)
    return _sparing_people(found, activity) if reasons and activity.times is not None else found


def _sparing_people(found: Detection, activity: Activity) -> Detection:
    """Spares the accounts that took their items in a few baskets, or most of them in one import."""
    timelines, offsets, times = activity.timelines, activity.by_user.offsets, activity.times
    assert times is not None
    in_baskets = activity.user_degrees > _MOST_ITEMS_AT_ONCE * np.bincount(timelines.users)
    buyers = [user for user in found.reasons if in_baskets[user] and timelines.resolutions[user] < DAY]
    found = found.sparing(buyers, "it took them in a few baskets, as a buyer does")

    def imported(user: int) -> bool:
        pauses = np.diff(np.sort(times[offsets[user] : offsets[user + 1]]))
        longest = np.bincount(np.cumsum(pauses > LONGEST_BURST_PAUSE)).max()
        return bool(2 * longest > len(pauses)) and timelines.has_a_life(user, LONGEST_BURST_PAUSE)

    return found.sparing(list(filter(imported, found.reasons)), "most came in one burst, as in an import")


def sparing_customers(found: Detection, activity: Activity, on_target: Mask) -> Detection:
    """Spares the accounts that meet the target about as often as others do. A crawler buys nothing."""
    rates = np.bincount(activity.by_user.users, on_target) / activity.user_degrees
    customers = [user for user in found.reasons if rates[user] >= _MEETS_TARGET * on_target.mean() > 0]
    return found.sparing(customers, "it buys, or meets the target, as others do")


def _popularity_blindness(activity: Activity) -> tuple[Floats, Floats]:
    """Each account's bias to popular items, 0 for random ones, and the strength of evidence that it has none.

    The strength is the lesser of how small the bias is beside the usual one, and how sure that is.
    """
    data, sizes, popularity = activity.by_user, activity.user_degrees, np.log1p(activity.item_degrees)
    # In standard deviations, and as one of an item's accounts sees it, which does not count itself.
    standard = (np.log(activity.item_degrees) - popularity.mean()) / (popularity.std() or np.inf)
    # Whoever has much of the catalogue must have obscure items too.
    unseen = np.maximum(1 - sizes / len(popularity), 0.1)
    bias = np.bincount(data.users, standard[data.items]) / sizes / unseen
    peers = sizes >= _LEAST_FOR_PEERS
    usual, own = max(float(np.quantile(bias[peers], 0.25)), 0) if peers.any() else 0, bias.clip(0)
    sureness = sizes * unseen * usual * (usual / 2 - own) / np.log(len(sizes) + 1)
    return bias, np.minimum(sureness, _BLIND * usual / (own + 0.01)).clip(0) * (sizes >= _LEAST_ITEMS)


def _suspects_with_taste(activity: Activity, suspects: Mask, bias: Floats) -> Ints:
    """The suspects whose long-tail items co-occur in other accounts, as those of a niche's fans do."""
    data, long_tail = activity.by_user, activity.long_tail
    reference = ~suspects[data.users] & long_tail[data.items]
    sizes = np.bincount(data.users[reference]).astype(float)
    counts = np.bincount(data.items[reference], minlength=data.n_items)
    together = (sizes * (sizes - 1)).sum() / max(sizes.sum(), 1) ** 2

    def has_taste(user: int) -> bool:
        items = data.items[data.offsets[user] : data.offsets[user + 1]]
        items = items[long_tail[items]]
        items = items[:: counts[items].sum() // _MOST_PAIRS_TO_COMPARE + 1]
        others = activity.by_item.items[pair_indices(activity.by_item, items)]
        shared = np.unique(others[~suspects[others]], return_counts=True)[1]
        by_chance = together * float(shared.sum()) ** 2
        # The most obscure items go together anyway, in the few accounts that have any.
        allowed = _TASTE + 2 * max(-bias[user], 0)
        return bool((shared * (shared - 1)).sum() > allowed * by_chance + 4 * np.sqrt(by_chance + 1))

    return np.array([user for user in np.flatnonzero(suspects).tolist() if has_taste(user)], np.int64)


def _consecutive_id_shares(activity: Activity) -> tuple[Floats, Floats]:
    """How often each large account has an item's next ID too, and how often its items' other accounts do."""
    data, sizes = activity.by_user, activity.user_degrees
    # Shorter IDs come first, as numbers do.
    places = np.argsort(np.argsort(pc.utf8_length(activity.pairs.item_ids).to_numpy(), kind="stable"))
    keys = data.users.astype(np.int64) * (data.n_items + 1) + places[data.items]
    order, followed = np.argsort(keys, kind="stable"), np.zeros(len(data), bool)
    followed[order[:-1]] = np.diff(keys[order]) == 1
    own = np.bincount(data.users, followed) / sizes * (sizes >= _LEAST_FOR_WALK) * (sizes <= data.n_items / 2)
    others = (own < _WALK_SHARE)[data.users]
    hits, chances = (np.bincount(data.items, mask)[data.items] for mask in (others & followed, others))
    return own, np.bincount(data.users, hits) / np.bincount(data.users, chances).clip(1)
