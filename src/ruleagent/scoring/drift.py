"""Drift: whether rules do as much to a new log as they did where they were found."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ruleagent.core.errors import InputError
from ruleagent.rules import schema
from ruleagent.rules.conditions import comparisons
from ruleagent.rules.editing import is_account_policy
from ruleagent.rules.reasons import heading
from ruleagent.rules.schema import Rule, RuleSet, factors_of, is_bare_group
from ruleagent.rules.signals.behaviour import ITEM_RECENCY, RECENCY, RECENT_SHARE
from ruleagent.rules.signals.terms import Signal, Term, operands

# A share has drifted if it moves by ten points; or if it doubles or halves, unless it stays tiny.
_LARGE_SHIFT, _LARGE_RATIO, _LEAST_SHIFT = 0.1, 2, 0.01
# So that a small log seldom drifts by chance.
_STANDARD_ERRORS = 3
# The signals that change as a log merely grows older.
_COUNTS = {"user_pairs", "item_pairs"}
_AGEING = {*_COUNTS, *RECENCY, *ITEM_RECENCY}


class RuleDrift:
    """One rule's share of the pairs and its mean factor, before and now, and whether either has drifted."""

    def __init__(self, path: tuple[Rule, ...], now: float, mean_now: float | None, users: int) -> None:
        """`path` is the rule's ancestors and then itself. Only a rule with `by` has a mean factor."""
        rule = self._rule = path[-1]
        before = rule.found.share if rule.found else None
        mean_before = rule.found.mean_factor if rule.found and rule.by else None
        self._before, self._now, self._mean_before, self._mean_now = before, now, mean_before, mean_now
        excused_share, excused_mean = _shifts_with_age(path, now)
        # An attack that has ended is no fault in the logging.
        excused_share |= {-1} if is_account_policy(rule) else set()
        compared = []
        if before is not None and np.sign(now - before) not in excused_share:
            compared.append((before, now))
        # A rule with `by` may cover every pair of every log, so its share says little.
        if mean_before is not None and mean_now is not None:
            means = zip(_mean_as_shares(rule, mean_before), _mean_as_shares(rule, mean_now), strict=True)
            compared += [] if np.sign(mean_now - mean_before) in excused_mean else means
        self.drifted = any(_is_large_shift(earlier, later, users) for earlier, later in compared)

    def as_dict(self) -> dict[str, Any]:
        """The rule's entry in the summary that `apply --json` prints."""
        return {
            **{key: getattr(self._rule, key) for key in ("id", "label", "when", "weight")},
            "before": self._before,
            "now": self._now,
            "drifted": self.drifted,
            **{key: getattr(self._rule, key) for key in ("kind", "by", "curve", "half_life", "floor")},
            "mean_factor_before": self._mean_before,
            "mean_factor_now": self._mean_now,
        }

    def __str__(self) -> str:
        name = heading(self._rule)
        share = f"{self._now:.1%} of the pairs, against {self._before or 0:.1%}"
        if self._mean_before is None:
            return f"{name} covers {share} where it was found."
        mean = f"{name} has a mean factor of {self._mean_now:.3g}, against {self._mean_before:.3g}"
        return f"{mean} where it was found." + f" It covers {share}." * (self._before != self._now)


def measure_drift(rules: RuleSet, measures: Sequence[float], users: int) -> list[RuleDrift]:
    """The drift of each rule. `measures` are each one's share, and then the mean factor of each with `by`."""
    paths = list(schema.paths(rules.rules))
    means = map(float, measures[len(paths) :])
    return [
        RuleDrift(path, float(share), next(means) if path[-1].by else None, users)
        for path, share in zip(paths, measures, strict=False)
    ]


def require_drift_baseline(rules: RuleSet) -> None:
    """Refuses rules that lack the earlier share or mean factor, without which drift could never be found."""
    for rule in (rule for rule in rules.walk() if not is_bare_group(rule)):
        if rule.found is None or (rule.by and rule.found.mean_factor is None):
            raise InputError(
                f"--fail-on-drift needs each rule's earlier {'mean factor' if rule.by else 'share'}, "
                f"and rule {rule.id} has none. Use the rules.yaml that `ruleagent check --out` writes."
            )


def _shifts_with_age(path: tuple[Rule, ...], share: float) -> tuple[set[int], set[int]]:
    """The directions, 1 or -1, in which a rule's share and its mean factor shift as a log merely grows older.

    Counts of pairs only rise. Ages may go either way, as traffic rises or falls. A rule that tests anything
    else as well gets less excuse, or an age in it would hide a broken column.
    """
    rule, term = path[-1], schema.term_of(path[-1])
    conditions = list(filter(None, map(schema.condition_of, path)))
    conditions += schema.conditions_in(rule.children) if is_bare_group(rule) else []
    tests = list(comparisons(*conditions))

    def ageing(term: Term) -> set[str]:
        return {operand.name for operand in operands(term) if isinstance(operand, Signal)} & _AGEING

    def signs(term: Term, direction: int, rising: set[str]) -> set[int]:
        if ageing(term) & rising and isinstance(term, Signal) and direction:
            return {direction}
        return {-1, 1} if ageing(term) else set()

    mixed = not all(ageing(test.term) for test in tests)
    rising = _AGEING - {RECENT_SHARE} if mixed else _COUNTS
    of_share = set[int]()
    for test in tests if share or not mixed else ():
        of_share |= signs(test.term, {"low": -1, "high": 1, None: 0}[test.side], rising)
    slopes = set(np.sign(np.diff(factors_of(rule))).tolist()) - {0}
    of_curve = signs(term, int(slopes.pop()) if len(slopes) == 1 else 0, _COUNTS) if term else set()
    return of_share, {-1, 1} if of_share else of_curve


def _mean_as_shares(rule: Rule, mean_factor: float) -> list[float]:
    """A mean factor as two shares: of the rule's range that it spans, and of its highest factor.

    For a step, the first is the share beyond it. The second shows a small mean that doubles.
    """
    low, high = min(1, *factors_of(rule)), max(1, *factors_of(rule))
    span = high - mean_factor if low < 1 else mean_factor - low
    shares = (span / (high - low) if high > low else 0, mean_factor / high)
    # The rule may have been edited since it was measured.
    return [min(max(share, 0), 1) for share in shares]


def _is_large_shift(before: float, now: float, users: int) -> bool:
    """Whether a share has moved by enough to matter, and by more than chance among so many users."""
    shift, (low, high) = abs(now - before), sorted((before, now))
    # Counted over users, as a user's pairs tend to fall under a rule together.
    by_chance = _STANDARD_ERRORS * math.sqrt(before * (1 - before) / users)
    large = shift > _LARGE_SHIFT or (shift > _LEAST_SHIFT and high > _LARGE_RATIO * low)
    return large and shift > by_chance
