"""What the learner moves. A pair's weight is the product of its factors, as under a rule file."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ruleagent.core.arrays import Floats, kernel
from ruleagent.logs.values import round_significant
from ruleagent.rules.conditions import Condition
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.signals.terms import Term

# MERGED Round numbers in a signal's own units, to hang a curve on.

_QUANTILES = (0.005, 0.03, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97, 0.995)
# A knot may move this share of the way to the next, to be rounder.
_PLAY = 0.25
# Larger values mark something else, and no curve may have a point there.
_LARGEST = 1e99
_MOST_DIGITS = 4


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
    """From 0, and then evenly on a logarithmic scale, so that a decay may be steep or slow."""
    present = values[np.isfinite(values)]
    if not len(present) or (longest := float(np.quantile(present, _QUANTILES[-1]))) <= 0:
        return ()
    shortest = min(shortest, longest / 16)
    ages = np.geomspace(shortest, longest, min(1 + math.ceil(math.log2(longest / shortest)), len(_QUANTILES)))
    return (0.0, *(roundest(age, age / 1.2, age * 1.2) for age in ages.tolist()))


def knots_of(values: Floats, quantiles: Sequence[float] = _QUANTILES) -> tuple[float, ...]:
    present = values[np.abs(values) < _LARGEST]
    if len(distinct := np.unique(present)) <= len(quantiles):
        # A ratio such as 1 / 73 needs no more digits than tell it from the others.
        few = (round_significant(value, _MOST_DIGITS) if value % 1 else value for value in distinct.tolist())
        return rounded if len(set(rounded := tuple(few))) == len(distinct) else tuple(distinct.tolist())
    knots = np.unique(np.quantile(present, quantiles, method="inverted_cdf"))
    gaps = np.diff(knots, prepend=-np.inf, append=np.inf)
    play = _PLAY * np.minimum(gaps[:-1], gaps[1:])
    if (distinct % 1 == 0).all():
        # A count is never rounded to 0, which has no logarithm.
        play = np.minimum(np.floor(play), np.where(knots > 0, knots - 1, np.inf))
    return tuple(map(roundest, knots.tolist(), knots - play, knots + play)) if len(knots) > 1 else ()


_SMOOTHING, _RIDGE, _SHAPE_RIDGE = 0.03, 0.003, 0.1


@dataclass(frozen=True)
class Axis:
    """A signal with the points of a curve on it; or a condition, which is 0 or 1."""

    source: Term | Condition
    knots: tuple[float, ...] = (0.0, 1.0)
    # Where this fails, a curve's signal counts as missing. Random streams are keyed by the other fields.
    within: Condition | None = field(default=None, repr=False)

    @classmethod
    def along(cls, term: Term, matcher: PairMatcher, within: Condition | None = None) -> "Axis":
        return cls(term, knots_of(cls(term, within=within).values(matcher)), within)

    def values(self, matcher: PairMatcher) -> Floats:
        if not isinstance(self.source, Term):
            return matcher.mask(self.source).astype(np.float64)
        values = matcher.numbers(self.source)
        return values if self.within is None else np.where(matcher.mask(self.within), values, np.nan)

    def places(self, matcher: PairMatcher) -> Floats:
        """Where each pair lies: 2.5 is halfway from the third knot to the fourth. Missing is -1."""
        places = np.interp(self.values(matcher), self.knots, np.arange(len(self.knots)))
        return np.nan_to_num(places, nan=-1).astype(np.float32)


@dataclass(frozen=True, eq=False)
class Factor:
    axis: Axis
    # The logarithm of the factor at each knot. A missing value has 0.
    logs: Floats
    # If given, `logs` may only move by a mix of its rows.
    shapes: Floats | None = None
    # -1 if it may only fall from knot to knot, and 1 if it may only rise.
    direction: int = 0

    @classmethod
    def flat(cls, axis: Axis, shapes: Floats | None = None, direction: int = 0) -> "Factor":
        return cls(axis, np.zeros(len(axis.knots)), shapes, direction)


@dataclass(frozen=True, eq=False)
class Parameters:
    """Factors, with the ALS settings that were learned beside them."""

    confidence: float
    penalty: float
    factors: tuple[Factor, ...] = ()

    def having(self, *factors: Factor) -> "Parameters":
        return replace(self, factors=factors)


@dataclass(frozen=True, eq=False)
class Placed:
    """A set of pairs, with their places on each axis that was asked about."""

    matcher: PairMatcher
    # Their weights under the rules that are already in force.
    given: Floats
    _places: dict[Axis, Floats] = field(default_factory=dict)

    def on(self, axis: Axis) -> Floats:
        if axis not in self._places:
            self._places[axis] = axis.places(self.matcher)
        return self._places[axis]

    def forget(self, axes: list[Axis]) -> None:
        for axis in axes:
            self._places.pop(axis, None)

    def weights(self, factors: tuple[Factor, ...]) -> Floats:
        """With mean 1."""
        weights = self.given.copy()
        for factor in factors:
            weights *= along(self.on(factor.axis), np.exp(factor.logs), 1.0)
        return np.asarray(weights / weights.mean())

    def stiffness(self, factors: tuple[Factor, ...]) -> Floats:
        """Each pair's share in how sharply the loss bends, roughly: light pairs matter less."""
        roots = np.sqrt(self.weights(factors))
        return np.asarray(roots / roots.sum())

    def carried(self, former: Factor, new: Factor) -> Factor:
        """The new factor, with about the values that the former gave the pairs near each knot."""
        places, logs = self.on(new.axis), along(self.on(former.axis), former.logs, 0.0)
        sums, mass = (by_knot(places, values, len(new.logs)) for values in (logs, np.ones(len(logs))))
        return replace(new, logs=former.logs if former.axis == new.axis else sums / (mass + 1e-9))

    def slopes(self, factor: Factor, in_log_weights: Floats) -> Floats:
        """From a loss's slopes in the pairs' log-weights, to those in the factor's logs."""
        places, heights = self.on(factor.axis), np.exp(factor.logs)
        return np.asarray(
            heights * by_knot(places, in_log_weights / along(places, heights, 1.0), len(heights))
        )


