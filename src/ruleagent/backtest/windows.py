"""Where the windows of a backtest lie.

A window is a cutoff and the period after it, whose length is the horizon. Periods are counted back from the
end of the log. The latest are the test, and the ones before them are for validation.
Of the test windows' rows, only the users and the times have a say in any of this.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ruleagent.core.arrays import Ints, Mask, distinct
from ruleagent.core.errors import InputError
from ruleagent.core.settings import DAY_IN_SECONDS, horizon_in_seconds
from ruleagent.logs.events import Events, Pairs
from ruleagent.logs.times import end_of_log

# A cutoff and the end of its window, in microseconds. A row at the cutoff is for training.
Period = tuple[int, int]
NO_BACKTEST = "The log is too short for a backtest, or too few users return"

_ROUND_PERIODS = ("1h", "6h", "1d", "3d", "7d", "14d", "30d", "90d", "180d", "365d")
# The share of the rows that the test may take, if more than two windows; and that every window trains on.
_TEST_SHARE, _LEAST_HISTORY = 0.2, 0.2
# Two windows are the fewest that show a spread. Cross-fitting splits validation into two such halves.
_LEAST_TEST, _LEAST_VALIDATION = 2, 4
# Summed over windows, so many users show a gain of about 3%. With fewer in one window, it is mostly noise.
_ENOUGH_USERS, _ENOUGH_IN_A_WINDOW = 4000, 200
# Every trial trains on each validation window. The test gets half as much, as its arms have several seeds.
_MOST_WINDOWS, _MOST_TRAINING_PAIRS = 30, 1_200_000
# A period with less than this share of the rows of a typical one says little about the rest of the log.
_LULL = 0.05
# Bounds the memory that a tiny horizon takes on a long log.
_MOST_PERIODS = 100_000
_MICROSECONDS = 1_000_000


@dataclass(frozen=True)
class Windows:
    """A backtest's horizon, and the periods of its validation and test windows."""

    # As a user writes it, such as 7d.
    horizon: str
    # Both from the oldest on. The test has none if its rows are given as a file.
    validation: list[Period]
    test: list[Period]


class Arrivals:
    """The time of the first event of each pair, each user and each item."""

    def __init__(self, pairs: Pairs) -> None:
        data, never = pairs.interactions, np.iinfo(np.int64).max
        self.of, self.pairs = pairs, pairs.events.known_times[pairs.first_event]
        self.users = np.minimum.reduceat(self.pairs, data.offsets[:-1])
        self.items = np.full(data.n_items, never)
        np.minimum.at(self.items, data.items, self.pairs)

    def active(self, period: Period) -> Ints:
        """The pairs that have an event in the period."""
        return np.flatnonzero(self.of.any_event(during(self.of.events, period)))


def during(events: Events, period: Period) -> Mask:
    """Which events lie within the period."""
    return (events.known_times > period[0]) & (events.known_times <= period[1])


def events_during(events: Events, period: Period) -> Events:
    return events.where(during(events, period))


