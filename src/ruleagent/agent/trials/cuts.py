"""The simple conditions that a signal offers, binned so that thousands can be summed over cheaply."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ruleagent.core.arrays import Floats, Ints, Mask
from ruleagent.data.values import Numbers, round_significant
from ruleagent.learning.candidates import FEW_VALUES, category_tests
from ruleagent.rules.conditions import Comparison, Condition, OverEvents
from ruleagent.rules.matching import PairMatcher
from ruleagent.signals.terms import Column, Percentile, Term, column_of

_PERCENTILES = (1, 2, 5, 10, 15, 20, 30, 40, 50, 60, 70, 80, 85, 90, 95, 98, 99)


@dataclass(frozen=True, eq=False)
class Cuts:
    """Conditions on one term. `members[c, b]` says whether the pairs in bin `b` satisfy condition `c`."""

    term: Term
    conditions: list[Condition]
    bins: Ints
    members: Mask

    def sums(self, pairs: Ints, values: Floats | None = None) -> Floats:
        """For each condition, the total of `values` (else the count) over the `pairs` that satisfy it."""
        by_bin = np.bincount(self.bins[pairs], values, self.members.shape[1])
        return np.asarray((self.members * by_bin).sum(axis=1), np.float64)


def cuts_of(term: Term, matcher: PairMatcher) -> Iterator[Cuts]:
    values = matcher.values(term)
    # The last event's value says little where a pair has several: min, max, sum and any stand in for it.
    per_event = isinstance(term, Column) and matcher.signals.varies_within_pairs(term)
    if values.missing.all():
        return
    if isinstance(values, Numbers) and not values.boolean and not per_event:
        yield _thresholds(term, values)
    elif isinstance(term, Column) and values.missing.any():
        yield _yes_or_no(term, Comparison(term, "is null"), matcher)
    for test in category_tests(term, matcher):
        yield _yes_or_no(term, OverEvents("any", test) if per_event else test, matcher)


def _yes_or_no(term: Term, condition: Comparison | OverEvents, matcher: PairMatcher) -> Cuts:
    conditions: list[Condition] = [condition, condition.opposite()]
    if isinstance(condition, Comparison) and condition.value is True:
        conditions[1] = Comparison(term, "=", False)
    bins = sum(matcher.mask(each) * (n + 1) for n, each in enumerate(conditions))
    return Cuts(term, conditions, np.asarray(bins, np.uint8), np.eye(len(conditions), 3, 1, bool))


def _thresholds(term: Term, numbers: Numbers) -> Cuts:
    levels = _levels(term, numbers.values)
    edges = sorted(levels)
    bins = np.where(numbers.missing, len(edges) + 1, np.searchsorted(edges, numbers.values)).astype(np.uint8)
    every_bin = np.arange(len(edges) + 2)
    at_most = every_bin <= np.arange(len(edges))[:, None]
    is_missing = every_bin == len(edges) + 1
    conditions: list[Condition] = [
        *(Comparison(term, "<=", levels[edge]) for edge in edges),
        *(Comparison(term, ">", levels[edge]) for edge in edges),
        Comparison(term, "is null"),
    ]
    members = np.vstack([at_most, ~at_most & ~is_missing, is_missing])
    # A derived signal is missing only because its column is, which the column says more plainly.
    offered = slice(None if isinstance(term, Column) else -1)
    return Cuts(term, conditions[offered], bins, members[offered])


def _levels(term: Term, values: Floats) -> dict[float, float | Percentile]:
    """Thresholds, and how each is written. Counts, gaps and losses shift with the amount of data."""
    present = values[~np.isnan(values)]
    ranks_at: dict[float, list[Percentile]] = {}
    for rank in map(Percentile, _PERCENTILES):
        ranks_at.setdefault(rank.of(present), []).append(rank)
    if column_of(term) is None:
        # Of ranks that land on one value, the middle one is the least likely to slip off it.
        return {level: ranks[len(ranks) // 2] for level, ranks in ranks_at.items()}
    distinct = np.unique(present)
    if len(distinct) <= FEW_VALUES:
        return {float(level): float(level) for level in distinct}
    for digits in range(2, 17):
        rounded = {round_significant(level, digits) for level in ranks_at}
        if len(rounded) >= 0.75 * len(ranks_at):
            break
    return {level: level for level in rounded}
