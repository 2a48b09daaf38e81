"""Popular, trending and buy-again lists: what could be shown with no model at all."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

from ruleagent.core.arrays import Floats, Ints, Mask, kernel
from ruleagent.core.resources import Workers
from ruleagent.logs.events import Pairs
from ruleagent.logs.splits import Holdout
from ruleagent.logs.times import DAY, end_of
from ruleagent.logs.values import round_significant
from ruleagent.models.base import Scorer
from ruleagent.models.lists import UNCOUNTED, BuyAgain, OneList, levels_of
from ruleagent.models.metrics import Ranking
from ruleagent.models.ranking import ranks_of

# Half-lives double from this share of the horizon, or of a day, up to the span of the log.
_SHORTEST_HALF_LIFE = 1 / 16
# The first only breaks ties, such as those of one basket.
_POPULARITY_POWERS = (0.01, 0.1, 0.2, 0.35, 0.5)
# Against the first trending item. However long forgotten, a user's own item loses no more than this.
_LEAST_TRENDING_LEVEL = -12
# The values that a search may give to one or a few settings.
Axis = list[dict[str, Any]]


class ListSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    model: Literal["popular", "trending", "buy_again"]
    counted: Literal["all pairs", "on-target pairs", "value"] = "all pairs"
    half_life_days: float | None = None
    # A split by each user's time has no single present: a user's held-out pairs follow that user's last one.
    as_of: Literal["the latest event", "each user's latest event"] | None = None
    # For buy again: the list that follows a user's own items, whose counts are multiplied by a power of its.
    behind: "ListSettings | None" = None
    popularity_power: float | None = None


@dataclass(frozen=True)
class ChosenList:
    settings: ListSettings
    # On validation.
    ndcg: float


@dataclass(frozen=True, eq=False)
class Popularity:
    """All that a list may know: the pairs that a model would train on, of which it counts those `kept`."""

    pairs: Pairs
    kept: Mask
    on_target: Mask | None = None
    values: Floats | None = None

    def search_space(
        self, horizon_days: float | None, own_moments: bool, behind: ListSettings | None
    ) -> tuple[ListSettings, list[Axis]]:
        """That of buy again, if a list is to be `behind` it. Each axis has its simplest value first."""
        start, powers = ListSettings(model="popular"), list[dict[str, Any]]()
        ways = ["all pairs", *["on-target pairs"] * (self.on_target is not None)]
        ways += ["value"] * (self.values is not None)
        span = 0 if self.pairs.events.times is None else -self._days.min()
        doubling = _SHORTEST_HALF_LIFE * (horizon_days or 1) * 2.0 ** np.arange(32)[::-1]
        decays: Axis = [
            {"half_life_days": round_significant(days, 2)} for days in doubling[doubling < span].tolist()
        ]
        if behind is None:
            moments = ["the latest event", *["each user's latest event"] * own_moments]
            decays = [decay | {"model": "trending", "as_of": as_of} for as_of in moments for decay in decays]
        else:
            start = ListSettings(model="buy_again", behind=behind, popularity_power=_POPULARITY_POWERS[0])
            powers = [{"popularity_power": power} for power in _POPULARITY_POWERS]
        decays.insert(0, start.model_dump(include={"model", "half_life_days", "as_of"}))
        return start, [decays, [{"counted": way} for way in ways], powers, decays]

    def scorer(self, settings: ListSettings) -> Scorer:
        data, amounts = self.pairs.interactions, self._amounts(settings)
        if settings.behind is not None:
            return self._buy_again(settings, settings.behind)
        if settings.half_life_days is None:
            return OneList(levels_of(np.bincount(data.items, amounts, data.n_items).astype(float)))
        order = self._by_time[amounts[self._by_time] > 0]
        clock = self._days[self.pairs.last_event] / settings.half_life_days
        items, times = data.items[order], clock[order]
        levels, last = _running_levels(items, times + np.log2(amounts[order]), data.n_items)
        if settings.as_of == "the latest event":
            return OneList(last)
        return _ListOfTheDay(items, times, levels, np.maximum.reduceat(clock, data.offsets[:-1]))

    def _buy_again(self, settings: ListSettings, behind: ListSettings) -> BuyAgain:
        """Every event counts, and bears an equal part of its pair's value."""
        pairs, trending = self.pairs, self.scorer(behind)
        assert isinstance(trending, OneList) and settings.popularity_power is not None
        levels = levels_of(
            self._amounts(settings) / (pairs.event_counts if settings.counted == "value" else 1)
        )
        if settings.half_life_days is None:
            levels += np.log2(pairs.event_counts)
        else:
            levels += np.logaddexp2.reduceat(self._days[pairs.order] / settings.half_life_days, pairs.starts)
        popularity = np.maximum(trending.scores - trending.scores.max(), _LEAST_TRENDING_LEVEL)
        levels += settings.popularity_power * popularity[pairs.interactions.items]
        return BuyAgain(pairs.interactions, levels, trending)

    def _amounts(self, settings: ListSettings) -> Floats:
        counted = (
            self.kept
            if self.on_target is None or settings.counted == "all pairs"
            else self.kept & self.on_target
        )
        if self.values is None or settings.counted != "value":
            return counted.astype(float)
        return np.where(counted & (self.values > 0), self.values, 0)

    @cached_property
    def _days(self) -> Floats:
        """Of each event. The end of the log is 0, and the rest are below it."""
        times = self.pairs.events.clock
        return np.asarray(np.minimum(times - end_of(times), 0) / DAY)

    @cached_property
    def _by_time(self) -> Ints:
        return np.argsort(self._days[self.pairs.last_event], kind="stable")


