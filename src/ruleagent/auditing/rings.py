"""Detects shilling rings: groups that act together on obscure items.

Fans do too, so each dense block is judged whole. Each sign is a capped log-likelihood ratio of a ring against
fans. The rates are round figures, chosen by reading the groups of public logs beside planted rings.
"""

from math import lgamma, log, sqrt
from typing import NamedTuple

import numpy as np

from ruleagent.auditing.activity import Activity
from ruleagent.auditing.blocks import Block, find_blocks
from ruleagent.auditing.detection import Detection, format_duration
from ruleagent.core.arrays import Floats, Ints
from ruleagent.logs.times import DAY
from ruleagent.logs.values import format_number


class _NegativeBinomial(NamedTuple):
    """A model of a count, with a mean of `scale` times chance plus `offset`. A lower `shape` is wider."""

    scale: float
    offset: float
    shape: float

    def log_pmf(self, count: float, by_chance: float, extra: float = 0) -> float:
        mean, shape = self.scale * by_chance + self.offset + extra, self.shape
        ways = lgamma(count + shape) - lgamma(shape) - lgamma(count + 1)
        return ways + shape * log(shape / (shape + mean)) + count * log(mean / (shape + mean))


# The window within which a ring does its job.
BURST = 3 * DAY
# A ring needs this much surprise and evidence. The cap on a sign is lower, so only fillers can suffice alone.
_LEAST_SURPRISE, _LEAST_EVIDENCE = 10, 6
_CAP, _CAP_OF_FILLERS = 5.0, 7.0
# A weaker sign is left out of the reason.
_NOTABLE = 1
# The share of rings that show a sign at all, which bounds what its absence can tell.
_MOST_RINGS, _HALF_OF_RINGS = 0.7, 0.5
# Further items of a block that outsiders have. Among fans there are more, for each outsider and each member.
_RING_LINKS = _NegativeBinomial(scale=1.2, offset=0.3, shape=8)
_FAN_LINKS = _NegativeBinomial(scale=2, offset=0.3, shape=6)
_LINKS_OF_OUTSIDER, _LINKS_OF_MEMBER = 0.075, 0.3
# Empty cells, as a share of all. Fans lack a share of the items past the two that made them members.
_RING_GAPS = _NegativeBinomial(scale=0.01, offset=0, shape=2)
_FAN_GAPS = _NegativeBinomial(scale=0.01, offset=0, shape=3)
_LACKED_BY_FANS = 0.2
# Other items that two members share: if they pick blindly or as people do; with no common taste or with one.
_BLIND = _NegativeBinomial(scale=1, offset=0.05, shape=20)
_HUMAN = _NegativeBinomial(scale=1.5, offset=0.3, shape=3)
_STRANGERS = _NegativeBinomial(scale=1.1, offset=0.05, shape=10)
_KINDRED = _NegativeBinomial(scale=2, offset=1, shape=1)
# How far a block's popularity bias strays: a ring's from 0, and fans' from the log's, as a share of it.
_BLIND_SPREAD, _FAN_SPREAD = 0.07, 1 / 3
# The shares of a ring's pairs that fall within its burst, and that have its rating.
_IN_THE_BURST, _WITH_THE_RATING = 0.9, 0.95
# Fans give the top rating this much of the time where others would not.
_FAN_ZEAL = 0.3
# How many pairs the whole log counts as, beside an item's other accounts.
_PRIOR_TIMES, _PRIOR_RATINGS = 2, 10
# Fewer items show no popularity bias; and a shorter history is never called long.
_LEAST_FILLERS, _LONG_HISTORY = 5, 50
# More would crowd the reason.
_ITEMS_NAMED = 12


class _Sign(NamedTuple):
    """One piece of evidence that a block is a ring: a log-likelihood ratio, and a clause for the reason."""

    evidence: float
    words: str = ""


