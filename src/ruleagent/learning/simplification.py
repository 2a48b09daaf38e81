"""Simplifies fitted factors: fewer of them, and each monotone, with few knots, a step, or a half-life."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse
from scipy.optimize import isotonic_regression

from ruleagent.core.arrays import Floats
from ruleagent.learning.candidates import AGES, COUNT_NAMES, TIME_NAMES, is_signal_in
from ruleagent.learning.factors import Axis, Factor, PairFeatures, Parameters, roundest, sum_by_knot
from ruleagent.rules.conditions import Comparison
from ruleagent.rules.signals.terms import Term

# A curve with more points is hard to read.
_MOST_POINTS = 5
# Curves are compared at so many quantiles, and on a sample of about so many pairs.
_SAMPLES, _ENOUGH_PAIRS = 400, 30_000
# A rule must add this much to the variance of the log-weights to be worth reading.
_LEAST_RULE_VARIANCE = 0.0025
# The variance in log-weights that a point must account for: so much, and this share of its curve's.
_LEAST_VARIANCE, _LEAST_SHARE = 0.0001, 0.0005
# A step, or a half-life, is as good as a curve whose variance it holds so much of.
_SIMPLE_FORM_HOLDS = 0.97
# A turn that holds less of the log-weights' variance than this, in either half of the folds, is ironed out.
_LEAST_BEND = 0.01
# And so is a peak that holds less than this.
_LEAST_PEAK = 0.002


def prune_factors(versions: Sequence[Parameters], features: PairFeatures, most: int) -> list[Parameters]:
    """Each fit with at most `most` factors, and none that hardly counts. The first fit decides which stay."""
    factors = versions[0].factors
    covariance, kept, lost = KnotCovariance(factors, features), list(range(len(factors))), 0.0
    while kept:
        variance, gone = min((covariance.refit(versions[0], set(kept) - {n})[0], n) for n in kept)
        if len(kept) <= most and variance - lost > _LEAST_RULE_VARIANCE:
            break
        kept.remove(gone)
        lost = variance
    return [covariance.refit(version, set(kept))[1] for version in versions]


class KnotCovariance:
    """The covariance of some factors' knots over the pairs, by which one factor can make up for another."""

    def __init__(self, factors: tuple[Factor, ...], features: PairFeatures) -> None:
        some = slice(None, None, len(features.base_weights) // _ENOUGH_PAIRS + 1)
        shares = features.curvature(factors)[some]
        shares /= shares.sum()
        blocks = [_hat_basis(features.positions(factor.axis)[some], len(factor.logs)) for factor in factors]
        basis = sparse.hstack(blocks, "csr")
        means = basis.T @ shares
        self._matrix = (basis.T @ basis.multiply(shares[:, None])).toarray() - np.outer(means, means)
        self._factor_of = np.repeat(np.arange(len(factors)), [len(factor.logs) for factor in factors])

    def refit(self, fit: Parameters, kept: set[int]) -> tuple[float, Parameters]:
        """Fits the `kept` factors to the log-weights of all. Returns the variance lost, and the result."""
        matrix, stays = self._matrix, np.isin(self._factor_of, list(kept))
        logs = np.concatenate([factor.logs for factor in fit.factors])
        change = np.where(stays, 0, -logs)
        # A constant added to a curve changes no variance, so without a ridge the system can be singular.
        within = matrix[np.ix_(stays, stays)] + 5e-4 * np.eye(stays.sum())
        change[stays] = np.linalg.solve(within, -matrix[stays] @ change)
        moved = (replace(fit.factors[n], logs=(logs + change)[self._factor_of == n]) for n in sorted(kept))
        return float(change @ matrix @ change), replace(fit, factors=tuple(moved))


def _hat_basis(positions: Floats, knots: int) -> sparse.csr_array:
    """[pair, knot]: each pair's linear-interpolation shares of the two knots beside its position."""
    left = np.clip(positions.astype(int), 0, knots - 2)
    shares = np.column_stack([left + 1 - positions, positions - left]) * (positions >= 0)[:, None]
    entries = (shares.ravel(), np.column_stack([left, left + 1]).ravel(), 2 * np.arange(len(positions) + 1))
    return sparse.csr_array(entries, shape=(len(positions), knots))


@dataclass(frozen=True)
class Decay:
    """An exponential decay with age, which may stop at a floor."""

    half_life: float
    floor: float | None


def simplified(versions: Sequence[Factor], features: PairFeatures, curvature: Floats) -> list[Factor | Decay]:
    """Several fits of one factor as half-lives, steps or curves of few knots, whichever suits the first."""
    axis = versions[0].axis
    if not isinstance(term := axis.source, Term):
        return list(versions)
    some = slice(None, None, len(curvature) // _ENOUGH_PAIRS + 1)
    values, shares = axis.values(features.matcher)[some], curvature[some]
    if not shares[present := np.isfinite(values)].any():
        return list(versions)
    mass = sum_by_knot(features.positions(axis), curvature, len(axis.knots)) + 1e-9
    levels = (np.arange(_SAMPLES) + 0.5) / _SAMPLES
    sampled = np.quantile(values[present], levels, weights=shares[present], method="inverted_cdf")
    fits = [[isotonic_fit(fit, mass, may_turn) for fit in versions] for may_turn in (False, True)]
    turns = all(straight[1] - turning[1] > _LEAST_BEND for straight, turning in zip(*fits, strict=True))
    known = is_signal_in(term, (*COUNT_NAMES, *TIME_NAMES))
    logs = (factor.logs if known else _without_narrow_peak(factor, sampled) for factor, _ in fits[turns])
    first, *_ = curves = [_SampledCurve(sampled, np.interp(sampled, axis.knots, np.exp(own))) for own in logs]
    complete = bool((features.positions(axis) >= 0).all())
    if complete and term in AGES and first.as_decay()[1] > _SIMPLE_FORM_HOLDS:
        return [curve.as_decay()[0] for curve in curves]
    # Counts and ages grow with the log, and would carry pairs across a threshold.
    if complete and not known and (threshold := first.step_threshold()) is not None:
        step = Axis(Comparison(term, "<=", threshold))
        return [Factor(step, curve.step_logs(threshold)) for curve in curves]
    fewer = replace(axis, knots=first.prune_knots(axis.knots))
    return [Factor(fewer, np.log(curve.fitted(fewer.knots)[1])) for curve in curves]


def isotonic_fit(factor: Factor, mass: Floats, may_turn: bool = False) -> tuple[Factor, float]:
    """The nearest curve that is monotone, or turns once; and the variance in log-weights between the two.

    `mass` is the share of the pairs at each knot.
    """
    logs = factor.logs

    def fitted(turn: int, up: bool) -> Floats:
        before = isotonic_regression(logs[:turn], weights=mass[:turn], increasing=up).x if turn else []
        return np.append(before, isotonic_regression(logs[turn:], weights=mass[turn:], increasing=not up).x)

    fits = (fitted(turn, up) for turn in range(len(logs) if may_turn else 1) for up in (True, False))
    error, best = min(((float(mass @ (fit - logs) ** 2), fit) for fit in fits), key=lambda found: found[0])
    return replace(factor, logs=best), error


def _without_narrow_peak(factor: Factor, sampled: Floats) -> Floats:
    """The factor's logs, capped below a peak that few pairs reach. As 1, it would lower all the others."""
    capped = np.minimum(factor.logs, np.sort(factor.logs)[:, None])
    logs = np.log([np.interp(sampled, factor.axis.knots, heights) for heights in np.exp(capped)])
    return np.asarray(capped[np.argmax(((logs - logs[-1]) ** 2).mean(axis=1) < _LEAST_PEAK)])


@dataclass(frozen=True, eq=False)
class _SampledCurve:
    """A curve's heights at rising values of its signal, which stand for equal shares of the pairs."""

    values: Floats
    heights: Floats

    def fitted(self, knots: tuple[float, ...]) -> tuple[float, Floats]:
        """Fits a curve with these knots. Returns the variance in log-weights that is lost, and heights."""
        hats = np.column_stack([np.interp(self.values, knots, row) for row in np.eye(len(knots))])
        start = np.interp(knots, self.values, self.heights)
        relative = hats * start / self.heights[:, None]
        scales = 1 + np.linalg.lstsq(relative, 1 - relative.sum(axis=1), rcond=1e-3)[0]
        # The fit is linear, and could make a height negative.
        heights = start * np.maximum(scales, 0.3)
        return float(np.mean(np.log(hats @ heights / self.heights) ** 2)), heights

    def prune_knots(self, knots: tuple[float, ...]) -> tuple[float, ...]:
        """The knots that remain after greedily dropping those that the curve hardly needs."""
        least, lost = _LEAST_VARIANCE + _LEAST_SHARE * np.log(self.heights).var(), 0.0
        while len(knots) > 2:
            options = (knots[:gone] + knots[gone + 1 :] for gone in range(len(knots)))
            error, fewer = min((self.fitted(option)[0], option) for option in options)
            if len(knots) <= _MOST_POINTS and error - lost > least:
                break
            knots, lost = fewer, error
        return knots

    def as_decay(self) -> tuple[Decay, float]:
        """The nearest half-life and floor, and the share of the curve's variance that they hold."""
        logs = np.log2(self.heights) - np.log2(self.heights).mean()
        # For every fifth age, as the one at which the floor begins, the best slope is that of a regression.
        ends = np.append(self.values[::5], self.values[-1])
        ages = np.minimum(self.values, ends[:, None])
        ages -= ages.mean(axis=1, keepdims=True)
        rates = np.maximum(-ages @ logs / ((ages**2).sum(axis=1) + 1e-30), 1e-9)
        held = rates * -(ages @ logs) / (logs @ logs + 1e-30)
        best = len(held) - 1 if held[-1] > 0.995 * held.max() else int(held.argmax())
        floor = None if best == len(held) - 1 else min(float(0.5 ** (rates[best] * ends[best])), 0.99)
        return Decay(float(1 / rates[best]), floor), float(held[best])

    def step_threshold(self) -> float | None:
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
        highest = min(highest + 0.1 * abs(highest), np.nextafter(self.values[good[-1]], -np.inf))
        return roundest(float(last), lowest, highest)

    def step_logs(self, threshold: float) -> Floats:
        """The mean log-height above the threshold, and then at or below it."""
        logs, below = np.log(self.heights), self.values <= threshold
        return np.array([logs[~below].mean(), logs[below].mean()])
