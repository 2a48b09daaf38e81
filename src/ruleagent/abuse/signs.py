"""What tells a ring from fans. Each sign is a log-likelihood ratio of the two, with a cap.

The rates that fans are expected to show were set from the groups in public logs.
"""

from dataclasses import dataclass
from functools import cached_property
from math import log, sqrt

import numpy as np

from ruleagent.abuse.activity import rows_of
from ruleagent.abuse.detection import DAY, duration
from ruleagent.abuse.norms import Norms
from ruleagent.abuse.odds import count_odds, log_choices, normal_odds, share_odds
from ruleagent.core.arrays import Ints, Mask
from ruleagent.data.values import format_number

BURST = 3 * DAY
_CAP, _CAP_OF_FILLERS = 5.0, 7.0
_NEARLY_ALL = 0.95


@dataclass(frozen=True)
class Sign:
    evidence: float
    words: str = ""


class Block:
    """Accounts that share items."""

    def __init__(self, norms: Norms, members: Ints, items: Ints) -> None:
        self._norms, self._activity, self.members = norms, norms.activity, members
        activity, data = norms.activity, norms.activity.by_user
        self._own = rows_of(data, members)
        touched, by_members = np.unique(data.items[self._own], return_counts=True)
        outside = activity.counts[items] - by_members[np.searchsorted(touched, items)]
        # The least known first. Hits are camouflage, or a fashion.
        order = np.argsort(outside, kind="stable")
        order = order[outside[order] <= activity.hit_count]
        self.items, self.outside = items[order], outside[order]
        self._pushes: Mask = np.isin(data.items[self._own], self.items)
        self._cells = self._own[self._pushes]
        self.density = len(self._cells) / max(len(members) * len(self.items), 1)

    @cached_property
    def _of_outsiders(self) -> Ints:
        pairs = self._activity.item_order[rows_of(self._activity.by_item, self.items)]
        return pairs[~np.isin(self._activity.by_user.users[pairs], self.members)]

    def surprise(self) -> float:
        """Against chance, less what it costs to name its accounts and its items."""
        activity, data, filled = self._activity, self._activity.by_user, min(self.density, _NEARLY_ALL)
        sizes, counts = activity.sizes / len(data), activity.counts
        odds = sizes[data.users[self._cells]] * counts[data.items[self._cells]]
        gaps = len(self.members) * len(self.items) - len(odds)
        by_chance = np.log(np.expm1(odds.clip(max=_CAP))).sum()
        by_chance -= sizes[self.members].sum() * counts[self.items].sum()
        naming = log_choices(data.n_users, len(self.members)) + log_choices(data.n_items, len(self.items))
        return float(len(odds) * log(filled) + gaps * log(1 - filled) - by_chance - naming)

    def unrelated_items(self) -> Sign:
        """Fans' items go together for other accounts too. Those that a ring was paid for do not."""
        data, count = self._activity.by_user, len(self.items)
        outsiders, held = np.unique(data.users[self._of_outsiders], return_counts=True)
        rate = self.outside.sum() * (count - 1) / count / len(data)
        by_chance = np.minimum(self._activity.sizes[outsiders] * rate, (count - 1) / 2).sum()
        # Add-ons that nobody has alone show nothing, however many have the thing that they add to.
        witnesses = min(len(outsiders), self.outside[:-1].sum() * count / (count - 1))
        by_taste = 0.075 * witnesses * sqrt(count - 1) + 0.3 * min(len(self.members), witnesses) * sqrt(
            count - 2
        )
        links = (held - 1).sum()
        ratio = count_odds(links, 1.2 * by_chance + 0.3, 8) - count_odds(
            links, 2 * by_chance + 0.3 + by_taste, 6
        )
        return Sign(_capped(ratio), "other accounts do not take these items together")

    def sharp_edge(self) -> Sign:
        """Fans each lack some of the items."""
        cells = len(self.members) * len(self.items)
        gaps, by_taste = cells - len(self._cells), 0.2 * len(self.members) * (len(self.items) - 2)
        ratio = count_odds(gaps, 0.01 * cells, 2) - count_odds(gaps, 0.01 * cells + by_taste, 3)
        return Sign(_capped(ratio, 0.7))

    def random_fillers(self) -> Sign:
        """Fans' other items lean to the popular, and overlap. A ring's are drawn from the catalogue."""
        activity, norms, data = self._activity, self._norms, self._activity.by_user
        fillers = self._own[~self._pushes & activity.not_hits[data.items[self._own]]]
        if not (count := len(fillers)):
            return Sign(0)
        items, shared = np.unique(data.items[fillers], return_counts=True)
        leaning = max(float(shared @ norms.popularity(activity.counts[items] - shared)) / count, 0)
        ratio = normal_odds(leaning, 0.07**2 + 1 / count)
        ratio -= normal_odds(leaning - norms.leaning, (norms.leaning / 3) ** 2 + 1 / count)
        sizes = np.unique(data.users[fillers], return_counts=True)[1]
        chances, overlap = float(count**2 - sizes @ sizes) / 2, float(shared @ (shared - 1)) / 2
        blind, ordinary = (chances * odds for odds in norms.coincidence)
        ratio += count_odds(overlap, blind + 0.05, 20) - count_odds(overlap, 1.5 * ordinary + 0.3, 3)
        # A ring may copy the log's popularity, but its members still share no taste.
        tasteless = count_odds(overlap, 1.1 * ordinary + 0.05, 10) - count_odds(overlap, 2 * ordinary + 1, 1)
        penalty = min(_capped(tasteless), 0) if overlap > ordinary else 0
        if ratio < 0:
            # A long and ordinary history is costly to fake.
            penalty -= 2 * max(log(np.median(activity.sizes[self.members]) / norms.large_size), 0)
        return Sign(_capped(ratio, 0.7, _CAP_OF_FILLERS) + penalty, "their other items look picked at random")

    def one_burst(self) -> Sign:
        """Against when the items' other accounts came, as everyone comes to a new release at once."""
        if (times := self._activity.times) is None:
            return Sign(0)
        own, others = np.sort(times[self._cells]), times[self._of_outsiders]
        within = np.searchsorted(own, own + BURST, "right") - np.arange(len(own))
        first, count = int(within.argmax()), int(within.max())
        start, everyone = own[first], self._norms.sorted_times
        busy = np.diff(np.searchsorted(everyone, [start, start + BURST + 1]))[0] / len(everyone)
        usual = (((others >= start) & (others <= start + BURST)).sum() + 2 * busy) / (len(others) + 2)
        share = count / len(own)
        ratio = len(self.members) * share_odds(share, 0.9, max(2 * usual, 0.001)) + log(busy)
        span = own[first + count - 1] - start
        return Sign(
            _capped(ratio, 0.5),
            f"{share:.0%} of their visits to these came "
            + (f"within {duration(span)}" if span else "at once"),
        )

    def one_rating(self) -> Sign:
        """The top or the bottom of the scale, more than fans would give it."""
        if (ratings := self._activity.ratings) is None:
            return Sign(0)
        signs, others = [], ratings[self._of_outsiders]
        for end, in_log in self._norms.extreme_ratings.items():
            share, usual = (
                (ratings[self._cells] == end).mean(),
                ((others == end).sum() + 10 * in_log) / (len(others) + 10),
            )
            # One account's ratings are far from independent.
            ratio = (
                len(self.members) * sqrt(len(self.items)) * share_odds(share, _NEARLY_ALL, 0.3 + 0.7 * usual)
            )
            words = f"{share:.0%} of their ratings of these are {format_number(end)}"
            words += f", against {in_log:.0%} in the whole log"
            signs.append(Sign(_capped(ratio, 0.7), words))
        return max(signs, key=lambda sign: sign.evidence)


def _capped(ratio: float, prior: float = 1, cap: float = _CAP) -> float:
    """Only the `prior` share of rings shows the sign at all."""
    mixed = ratio if prior == 1 else np.logaddexp(log(prior) + ratio, log(1 - prior))
    return float(np.clip(mixed, -cap, cap))
