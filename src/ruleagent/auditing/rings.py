"""Groups that act together on obscure items. Fans do too, so each group is judged whole."""

from dataclasses import dataclass
from math import log, sqrt

import numpy as np

from ruleagent.auditing.activity import Activity
from ruleagent.auditing.blocks import LEAST_MEMBERS, Group, Norms, blocks_of
from ruleagent.auditing.detection import DAY, Count, Detection, duration, normal_odds, share_odds
from ruleagent.core.arrays import Floats, Ints, kernel
from ruleagent.logs.values import format_number

# MERGED What tells a ring from fans. Each sign is a log-likelihood ratio of the two, with a cap.
# MERGED
# MERGED The rates are round figures, chosen by reading the groups of public logs beside planted rings.

BURST = 3 * DAY
_CAP, _CAP_OF_FILLERS = 5.0, 7.0
# The share of rings that show a sign at all, which bounds what its absence can tell.
_MOST, _HALF = 0.7, 0.5
# Further items of a group that outsiders have. Among fans there are more, for each outsider and each member.
_RING_LINKS, _FAN_LINKS = Count(1.2, 0.3, 8), Count(2, 0.3, 6)
_LINKS_OF_OUTSIDER, _LINKS_OF_MEMBER = 0.075, 0.3
# Empty cells, as a share of all. Fans lack a share of the items past the two that made them members.
_RING_GAPS, _FAN_GAPS, _LACKED_BY_FANS = Count(0.01, 0, 2), Count(0.01, 0, 3), 0.2
# Other items that two members share: if they pick blindly or as people do; with no common taste or with one.
_BLIND, _HUMAN = Count(1, 0.05, 20), Count(1.5, 0.3, 3)
_STRANGERS, _KINDRED = Count(1.1, 0.05, 10), Count(2, 1, 1)
# How far a group's leaning strays: a ring's from 0, and that of fans from the log's, as a share of it.
_BLIND_SPREAD, _FAN_SPREAD = 0.07, 1 / 3
_IN_THE_BURST, _WITH_THE_RATING = 0.9, 0.95
# Fans give the top rating this much of the time where others would not.
_FAN_ZEAL = 0.3
# How many pairs the whole log counts as, beside an item's other accounts.
_PRIOR_TIMES, _PRIOR_RATINGS = 2, 10


@dataclass(frozen=True)
class Sign:
    evidence: float
    words: str = ""


def unrelated_items(group: Group) -> Sign:
    """Fans' items go together for other accounts too. Those that a ring was paid for do not."""
    data, count = group.activity.by_user, len(group.items)
    outsiders, held = np.unique(data.users[group.of_outsiders], return_counts=True)
    rate, links = group.outside.sum() * (count - 1) / count / len(data), (held - 1).sum()
    by_chance = np.minimum(group.activity.sizes[outsiders] * rate, (count - 1) / 2).sum()
    # Add-ons that nobody has alone show nothing, however many have the thing that they add to.
    witnesses = min(len(outsiders), group.outside[:-1].sum() * count / (count - 1))
    by_taste = _LINKS_OF_OUTSIDER * witnesses * sqrt(count - 1)
    by_taste += _LINKS_OF_MEMBER * min(len(group.members), witnesses) * sqrt(count - 2)
    ratio = _RING_LINKS.odds(links, by_chance) - _FAN_LINKS.odds(links, by_chance, by_taste)
    return Sign(_capped(ratio), "other accounts do not take these items together")


def sharp_edge(group: Group) -> Sign:
    gaps, lacked = (
        group.size - len(group.cells),
        _LACKED_BY_FANS * len(group.members) * (len(group.items) - 2),
    )
    return Sign(_capped(_RING_GAPS.odds(gaps, group.size) - _FAN_GAPS.odds(gaps, group.size, lacked), _MOST))


def random_fillers(group: Group, norms: Norms) -> Sign:
    """Fans' other items lean to the popular, and overlap. A ring's are drawn from the catalogue."""
    activity, data = group.activity, group.activity.by_user
    fillers = group.fillers[activity.not_hits[data.items[group.fillers]]]
    if not (count := len(fillers)):
        return Sign(0)
    items, shared = np.unique(data.items[fillers], return_counts=True)
    leaning = max(float(shared @ norms.popularity(activity.counts[items] - shared)) / count, 0)
    ratio = normal_odds(leaning, _BLIND_SPREAD**2 + 1 / count)
    ratio -= normal_odds(leaning - norms.leaning, (_FAN_SPREAD * norms.leaning) ** 2 + 1 / count)
    sizes = np.unique(data.users[fillers], return_counts=True)[1]
    chances, overlap = float(count**2 - sizes @ sizes) / 2, float(shared @ (shared - 1)) / 2
    blind, ordinary = (chances * odds for odds in norms.coincidence)
    ratio += _BLIND.odds(overlap, blind) - _HUMAN.odds(overlap, ordinary)
    evidence = _capped(ratio, _MOST, _CAP_OF_FILLERS)
    if overlap > ordinary:
        # A ring may copy the log's popularity, but its members still share no taste.
        evidence += min(_capped(_STRANGERS.odds(overlap, ordinary) - _KINDRED.odds(overlap, ordinary)), 0)
    if ratio < 0:
        # A long and ordinary history is costly to fake.
        evidence -= 2 * max(log(np.median(activity.sizes[group.members]) / norms.large_size), 0)
    return Sign(evidence, "their other items look picked at random")


