"""Fewer factors that give nearly the same weights. Where one goes, those that overlap it cover for it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import sparse

from ruleagent.core.arrays import Floats
from ruleagent.learning.factors import Factor, Parameters, Placed

# A rule must add this much to the variance of the log-weights to be worth reading.
_LEAST_VARIANCE = 0.0025
_RIDGE = 5e-4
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
        within = spread[np.ix_(stays, stays)] + _RIDGE * np.eye(stays.sum())
        change[stays] = np.linalg.solve(within, -spread[stays] @ change)
        moved = [replace(factors[n], logs=(logs + change)[self._owners == n]) for n in kept]
        return float(change @ spread @ change), moved


def _hats(places: Floats, knots: int) -> sparse.csr_array:
    left = np.clip(places.astype(int), 0, knots - 2)
    shares = np.column_stack([left + 1 - places, places - left]) * (places >= 0)[:, None]
    entries = (shares.ravel(), np.column_stack([left, left + 1]).ravel(), 2 * np.arange(len(places) + 1))
    return sparse.csr_array(entries, shape=(len(places), knots))
