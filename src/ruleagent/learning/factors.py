"""The learner's parameters: piecewise-linear factors, whose product is a pair's weight."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ruleagent.core.arrays import Floats, kernel
from ruleagent.logs.values import round_significant
from ruleagent.rules.conditions import Condition
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.signals.terms import Term

# Where knots go. They are denser in the tails, so that a curve can single out a few extreme pairs.
_QUANTILES = (0.005, 0.03, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97, 0.995)
# A knot may move this share of the way to the next, to be rounder.
_ROUNDING_SLACK = 0.25
# Larger values mark something else, and no curve may have a point there.
_LARGEST = 1e99
# The preconditioner's penalties: on bends, on any step, and on playing off nearly alike basis curves.
_SMOOTHING, _RIDGE, _BASIS_RIDGE = 0.03, 0.003, 0.1


def roundest(value: float, low: float, high: float) -> float:
    """The number from `low` to `high` that has the fewest digits, and of those the nearest to `value`."""
    if low <= 0 <= high:
        return 0.0
    coarsest = math.ceil(math.log10(max(abs(low), abs(high))))
    for exponent in range(coarsest, coarsest - 16, -1):
        for unit in (10.0**exponent, 10.0**exponent / 2):
            rounded = round(round(value / unit) * unit, 1 - exponent)
            if low <= rounded <= high:
                return rounded
    return value


def age_knots(values: Floats, shortest: float) -> tuple[float, ...]:
    """Round knots for a curve on age: 0, and then log-spaced, so that a decay may be steep or slow."""
    present = values[np.isfinite(values)]
    if not len(present) or (longest := float(np.quantile(present, _QUANTILES[-1]))) <= 0:
        return ()
    shortest = min(shortest, longest / 16)
    ages = np.geomspace(shortest, longest, min(1 + math.ceil(math.log2(longest / shortest)), len(_QUANTILES)))
    return (0.0, *(roundest(age, age / 1.2, age * 1.2) for age in ages.tolist()))


def knots_of(values: Floats, quantiles: Sequence[float] = _QUANTILES) -> tuple[float, ...]:
    """Knots for a curve: round numbers near the values' quantiles, or the distinct values if they are few."""
    present = values[np.abs(values) < _LARGEST]
    if len(distinct := np.unique(present)) <= len(quantiles):
        # A ratio such as 1 / 73 needs no more digits than tell it from the others.
        short = tuple(round_significant(value, 4) if value % 1 else value for value in distinct.tolist())
        return short if len(set(short)) == len(distinct) else tuple(distinct.tolist())
    knots = np.unique(np.quantile(present, quantiles, method="inverted_cdf"))
    gaps = np.diff(knots, prepend=-np.inf, append=np.inf)
    slack = _ROUNDING_SLACK * np.minimum(gaps[:-1], gaps[1:])
    if (distinct % 1 == 0).all():
        # A count is never rounded to 0, which has no logarithm.
        slack = np.minimum(np.floor(slack), np.where(knots > 0, knots - 1, np.inf))
    return tuple(map(roundest, knots.tolist(), knots - slack, knots + slack)) if len(knots) > 1 else ()


@dataclass(frozen=True)
class Axis:
    """A feature that a factor can follow: a signal with a curve's knots; or a condition, which is 0 or 1."""

    source: Term | Condition
    knots: tuple[float, ...] = (0.0, 1.0)
    # Where this fails, a curve's signal counts as missing. Random streams are keyed by the `repr` without it.
    within: Condition | None = field(default=None, repr=False)

    def values(self, matcher: PairMatcher) -> Floats:
        """The feature's value for each pair, or NaN."""
        if not isinstance(self.source, Term):
            return matcher.mask(self.source).astype(np.float64)
        values = matcher.numbers(self.source)
        return values if self.within is None else np.where(matcher.mask(self.within), values, np.nan)

    def positions(self, matcher: PairMatcher) -> Floats:
        """Each pair's position among the knots: 0.5 is halfway between the first two. Missing is -1."""
        positions = np.interp(self.values(matcher), self.knots, np.arange(len(self.knots)))
        return np.nan_to_num(positions, nan=-1).astype(np.float32)