def choose_list(
    best: ListSettings,
    axes: list[Axis],
    sources: Sequence[Popularity],
    holdouts: Sequence[Holdout],
    workers: Workers,
) -> ChosenList:
    """From `best`, along one axis after another. There is a source for each holdout."""

    def ndcg(settings: ListSettings) -> float:
        def compute() -> Floats:
            ranks = map(ranks_of, holdouts, (source.scorer(settings) for source in sources))
            return np.array([Ranking.of(holdouts, np.concatenate(list(ranks))).ndcg(20).mean()])

        return float(workers.cache.get_or_compute(compute, "list", settings)[0])

    for axis in filter(None, axes):
        tried = [best.model_copy(update=values) for values in axis]
        best = tried[int(np.argmax(workers.map(ndcg, tried)))]
    return ChosenList(best, ndcg(best))


@dataclass(frozen=True, eq=False)
class _ListOfTheDay:
    """Each user sees what was trending at that user's own `now`, and nothing that came after it."""

    # The counted pairs, in order of time. Times are in half-lives.
    items: Ints
    times: Floats
    levels: Floats
    now: Floats

    def score_into(self, users: Ints, out: Floats) -> None:
        now = self.now[users]
        _replay(self.items, self.times, self.levels, now, np.argsort(now), out)


@kernel
def _running_levels(items: Ints, own: Floats, n_items: int) -> tuple[Floats, Floats]:
    """An item's level after each of its pairs, which bring their `own`, and after all of them."""
    levels, last = np.empty(len(items)), np.full(n_items, UNCOUNTED)
    for pair in range(len(items)):
        levels[pair] = last[items[pair]] = np.logaddexp2(last[items[pair]], own[pair])
    return levels, last


@kernel
def _replay(items: Ints, times: Floats, levels: Floats, now: Floats, in_order: Ints, out: Floats) -> None:
    current, pair = np.full(out.shape[1], UNCOUNTED), 0
    for row in in_order:
        moment = now[row]
        while pair < len(items) and times[pair] <= moment:
            current[items[pair]] = levels[pair]
            pair += 1
        for item in range(len(current)):
            out[row, item] = current[item] - moment