class _Baselines:
    """Statistics of the whole log, which each block is compared with."""

    def __init__(self, activity: Activity) -> None:
        data, long_tail = activity.by_user, activity.long_tail
        counts = activity.item_degrees[long_tail]
        self._mean, self._deviation = float(np.log1p(counts).mean()), float(np.log1p(counts).std()) or np.inf
        # The popularity of the median account's long-tail items, its own part aside.
        sizes = np.bincount(data.users, long_tail[data.items])
        totals = np.bincount(data.users, (long_tail * self.popularity(activity.item_degrees - 1))[data.items])
        enough = sizes >= _LEAST_FILLERS
        self.bias = max(float(np.median(totals[enough] / sizes[enough])), 0) if enough.any() else 0.0
        self.long_history = max(float(np.quantile(activity.user_degrees, 0.9)), _LONG_HISTORY)
        # The odds that two long-tail picks are one item: if they are blind, and if they follow the log.
        self.coincidence = 1 / len(counts), float(((counts / counts.sum()) ** 2).sum())
        self.sorted_times = np.sort([] if activity.times is None else activity.times)
        # The top and the bottom of the scale, each with its share of the pairs.
        ratings = activity.ratings
        ends = () if ratings is None else (np.nanmax(ratings), np.nanmin(ratings))
        self.extreme_ratings = {float(end): float(np.mean(ratings == end)) for end in ends}

    def popularity(self, degrees: Ints) -> Floats:
        """The logarithms of item degrees, standardised by those of the long tail."""
        return np.asarray((np.log1p(degrees) - self._mean) / self._deviation)


class _Candidate:
    """A block that may be a ring, with the evidence against it and the reason that it would be given."""

    def __init__(self, block: Block, baselines: _Baselines) -> None:
        unrelated, rating = _unrelated_items_sign(block), _rating_sign(block, baselines)
        burst, fillers = _burst_sign(block, baselines), _random_fillers_sign(block, baselines)
        self.members, self.surprise = block.members, block.surprise
        # The evidence: what a bundle also gives, what a cohort also gives, and that of ratings.
        self.shape = unrelated.evidence + _fullness_sign(block).evidence
        self.conduct, self.rating = burst.evidence + fillers.evidence, rating.evidence
        # Whether most of its items have no other account.
        self.exclusive = bool(np.median(block.outsiders) == 0)
        # Then only these signs tell a ring from a class, and with no other items it could sway nobody.
        telling = max(fillers.evidence, rating.evidence) >= _NOTABLE and len(block.fillers) >= len(
            block.members
        )
        self.is_cohort = self.exclusive and not telling
        notable = (sign.words for sign in (burst, rating, fillers, unrelated) if sign.evidence >= _NOTABLE)
        self.reason = "; ".join((_describe_block(block), *notable))


def detect(activity: Activity) -> Detection:
    """Flags the members of the dense blocks that look more like rings than like fans, as groups."""
    baselines = _Baselines(activity)
    candidates = [_Candidate(block, baselines) for block in find_blocks(activity)]
    evidence, surprise = _net_evidence(candidates), np.array([block.surprise for block in candidates])
    # Strong signs make up for a block that chance could nearly explain.
    surprise = surprise + (evidence - _LEAST_EVIDENCE).clip(0) / 2
    strengths = np.minimum(surprise / _LEAST_SURPRISE, evidence / _LEAST_EVIDENCE)
    strength, reasons, rings = np.zeros(activity.by_user.n_users), dict[int, str](), list[Ints]()
    cohorts = dict[int, str]()
    for place in np.argsort(-strengths, kind="stable"):
        members = candidates[place].members
        new = members[strength[members] < 1]
        # Otherwise it is another view of a stronger block.
        if 2 * len(new) > len(members):
            strength[new] = np.maximum(strength[new], strengths[place])
            if strengths[place] >= 1 and candidates[place].is_cohort:
                cohorts |= dict.fromkeys(new.tolist(), f"{candidates[place].reason}; but so would a class")
            elif strengths[place] >= 1:
                reasons |= dict.fromkeys(new.tolist(), candidates[place].reason)
                rings.append(new)
    return Detection(strength, reasons, tuple(rings), cohorts)


