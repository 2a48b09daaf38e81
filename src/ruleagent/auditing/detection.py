"""The kinds of suspicious account, and the result that every detector returns."""

from dataclasses import dataclass

import numpy as np

from ruleagent.core.arrays import Floats, Ints
from ruleagent.logs.times import DAY
from ruleagent.logs.values import format_number, round_significant

SECOND = 1_000_000
MINUTE, HOUR = 60 * SECOND, 3600 * SECOND
_UNITS = {"year": 365 * DAY, "day": DAY, "hour": HOUR, "minute": MINUTE, "second": SECOND}
# The middle of the scale of suspicion. Just under 1 keeps an unflagged account's below it.
FLAG_THRESHOLD, _MOST_UNFLAGGED_STRENGTH = 0.5, 0.99


@dataclass(frozen=True)
class AccountKind:
    """A kind of suspicious account: `does` follows "the account", and `words` a number of flagged ones."""

    does: str
    words: str
    needs_times: bool = False


KINDS = {
    "speed": AccountKind("acts at an inhuman speed", "for speed", needs_times=True),
    "regularity": AccountKind("acts by the clock", "for regularity", needs_times=True),
    "ring": AccountKind("pushes obscure items with a group", "for being in a ring"),
    "crawler": AccountKind("crawls the catalogue", "for crawling"),
}


@dataclass(frozen=True, eq=False)
class Detection:
    """One detector's result for all the accounts of a log."""

    # For each account, its evidence as a multiple of what flags it.
    strength: Floats
    # By account. Exactly those that have one are flagged.
    reasons: dict[int, str]
    # Each group's accounts, the strongest first.
    groups: tuple[Ints, ...] = ()

    @property
    def suspicion(self) -> Floats:
        """Each account's score from 0 to 1. Only a near miss is far above 0 without being flagged."""
        suspicion = FLAG_THRESHOLD * np.clip(self.strength, 0, _MOST_UNFLAGGED_STRENGTH) ** 2
        flagged = list(self.reasons)
        suspicion[flagged] = 1 - (1 - FLAG_THRESHOLD) / np.maximum(self.strength[flagged], 1)
        return suspicion


def format_duration(microseconds: float) -> str:
    name = next((name for name, unit in _UNITS.items() if microseconds >= 2 * unit), "second")
    count = round_significant(microseconds / _UNITS[name], 2)
    return f"{format_number(count)} {name}{'s' * (count != 1)}"
