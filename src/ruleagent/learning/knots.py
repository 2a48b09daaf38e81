"""Round numbers in a signal's own units, to hang a curve on."""

import math
from collections.abc import Sequence

import numpy as np

from ruleagent.core.arrays import Floats
from ruleagent.data.values import round_significant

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