@dataclass(frozen=True, eq=False)
class Factor:
    """A multiplier of pairs' weights that is piecewise linear along an axis. It is written as one rule."""

    axis: Axis
    # The logarithm of the factor at each knot. A missing value has 0.
    logs: Floats
    # If given, `logs` may only move by a mix of its rows.
    basis: Floats | None = None
    # -1 if it may only fall from knot to knot, and 1 if it may only rise.
    direction: int = 0

    @classmethod
    def flat(cls, axis: Axis, basis: Floats | None = None, direction: int = 0) -> "Factor":
        """A factor that is 1 at every knot."""
        return cls(axis, np.zeros(len(axis.knots)), basis, direction)


@dataclass(frozen=True, eq=False)
class Parameters:
    """What gradient descent fits: the factors, and the confidence and penalty of ALS."""

    confidence: float
    penalty: float
    factors: tuple[Factor, ...] = ()


@dataclass(frozen=True, eq=False)
class PairFeatures:
    """A fold's training pairs, with their base weights and a cache of their positions on each axis."""

    matcher: PairMatcher
    # Their weights under the rules that are not being fitted.
    base_weights: Floats
    _positions: dict[Axis, Floats] = field(default_factory=dict)

    def positions(self, axis: Axis) -> Floats:
        """Each pair's position among the axis's knots, from the cache if it is there."""
        if axis not in self._positions:
            self._positions[axis] = axis.positions(self.matcher)
        return self._positions[axis]

    def evict(self, axes: list[Axis]) -> None:
        """Drops these axes' positions from the cache, to free memory."""
        for axis in axes:
            self._positions.pop(axis, None)

    def weights(self, factors: tuple[Factor, ...]) -> Floats:
        """Each pair's base weight times these factors, scaled to mean 1."""
        weights = self.base_weights.copy()
        for factor in factors:
            weights *= interpolate(self.positions(factor.axis), np.exp(factor.logs), 1.0)
        return np.asarray(weights / weights.mean())

    def curvature(self, factors: tuple[Factor, ...]) -> Floats:
        """Each pair's rough share of the loss's curvature under these factors: light pairs matter less."""
        roots = np.sqrt(self.weights(factors))
        return np.asarray(roots / roots.sum())

    def preconditioner(self, axis: Axis, curvature: Floats, basis: Floats | None = None) -> Floats:
        """The matrix that turns a gradient at the knots into a step: smooth, and small where pairs abound."""
        knots = len(axis.knots)
        moments = _second_moments(self.positions(axis), curvature, knots)
        mass = moments.sum(axis=0)
        covariance = moments - np.outer(mass, mass)
        if basis is not None:
            projected = basis @ covariance @ basis.T
            ridge = np.diag(_BASIS_RIDGE * projected.diagonal() + _RIDGE * basis.var(axis=1) + 1e-12)
            return np.asarray(basis.T @ np.linalg.solve(projected + ridge, basis))
        bends = np.diff(np.eye(knots), 2, axis=0)
        return np.linalg.inv(covariance + _SMOOTHING * bends.T @ bends + _RIDGE * np.eye(knots))


@kernel
def interpolate(positions: Floats, heights: Floats, missing: float) -> Floats:
    """The line through the knots' `heights`, at each position. A negative position gets `missing`."""
    result = np.full(len(positions), missing)
    for pair, position in enumerate(positions):
        if position >= 0:
            left = min(int(position), len(heights) - 2)
            result[pair] = heights[left] + (position - left) * (heights[left + 1] - heights[left])
    return result


@kernel
def sum_by_knot(positions: Floats, values: Floats, knots: int) -> Floats:
    """The sum of `values` at each knot, with each value shared between the two knots beside its position."""
    sums = np.zeros(knots)
    for pair, position in enumerate(positions):
        if position >= 0:
            left = min(int(position), knots - 2)
            sums[left] += (left + 1 - position) * values[pair]
            sums[left + 1] += (position - left) * values[pair]
    return sums


@kernel
def _second_moments(positions: Floats, weights: Floats, knots: int) -> Floats:
    """`B' diag(weights) B`, where a row of B holds one pair's linear-interpolation shares of the knots."""
    moments = np.zeros((knots, knots))
    for pair, position in enumerate(positions):
        if position >= 0:
            left = min(int(position), knots - 2)
            near, far = left + 1 - position, position - left
            moments[left, left] += weights[pair] * near * near
            moments[left, left + 1] += weights[pair] * near * far
            moments[left + 1, left] += weights[pair] * near * far
            moments[left + 1, left + 1] += weights[pair] * far * far
    return moments
