"""The result that every account detector returns, and the units of time that they speak in."""

from dataclasses import dataclass, field, replace

import numpy as np

from ruleagent.core.arrays import Floats, Ints
from ruleagent.logs.times import DAY
from ruleagent.logs.values import format_number, round_significant
from ruleagent.rules.signals.accounts import FLAG_THRESHOLD

SECOND = 1_000_000
MINUTE, HOUR = 60 * SECOND, 3600 * SECOND
_UNITS = {"year": 365 * DAY, "day": DAY, "hour": HOUR, "minute": MINUTE, "second": SECOND}
# Just under 1 keeps an unflagged account's suspicion below the threshold.
_MOST_UNFLAGGED_STRENGTH = 0.99


@dataclass(frozen=True, eq=False)
class Detection:
    """One detector's result for all the accounts of a log."""

    # For each account, its evidence as a multiple of what flags it.
    strength: Floats
    # By account. Exactly those that have one are flagged.
    reasons: dict[int, str]
    # Each group's accounts, the strongest first.
    groups: tuple[Ints, ...] = ()
    # By account: the reasons of those that stand out, but have an innocent explanation.
    unusual: dict[int, str] = field(default_factory=dict)

    def sparing(self, users: list[int], why: str) -> "Detection":
        """The same result, in which these flagged accounts are only unusual, for this reason."""
        unusual = {user: f"{self.reasons[user]}; but {why}" for user in users}
        reasons = {user: reason for user, reason in self.reasons.items() if user not in unusual}
        return replace(self, reasons=reasons, unusual=self.unusual | unusual)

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
