"""What is usual in a log, to hold its groups against."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ruleagent.abuse.activity import Activity
from ruleagent.core.arrays import Floats, Ints

_LEAST_FILLERS, _LONG_HISTORY = 5, 50


@dataclass(frozen=True, eq=False)
class Norms:
    activity: Activity

    def popularity(self, counts: Ints) -> Floats:
        """In standard deviations of the items that are no hits."""
        mean, deviation = self._popularities
        return np.asarray((np.log1p(counts) - mean) / deviation)

    @cached_property
    def _popularities(self) -> tuple[float, float]:
        logs = np.log1p(self.activity.counts[self.activity.not_hits])
        return float(logs.mean()), float(logs.std()) or np.inf

    @cached_property
    def leaning(self) -> float:
        """The popularity of the median account's items, hits and its own part aside."""
        data, plain = self.activity.by_user, self.activity.not_hits
        sizes = np.bincount(data.users, plain[data.items])
        totals = np.bincount(data.users, (plain * self.popularity(self.activity.counts - 1))[data.items])
        enough = sizes >= _LEAST_FILLERS
        return max(float(np.median(totals[enough] / sizes[enough])), 0) if enough.any() else 0.0

    @cached_property
    def large_size(self) -> float:
        return max(float(np.quantile(self.activity.sizes, 0.9)), _LONG_HISTORY)

    @cached_property
    def coincidence(self) -> tuple[float, float]:
        """The odds that two picks are one item, hits aside: if they are blind, and if they follow the log."""
        counts = self.activity.counts[self.activity.not_hits]
        return 1 / len(counts), float(((counts / counts.sum()) ** 2).sum())

    @cached_property
    def sorted_times(self) -> Ints:
        assert self.activity.times is not None
        return np.sort(self.activity.times)

    @cached_property
    def extreme_ratings(self) -> dict[float, float]:
        """The top and the bottom of the scale, each with its share of the pairs."""
        ratings = self.activity.ratings
        assert ratings is not None
        return {
            float(end): float((ratings == end).mean()) for end in (np.nanmax(ratings), np.nanmin(ratings))
        }
