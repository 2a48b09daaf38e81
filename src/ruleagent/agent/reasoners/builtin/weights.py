"""The weights that the search gives to rules: few and round, so that people can reason about them."""

import math

ROUND_WEIGHTS = (0.05, 0.1, 0.15, 0.25, 0.35, 0.5, 0.7)
_AS_GOOD_AS_ZERO = 0.035


def scaled(weight: float, factor: float) -> float:
    """The round weight nearest to the product. Raising 0 gives the least weight above it."""
    wanted = (weight or _AS_GOOD_AS_ZERO) * factor
    if wanted < _AS_GOOD_AS_ZERO:
        return 0.0
    return min(ROUND_WEIGHTS, key=lambda round_weight: abs(math.log(round_weight / wanted)))
