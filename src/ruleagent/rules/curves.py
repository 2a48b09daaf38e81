"""Factors that follow a number: a curve through points, a decay with a half-life, or the number itself."""

from itertools import pairwise

import numpy as np

from ruleagent.core.arrays import Floats
from ruleagent.logs.values import format_number

Curve = tuple[tuple[float, float], ...]
# Each point becomes a branch of the exported SQL.
_MOST_POINTS = 100
# Differences between points must stay finite.
LARGEST_CURVE_VALUE = 1e100
# The most that factors may multiply to. It keeps every weight finite, in 32 bits too.
LARGEST_WEIGHT = 1e12
# A decay stops here, at about 1e-30. Age alone then never removes a row, even from a 32-bit matrix, and a
# product of several decays does not underflow, which is an error in PostgreSQL.
MOST_HALVINGS = 100
# Interpolation goes in batches, as it takes six times the memory of its values.
_VALUES_AT_ONCE = 2**14


def check_curve(curve: Curve) -> Curve:
    """Returns the curve, or raises unless its values rise and its factors are 0 or more."""
    if not 2 <= len(curve) <= _MOST_POINTS:
        raise ValueError(f"a curve has 2 to {_MOST_POINTS} points, such as [[0, 1], [30, 0.5]]")
    for (before, _), (after, _) in pairwise(curve):
        if after <= before:
            raise ValueError(
                "each point is [value, factor], and the values must rise, "
                f"but {format_number(after)} follows {format_number(before)}"
            )
    for value, factor in curve:
        if factor < 0:
            raise ValueError(f"a factor is 0 or more, but the one at {format_number(value)} is {factor:g}")
        if abs(value) > LARGEST_CURVE_VALUE:
            raise ValueError(f"{value:g} is too far out; a curve is flat beyond its ends anyway")
    return curve


def interpolate_curve(curve: Curve, values: Floats) -> Floats:
    """Interpolates a piecewise-linear curve at the values. It is flat beyond its ends, and NaN gets 1.

    The operations are those of the SQL, so that both give the same bits.
    """
    xs, ys = np.array(curve).T
    # The extra entries make a flat piece of the last point.
    rises, runs = np.append(np.diff(ys), 0), np.append(np.diff(xs), 1)
    factors = np.empty(len(values))
    for first in range(0, len(values), _VALUES_AT_ONCE):
        some = slice(first, first + _VALUES_AT_ONCE)
        within = np.clip(values[some], xs[0], xs[-1])
        # For a curve's few points, counting those passed is far quicker than a binary search.
        start = (within >= xs[1:, None]).sum(axis=0, dtype=np.int8).astype(np.intp)
        factors[some] = ys.take(start) + rises.take(start) * ((within - xs.take(start)) / runs.take(start))
    factors[np.isnan(values)] = 1
    return factors


def exponential_decay(half_life: float, floor: float | None, values: Floats) -> Floats:
    """Exponential decay: 1 up to 0 and for NaN, and half as much with every `half_life`, to `floor`."""
    factors = np.fmax(values, 0.0)
    np.minimum(factors, MOST_HALVINGS * half_life, out=factors)
    factors /= half_life
    np.power(0.5, factors, out=factors)
    return np.asarray(np.maximum(factors, floor or 0, out=factors))


def as_factors(values: Floats) -> Floats:
    """The values themselves as factors: 0 for a negative one, 1 for NaN, and `LARGEST_WEIGHT` at most."""
    return np.where(np.isnan(values), 1, np.clip(values, 0, LARGEST_WEIGHT))
