"""Whether rules do as much to a new log as they did where they were found."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ruleagent.core.errors import InputError
from ruleagent.rules.curves import Curve
from ruleagent.rules.policy import is_policy
from ruleagent.rules.schema import Kind, Rule, RuleSet, factors_of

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
    kind: Kind
    by: str | None
    curve: Curve | None
    half_life: float | None
    floor: float | None
    # Only for a rule with `by`. It may cover every pair of every log, so its share says little.
    mean_factor_before: float | None
    mean_factor_now: float | None

    def __str__(self) -> str:
        name = f"Rule {self.id} {self.label}".strip()
        share = f"{self.now:.1%} of the pairs, against {self.before or 0:.1%}"
        if self.mean_factor_before is None:
            return f"{name} covers {share} where it was found."
        mean = f"a mean factor of {self.mean_factor_now:.3g}, against {self.mean_factor_before:.3g}"
        return f"{name} has {mean} where it was found." + f" It covers {share}." * (self.before != self.now)


def shares_of(rules: RuleSet, measures: Sequence[float], users: int) -> list[Share]:
    """`measures` are each rule's share of the pairs, and then the mean factor of each with `by`."""
    every = list(rules.walk())
    means, results = iter(measures[len(every) :]), []
    for rule, now in zip(every, map(float, measures), strict=False):
        before = rule.found.share if rule.found else None
        mean_before = rule.found.mean_factor if rule.found and rule.by else None
        mean_now = float(next(means)) if rule.by else None
        drifted = before is not None and _is_large(before, now, users)
        # An attack that has ended is no fault in the logging.
        drifted &= not (is_policy(rule) and now < (before or 0))
        if mean_before is not None and mean_now is not None:
            means_seen = zip(_as_shares(rule, mean_before), _as_shares(rule, mean_now), strict=True)
            drifted |= any(_is_large(then, later, users) for then, later in means_seen)
        following = (rule.by, rule.curve, rule.half_life, rule.floor, mean_before, mean_now)
        results.append(
            Share(rule.id, rule.label, rule.when, rule.weight, before, now, drifted, rule.kind, *following)
        )
    return results


def require_shares(rules: RuleSet) -> None:
    """Or the check could never fail."""
    for rule in rules.walk():
        if rule.found is None or (rule.by and rule.found.mean_factor is None):
            raise InputError(
                f"--fail-on-drift needs each rule's earlier {'mean factor' if rule.by else 'share'}, "
                f"and rule {rule.id} has none. Use the rules.yaml that `ruleagent check --out` writes."
            )


def _as_shares(rule: Rule, mean_factor: float) -> list[float]:
    """How much of the rule's range its mean factor spans, and how much of its highest factor is left.

    For a step, the first is the share beyond it. The second shows a small mean that doubles.
    """
    low, high = min(1, *factors_of(rule)), max(1, *factors_of(rule))
    span = high - mean_factor if low < 1 else mean_factor - low
    shares = (span / (high - low) if high > low else 0, mean_factor / high)
    # The rule may have been edited since it was measured.
    return [min(max(share, 0), 1) for share in shares]


def _is_large(before: float, now: float, users: int) -> bool:
    shift, (low, high) = abs(now - before), sorted((before, now))
    # Counted over users, as a user's pairs tend to fall under a rule together.
    by_chance = _STANDARD_ERRORS * math.sqrt(before * (1 - before) / users)
    large = shift > _LARGE_SHIFT or (shift > _LEAST_SHIFT and high > _LARGE_RATIO * low)
    return large and shift > by_chance
