"""Which curves and conditions earn a place: those whose gain, learned on some folds, shows on the others.

One held-out fold is too small to tell a gain of a point from none. So each fold judges the step that the
others would take, before that signal has been learned on any.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from scipy import sparse

from ruleagent.core.arrays import Floats
from ruleagent.core.random_streams import stream
from ruleagent.core.resources import Workers
from ruleagent.learning.candidates import Family, columns_in, subject_of
from ruleagent.learning.descent import LearningFold, summed_over_folds
from ruleagent.learning.factors import Axis, Factor, Parameters, Placed, along, by_knot, ease_of_moving
from ruleagent.learning.shadows import Bar, beats_shadows
from ruleagent.rules.conditions import Comparison
from ruleagent.rules.signals.catalogue import needs_losses, needs_time
from ruleagent.rules.signals.terms import Signal, Term, column_of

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
    def at(cls, parameters: Parameters, folds: Sequence[LearningFold], workers: Workers) -> "Leftovers":
        slopes = workers.map(lambda fold: fold.slopes(parameters, _MOST_SCORED_USERS).pairs, folds)
        leftovers = cls(folds, slopes, [fold.placed.stiffness(parameters.factors) for fold in folds])
        for factor in parameters.factors * 2:
            leftovers.take_out(factor)
        return leftovers

    def take_out(self, factor: Factor) -> None:
        for fold, slopes, stiffness in zip(self.folds, self.slopes, self.stiffness, strict=True):
            places, knots = fold.placed.on(factor.axis), len(factor.logs)
            step = ease_of_moving(places, stiffness, knots, factor.shapes) @ by_knot(places, slopes, knots)
            moves = along(places, step, 0.0)
            slopes -= stiffness * (moves - (moves * stiffness).sum())

    def gain(self, axis: Axis) -> float:
        return self.gain_at(axis, [fold.placed.on(axis) for fold in self.folds])

    def is_real(self, axis: Axis, bar: Bar, key: int) -> bool:
        places = self.folds[0].placed.on(axis)
        # A popular item's last event is recent even if all times are random, and likewise for a busy user.
        like_for_like = isinstance(axis.source, Signal) and needs_time(axis.source)
        gain_at = partial(self.gain_at, axis)
        return beats_shadows(
            self.gain(axis), gain_at, places, self.folds, bar, key, by_activity=like_for_like
        )

    def is_real_with_shapes(self, factor: Factor, bar: Bar, key: int) -> bool:
        """A few shapes leave less to luck than a free curve does, and so can show a weaker effect."""
        places, knots = self.folds[0].placed.on(factor.axis), len(factor.logs)
        ease = ease_of_moving(places, self.stiffness[0], knots, factor.shapes)
        return replace(self, _eases={factor.axis: ease}).is_real(factor.axis, bar, key)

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


def extended(known: Sequence[Factor], offered: list[Axis], leftovers: Leftovers, key: int) -> list[Factor]:
    """A few new factors, the best first. One on the signal of a `known` factor frees that of its shape."""
    axes, subjects = {factor.axis for factor in known}, {subject_of(factor.axis) for factor in known}
    # Beside a factor on the same signal, only a curve has anything to add.
    left = [axis for axis in offered if subject_of(axis) not in subjects or isinstance(axis.source, Term)]
    chosen: dict[object, Factor] = {}

    def is_derived(axis: Axis) -> bool:
        return isinstance(axis.source, Signal) and column_of(axis.source) is not None

    def promise(axis: Axis) -> float:
        return leftovers.gain(axis) / (_FOR_PLAIN_WORDS if is_derived(axis) else 1)

    while left and len(chosen.keys() - subjects) < _NEW_AT_ONCE:
        ranked = sorted(left, key=promise, reverse=True)
        for place, axis in enumerate(ranked):
            left, bar = ranked[place + 1 :], _TO_RESHAPE if axis in axes else _TO_ADD
            if subject_of(axis) not in chosen and leftovers.is_real(axis, bar, stream(key, repr(axis))):
                chosen[subject_of(axis)] = Factor.flat(axis)
                leftovers.take_out(Factor.flat(axis))
                # Until a strong column is fitted, every signal made from it or its like still looks useful.
                left = [each for each in left if not (is_derived(each) and columns_in(axis))]
                break
    return list(chosen.values())


def promising_removals(
    every_family: list[Family], leftovers: Leftovers, max_drop: float
) -> list[tuple[Comparison, float, float]]:
    """Each loss signal's most harmful threshold, with the share of pairs that it would remove, and its z."""
    placed, by_fold = leftovers.folds[0].placed, list(zip(leftovers.folds, leftovers.slopes, strict=True))
    training = placed.given > 0
    room = max_drop - 1 + training.mean()

    def scored(axis: Axis, condition: Comparison) -> tuple[Comparison, float, float]:
        covered = ((fold, own * fold.placed.on(axis)) for fold, own in by_fold)
        slopes = summed_over_folds(covered, len(training))
        z = float(slopes.sum() / (np.linalg.norm(slopes) + 1e-30))
        return condition, float((placed.on(axis) * training).mean()), z

    found = []
    for family in (family for family in every_family if needs_losses(family.head)):
        cuts = (scored(axis, axis.source) for axis in family.members if isinstance(axis.source, Comparison))
        found += sorted((cut for cut in cuts if 0 < cut[1] <= room), key=lambda cut: -cut[2])[:1]
    return sorted(found, key=lambda cut: -cut[2])