def ease_of_moving(places: Floats, stiffness: Floats, knots: int, shapes: Floats | None = None) -> Floats:
    """Turns slopes at the knots into a step: smooth, and small where many pairs would feel it."""
    moments = _moments(places, stiffness, knots)
    mass = moments.sum(axis=0)
    spread = moments - np.outer(mass, mass)
    if shapes is not None:
        overlap = shapes @ spread @ shapes.T
        # Shapes that are nearly alike must not be played off against each other.
        ridge = np.diag(_SHAPE_RIDGE * overlap.diagonal() + _RIDGE * shapes.var(axis=1) + 1e-12)
        return np.asarray(shapes.T @ np.linalg.solve(overlap + ridge, shapes))
    bends = np.diff(np.eye(knots), 2, axis=0)
    return np.linalg.inv(spread + _SMOOTHING * bends.T @ bends + _RIDGE * np.eye(knots))


@kernel
def along(places: Floats, heights: Floats, missing: float) -> Floats:
    """The line through `heights`, at each place."""
    result = np.full(len(places), missing)
    for pair, place in enumerate(places):
        if place >= 0:
            left = min(int(place), len(heights) - 2)
            result[pair] = heights[left] + (place - left) * (heights[left + 1] - heights[left])
    return result


@kernel
def by_knot(places: Floats, values: Floats, knots: int) -> Floats:
    """The sum of `values`, with each shared between the two knots beside its place."""
    sums = np.zeros(knots)
    for pair, place in enumerate(places):
        if place >= 0:
            left = min(int(place), knots - 2)
            sums[left] += (left + 1 - place) * values[pair]
            sums[left + 1] += (place - left) * values[pair]
    return sums


@kernel
def _moments(places: Floats, stiffness: Floats, knots: int) -> Floats:
    moments = np.zeros((knots, knots))
    for pair, place in enumerate(places):
        if place >= 0:
            left = min(int(place), knots - 2)
            near, far = left + 1 - place, place - left
            moments[left, left] += stiffness[pair] * near * near
            moments[left, left + 1] += stiffness[pair] * near * far
            moments[left + 1, left] += stiffness[pair] * near * far
            moments[left + 1, left + 1] += stiffness[pair] * far * far
    return moments
