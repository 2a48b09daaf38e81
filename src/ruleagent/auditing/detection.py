"""What a detector gives, and the words that its reasons share."""

from dataclasses import dataclass, field
from math import lgamma, log

import numpy as np

from ruleagent.core.arrays import Floats, Ints
from ruleagent.logs.values import format_number, round_significant

SECOND = 1_000_000
MINUTE, HOUR, DAY = 60 * SECOND, 3600 * SECOND, 86_400 * SECOND
FLAGGED_FROM = 0.5
_UNITS = (("year", 365 * DAY), ("day", DAY), ("hour", HOUR), ("minute", MINUTE), ("second", SECOND))
_JUST_SHORT = 0.99


@dataclass(frozen=True)
class Kind:
    # After "the account", and after a number of accounts.
    does: str
    words: str
    needs_times: bool = False


KINDS = {
    "speed": Kind("acts at an inhuman speed", "for speed", needs_times=True),
    "regularity": Kind("acts by the clock", "for regularity", needs_times=True),
    "ring": Kind("pushes obscure items with a group", "for being in a ring"),
    "crawler": Kind("crawls the catalogue", "for crawling"),
}


@dataclass(frozen=True, eq=False)
class Detection:
    # For each account, its evidence as a multiple of what flags it.
    strength: Floats
    # By account. Exactly those that have one are flagged.
    reasons: dict[int, str] = field(default_factory=dict)
    # Each group's accounts, the strongest first.
    groups: tuple[Ints, ...] = ()

    @property
    def suspicion(self) -> Floats:
        """From 0 to 1. Only a near miss is far above 0 without being flagged."""
        suspicion = FLAGGED_FROM * np.clip(self.strength, 0, _JUST_SHORT) ** 2
        flagged = list(self.reasons)
        suspicion[flagged] = 1 - (1 - FLAGGED_FROM) / np.maximum(self.strength[flagged], 1)
        return suspicion


def duration(microseconds: float) -> str:
    name, unit = next((each for each in _UNITS if microseconds >= 2 * each[1]), _UNITS[-1])
    count = round_significant(microseconds / unit, 2)
    return f"{format_number(count)} {name}{'s' * (count != 1)}"


# MERGED Logarithms of likelihoods.


@dataclass(frozen=True)
class Count:
    """A negative binomial, whose mean is `times` what chance gives, `plus` some more."""

    times: float
    plus: float
    # The lower it is, the further off that mean may be.
    shape: float

    def odds(self, count: float, by_chance: float, more: float = 0) -> float:
        mean, shape = self.times * by_chance + self.plus + more, self.shape
        ways = lgamma(count + shape) - lgamma(shape) - lgamma(count + 1)
        return ways + shape * log(shape / (shape + mean)) + count * log(mean / (shape + mean))


def normal_odds(distance: float, variance: float) -> float:
    return -(distance**2 / variance + log(variance)) / 2


def share_odds(share: float, of_rings: float, of_fans: float) -> float:
    of_fans = min(of_fans, of_rings)
    return share * log(of_rings / of_fans) + (1 - share) * log((1 - of_rings) / (1 - of_fans))


def log_choices(among: int, chosen: int) -> float:
    return lgamma(among + 1) - lgamma(chosen + 1) - lgamma(among - chosen + 1)