# MERGED Fewer factors that give nearly the same weights. Where one goes, those that overlap it cover for it.

# A rule must add this much to the variance of the log-weights to be worth reading.
_LEAST_VARIANCE = 0.0025
_PRUNING_RIDGE = 5e-4
_ENOUGH_PAIRS = 30_000


def pruned(versions: Sequence[Parameters], placed: Placed, most: int) -> list[Parameters]:
    """With at most `most` factors. The first version decides which, and all lose the same."""
    factors = versions[0].factors
    overlaps, kept, lost = Overlaps(factors, placed), list(range(len(factors))), 0.0
    while kept:
        variance, gone = min((overlaps.covered_by(factors, _less(kept, n))[0], n) for n in kept)
        if len(kept) <= most and variance - lost > _LEAST_VARIANCE:
            break
        kept, lost = _less(kept, gone), variance
    return [version.having(*overlaps.covered_by(version.factors, kept)[1]) for version in versions]


def _less(places: Sequence[int], gone: int) -> list[int]:
    return [place for place in places if place != gone]


class Overlaps:
    """The covariance of some factors' knots over the pairs. It serves any version of those factors."""

    def __init__(self, factors: tuple[Factor, ...], placed: Placed) -> None:
        some = slice(None, None, len(placed.given) // _ENOUGH_PAIRS + 1)
        stiffness = placed.stiffness(factors)[some]
        stiffness /= stiffness.sum()
        basis = sparse.hstack([_hats(placed.on(each.axis)[some], len(each.logs)) for each in factors], "csr")
        means = basis.T @ stiffness
        self._spread = (basis.T @ basis.multiply(stiffness[:, None])).toarray() - np.outer(means, means)
        self._owners = np.repeat(np.arange(len(factors)), [len(each.logs) for each in factors])

    def without(self, place: int, versions: Sequence[Parameters]) -> list[Parameters]:
        kept = _less(range(len(versions[0].factors)), place)
        return [version.having(*self.covered_by(version.factors, kept)[1]) for version in versions]

    def covered_by(self, factors: tuple[Factor, ...], kept: list[int]) -> tuple[float, list[Factor]]:
        """The variance in log-weights that is lost with only these factors, and their new values."""
        spread, stays = self._spread, np.isin(self._owners, kept)
        logs = np.concatenate([factor.logs for factor in factors])
        change = np.where(stays, 0, -logs)
        within = spread[np.ix_(stays, stays)] + _PRUNING_RIDGE * np.eye(stays.sum())
        change[stays] = np.linalg.solve(within, -spread[stays] @ change)
        moved = [replace(factors[n], logs=(logs + change)[self._owners == n]) for n in kept]
        return float(change @ spread @ change), moved


def _hats(places: Floats, knots: int) -> sparse.csr_array:
    left = np.clip(places.astype(int), 0, knots - 2)
    shares = np.column_stack([left + 1 - places, places - left]) * (places >= 0)[:, None]
    entries = (shares.ravel(), np.column_stack([left, left + 1]).ravel(), 2 * np.arange(len(places) + 1))
    return sparse.csr_array(entries, shape=(len(places), knots))
