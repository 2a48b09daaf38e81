"""Drift: whether rules do as much to a new log as they did where they were found."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ruleagent.core.errors import InputError
from ruleagent.rules import schema
from ruleagent.rules.conditions import comparisons
from ruleagent.rules.reasons import heading
from ruleagent.rules.schema import DropRule, Rule, RuleSet, factors_of, is_bare_group, is_own_factor
from ruleagent.rules.signals.behaviour import ITEM_RECENCY, RECENCY, RECENT_SHARE
from ruleagent.rules.signals.terms import Signal, Term, operands

# A share has drifted if it moves by ten points; or if it doubles or halves, unless it stays tiny.
_LARGE_SHIFT, _LARGE_RATIO, _LEAST_SHIFT = 0.1, 2, 0.01
# So that a small log seldom drifts by chance.
_STANDARD_ERRORS = 3
# The signals that change as a log merely grows older.
_COUNTS = {"user_pairs", "item_pairs"}
_AGEING = {*_COUNTS, *RECENCY, *ITEM_RECENCY}
_NO_BASELINE = (
    "--fail-on-drift needs each rule's earlier {}, and rule {} has none. "
    "Use the rules.yaml that `ruleagent check --out` writes."
)


class RuleDrift:
    """One rule's share of the pairs and its mean factor, before and now, and whether either has drifted."""

    def __init__(self, path: tuple[Rule, ...], now: float, mean_now: float | None, users: int) -> None:
        """`path` is the rule's ancestors and then itself. Only a rule with `by` has a mean factor."""
        rule = self._rule = path[-1]
        before = rule.found.share if rule.found else None
        mean_before = rule.found.mean_factor if rule.found and rule.by else None
        self._before, self._now, self._mean_before, self._mean_now = before, now, mean_before, mean_now
        excused_share, excused_mean = _shifts_with_age(path, now)
        compared = []
        if before is not None and np.sign(now - before) not in excused_share:
            compared.append((before, now))
        # A rule with `by` may cover every pair of every log, so its share says little.
        if mean_before is not None and mean_now is not None:
            # A factor with no range of its own is measured on twice the larger mean.
            top = 2 * max(mean_before, mean_now) if is_own_factor(rule) else max(factors_of(rule))
            means = zip(*(_mean_as_shares(rule, mean, top) for mean in (mean_before, mean_now)), strict=True)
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


class DropDrift:
    """One drop rule's share of the rows, before and now. Only a rise is drift: less dirt is no fault."""

    def __init__(self, rule: DropRule, now: float, users: int) -> None:
        self._rule, self._now, self._before = rule, now, rule.found.share if rule.found else None
        self.drifted = (
            self._before is not None and now > self._before and _is_large_shift(self._before, now, users)
        )

    def as_dict(self) -> dict[str, Any]:
        """The rule's entry in the summary that `apply --json` prints."""
        own = self._rule.model_dump(include={"id", "issue", "label", "when"})
        return own | {"before": self._before, "now": self._now, "drifted": self.drifted}

    def __str__(self) -> str:
        share = f"{self._now:.1%} of the rows, against {self._before or 0:.1%}"
        return f"Rule {self._rule.id} drops {share} where it was found."


Drift = DropDrift | RuleDrift


def measure_drift(rules: RuleSet, of_rows: Sequence[Any], of_pairs: Sequence[Any]) -> list[Drift]:
    """The drift of each rule, from the results of `drop_shares` and of `shares` in `WeightQuery`."""
    dropped = zip(rules.drop, of_rows[2:], strict=True)
    drift: list[Drift] = [DropDrift(rule, float(share), of_rows[1]) for rule, share in dropped]
    pairs, users, *measures = of_pairs
    paths = list(schema.paths(rules.rules)) if pairs else []
    means = map(float, measures[len(paths) :])
    return drift + [
        RuleDrift(path, float(share), next(means) if path[-1].by else None, users)
        for path, share in zip(paths, measures, strict=False)
    ]


def require_drift_baseline(rules: RuleSet) -> None:
    """Refuses rules that lack the earlier share or mean factor, without which drift could never be found."""
    for dropping in (rule for rule in rules.drop if rule.found is None):
        raise InputError(_NO_BASELINE.format("share", dropping.id))
    for rule in (rule for rule in rules.walk() if not is_bare_group(rule)):
        if rule.found is None or (rule.by and rule.found.mean_factor is None):
            raise InputError(_NO_BASELINE.format("mean factor" if rule.by else "share", rule.id))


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


def _mean_as_shares(rule: Rule, mean_factor: float, top: float) -> list[float]:
    """A mean factor as two shares: of the rule's range that it spans, and of its highest factor.

    For a step, the first is the share beyond it. The second shows a small mean that doubles.
    """
    low, high = min(1, *factors_of(rule)), max(1, top)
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
