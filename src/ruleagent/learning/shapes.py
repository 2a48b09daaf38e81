"""Plainer shapes for a learned curve: monotone, with few points, or a step."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import isotonic_regression

from ruleagent.core.arrays import Floats
from ruleagent.learning.candidates import KNOWN_TO_MATTER
from ruleagent.learning.factors import Axis, Factor, Placed, along, by_knot
from ruleagent.learning.knots import roundest
from ruleagent.learning.recipe import POWERS
from ruleagent.rules.conditions import Comparison
from ruleagent.signals.terms import Term

MOST_POINTS = 5
_SAMPLES = 400
# The variance in log-weights that a point must account for: so much, and this share of its curve's.
_LEAST_VARIANCE, _LEAST_SHARE = 0.0001, 0.0005
# A step is as good as a curve whose variance it holds so much of.
_STEP_HOLDS = 0.97
_LEAST_TOP = 0.002
_LEAST_HEIGHT = 0.3
_PLAY = 0.1


def straightened(
    factor: Factor, placed: Placed, stiffness: Floats, may_turn: bool = False
) -> tuple[Factor, float]:
    """The nearest curve that is monotone, or turns once; and the variance in log-weights between the two."""
    logs = factor.logs
    mass = by_knot(placed.on(factor.axis), stiffness, len(logs)) + 1e-9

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


def capped(factor: Factor, placed: Placed, stiffness: Floats) -> Factor:
    """Without a top that few pairs reach. It would be written as 1, and cast doubt on the others."""
    if factor.axis.source in KNOWN_TO_MATTER:
        return factor
    places = placed.on(factor.axis)
    logs = np.log(along(places, np.exp(factor.logs), np.nan))

    def lost(cap: float) -> float:
        cut = np.log(along(places, np.exp(np.minimum(factor.logs, cap)), np.nan)) - logs
        return float(np.nansum(stiffness * cut**2))

    lowest = min(cap for cap in factor.logs if lost(cap) < _LEAST_TOP)
    return replace(factor, logs=np.minimum(factor.logs, lowest))


def plainer(factor: Factor, placed: Placed, stiffness: Floats) -> Factor:
    term = factor.axis.source
    if not isinstance(term, Term):
        return factor
    values = factor.axis.values(placed.matcher)
    present = np.isfinite(values)
    if not stiffness[present].any():
        return factor
    levels = (np.arange(_SAMPLES) + 0.5) / _SAMPLES
    sampled = np.quantile(values[present], levels, weights=stiffness[present], method="inverted_cdf")
    logs = capped(factor, placed, stiffness).logs
    curve = _Sampled(sampled, np.interp(sampled, factor.axis.knots, np.exp(logs)))
    # Counts grow with the log, and would carry pairs across a threshold.
    if present.all() and term not in POWERS and (step := curve.as_step(term)):
        return step
    knots = curve.fewest_of(factor.axis.knots)
    return Factor(replace(factor.axis, knots=knots), np.log(curve.fitted(knots)[1]))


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

    def as_step(self, term: Term) -> Factor | None:
        logs = np.log(self.heights)
        below = np.flatnonzero(np.diff(self.values)) + 1
        held = np.cumsum(logs - logs.mean())[below - 1] ** 2 / (below * (len(logs) - below))
        if not len(below) or held.max() <= _STEP_HOLDS * logs.var():
            return None
        cut = below[held.argmax()]
        good = below[held >= 0.99 * held.max()]
        last, lowest, highest = self.values[cut - 1], self.values[good[0] - 1], self.values[good[-1] - 1]
        # Short of the next value, a slightly higher threshold parts the pairs alike.
        highest = min(highest + _PLAY * abs(highest), np.nextafter(self.values[good[-1]], -np.inf))
        at_most = Comparison(term, "<=", roundest(float(last), lowest, highest))
        return Factor(Axis(at_most), np.array([logs[cut:].mean(), logs[:cut].mean()]))
