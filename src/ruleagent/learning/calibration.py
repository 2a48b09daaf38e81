"""Rules were learned on ALS. For another model, each gets the strength that suits it, which may be none."""

from collections.abc import Callable, Sequence

from ruleagent.core.arrays import Floats
from ruleagent.evaluation.paired import z_score
from ruleagent.learning.writing import raised
from ruleagent.rules.editing import Tree

_WEAKER, _STRONGER = (0.0, 0.5), 1.6
# A rule stays if it beats its own absence by this many standard errors.
_LEAST_Z = 0.5

# For each set of rules, the log-rank of each scored user; or None where the model diverged.
Measure = Callable[[Sequence[Tree]], list[Floats | None]]


def calibrated(rules: Tree, measure: Measure) -> Tree:
    """One rule at a time, from the last."""
    exponents, found = [1.0] * len(rules), dict[tuple[float, ...], Floats | None]()

    def under(exponents: Sequence[float]) -> Tree:
        return tuple(raised(rule, power) for rule, power in zip(rules, exponents, strict=True) if power)

    def results(place: int, options: tuple[float, ...]) -> dict[float, Floats]:
        points = {option: (*exponents[:place], option, *exponents[place + 1 :]) for option in options}
        new = [point for point in points.values() if point not in found]
        found.update(zip(new, measure(list(map(under, new))), strict=True))
        return {option: ranks for option, point in points.items() if (ranks := found[point]) is not None}

    for place in reversed(range(len(rules))):
        tried = results(place, (*_WEAKER, 1.0))
        if _best(tried) == 1:
            tried |= results(place, (_STRONGER,))
        best = _best(tried)
        needless = 0 in tried and z_score(tried[0] - tried[best]) < _LEAST_Z
        exponents[place] = 0 if needless else best
    return under(exponents)


def _best(tried: dict[float, Floats]) -> float:
    return min(tried, key=lambda option: float(tried[option].mean()), default=0.0)
