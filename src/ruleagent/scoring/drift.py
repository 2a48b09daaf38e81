"""Whether rules do as much to a new log as they did where they were found."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ruleagent.core.errors import InputError
from ruleagent.rules.conditions import comparisons
from ruleagent.rules.curves import Curve
from ruleagent.rules.editing import is_policy
from ruleagent.rules.schema import (
    Kind,
    Rule,
    RuleSet,
    condition_of,
    conditions_in,
    factors_of,
    is_bare_group,
    paths,
    term_of,
)
from ruleagent.rules.signals.behaviour import ITEM_RECENCY, RECENCY, RECENT_SHARE
from ruleagent.rules.signals.terms import Signal, Term, operands

_LARGE_SHIFT = 0.1
# A share that doubles or halves has drifted too, unless it stays tiny.
_LARGE_RATIO, _LEAST_SHIFT = 2, 0.01
_STANDARD_ERRORS = 3
_COUNTS = {"user_pairs", "item_pairs"}
_AGEING = {*_COUNTS, *RECENCY, *ITEM_RECENCY}
_AGES = _AGEING - {RECENT_SHARE}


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
    every = list(paths(rules.rules))
    means, results = iter(measures[len(every) :]), []
    for path, now in zip(every, map(float, measures), strict=False):
        rule, (of_share, of_factor) = path[-1], _shifts_with_age(path, now)
        before = rule.found.share if rule.found else None
        mean_before = rule.found.mean_factor if rule.found and rule.by else None
        mean_now = float(next(means)) if rule.by else None
        drifted = (
            before is not None and np.sign(now - before) not in of_share and _is_large(before, now, users)
        )
        # An attack that has ended is no fault in the logging.
        drifted &= not (is_policy(rule) and now < (before or 0))
        if (
            mean_before is not None
            and mean_now is not None
            and np.sign(mean_now - mean_before) not in of_factor
        ):
            means_seen = zip(_as_shares(rule, mean_before), _as_shares(rule, mean_now), strict=True)
            drifted |= any(_is_large(then, later, users) for then, later in means_seen)
        following = (rule.by, rule.curve, rule.half_life, rule.floor, mean_before, mean_now)
        results.append(
            Share(rule.id, rule.label, rule.when, rule.weight, before, now, drifted, rule.kind, *following)
        )
    return results


def require_shares(rules: RuleSet) -> None:
    """Or the check could never fail."""
    for rule in (rule for rule in rules.walk() if not is_bare_group(rule)):
        if rule.found is None or (rule.by and rule.found.mean_factor is None):
            raise InputError(
                f"--fail-on-drift needs each rule's earlier {'mean factor' if rule.by else 'share'}, "
                f"and rule {rule.id} has none. Use the rules.yaml that `ruleagent check --out` writes."
            )


def _shifts_with_age(path: tuple[Rule, ...], share: float) -> tuple[set[int], set[int]]:
    """The signs in which the rule's share, and its mean factor, shift as a log merely grows older.

    Counts of pairs only rise. Ages may go either way, as traffic rises or falls. A rule that tests anything
    else as well gets less excuse, or an age in it would hide a broken column.
    """
    rule, term = path[-1], term_of(path[-1])
    conditions = [
        *filter(None, map(condition_of, path)),
        *(conditions_in(rule.children) if is_bare_group(rule) else ()),
    ]
    tests = [test for condition in conditions for test in comparisons(condition)]

    def ageing(term: Term) -> set[str]:
        return {each.name for each in operands(term) if isinstance(each, Signal)} & _AGEING

    mixed = not all(ageing(test.term) for test in tests)

    def signs(term: Term, direction: int, rising: set[str] = _COUNTS) -> set[int]:
        if ageing(term) & rising and isinstance(term, Signal) and direction:
            return {direction}
        return {-1, 1} if ageing(term) else set()

    rising = _COUNTS | _AGES if mixed else _COUNTS
    of_share = {
        sign
        for test in tests
        for sign in signs(test.term, {"low": -1, "high": 1, None: 0}[test.side], rising)
        if share or not mixed
    }
    slopes = set(np.sign(np.diff(factors_of(rule))).tolist()) - {0}
    of_curve = signs(term, int(slopes.pop()) if len(slopes) == 1 else 0) if term else set()
    return of_share, {-1, 1} if of_share else of_curve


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
