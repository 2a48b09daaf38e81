"""Which values are written along a signal's axis, and how."""

import numpy as np
from matplotlib.ticker import EngFormatter

from ruleagent.report.canvas import ticks
from ruleagent.report.ruler import Ruler
from ruleagent.rules.amounts import SECONDS, Duration, Unit

_MOST_MARKS = 5
# Where there is no room for all, the earlier ones stay.
_LENGTHS_OF_TIME = {
    "0": 0,
    "1 day": SECONDS["day"],
    "1 min": SECONDS["minute"],
    "1 year": SECONDS["year"],
    "1 h": SECONDS["hour"],
    "1 s": 1,
    "30 days": SECONDS["month"],
    "1 week": SECONDS["week"],
    "10 s": 10,
    "10 min": 10 * SECONDS["minute"],
    "10 h": 10 * SECONDS["hour"],
    "10 years": 10 * SECONDS["year"],
}
# Of the chart's width, for each character of two neighbouring marks.
_ROOM_FOR_A_CHARACTER = 0.013


def marks_on(ruler: Ruler, low: float, high: float, unit: Unit) -> dict[float, str]:
    """By value. None runs into another."""
    if ruler.bend is None:
        values = ticks(_MOST_MARKS).tick_values(low, high)
        offered = {float(value): _written(value) for value in values}
    elif isinstance(unit, Duration) and low > -ruler.bend:
        offered = {size / SECONDS[unit.given_in]: name for name, size in _LENGTHS_OF_TIME.items()}
    else:
        powers = 10.0 ** np.arange(np.ceil(np.log10(ruler.bend)), np.log10(max(-low, high)) + 1)
        offered = {float(value): _written(value) for value in (0, *powers, *-powers, *3 * powers)}
    span, kept = np.ptp(ruler.place([low, high])), dict[float, str]()
    for value, text in offered.items():
        gaps = np.abs(ruler.place(list(kept)) - ruler.place(value)) / span
        needed = [_ROOM_FOR_A_CHARACTER * (len(text) + len(other) + 2) for other in kept.values()]
        if low <= value <= high and (gaps >= needed).all():
            kept[value] = text
    return kept


def _written(value: float) -> str:
    short = EngFormatter(sep="")(value)
    return short if abs(value) >= 1e4 and len(short) <= 5 else f"{value + 0.0:.10g}"
