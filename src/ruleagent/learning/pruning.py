"""Fewer factors that give nearly the same weights. Where one goes, those that overlap it cover for it."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from ruleagent.core.arrays import Floats
from ruleagent.learning.candidates import divides
from ruleagent.learning.factors import Axis, Factor, Placed, Weighing
from ruleagent.rules.conditions import Comparison
from ruleagent.signals.terms import Term

# A rule must add this much to the variance of the log-weights to be worth reading.
_LEAST_VARIANCE = 0.005
_RIDGE = 1e-4


def pruned(weighing: Weighing, placed: Placed, most: int) -> Weighing:
    factors = _with_missing_apart(weighing.factors, placed)
    if not factors:
        return weighing
    stiffness = placed.stiffness(weighing.factors)
    basis = sparse.hstack([_hats(placed.on(each.axis), len(each.logs)) for each in factors], "csr")
    means = basis.T @ stiffness
    spread = (basis.T @ basis.multiply(stiffness[:, None])).toarray() - np.outer(means, means)
    owners = np.repeat(np.arange(len(factors)), [len(each.logs) for each in factors])
    logs = np.concatenate([each.logs for each in factors])

    def covered_by(kept: list[int]) -> tuple[float, Floats]:
        """The variance that is lost with only these factors, and their new logs."""
        stays = np.isin(owners, kept)
        change = np.where(stays, 0, -logs)
        within = spread[np.ix_(stays, stays)] + _RIDGE * np.eye(stays.sum())
        change[stays] = np.linalg.solve(within, -spread[stays] @ change)
        return float(change @ spread @ change), logs + change

    kept, lost, best = list(range(len(factors))), 0.0, logs
    while kept:
        options = {gone: covered_by([n for n in kept if n != gone]) for gone in kept}
        gone = min(options, key=lambda n: options[n][0])
        if len(kept) <= most and options[gone][0] - lost > _LEAST_VARIANCE:
            break
        kept.remove(gone)
        lost, best = options[gone]
    return weighing.having(*(replace(factors[n], logs=best[owners == n]) for n in kept))


def _with_missing_apart(factors: tuple[Factor, ...], placed: Placed) -> list[Factor]:
    """A written curve has 1 at its top and where the value is missing. Any other factor there is a rule."""
    found: dict[Axis, Factor] = {factor.axis: factor for factor in factors}
    for factor in factors:
        missing, term = int((placed.on(factor.axis) < 0).sum()), factor.axis.source
        if isinstance(term, Term) and divides(missing, placed.matcher):
            axis, top = Axis(Comparison(term, "is null")), factor.logs.max()
            found[axis] = Factor(axis, found.get(axis, Factor.flat(axis)).logs + np.array([0, -top]))
            found[factor.axis] = replace(factor, logs=factor.logs - top)
    return list(found.values())


def _hats(places: Floats, knots: int) -> sparse.csr_array:
    left = np.clip(places.astype(int), 0, knots - 2)
    shares = np.column_stack([left + 1 - places, places - left]) * (places >= 0)[:, None]
    entries = (shares.ravel(), np.column_stack([left, left + 1]).ravel(), 2 * np.arange(len(places) + 1))
    return sparse.csr_array(entries, shape=(len(places), knots))
