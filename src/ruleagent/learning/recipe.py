"""Factors of a set form. The recipe has those that an expert would tune: a weight for off-target pairs,
powers of the three counts, and decay with age.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from ruleagent.core.arrays import Floats
from ruleagent.learning.candidates import COUNTS, SearchSpace, condition_axes, is_signal_in
from ruleagent.learning.factors import Axis, Factor
from ruleagent.logs.values import round_significant
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.signals.behaviour import ITEM_AGES, RECENCY, RECENT_SHARE
from ruleagent.rules.signals.catalogue import AGE, FIT
from ruleagent.rules.signals.terms import Signal

# A power of a number that may be 0 is taken of that number plus an offset: so many pairs, horizons, or share.
_LATER_PAIRS_OFFSET, _SHARE_OFFSET = 5, 0.05
_HORIZONS_OFFSET = {"item_age_days": 1, "item_idle_days": 0.25}


def recipe_factors(matcher: PairMatcher, scope: SearchSpace) -> list[Factor]:
    """Flat starting factors for off-target pairs and for powers of the three counts."""
    off_target = condition_axes(filter(None, [scope.off_target]), matcher)
    powers = [Factor.flat(axis, curve_basis(axis)) for axis in _curve_axes(COUNTS, matcher, scope)]
    return [Factor.flat(axis, direction=-1) for axis in off_target] + powers


def decay_factors(matcher: PairMatcher, scope: SearchSpace) -> list[Factor]:
    """Flat starting factors for decay with a pair's age."""
    # Only a backtest has a common present. Elsewhere, a pair's age in its user's history counts too.
    axes = _curve_axes([AGE] if scope.horizon_days else [AGE, Signal("user_age_days")], matcher, scope)
    return [Factor.flat(axis, curve_basis(axis), monotone_direction(axis)) for axis in axes]


def recency_factors(matcher: PairMatcher, scope: SearchSpace) -> Iterator[Factor]:
    """Flat starting factors for powers of how much the user has done since, and how fresh the item is."""
    offsets: dict[Signal, float] = {Signal("later_pairs"): _LATER_PAIRS_OFFSET}
    if days := scope.horizon_days:
        offsets |= {Signal(name): horizons * days for name, horizons in _HORIZONS_OFFSET.items()}
        offsets[recent_share(days)] = _SHARE_OFFSET
    for signal, offset in offsets.items():
        for axis in _curve_axes([signal], matcher, scope):
            yield Factor.flat(axis, np.log([np.add(axis.knots, offset)]), monotone_direction(axis))


def recent_share(days: float) -> Signal:
    """The signal for the share of an item's pairs that fall in about the last so many days."""
    return Signal(RECENT_SHARE, (round_significant(days, 2),))


def monotone_direction(axis: Axis) -> int:
    """1 if a curve on this axis may only rise, -1 if it may only fall, and 0 if it is free."""
    # What is fresher counts no less. On a few windows, luck would often have it the other way.
    return is_signal_in(axis.source, [RECENT_SHARE]) - is_signal_in(axis.source, (*RECENCY, *ITEM_AGES))


def curve_basis(axis: Axis) -> Floats:
    """The log-curves that a factor may mix: a power for a count; for an age, also two exponential decays."""
    knots = np.array(axis.knots)
    if axis.source in COUNTS:
        return np.array([np.log(knots)])
    short = knots[min(3, len(knots) - 1)]
    return np.array([np.log1p(knots / short), np.minimum(knots / short, 8), knots / knots[-1]])


def preset_factors(matcher: PairMatcher, scope: SearchSpace) -> Iterator[Factor]:
    """Ready-made factors to try on a model that may need what ALS does not, each at a likely strength."""
    for axis in condition_axes(filter(None, [scope.off_target]), matcher):
        yield Factor(axis, np.log([1, 0.35]))
    if FIT in scope.terms:
        # ALS shrugs off random pairs. A model that learns pair by pair works hardest on them.
        yield Factor(Axis(FIT, (0.0, 0.3, 0.8)), np.log([0.05, 0.45, 1]))
    for name, power in (("user_pairs", -0.4), ("item_pairs", -0.15), ("item_pairs", 0.15)):
        for axis in _curve_axes([Signal(name)], matcher, scope):
            yield Factor(axis, power * np.log(axis.knots))


def _curve_axes(signals: Iterable[Signal], matcher: PairMatcher, scope: SearchSpace) -> list[Axis]:
    """The axes of those signals that are in the scope, and vary enough for a curve."""
    axes = (scope.axis(signal, matcher) for signal in signals if signal in scope.terms)
    return [axis for axis in axes if len(axis.knots) > 1]