def one_burst(group: Group, norms: Norms) -> Sign:
    """Against when the items' other accounts came, as everyone comes to a new release at once."""
    if (times := group.activity.times) is None:
        return Sign(0)
    own, others = np.sort(times[group.cells]), times[group.of_outsiders]
    within = np.searchsorted(own, own + BURST, "right") - np.arange(len(own))
    first, count = int(within.argmax()), int(within.max())
    start, share, span = own[first], count / len(own), own[first + count - 1] - own[first]
    busy = np.diff(np.searchsorted(norms.sorted_times, [start, start + BURST + 1]))[0] / len(times)
    alongside = ((others >= start) & (others <= start + BURST)).sum()
    usual = (alongside + _PRIOR_TIMES * busy) / (len(others) + _PRIOR_TIMES)
    # The best of all windows was taken, which costs the logarithm of their number.
    ratio = len(group.members) * share_odds(share, _IN_THE_BURST, max(2 * usual, 0.001)) + log(busy)
    when = f"within {duration(span)}" if span else "at once"
    return Sign(_capped(ratio, _HALF), f"{share:.0%} of their visits to these came {when}")


def one_rating(group: Group, norms: Norms) -> Sign:
    """The top or the bottom of the scale, more than fans would give it."""
    if (ratings := group.activity.ratings) is None:
        return Sign(0)
    signs, others = [], ratings[group.of_outsiders]
    # One account's ratings are far from independent.
    draws = len(group.members) * sqrt(len(group.items))
    for end, in_log in norms.extreme_ratings.items():
        share = (ratings[group.cells] == end).mean()
        usual = ((others == end).sum() + _PRIOR_RATINGS * in_log) / (len(others) + _PRIOR_RATINGS)
        ratio = draws * share_odds(share, _WITH_THE_RATING, _FAN_ZEAL + (1 - _FAN_ZEAL) * usual)
        words = f"{share:.0%} of their ratings of these are {format_number(end)}"
        signs.append(Sign(_capped(ratio, _MOST), f"{words}, against {in_log:.0%} in the whole log"))
    return max(signs, key=lambda sign: sign.evidence)


def _capped(ratio: float, showing: float = 1, cap: float = _CAP) -> float:
    mixed = ratio if showing == 1 else np.logaddexp(log(showing) + ratio, log(1 - showing))
    return float(np.clip(mixed, -cap, cap))


_LEAST_SURPRISE, _LEAST_EVIDENCE = 10, 6
_WORTH_SAYING = 1
# How many such groups make a habit, and the share of them that it covers.
_BUNDLES, _COHORTS = (10, 0.75), (5, 0.95)
_ITEMS_NAMED = 12


@dataclass(frozen=True, eq=False)
class _Case:
    members: Ints
    surprise: float
    # The evidence: what a bundle also gives, what a cohort also gives, and that of ratings.
    shape: float
    conduct: float
    rating: float
    # Whether most of its items have no other account.
    exclusive: bool
    reason: str


def detect(activity: Activity) -> Detection:
    norms = Norms(activity)
    groups = (Group(activity, *block) for block in blocks_of(activity.by_user, activity.by_item))
    cases = list(filter(None, (_case_against(group, norms) for group in groups)))
    evidence, surprise = _beyond_habit(cases), np.array([case.surprise for case in cases])
    # Strong signs make up for a group that chance could nearly explain.
    surprise = surprise + (evidence - _LEAST_EVIDENCE).clip(0) / 2
    strengths = np.minimum(surprise / _LEAST_SURPRISE, evidence / _LEAST_EVIDENCE)
    strength, reasons, rings = np.zeros(activity.by_user.n_users), dict[int, str](), list[Ints]()
    for place in np.argsort(-strengths, kind="stable"):
        members = cases[place].members
        new = members[strength[members] < 1]
        # Otherwise it is another view of a stronger group.
        if 2 * len(new) > len(members):
            strength[new] = np.maximum(strength[new], strengths[place])
            if strengths[place] >= 1:
                reasons |= dict.fromkeys(new.tolist(), cases[place].reason)
                rings.append(new)
    return Detection(strength, reasons, tuple(rings))