def _net_evidence(candidates: list[_Candidate]) -> Floats:
    """Each candidate's evidence, less what is usual where items come in bundles or cohorts have their own."""
    parts = [(block.shape, block.conduct, block.rating) for block in candidates]
    shape, conduct, rating = np.array(parts).reshape(-1, 3).T
    bundles, cohorts = conduct + rating < _NOTABLE, np.array([block.exclusive for block in candidates], bool)

    def usual(values: Floats, least_blocks: int, quantile: float) -> float:
        return max(float(np.quantile(values, quantile)), 0) if len(values) >= least_blocks else 0

    own = shape + conduct
    of_bundles = shape.clip(0, usual(shape[bundles], least_blocks=10, quantile=0.75))
    of_cohorts = cohorts * own.clip(0, usual(own[cohorts], least_blocks=5, quantile=0.95))
    return np.asarray(own + rating - np.maximum(of_bundles, of_cohorts))


def _describe_block(block: Block) -> str:
    """The clause of a member's reason that gives the block's size and names its items."""
    names = [block.activity.item_title(item) for item in block.items[:_ITEMS_NAMED].tolist()]
    more = f" and {len(block.items) - len(names)} more" * (len(block.items) > len(names))
    share, others = len(block.cells) / block.area, int(np.median(block.outsiders))
    return (
        f"one of {len(block.members)} accounts with {'all' if share == 1 else f'on average {share:.0%}'} of "
        f"these {len(block.items)} items: {', '.join(names)}{more}; "
        f"a typical one of the items has {others:,} other account{'s' * (others != 1)}"
    )


def _unrelated_items_sign(block: Block) -> _Sign:
    """Evidence of a ring from the block's items not co-occurring in other accounts, as those of fans do."""
    data, count = block.activity.by_user, len(block.items)
    outsiders, held = np.unique(data.users[block.outsider_pairs], return_counts=True)
    rate, links = block.outsiders.sum() * (count - 1) / count / len(data), (held - 1).sum()
    by_chance = np.minimum(block.activity.user_degrees[outsiders] * rate, (count - 1) / 2).sum()
    # Add-ons that nobody has alone show nothing, however many have the thing that they add to.
    witnesses = min(len(outsiders), block.outsiders[:-1].sum() * count / (count - 1))
    by_taste = _LINKS_OF_OUTSIDER * witnesses * sqrt(count - 1)
    by_taste += _LINKS_OF_MEMBER * min(len(block.members), witnesses) * sqrt(count - 2)
    ratio = _RING_LINKS.log_pmf(links, by_chance) - _FAN_LINKS.log_pmf(links, by_chance, by_taste)
    return _Sign(_cap_evidence(ratio), "other accounts do not take these items together")


def _fullness_sign(block: Block) -> _Sign:
    """Evidence of a ring from every member having nearly every item of the block, as fans seldom do."""
    gaps = block.area - len(block.cells)
    lacked = _LACKED_BY_FANS * len(block.members) * (len(block.items) - 2)
    ratio = _RING_GAPS.log_pmf(gaps, block.area) - _FAN_GAPS.log_pmf(gaps, block.area, lacked)
    return _Sign(_cap_evidence(ratio, _MOST_RINGS))


