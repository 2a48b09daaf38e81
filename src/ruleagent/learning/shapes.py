"""Plainer shapes for a learned curve: monotone, with few points, a step, or a half-life."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import isotonic_regression

from ruleagent.core.arrays import Floats
from ruleagent.learning.candidates import AGES, KNOWN_TO_MATTER
from ruleagent.learning.factors import Axis, Factor, Placed, by_knot, roundest
from ruleagent.rules.conditions import Comparison
from ruleagent.rules.signals.terms import Signal, Term

MOST_POINTS = 5
_SAMPLES, _ENOUGH_PAIRS = 400, 30_000
# The variance in log-weights that a point must account for: so much, and this share of its curve's.
_LEAST_VARIANCE, _LEAST_SHARE = 0.0001, 0.0005
# A step, or a half-life, is as good as a curve whose variance it holds so much of.
_SIMPLE_FORM_HOLDS = 0.97
# A turn that holds less of the log-weights' variance than this, in either half of the folds, is ironed out.
_LEAST_BEND = 0.01
_LEAST_TOP = 0.002
_LEAST_HEIGHT = 0.3
_PLAY = 0.1
_FLOOR_STEP = 5


@dataclass(frozen=True)
class Decay:
    half_life: float
    floor: float | None


def simplified(versions: Sequence[Factor], placed: Placed, stiffness: Floats) -> list[Factor] | list[Decay]:
    """Several fits of one factor, in the one form that suits the first."""
    axis = versions[0].axis
    if not isinstance(term := axis.source, Term):
        return list(versions)
    some = slice(None, None, len(stiffness) // _ENOUGH_PAIRS + 1)
    values, shares = axis.values(placed.matcher)[some], stiffness[some]
    if not shares[present := np.isfinite(values)].any():
        return list(versions)
    mass = by_knot(placed.on(axis), stiffness, len(axis.knots)) + 1e-9
    levels = (np.arange(_SAMPLES) + 0.5) / _SAMPLES
    sampled = np.quantile(values[present], levels, weights=shares[present], method="inverted_cdf")
    fits = [[straightened(each, mass, may_turn) for each in versions] for may_turn in (False, True)]
    turns = all(straight[1] - turning[1] > _LEAST_BEND for straight, turning in zip(*fits, strict=True))
    logs = (_capped(factor, sampled) for factor, _ in fits[turns])
    first, *_ = curves = [_Sampled(sampled, np.interp(sampled, axis.knots, np.exp(own))) for own in logs]
    complete = bool((placed.on(axis) >= 0).all())
    if complete and term in AGES and first.as_decay()[1] > _SIMPLE_FORM_HOLDS:
        return [curve.as_decay()[0] for curve in curves]
    # Counts and ages grow with the log, and would carry pairs across a threshold.
    if complete and not _is_known(term) and (threshold := first.step()) is not None:
        step = Axis(Comparison(term, "<=", threshold))
        return [Factor(step, curve.either_side_of(threshold)) for curve in curves]
    fewer = replace(axis, knots=first.fewest_of(axis.knots))
    return [Factor(fewer, np.log(curve.fitted(fewer.knots)[1])) for curve in curves]


def straightened(factor: Factor, mass: Floats, may_turn: bool = False) -> tuple[Factor, float]:
    """The nearest curve that is monotone, or turns once; and the variance in log-weights between the two.

    `mass` is the share of the pairs at each knot.
    """
    logs = factor.logs

    def fitted(turn: int, up: bool) -> Floats:
        sides = ((slice(turn), up), (slice(turn, None), not up))
        return np.concatenate(
            [
                isotonic_regression(logs[s], weights=mass[s], increasing=rises).x
                for s, rises in sides
                if len(logs[s])
            ]
        )

    fits = (fitted(turn, up) for turn in range(len(logs) if may_turn else 1) for up in (True, False))
    error, best = min(((float(mass @ (fit - logs) ** 2), fit) for fit in fits), key=lambda found: found[0])
    return replace(factor, logs=best), error


def _capped(factor: Factor, sampled: Floats) -> Floats:
    """Its logs, without a top that few pairs reach. Written as 1, that would cast doubt on the others."""
    if _is_known(factor.axis.source):
        return factor.logs
    capped = np.minimum(factor.logs, np.sort(factor.logs)[:, None])
    logs = np.log([np.interp(sampled, factor.axis.knots, heights) for heights in np.exp(capped)])
    return np.asarray(capped[np.argmax(((logs - logs[-1]) ** 2).mean(axis=1) < _LEAST_TOP)])


def _is_known(source: object) -> bool:
    return isinstance(source, Signal) and source.name in KNOWN_TO_MATTER


@dataclass(frozen=True, eq=False)
class _Sampled:
    """A curve at values that stand for equal shares of the pairs, in order."""

    values: Floats
    heights: Floats

    def fitted(self, knots: tuple[float, ...]) -> tuple[float, Floats]:
        """The variance in log-weights that is lost with only these points, and their heights."""
        hats = np.column_stack([np.interp(self.values, knots, row) for row in np.eye(len(knots))])
        start = np.interp(knots, self.values, self.heights)
        relative = hats * start / self.heights[:, None]
        scales = 1 + np.linalg.lstsq(relative, 1 - relative.sum(axis=1), rcond=1e-3)[0]
        heights = start * np.maximum(scales, _LEAST_HEIGHT)
        return float(np.mean(np.log(hats @ heights / self.heights) ** 2)), heights

    def fewest_of(self, knots: tuple[float, ...]) -> tuple[float, ...]:
        least, lost = _LEAST_VARIANCE + _LEAST_SHARE * np.log(self.heights).var(), 0.0
        while len(knots) > 2:
            options = (knots[:gone] + knots[gone + 1 :] for gone in range(len(knots)))
            error, fewer = min((self.fitted(option)[0], option) for option in options)
            if len(knots) <= MOST_POINTS and error - lost > least:
                break
            knots, lost = fewer, error
        return knots

    def as_decay(self) -> tuple[Decay, float]:
        """The nearest half-life and floor, and the share of the curve's variance that they hold."""
        logs = np.log2(self.heights) - np.log2(self.heights).mean()
        # For each age at which the floor may begin, the best slope is that of a regression.
        ends = np.append(self.values[::_FLOOR_STEP], self.values[-1])
        ages = np.minimum(self.values, ends[:, None])
        ages -= ages.mean(axis=1, keepdims=True)
        rates = np.maximum(-ages @ logs / ((ages**2).sum(axis=1) + 1e-30), 1e-9)
        held = rates * -(ages @ logs) / (logs @ logs + 1e-30)
        best = len(held) - 1 if held[-1] > 0.995 * held.max() else int(held.argmax())
        floor = None if best == len(held) - 1 else min(float(0.5 ** (rates[best] * ends[best])), 0.99)
        return Decay(float(1 / rates[best]), floor), float(held[best])

    def step(self) -> float | None:
        """The threshold of the step that is as good as the curve, if there is one."""
        logs = np.log(self.heights)
        below = np.flatnonzero(np.diff(self.values)) + 1
        held = np.cumsum(logs - logs.mean())[below - 1] ** 2 / (below * (len(logs) - below))
        if not len(below) or held.max() <= _SIMPLE_FORM_HOLDS * logs.var():
            return None
        cut = below[held.argmax()]
        good = below[held >= 0.99 * held.max()]
        last, lowest, highest = self.values[cut - 1], self.values[good[0] - 1], self.values[good[-1] - 1]
        # Short of the next value, a slightly higher threshold parts the pairs alike.
        highest = min(highest + _PLAY * abs(highest), np.nextafter(self.values[good[-1]], -np.inf))
        return roundest(float(last), lowest, highest)

    def either_side_of(self, threshold: float) -> Floats:
        """The mean log-height above it, and then at or below it."""
        logs, below = np.log(self.heights), self.values <= threshold
        return np.array([logs[~below].mean(), logs[below].mean()])
