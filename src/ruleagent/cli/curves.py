"""A curve or a decay on one line of the terminal."""

from collections.abc import Sequence
from itertools import pairwise

from ruleagent.cli.terminal import console

_BARS = "▁▂▃▄▅▆▇█"
_MOST_POINTS, _WIDTH = 5, 9

Points = Sequence[Sequence[float]]


def curve_in_brief(curve: Points) -> str:
    """Such as `█▆▄▂ 1 at 0, 0.5 at 30`. A long curve keeps its ends and its extremes."""
    places = range(len(curve))
    if len(curve) > _MOST_POINTS:
        extremes = (extreme(places, key=lambda place: curve[place][1]) for extreme in (min, max))
        shown = sorted({0, len(curve) // 2, len(curve) - 1, *extremes})
    else:
        shown = list(places)
    text = ", ".join(f"{curve[place][1]:g} at {curve[place][0]:.15g}" for place in shown)
    text += f" ({len(curve)} points in all)" * (len(shown) < len(curve))
    return f"{line} {text}" if (line := sparkline(curve)) else text


def decay_in_brief(half_life: float, floor: float | None) -> str:
    """Such as `█▆▄▃▂ half-life 14, floor 0.02`."""
    text = f"half-life {half_life:.15g}" + (f", floor {floor:g}" if floor else "")
    return f"{decay_sparkline(floor)} {text}".lstrip()


def decay_sparkline(floor: float | None) -> str:
    """Over its first four half-lives."""
    return sparkline([(step, max(0.5 ** (step / 2), floor or 0)) for step in range(_WIDTH)])


def sparkline(curve: Points) -> str:
    """From 0 up, with the points evenly spaced. Empty where the terminal cannot show it."""
    options = console().options
    if options.ascii_only or options.legacy_windows:
        return ""
    factors = [factor for _, factor in curve]
    steps, top = max((_WIDTH - 1) // (len(factors) - 1), 1), max(*factors, 1)
    heights = [one + (two - one) * step / steps for one, two in pairwise(factors) for step in range(steps)]
    heights = [*heights[:: len(heights) // (2 * _WIDTH) + 1], factors[-1]]
    return "".join(_BARS[round(height / top * (len(_BARS) - 1))] for height in heights)
