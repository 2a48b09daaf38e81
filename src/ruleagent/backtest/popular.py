"""Lists of popular and trending items: what could be shown with no model at all."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

from ruleagent.core.arrays import Floats, Ints, Mask, kernel
from ruleagent.data.events import Pairs
from ruleagent.data.log_end import DAY, end_of
from ruleagent.models.base import Scorer

HALF_LIVES_IN_DAYS = (0.125, 1, 4, 14, 60, 365)
# Below any item that somebody has touched, and above those that ranking hides.
_UNTOUCHED = -1e30


class ListSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    model: Literal["popular", "trending"]
    counted: Literal["all pairs", "on-target pairs"]
    half_life_days: float | None = None
    # A split by each user's time has no single present: a user's held-out pairs follow that user's last one.
    as_of: Literal["the latest event", "each user's latest event"] | None = None


@dataclass(frozen=True, eq=False)
class Popularity:
    """All that a list may know: the pairs that a model would train on."""

    pairs: Pairs
    on_target: Mask | None

    def candidates(self) -> Iterator[ListSettings]:
        """The simplest first, so that it wins a tie."""
        ways = ["all pairs"] if self.on_target is None else ["all pairs", "on-target pairs"]
        options: list[dict[str, object]] = [{"model": "popular"}]
        if self.pairs.events.times is not None:
            half_lives = [days for days in HALF_LIVES_IN_DAYS if days < -self._days.min()]
            options += [
                {"model": "trending", "half_life_days": days, "as_of": as_of}
                for as_of, days in product(("the latest event", "each user's latest event"), half_lives[::-1])
            ]
        for option, counted in product(options, ways):
            yield ListSettings.model_validate(option | {"counted": counted})

    def scorer(self, settings: ListSettings) -> Scorer:
        data = self.pairs.interactions
        counted = np.ones(len(data), bool)
        if self.on_target is not None and settings.counted == "on-target pairs":
            counted = self.on_target
        if settings.half_life_days is None:
            return _OneList(np.bincount(data.items[counted], minlength=data.n_items))
        order = self._by_time[counted[self._by_time]]
        clock = self._days / settings.half_life_days
        items, times = data.items[order], clock[order]
        levels, last = _running_levels(items, times, data.n_items)
        if settings.as_of == "the latest event":
            return _OneList(last)
        return _ListOfTheDay(items, times, levels, np.maximum.reduceat(clock, data.offsets[:-1]))

    @cached_property
    def _days(self) -> Floats:
        """When each pair was last touched. The end of the log is 0, and the rest are below it."""
        pairs, times = self.pairs, self.pairs.events.times
        assert times is not None
        return np.asarray(np.minimum(times[pairs.last_event] - end_of(times), 0) / DAY)

    @cached_property
    def _by_time(self) -> Ints:
        return np.argsort(self._days, kind="stable")


@dataclass(frozen=True, eq=False)
class _OneList:
    scores: Floats | Ints

    def score_into(self, users: Ints, out: Floats) -> None:
        out[:] = self.scores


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
def _running_levels(items: Ints, times: Floats, n_items: int) -> tuple[Floats, Floats]:
    """log2 of an item's sum of 2 ** time: after each of its pairs, and after all of them.

    It orders items as their decayed counts do, and no age can make it underflow.
    """
    levels, last = np.empty(len(items)), np.full(n_items, _UNTOUCHED)
    for pair in range(len(items)):
        levels[pair] = last[items[pair]] = np.logaddexp2(last[items[pair]], times[pair])
    return levels, last


@kernel
def _replay(items: Ints, times: Floats, levels: Floats, now: Floats, in_order: Ints, out: Floats) -> None:
    current, pair = np.full(out.shape[1], _UNTOUCHED), 0
    for row in in_order:
        moment = now[row]
        while pair < len(items) and times[pair] <= moment:
            current[items[pair]] = levels[pair]
            pair += 1
        for item in range(len(current)):
            out[row, item] = current[item] - moment
