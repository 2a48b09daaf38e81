"""Which curves and conditions earn a place: those whose gain, learned on some folds, shows on the others.

One held-out fold is too small to tell a gain of a point from none. So each fold judges the step that the
others would take, before that signal has been learned on any.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from ruleagent.core.arrays import Floats
from ruleagent.core.random_streams import stream
from ruleagent.core.threads import Workers
from ruleagent.learning.candidates import Family
from ruleagent.learning.factors import Axis, Factor, Weighing, along, by_knot, ease_of_moving
from ruleagent.learning.folds import LearningFold
from ruleagent.learning.shadows import Bar, beats_shadows

_MOST_SCORED_USERS = 5000
_NEW_AT_ONCE = 3
# Added to a set's share of the pairs, so that a handful cannot look best.
_RIDGE = 0.005
# A column reads better than a signal made from it, which must so gain this much more to go first.
_FOR_PLAIN_WORDS = 1.3
_TO_RESHAPE, _TO_ADD = Bar(4), Bar(30)
# With these, luck lets one of a log's columns in about once in a hundred runs, however many it has.
_SHADOWS_PER_WITNESS, _LEAST_SHADOWS, _MOST_SHADOWS, _MARGIN = 15, 200, 2000, 1.5


def shared_gain(slopes: Floats, eased: Floats) -> Floats:
    """The gain of a step that is learned on one fold and measured on another, over all such pairs of folds.

    Folds are on the first axis. `eased` is each fold's step.
    """
    return np.asarray(slopes.sum(axis=0) * eased.sum(axis=0) - (slopes * eased).sum(axis=0))


def gain_from_lowering(slopes: Floats, shares: Floats) -> Floats:
    """For sets of pairs, from each fold's summed slopes. It is 0 for a set that should count more."""
    return np.asarray((slopes.sum(axis=0) > 0) * shared_gain(slopes, step_for(slopes, shares)))


def step_for(slopes: Floats, shares: Floats) -> Floats:
    return np.asarray(slopes / (shares * (1 - shares) + _RIDGE))


@dataclass(eq=False)
class Leftovers:
    """Each fold's slopes in its pairs' log-weights, less what the factors so far can take care of."""

    folds: Sequence[LearningFold]
    slopes: list[Floats]
    stiffness: list[Floats]
    _eases: dict[Axis, Floats] = field(default_factory=dict)

    @classmethod
    def at(cls, weighing: Weighing, folds: Sequence[LearningFold], workers: Workers) -> "Leftovers":
        slopes = workers.map(lambda fold: fold.slopes(weighing, _MOST_SCORED_USERS).pairs, folds)
        leftovers = cls(folds, slopes, [fold.placed.stiffness(weighing.factors) for fold in folds])
        for factor in weighing.factors * 2:
            leftovers.take_out(factor)
        return leftovers

    def take_out(self, factor: Factor) -> None:
        for fold, slopes, stiffness in zip(self.folds, self.slopes, self.stiffness, strict=True):
            places, knots = fold.placed.on(factor.axis), len(factor.logs)
            step = ease_of_moving(places, stiffness, knots, factor.shape) @ by_knot(places, slopes, knots)
            moves = along(places, step, 0.0)
            slopes -= stiffness * (moves - (moves * stiffness).sum())

    def gain(self, axis: Axis) -> float:
        return self.gain_at(axis, [fold.placed.on(axis) for fold in self.folds])

    def is_real(self, axis: Axis, bar: Bar, key: int) -> bool:
        places = self.folds[0].placed.on(axis)
        return beats_shadows(self.gain(axis), partial(self.gain_at, axis), places, self.folds, bar, key)

    def gain_at(self, axis: Axis, places: list[Floats]) -> float:
        knots = len(axis.knots)
        if axis not in self._eases:
            self._eases[axis] = ease_of_moving(self.folds[0].placed.on(axis), self.stiffness[0], knots)
        sums = np.array([by_knot(*each, knots) for each in zip(places, self.slopes, strict=True)])
        return float(shared_gain(sums, sums @ self._eases[axis]).sum())


def strict_bar(tries: int) -> Bar:
    return Bar(min(max(_SHADOWS_PER_WITNESS * tries, _LEAST_SHADOWS), _MOST_SHADOWS), _MARGIN)


def families_that_matter(
    doubted: list[Family], leftovers: Leftovers, key: int, workers: Workers
) -> list[Family]:
    bar = strict_bar(sum(len(family.witnesses) for family in doubted))

    def matters(family: Family) -> bool:
        best = max(family.witnesses, key=leftovers.gain, default=None)
        real = best is not None and leftovers.is_real(best, bar, stream(key, repr(family.head)))
        # A wide log has hundreds of categories, each with a place for every pair.
        for fold in () if real else leftovers.folds:
            fold.placed.forget(family.witnesses)
        return real

    return [family for family, found in zip(doubted, workers.map(matters, doubted), strict=True) if found]


def extended(weighing: Weighing, admitted: list[Family], leftovers: Leftovers, key: int) -> Weighing:
    """With a few new factors, the best first. One of the recipe may be freed of its shape."""
    factors = {factor.axis: factor for factor in weighing.factors}
    family_of = {axis: family for family in admitted for axis in family.members}
    left = [axis for axis in family_of if axis not in factors or factors[axis].shape is not None]
    room = len(factors) + _NEW_AT_ONCE

    def promise(axis: Axis) -> float:
        return leftovers.gain(axis) * (_FOR_PLAIN_WORDS if axis.source == family_of[axis].head else 1)

    while left:
        ranked = sorted(left, key=promise, reverse=True)
        for place, axis in enumerate(ranked):
            left, known = ranked[place + 1 :], factors.get(axis)
            bar = _TO_RESHAPE if known else _TO_ADD
            if (known or len(factors) < room) and leftovers.is_real(axis, bar, stream(key, repr(axis))):
                factors[axis] = Factor(axis, known.logs) if known else Factor.flat(axis)
                leftovers.take_out(factors[axis])
                break
    return weighing.having(*factors.values())