def _beyond_habit(cases: list[_Case]) -> Floats:
    """Where things come in bundles, or cohorts have items of their own, that much is no evidence."""
    shape, conduct, rating = (
        np.array([(each.shape, each.conduct, each.rating) for each in cases]).reshape(-1, 3).T
    )
    bundles, cohorts = conduct + rating < _WORTH_SAYING, np.array([case.exclusive for case in cases], bool)

    def habit(values: Floats, least: int, share: float) -> float:
        return max(float(np.quantile(values, share)), 0) if len(values) >= least else 0

    own = shape + conduct
    of_bundles = shape.clip(0, habit(shape[bundles], *_BUNDLES))
    of_cohorts = cohorts * own.clip(0, habit(own[cohorts], *_COHORTS))
    return np.asarray(own + rating - np.maximum(of_bundles, of_cohorts))


def _case_against(group: Group, norms: Norms) -> _Case | None:
    if len(group.members) < LEAST_MEMBERS or (surprise := group.surprise()) <= 0:
        return None
    unrelated, edge, rating = (
        unrelated_items(group),
        sharp_edge(group),
        one_rating(group, norms),
    )
    burst, fillers = one_burst(group, norms), random_fillers(group, norms)
    told = (sign.words for sign in (burst, rating, fillers, unrelated) if sign.evidence >= _WORTH_SAYING)
    return _Case(
        group.members,
        surprise,
        shape=unrelated.evidence + edge.evidence,
        conduct=burst.evidence + fillers.evidence,
        rating=rating.evidence,
        exclusive=bool(np.median(group.outside) == 0),
        reason="; ".join((_described(group), *told)),
    )


def _described(group: Group) -> str:
    names = [group.activity.name_of(item) for item in group.items[:_ITEMS_NAMED].tolist()]
    more = f" and {len(group.items) - len(names)} more" * (len(group.items) > len(names))
    share, others = len(group.cells) / group.size, int(np.median(group.outside))
    return (
        f"one of {len(group.members)} accounts with {'all' if share == 1 else f'on average {share:.0%}'} of "
        f"these {len(group.items)} items: {', '.join(names)}{more}; "
        f"a typical one of the items has {others:,} other account{'s' * (others != 1)}"
    )


# MERGED How much of what is obscure an account shares with its closest others. It ranks, and flags nobody.

_CLOSEST = 5
# In all, and then for each pair of a large log: the other accounts' pairs that are looked at.
_LEAST_WORK, _WORK_PER_PAIR = 200_000_000, 50
_APART_IN_TIME = 0.5


def closeness(activity: Activity) -> Floats:
    """Each shared item counts log(accounts / its accounts), over the fourth root of both accounts' sizes.

    It counts less if they came to it days apart, or rated it differently.
    """
    data, by_item, order = activity.by_user, activity.by_item, activity.item_order
    times = np.zeros(len(data), np.int64) if activity.times is None else activity.times
    ratings = np.zeros(len(data), np.float32)
    if (given := activity.ratings) is not None and (scale := np.nanmax(given) - np.nanmin(given)):
        ratings[:] = np.where(np.isnan(given), np.nanmean(given), given) / scale
    work = max(_LEAST_WORK // len(data), _WORK_PER_PAIR)
    own, others = (data.offsets, data.items, times, ratings), (by_item.offsets, by_item.items)
    return _closeness(*own, *others, times[order], ratings[order], work)


@kernel
def _closeness(
    offsets: Ints,
    items: Ints,
    times: Ints,
    ratings: Floats,
    item_offsets: Ints,
    users: Ints,
    their_times: Ints,
    their_ratings: Floats,
    work: int,
) -> Floats:
    """An account's rarest items come first, until its share of the work is spent."""
    count, counts = len(offsets) - 1, np.diff(item_offsets)
    roots, result = 1 / np.sqrt(np.sqrt(np.diff(offsets))), np.zeros(count)
    shared, touched, best = np.zeros(count, np.float32), np.empty(count, np.int32), np.empty(_CLOSEST)
    for user in range(count):
        start, end = offsets[user], offsets[user + 1]
        left, found = work * (end - start), 0
        for pair in start + np.argsort(counts[items[start:end]], kind="mergesort"):
            item = items[pair]
            left -= counts[item]
            if left < 0:
                break
            rarity = np.log(count / counts[item])
            for place in range(item_offsets[item], item_offsets[item + 1]):
                other, worth = users[place], rarity * (1 - abs(ratings[pair] - their_ratings[place]))
                if other != user and worth > 0:
                    if shared[other] == 0:
                        touched[found] = other
                        found += 1
                    apart = abs(times[pair] - their_times[place]) > BURST
                    shared[other] += worth * (_APART_IN_TIME if apart else 1)
        best[:] = 0
        for near in touched[:found]:
            if shared[near] * roots[near] > best[0]:
                best[0] = shared[near] * roots[near]
                best.sort()
            shared[near] = 0
        result[user] = best.sum() * roots[user]
    return result
