"""Fewer factors that give nearly the same weights. Where one goes, those that overlap it cover for it."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from ruleagent.core.arrays import Floats
from ruleagent.learning.factors import Axis, Factor, Placed, Weighing
from ruleagent.rules.conditions import Comparison
from ruleagent.signals.terms import Term

# A rule must add this much to the variance of the log-weights to be worth reading.
_LEAST_VARIANCE = 0.0025
_RIDGE = 5e-4
_ENOUGH_PAIRS = 200_000


def pruned(weighing: Weighing, placed: Placed, most: int) -> Weighing:
    """With at most `most` factors, those for missing values included."""
    if not weighing.factors:
        return weighing
    overlaps, stiffness = _Overlaps(weighing.factors, placed), placed.stiffness(weighing.factors)
    options = (_with_missing_apart(overlaps.fewest(room), placed, stiffness) for room in range(most, -1, -1))
    # With room for one rule alone, a curve is better than none, even without that for its missing values.
    fitting = next(factors for factors in options if len(factors) <= most)
    return weighing.having(*(fitting or overlaps.fewest(most)))


class _Overlaps:
    def __init__(self, factors: tuple[Factor, ...], placed: Placed) -> None:
        some = slice(None, None, len(placed.given) // _ENOUGH_PAIRS + 1)
        stiffness = placed.stiffness(factors)[some]
        stiffness /= stiffness.sum()
        basis = sparse.hstack([_hats(placed.on(each.axis)[some], len(each.logs)) for each in factors], "csr")
        means = basis.T @ stiffness
        self._spread = (basis.T @ basis.multiply(stiffness[:, None])).toarray() - np.outer(means, means)
        self._owners = np.repeat(np.arange(len(factors)), [len(each.logs) for each in factors])
        self._factors, self._logs = factors, np.concatenate([each.logs for each in factors])

    def covered_by(self, kept: list[int]) -> tuple[float, list[Factor]]:
        """The variance in log-weights that is lost with only these factors, and their new values."""
        spread, stays = self._spread, np.isin(self._owners, kept)
        change = np.where(stays, 0, -self._logs)
        within = spread[np.ix_(stays, stays)] + _RIDGE * np.eye(stays.sum())
        change[stays] = np.linalg.solve(within, -spread[stays] @ change)
        moved = [replace(self._factors[n], logs=(self._logs + change)[self._owners == n]) for n in kept]
        return float(change @ spread @ change), moved

    def fewest(self, most: int) -> list[Factor]:
        kept, lost, best = list(range(len(self._factors))), 0.0, list(self._factors)
        while kept:
            options = {gone: self.covered_by([n for n in kept if n != gone]) for gone in kept}
            gone = min(options, key=lambda n: options[n][0])
            if len(kept) <= most and options[gone][0] - lost > _LEAST_VARIANCE:
                break
            kept.remove(gone)
            lost, best = options[gone]
        return best


def _with_missing_apart(factors: list[Factor], placed: Placed, stiffness: Floats) -> list[Factor]:
    """A written curve has 1 at its top and where the value is missing. Any other factor there is a rule."""
    found = {factor.axis: factor for factor in factors}
    for factor in factors:
        if isinstance(term := factor.axis.source, Term):
            share, top = stiffness[placed.on(factor.axis) < 0].sum(), factor.logs.max()
            found[factor.axis] = replace(factor, logs=factor.logs - top)
            if share * (1 - share) * top**2 > _LEAST_VARIANCE:
                axis = Axis(Comparison(term, "is null"))
                found[axis] = Factor(axis, found.get(axis, Factor.flat(axis)).logs + np.array([0, -top]))
    return list(found.values())


def _hats(places: Floats, knots: int) -> sparse.csr_array:
    left = np.clip(places.astype(int), 0, knots - 2)
    shares = np.column_stack([left + 1 - places, places - left]) * (places >= 0)[:, None]
    entries = (shares.ravel(), np.column_stack([left, left + 1]).ravel(), 2 * np.arange(len(places) + 1))
    return sparse.csr_array(entries, shape=(len(places), knots))
