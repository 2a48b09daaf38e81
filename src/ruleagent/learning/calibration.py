"""Rules were learned on ALS. For another model, each gets the strength that suits it, which may be none.

That model may also need a rule that ALS does not. So some spare ones are tried, from no strength.
"""

from collections.abc import Callable, Sequence

from ruleagent.core.arrays import Floats
from ruleagent.evaluation.paired import z_score
from ruleagent.learning.writing import raised
from ruleagent.rules.editing import Tree

_EXPONENTS = (0.0, 0.5, 1.0, 1.6, 2.4)
_NONE, _FULL = 0, 2
# In standard errors, by which a rule must beat its absence. A spare one has shown nothing so far.
_TO_STAY, _TO_ENTER = 0.5, 2.0

# For each set of rules, the log-rank of each scored user; or None where the model diverged.
Measure = Callable[[Sequence[Tree]], list[Floats | None]]
# For each rule, its place in `_EXPONENTS`.
_Point = tuple[int, ...]


def calibrated(rules: Tree, measure: Measure, spares: Tree = (), most: int | None = None) -> Tree:
    """One rule at a time, from the last; then the spare ones; then again, if any of those came in."""
    search, places = _Search((*rules, *spares), measure), range(len(rules))
    point = (_FULL,) * len(rules) + (_NONE,) * len(spares)
    for place in reversed(places):
        point = search.best_along(point, place, _TO_STAY)
    before = point
    for place, spare in enumerate(spares, len(rules)):
        in_use = search.under(point)
        if len(in_use) != most and all((each.by, each.when) != (spare.by, spare.when) for each in in_use):
            point = search.best_along(point, place, _TO_ENTER)
    for place in reversed(places) if point != before else ():
        point = search.best_along(point, place, _TO_STAY) if point[place] else point
    return search.under(point)


class _Search:
    def __init__(self, rules: Tree, measure: Measure) -> None:
        self._rules, self._measure = rules, measure
        self._found: dict[_Point, Floats | None] = {}

    def under(self, point: _Point) -> Tree:
        return tuple(raised(rule, _EXPONENTS[n]) for rule, n in zip(self._rules, point, strict=True) if n)

    def best_along(self, point: _Point, place: int, least_z: float) -> _Point:
        """From no strength and the present one, on to any neighbour of the best."""

        def at(strength: int) -> _Point:
            return (*point[:place], strength, *point[place + 1 :])

        wanted, tried = {_NONE, point[place] or _FULL}, dict[int, Floats | None]()
        while new := sorted(wanted - tried.keys()):
            tried |= zip(new, self._results(list(map(at, new))), strict=True)
            finite = {strength: ranks for strength, ranks in tried.items() if ranks is not None}
            best = min(finite, key=lambda strength: float(finite[strength].mean()), default=_NONE)
            wanted = {best - 1, best + 1} & {*range(len(_EXPONENTS))}
        needless = _NONE in finite and z_score(finite[_NONE] - finite[best]) < least_z
        return at(_NONE if needless else best)

    def _results(self, points: list[_Point]) -> list[Floats | None]:
        new = [point for point in points if point not in self._found]
        self._found.update(zip(new, self._measure(list(map(self.under, new))), strict=True))
        return [self._found[point] for point in points]
