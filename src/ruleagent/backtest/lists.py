"""Popular, trending and buy-again lists: what could be shown with no model at all.

An item's level is log2 of its count, so that no decay can underflow.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

from ruleagent.backtest.folds import Objective
from ruleagent.core.arrays import Floats, Ints, Mask, kernel
from ruleagent.core.resources import Workers
from ruleagent.logs.events import Interactions, Pairs
from ruleagent.logs.splits import Holdout
from ruleagent.logs.times import DAY, end_of_log
from ruleagent.logs.values import round_significant
from ruleagent.models.base import Scorer
from ruleagent.models.ranking import Ranking, ranks_of
from ruleagent.rules.matching import PairMatcher

# The level of a count of 0: below any other, and above the items that ranking hides.
UNCOUNTED = -1e30
# The first trending item stands at an eighth of the count of a user's last own item.
_LEVELS_BEHIND = 3
# Half-lives double from this share of the horizon, or of a day, up to the span of the log.
_SHORTEST_HALF_LIFE = 1 / 16
# How much buy again favours popular items. The first only breaks ties, such as those of one basket.
_POPULARITY_POWERS = (0.01, 0.1, 0.2, 0.35, 0.5)
# A floor on log2 popularity against the top item, so that a user's long-forgotten item is not buried.
_LEAST_TRENDING_LEVEL = -12
# The values that one step of a coordinate search may give to one or a few settings.
_SearchAxis = list[dict[str, Any]]


def log_counts(counts: Floats) -> Floats:
    """log2 of each count, or `UNCOUNTED` for a count of 0."""
    return np.asarray(np.log2(counts, out=np.full(len(counts), UNCOUNTED), where=counts > 0))


@dataclass(frozen=True, eq=False)
class GlobalScorer:
    """A scorer that gives every user the same item scores, such as popularity."""

    scores: Floats

    def score_into(self, users: Ints, out: Floats) -> None:
        out[:] = self.scores.astype(out.dtype)


@dataclass(frozen=True, eq=False)
class BuyAgain:
    """A scorer that ranks each user's own items by their log-counts, and the trending items behind them."""

    pairs: Interactions
    levels: Floats
    trending: GlobalScorer

    def score_into(self, users: Ints, out: Floats) -> None:
        out[:] = self.trending.scores - self.trending.scores.max()
        for row, user in zip(out, users, strict=True):
            own = slice(*self.pairs.offsets[user : user + 2])
            counted = self.levels[own] > UNCOUNTED / 2
            if len(levels := self.levels[own][counted]):
                row[self.pairs.items[own][counted]] = levels - levels.min() + _LEVELS_BEHIND