def _random_fillers_sign(block: Block, baselines: _Baselines) -> _Sign:
    """Evidence of a ring from the members' other items looking random. Fans' are popular, and overlap."""
    activity, data = block.activity, block.activity.by_user
    fillers = block.fillers[activity.long_tail[data.items[block.fillers]]]
    if not (count := len(fillers)):
        return _Sign(0)
    items, shared = np.unique(data.items[fillers], return_counts=True)
    bias = max(float(shared @ baselines.popularity(activity.item_degrees[items] - shared)) / count, 0)
    ratio = _normal_log_density(bias, _BLIND_SPREAD**2 + 1 / count)
    ratio -= _normal_log_density(bias - baselines.bias, (_FAN_SPREAD * baselines.bias) ** 2 + 1 / count)
    sizes = np.unique(data.users[fillers], return_counts=True)[1]
    chances, overlap = float(count**2 - sizes @ sizes) / 2, float(shared @ (shared - 1)) / 2
    blind, ordinary = (chances * odds for odds in baselines.coincidence)
    ratio += _BLIND.log_pmf(overlap, blind) - _HUMAN.log_pmf(overlap, ordinary)
    evidence = _cap_evidence(ratio, _MOST_RINGS, _CAP_OF_FILLERS)
    if overlap > ordinary:
        # A ring may copy the log's popularity, but its members still share no taste.
        no_taste = _STRANGERS.log_pmf(overlap, ordinary) - _KINDRED.log_pmf(overlap, ordinary)
        evidence += min(_cap_evidence(no_taste), 0)
    if ratio < 0:
        # A long and ordinary history is costly to fake.
        evidence -= 2 * max(log(np.median(activity.user_degrees[block.members]) / baselines.long_history), 0)
    return _Sign(evidence, "their other items look picked at random")


def _burst_sign(block: Block, baselines: _Baselines) -> _Sign:
    """Evidence of a ring from the members coming within days, unless others did too, as to a new release."""
    if (times := block.activity.times) is None:
        return _Sign(0)
    own, others = np.sort(times[block.cells]), times[block.outsider_pairs]
    within = np.searchsorted(own, own + BURST, "right") - np.arange(len(own))
    first, count = int(within.argmax()), int(within.max())
    start, share, span = own[first], count / len(own), own[first + count - 1] - own[first]
    busy = np.diff(np.searchsorted(baselines.sorted_times, [start, start + BURST + 1]))[0] / len(times)
    alongside = ((others >= start) & (others <= start + BURST)).sum()
    usual = (alongside + _PRIOR_TIMES * busy) / (len(others) + _PRIOR_TIMES)
    # The best of all windows was taken, which costs the logarithm of their number.
    ratio = len(block.members) * _bernoulli_log_ratio(share, _IN_THE_BURST, max(2 * usual, 0.001)) + log(busy)
    when = f"within {format_duration(span)}" if span else "at once"
    return _Sign(_cap_evidence(ratio, _HALF_OF_RINGS), f"{share:.0%} of their visits to these came {when}")


def _rating_sign(block: Block, baselines: _Baselines) -> _Sign:
    """Evidence of a ring from the members giving the top or the bottom rating more often than fans would."""
    if (ratings := block.activity.ratings) is None:
        return _Sign(0)
    signs, others = [], ratings[block.outsider_pairs]
    # One account's ratings are far from independent.
    draws = len(block.members) * sqrt(len(block.items))
    for end, in_log in baselines.extreme_ratings.items():
        share = (ratings[block.cells] == end).mean()
        usual = ((others == end).sum() + _PRIOR_RATINGS * in_log) / (len(others) + _PRIOR_RATINGS)
        ratio = draws * _bernoulli_log_ratio(share, _WITH_THE_RATING, _FAN_ZEAL + (1 - _FAN_ZEAL) * usual)
        words = f"{share:.0%} of their ratings of these are {format_number(end)}, against {in_log:.0%}"
        signs.append(_Sign(_cap_evidence(ratio, _MOST_RINGS), f"{words} in the whole log"))
    return max(signs, key=lambda sign: sign.evidence)


def _cap_evidence(ratio: float, showing: float = 1, cap: float = _CAP) -> float:
    """Clips a log-likelihood ratio, after allowing that only the share `showing` of rings show the sign."""
    mixed = ratio if showing == 1 else np.logaddexp(log(showing) + ratio, log(1 - showing))
    return float(np.clip(mixed, -cap, cap))


def _normal_log_density(distance: float, variance: float) -> float:
    return -(distance**2 / variance + log(variance)) / 2


def _bernoulli_log_ratio(share: float, of_rings: float, of_fans: float) -> float:
    """The log-likelihood ratio per draw of an observed `share`, at the rate of rings against that of fans."""
    of_fans = min(of_fans, of_rings)
    return share * log(of_rings / of_fans) + (1 - share) * log((1 - of_rings) / (1 - of_fans))
