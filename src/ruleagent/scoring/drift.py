"""Whether rules cover as much of a new log as they did where they were found."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ruleagent.core.errors import InputError
from ruleagent.rules.schema import RuleSet

_LARGE_SHIFT = 0.1
# A share that doubles or halves has drifted too, unless it stays tiny.
_LARGE_RATIO, _LEAST_SHIFT = 2, 0.01
_STANDARD_ERRORS = 3


@dataclass(frozen=True)
class Share:
    id: str
    label: str
    when: str | None
    weight: float | None
    # None for a rule that no run has measured.
    before: float | None
    now: float
    drifted: bool

    def __str__(self) -> str:
        name = f"Rule {self.id} {self.label}".strip()
        return (
            f"{name} covers {self.now:.1%} of the pairs, against {self.before or 0:.1%} where it was found."
        )


def shares_of(rules: RuleSet, shares: Sequence[float], users: int) -> list[Share]:
    results = []
    for rule, now in zip(rules.walk(), map(float, shares), strict=True):
        before = rule.found.share if rule.found else None
        drifted = before is not None and _is_large(before, now, users)
        results.append(Share(rule.id, rule.label, rule.when, rule.weight, before, now, drifted))
    return results


def require_shares(rules: RuleSet) -> None:
    """Or the check could never fail."""
    if unmeasured := [rule.id for rule in rules.walk() if rule.found is None]:
        raise InputError(
            f"--fail-on-drift needs each rule's earlier share, and rule {unmeasured[0]} has none. "
            "Use the rules.yaml that `ruleagent check --out` writes."
        )


def _is_large(before: float, now: float, users: int) -> bool:
    shift, (low, high) = abs(now - before), sorted((before, now))
    # Counted over users, as a user's pairs tend to fall under a rule together.
    by_chance = _STANDARD_ERRORS * math.sqrt(before * (1 - before) / users)
    large = shift > _LARGE_SHIFT or (shift > _LEAST_SHIFT and high > _LARGE_RATIO * low)
    return large and shift > by_chance