class ListSettings(BaseModel):
    """The settings of a baseline that needs no model: a most-popular, trending or buy-again list."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    model: Literal["popular", "trending", "buy_again"]
    counted: Literal["all pairs", "on-target pairs", "value"] = "all pairs"
    half_life_days: float | None = None
    # A split by each user's time has no single present: a user's held-out pairs follow that user's last one.
    as_of: Literal["the latest event", "each user's latest event"] | None = None
    # For buy again: the list after a user's own items, and the power of its counts that scales theirs.
    behind: "ListSettings | None" = None
    popularity_power: float | None = None


@dataclass(frozen=True)
class ChosenList:
    """The settings of the best baseline list, with its NDCG@20 on validation."""

    settings: ListSettings
    ndcg: float


@dataclass(frozen=True, eq=False)
class ListBuilder:
    """Builds popular, trending and buy-again lists from training pairs."""

    pairs: Pairs
    on_target: Mask | None = None
    values: Floats | None = None
    # The time that ages count from, unless it is the end of these pairs' own events.
    end: int | None = None

    @classmethod
    def of(cls, matcher: PairMatcher, objective: Objective, end: int | None = None) -> "ListBuilder":
        """A builder for the matcher's pairs, which can count those that meet the target, or their value."""
        on_target = objective.on_target(matcher) if objective.target else None
        return cls(matcher.signals.pairs, on_target, objective.values(matcher), end)

    def search_space(
        self, horizon_days: float | None, own_moments: bool, behind: ListSettings | None
    ) -> tuple[ListSettings, list[_SearchAxis]]:
        """The start and the axes of a search for the best list: of buy again, if one is `behind` it."""
        start, powers = ListSettings(model="popular"), list[dict[str, Any]]()
        ways = ["all pairs", *["on-target pairs"] * (self.on_target is not None)]
        ways += ["value"] * (self.values is not None)
        span = 0 if self.pairs.events.times is None else -self._event_days.min()
        doubling = _SHORTEST_HALF_LIFE * (horizon_days or 1) * 2.0 ** np.arange(32)[::-1]
        half_lives = doubling[doubling < span].tolist()
        decays: _SearchAxis = [{"half_life_days": round_significant(days, 2)} for days in half_lives]
        if behind is None:
            moments = ["the latest event", *["each user's latest event"] * own_moments]
            decays = [decay | {"model": "trending", "as_of": as_of} for as_of in moments for decay in decays]
        else:
            start = ListSettings(model="buy_again", behind=behind, popularity_power=_POPULARITY_POWERS[0])
            powers = [{"popularity_power": power} for power in _POPULARITY_POWERS]
        decays.insert(0, start.model_dump(include={"model", "half_life_days", "as_of"}))
        # Each axis has its simplest value first, which wins a tie.
        return start, [decays, [{"counted": way} for way in ways], powers, decays]

    def scorer(self, settings: ListSettings) -> Scorer:
        """The list with these settings, which scores each item by the log2 of its decayed count."""
        data, amounts = self.pairs.interactions, self._pair_counts(settings)
        if settings.behind is not None:
            trending = self.scorer(settings.behind)
            assert isinstance(trending, GlobalScorer)
            return BuyAgain(
                data, self.buy_again_levels(settings, trending.scores, trending.scores.max()), trending
            )
        if settings.half_life_days is None:
            return GlobalScorer(log_counts(np.bincount(data.items, amounts, data.n_items).astype(float)))
        order = self._pairs_by_time[amounts[self._pairs_by_time] > 0]
        clock = self._event_days[self.pairs.last_event] / settings.half_life_days
        items, times = data.items[order], clock[order]
        levels, last = _running_log_counts(items, times + np.log2(amounts[order]), data.n_items)
        if settings.as_of == "the latest event":
            return GlobalScorer(last)
        return _TrendingAtUserTime(items, times, levels, np.maximum.reduceat(clock, data.offsets[:-1]))

    def buy_again_levels(self, settings: ListSettings, trending: Floats, top: float) -> Floats:
        """Each pair's decayed log-count, raised by its item's `trending` level, whose highest is `top`.

        Events share their pair's value.
        """
        pairs = self.pairs
        assert settings.popularity_power is not None
        shared_by = pairs.event_counts if settings.counted == "value" else 1
        levels = log_counts(self._pair_counts(settings) / shared_by)
        if settings.half_life_days is None:
            levels += np.log2(pairs.event_counts)
        else:
            log_decays = self._event_days[pairs.order] / settings.half_life_days
            levels += np.logaddexp2.reduceat(log_decays, pairs.starts)
        popularity = np.maximum(trending - top, _LEAST_TRENDING_LEVEL)
        levels += settings.popularity_power * popularity[pairs.interactions.items]
        return levels

    def _pair_counts(self, settings: ListSettings) -> Floats:
        """What each pair adds to its item's count: 1, its value, or 0 if it is not counted."""
        counted = np.ones(len(self.pairs), bool)
        if self.on_target is not None and settings.counted != "all pairs":
            counted = self.on_target
        if self.values is None or settings.counted != "value":
            return counted.astype(float)
        return np.where(counted & (self.values > 0), self.values, 0)

    @cached_property
    def _event_days(self) -> Floats:
        """Each event's time in days. The end of the log is 0, and earlier times are negative."""
        times = self.pairs.events.known_times
        return np.asarray(np.minimum(times - (end_of_log(times) if self.end is None else self.end), 0) / DAY)

    @cached_property
    def _pairs_by_time(self) -> Ints:
        return np.argsort(self._event_days[self.pairs.last_event], kind="stable")


def choose_list(
    best: ListSettings,
    axes: list[_SearchAxis],
    sources: Sequence[ListBuilder],
    holdouts: Sequence[Holdout],
    workers: Workers,
) -> ChosenList:
    """Finds the list with the best NDCG@20 by coordinate search from `best`. Each holdout has a source."""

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
class _TrendingAtUserTime:
    """A scorer that shows each user what was trending at that user's own `now`, and nothing later."""

    # The counted pairs, in order of time. Times are in half-lives.
    items: Ints
    times: Floats
    levels: Floats
    now: Floats

    def score_into(self, users: Ints, out: Floats) -> None:
        now = self.now[users]
        _score_as_of(self.items, self.times, self.levels, now, np.argsort(now), out)


@kernel
def _running_log_counts(items: Ints, own: Floats, n_items: int) -> tuple[Floats, Floats]:
    """Each item's log2 count after each of its pairs, and after all. A pair adds 2 ** `own`."""
    levels, last = np.empty(len(items)), np.full(n_items, UNCOUNTED)
    for pair in range(len(items)):
        levels[pair] = last[items[pair]] = np.logaddexp2(last[items[pair]], own[pair])
    return levels, last


@kernel
def _score_as_of(items: Ints, times: Floats, levels: Floats, now: Floats, order: Ints, out: Floats) -> None:
    """Fills each row of `out` with the items' decayed log2 counts at its time in `now`. `order` sorts it."""
    current, pair = np.full(out.shape[1], UNCOUNTED), 0
    for row in order:
        moment = now[row]
        while pair < len(items) and times[pair] <= moment:
            current[items[pair]] = levels[pair]
            pair += 1
        for item in range(len(current)):
            out[row, item] = current[item] - moment
