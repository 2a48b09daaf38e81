"""Whether one clause of an idea picks pairs with more gradient than its shadows pick."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ruleagent.core.arrays import Floats, Mask
from ruleagent.learning.folds import summed_over_folds
from ruleagent.learning.selection import Leftovers, gain_from_lowering
from ruleagent.learning.shadows import Bar, beats_shadows, main_owners
from ruleagent.learning.thresholds import Ladder
from ruleagent.rules.conditions import Condition


class ClauseTest:
    """Among the pairs of `scopes`, for which the other clauses hold. A shadow gets its best threshold too."""

    def __init__(self, ladder: Ladder, scopes: Sequence[Mask], leftovers: Leftovers) -> None:
        self._ladder, self._folds = ladder, leftovers.folds
        inside = [each * scope for each, scope in zip(leftovers.stiffness, scopes, strict=True)]
        shares = [each / max(each.sum(), 1e-30) for each in inside]
        # Less what the other clauses would gain without this one.
        self._slopes = [
            slopes * scope - share * slopes[scope].sum()
            for slopes, scope, share in zip(leftovers.slopes, scopes, shares, strict=True)
        ]
        owners = self._owners = main_owners(ladder.places[0], self._folds[0].holdout.train)
        by_owner = np.bincount(
            owners, summed_over_folds(zip(self._folds, self._slopes, strict=True), len(owners))
        )
        self._shares, self._squares = shares[0], by_owner[owners] ** 2 / np.bincount(owners)[owners]

    def harms(self, bar: Bar, key: int) -> bool:
        return self._beats(1, bar, key)

    def helping(self, bar: Bar, key: int) -> Condition | None:
        """The clause, at the threshold where its pairs should most surely count more, if they should."""
        best = int(self._consistency(-1, self._ladder.places).argmax())
        return self._ladder.rungs[best] if self._beats(-1, bar, key) else None

    def goes_with(self, values: Floats, bar: Bar, key: int) -> bool:
        """Whether its pairs differ from the others in these values of the first fold, which sum to 0."""

        def contrast(places: list[Floats]) -> float:
            return float(self._ladder.sums(places[:1], [values])[0, self._ladder.chosen] ** 2)

        places = self._ladder.places
        return beats_shadows(contrast(places), contrast, places[0], self._folds[:1], bar, key, self._owners)

    def _beats(self, sign: int, bar: Bar, key: int) -> bool:
        """By size, which finds a few heavy items; or by consistency, which finds many light ones."""

        def best(measure: Callable[[int, list[Floats]], Floats], places: list[Floats]) -> float:
            return float(measure(sign, places).max())

        places, measures = (
            self._ladder.places,
            (partial(best, each) for each in (self._consistency, self._size)),
        )
        return any(
            beats_shadows(each(places), each, places[0], self._folds, bar, key, self._owners)
            for each in measures
        )

    def _size(self, sign: int, places: list[Floats]) -> Floats:
        [shares] = self._ladder.sums(places[:1], [self._shares])
        return gain_from_lowering(sign * self._ladder.sums(places, self._slopes), shares)

    def _consistency(self, sign: int, places: list[Floats]) -> Floats:
        """The square of a z-score."""
        [inside] = self._ladder.sums(places[:1], [self._squares])
        [share] = self._ladder.sums(places[:1], [self._shares])
        variance = inside * (1 - share) ** 2 + (self._squares.sum() - inside) * share**2
        total = np.maximum(sign * self._ladder.sums(places, self._slopes).sum(axis=0), 0)
        return np.asarray(total**2 / np.maximum(variance, 1e-6 * self._squares.sum() + 1e-30))
