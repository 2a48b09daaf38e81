"""Each account's actions in order of time, and its most extreme run of them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.ndimage import maximum_filter1d

from ruleagent.abuse.detection import DAY, HOUR, MINUTE, SECOND
from ruleagent.core.arrays import Floats, Ints, Mask
from ruleagent.data.events import Pairs

# What this share of the accounts does is the log's own way, such as writing a basket's rows at once.
HABIT = 0.1
_AT_ONCE = SECOND // 2
_VALLEY = 1.5


@dataclass(frozen=True, eq=False)
class Moments:
    users: Ints
    items: Ints
    times: Ints
    n_users: int

    @classmethod
    def of(cls, pairs: Pairs) -> "Moments":
        data = pairs.interactions
        assert pairs.events.times is not None
        of_event, times = pairs.of_event[pairs.order], pairs.events.times[pairs.order]
        order = np.lexsort((times, data.users[of_event]))
        of_event, times = of_event[order], times[order]
        users = data.users[of_event]
        same_user = np.append(False, users[1:] == users[:-1])
        # Heartbeats, and a song on repeat, are one action.
        repeats = np.append(False, of_event[1:] == of_event[:-1])
        together = same_user & np.append(False, np.diff(times) <= _AT_ONCE)
        if len(np.unique(users[together & ~repeats])) >= max(HABIT * data.n_users, 2):
            repeats |= together
        return cls(users[~repeats], data.items[of_event[~repeats]], times[~repeats], data.n_users)

    @cached_property
    def gaps(self) -> Ints:
        """From each action to its account's next; 0 after the last."""
        return np.append(np.where(self.users[1:] == self.users[:-1], np.diff(self.times), 0), 0)

    @cached_property
    def ticks(self) -> Ints:
        """How finely each account's times are known: by the unit of most of the log, if it keeps to that."""
        gaps = self.gaps[self.gaps > 0]
        units = (each for each in (DAY, HOUR, MINUTE, SECOND) if 2 * (gaps % each == 0).sum() > len(gaps))
        unit = next(units, 1 if len(gaps) else DAY)
        finer = np.bincount(self.users[self.gaps % unit != 0], minlength=self.n_users) > 0
        return np.where(finer, SECOND if unit > SECOND else 1, unit)

    def starts(self, length: int) -> Ints:
        """Where a run of so many actions of one account can begin."""
        return np.flatnonzero(self.users[length - 1 :] == self.users[: max(len(self.users) - length + 1, 0)])

    def least(self, length: int, measure: Callable[[Ints], Floats]) -> tuple[Floats, Ints]:
        """Each account's lowest `measure` of a run, and where that run starts. Infinite if it has no run."""
        starts, lowest = self.starts(length), np.full(self.n_users, np.inf)
        owners, values, where = self.users[starts], measure(starts), np.zeros(self.n_users, np.int64)
        np.minimum.at(lowest, owners, values)
        best = values == lowest[owners]
        np.maximum.at(where, owners[best], starts[best])
        return lowest, where


def highest_in_runs(values: Ints, length: int, starts: Ints) -> Floats:
    """Of the gaps within each run of `length` actions."""
    return np.asarray(maximum_filter1d(values, length - 1)[starts + (length - 1) // 2], float)


def standing_apart(values: Floats, bar: float, tick: float = 0) -> Mask:
    """Those under the bar that a valley parts from the rest. The tail of a crowd of people has none."""
    ordered = np.sort(values)
    low = np.unique(ordered[ordered < bar])
    up_to = np.searchsorted(ordered, low, "right")
    just_above = np.searchsorted(ordered, np.maximum(_VALLEY * low, low + tick), "right") - up_to
    return np.asarray(values <= low[2 * just_above <= up_to + 1].max(initial=-np.inf))


def of_others(values: Floats, words: Callable[[float], str]) -> str:
    """What 99% of the accounts that were not flagged do. `words` is given the value that they reach."""
    least = float(np.quantile(values, 0.01, method="lower")) if len(values) else np.inf
    return (
        f"99% of other accounts {'do not do so many in the whole log' if np.isinf(least) else words(least)}"
    )


def usual(values: Floats) -> float:
    """Of the accounts that have a run, unless hardly any does. Up to a quarter of them may be bots."""
    known = values[np.isfinite(values)]
    overall = np.quantile(values, 0.01, method="higher")
    return float(max(np.quantile(known, 0.25), overall)) if len(known) else np.inf
