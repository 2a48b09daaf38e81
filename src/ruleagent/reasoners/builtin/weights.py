"""The weights that the search gives to rules: few and round, so that people can reason about them."""

LADDER = (0.0, 0.05, 0.1, 0.25, 0.5, 0.7)


def stepped(weight: float, rungs: int) -> float:
    """The weight some rungs up, or down if negative. It stops at the ends of the ladder."""
    nearest = min(range(len(LADDER)), key=lambda rung: abs(LADDER[rung] - weight))
    return LADDER[min(max(nearest + rungs, 0), len(LADDER) - 1)]