@dataclass(frozen=True, eq=False)
class _Timeline:
    """A log's event times, which it cuts into the periods of a backtest."""

    arrivals: Arrivals
    # Sorted.
    times: Ints
    end: int

    def share_of_rows_until(self, time: int) -> float:
        return int(np.searchsorted(self.times, time, side="right")) / len(self.times)

    def periods(self, end: int, horizon: str) -> list[Period]:
        """Periods of `horizon` from `end` backwards, while enough history is left. Quiet ones are skipped."""
        length = horizon_in_seconds(horizon) * _MICROSECONDS
        first = self.times[math.ceil(_LEAST_HISTORY * len(self.times)) - 1]
        edges = end - length * np.arange(np.clip((end - first) // length, 0, _MOST_PERIODS) + 2)
        rows = -np.diff(np.searchsorted(self.times, np.maximum(edges, first), side="right"))
        # The size of the period that holds the median row, so that a long quiet tail cannot set it.
        in_order = np.sort(rows)
        typical = in_order[np.searchsorted(in_order.cumsum(), rows.sum() / 2)]
        busy = np.flatnonzero((rows > _LULL * typical) & (edges[1:] >= first))[: 2 * _MOST_WINDOWS]
        return [(int(edges[back + 1]), int(edges[back])) for back in busy]

    def horizons_with_room(self, windows: int) -> list[str]:
        """The round horizons, such as 7d, of which the log has room for so many windows."""
        return [name for name in _ROUND_PERIODS if len(self.periods(self.end, name)) >= windows]

    def affordable_windows(self, cutoff: int) -> int:
        """How many windows the training budget allows, given the number of pairs at this cutoff."""
        pairs = int(np.count_nonzero(self.arrivals.pairs <= cutoff))
        return min(_MOST_TRAINING_PAIRS // max(pairs, 1), _MOST_WINDOWS)

    def returning_users(self, period: Period) -> int:
        """How many users have events both in the period and before it."""
        active = distinct(self.arrivals.of.interactions.users[self.arrivals.active(period)])
        return int((self.arrivals.users[active] <= period[0]).sum())

    def test_periods(self, horizon: str) -> list[Period]:
        """The periods of the test windows, the latest first."""
        periods = self.periods(self.end, horizon)
        recent = [period for period in periods if self.share_of_rows_until(period[0]) >= 1 - _TEST_SHARE]
        most = min(len(recent), self.affordable_windows(recent[-1][0]) // 2) if recent else 0
        # In a short log, validation has first call on the windows.
        least = min(_LEAST_TEST, len(periods) // 2)
        return _take_until_enough_users(periods, self.returning_users, least, most)


def plan_windows(
    arrivals: Arrivals, horizon: str | None, scored_users: Callable[[Period], int], with_test: bool
) -> Windows | None:
    """Chooses a backtest's horizon and windows, or returns None if the log is too short.

    With no room for four windows of `horizon`, it takes a shorter one. `scored_users` is never asked about
    a test window.
    """
    times = np.sort(arrivals.of.events.known_times)
    timeline = _Timeline(arrivals, times, end_of_log(times))
    if horizon and horizon_in_seconds(horizon) * _MICROSECONDS > times[-1] - times[0]:
        days = (times[-1] - times[0]) / _MICROSECONDS / DAY_IN_SECONDS
        raise InputError(
            f"--horizon {horizon} is longer than the log, which spans {days:.3g} days. Shorten it."
        )
    if horizon is None:
        horizon = _default_horizon(timeline, scored_users)
    elif len(timeline.periods(timeline.end, horizon)) < 2 * _LEAST_TEST:
        horizon = next(reversed(timeline.horizons_with_room(2 * _LEAST_TEST + 1)), None)
    if horizon is None:
        return None
    test = timeline.test_periods(horizon) if with_test else []
    end = test[-1][0] if test else timeline.end
    periods, most = timeline.periods(end, horizon), timeline.affordable_windows(end)
    validation = _take_until_enough_users(periods, scored_users, _LEAST_VALIDATION, most)
    if not validation or (with_test and not test):
        return None
    return Windows(horizon, validation[::-1], test[::-1])


def _take_until_enough_users(
    periods: list[Period], users_in: Callable[[Period], int], least: int, most: int
) -> list[Period]:
    """The first `least` periods in which anyone is scored, and up to `most` while users are too few."""
    taken, users = list[Period](), 0
    for period in periods:
        if len(taken) >= least and (len(taken) >= most or users >= _ENOUGH_USERS):
            break
        if count := users_in(period):
            taken, users = [*taken, period], users + count
    return taken


def _default_horizon(timeline: _Timeline, scored_users: Callable[[Period], int]) -> str | None:
    """The shortest round period that scores enough users, or else the longest that the log has room for."""
    fitting = timeline.horizons_with_room(_LEAST_TEST + _LEAST_VALIDATION)
    # Few teams retrain more often than daily, so hours are only for a log of a few days.
    fitting = [name for name in fitting if horizon_in_seconds(name) >= DAY_IN_SECONDS] or fitting
    if not fitting:
        return None
    # Whichever is chosen, no test window begins before this.
    cutoffs = [cutoff for name in fitting for cutoff, _ in timeline.test_periods(name)]
    start = min(cutoffs, default=timeline.end)
    windows = max(timeline.affordable_windows(start), _LEAST_VALIDATION)
    wanted = max(_ENOUGH_IN_A_WINDOW, _ENOUGH_USERS / windows)
    for name in fitting[:-1]:
        counts = [scored_users(period) for period in timeline.periods(start, name)[:_LEAST_VALIDATION]]
        if counts and np.mean(counts) >= wanted:
            return name
    return fitting[-1]
