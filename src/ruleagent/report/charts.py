"""The charts of a run as a whole."""

import base64
import io
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any, Concatenate, ParamSpec
from unicodedata import east_asian_width

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from ruleagent.core.arrays import Floats
from ruleagent.logs.values import format_number, round_significant
from ruleagent.report import Json
from ruleagent.report.distributions import Ruler
from ruleagent.report.wording import printable, without_middle
from ruleagent.rules.amounts import SECONDS, Duration, Unit

# MERGED Matplotlib figures as images for the page. Nothing can run in an image.

_Arguments = ParamSpec("_Arguments")
INK, GREY, PALE, BLUE, LIGHT_BLUE = "#1f2933", "#b8c2cc", "#e9edf0", "#1c64c8", "#b5d0f5"
WIDTH = 4.4
_STYLE: dict[str, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "ruleagent",
    "text.parse_math": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.formatter.useoffset": False,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"), INK),
    **dict.fromkeys(("xtick.color", "ytick.color"), GREY),
}
# Matplotlib's settings are global.
_DRAWING = threading.Lock()


def chart(draw: Callable[Concatenate[Figure, _Arguments], None]) -> Callable[_Arguments, str]:
    """Turns a function that draws on a figure into one that gives the `src` of an image."""

    @wraps(draw)
    def drawn(*arguments: _Arguments.args, **named: _Arguments.kwargs) -> str:
        with _DRAWING, style.context(["default", _STYLE]), warnings.catch_warnings():
            # The browser's fonts set the text, so a glyph that Matplotlib lacks is no loss.
            warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
            figure, image = Figure(), io.BytesIO()
            draw(figure, *arguments, **named)
            figure.savefig(image, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
        return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()

    return drawn


def panel(figure: Figure, left: float, bottom: float, height: float, right: float = 0.3) -> Axes:
    """In inches, as fitting margins would draw each chart twice. The first panel sets the figure's top."""
    if not figure.axes:
        figure.set_size_inches(WIDTH, bottom + height + 0.22)
    whole = figure.get_figheight()
    return figure.add_axes((left / WIDTH, bottom / whole, 1 - (left + right) / WIDTH, height / whole))


def ticks(most: int, integer: bool = False) -> MaxNLocator:
    return MaxNLocator(most + 1, steps=[1, 2, 5, 10], integer=integer)


@chart
def mean_weight(figure: Figure, groups: Sequence[Json], label: str, top: float) -> None:
    axes = panel(figure, 0.7, 0.66, 1.4)
    names = [
        f"{each['least']:,}" + f"\N{EN DASH}{each['most']:,}" * (each["most"] > each["least"])
        for each in groups
    ]
    means = [1 - each["removed"] for each in groups]
    axes.bar_label(
        axes.bar(range(len(groups)), means, color=BLUE),
        [format_number(round_significant(mean, 2)) for mean in means],
        padding=2,
    )
    axes.set_xticks(
        range(len(groups)),
        [
            name.replace("\N{EN DASH}", "\N{EN DASH}\n") if max(map(len, names)) > 6 else name
            for name in names
        ],
    )
    axes.set(xlabel=label, ylim=(0, top * 1.2), yticks=[], ylabel="Mean weight")


@chart
def search(figure: Figure, scores: dict[int, float], kept: Sequence[int], last: int) -> None:
    """Validation NDCG@20 by action. Actions that kept a change are marked with their numbers."""
    axes, values = panel(figure, 0.85, 0.5, 1.65), list(scores.values())
    axes.step([*scores, last], [*values, values[-1]], where="post", color=INK, linewidth=1.3)
    axes.plot(list(scores), values, "o", color=GREY, markersize=4)
    for number in kept:
        place = (number, scores[number])
        axes.plot(*place, "o", color=BLUE)
        axes.annotate(str(number), place, (0, 6), textcoords="offset points", ha="center", color=BLUE)
    axes.set(xlabel="Action", ylabel="Validation NDCG@20")
    axes.margins(y=0.2)
    axes.xaxis.set_major_locator(ticks(6, integer=True))
    axes.yaxis.set_major_locator(ticks(4))


# MERGED Which values are written along a signal's axis, and how.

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


# MERGED A rule's factor against its signal, above a histogram of the rows.

_LONGEST_NAME, _LONGEST_TITLE = 15, 32


@dataclass(frozen=True, eq=False)
class Shape:
    """Factors at values, or for a chart of categories at its bars."""

    values: Floats
    factors: Floats
    # The least and the most, at the same places.
    band: tuple[Floats, Floats] | None
    # The points that the rule itself names.
    knots: tuple[tuple[float, float], ...] = ()

    @property
    def top(self) -> float:
        return float(max(1, self.factors.max(), self.band[1].max() if self.band else 0))


def _ruler_of(spread: Json | None) -> Ruler:
    return Ruler(spread.get("bend", 1.0) if spread and spread["logarithmic"] else None)


@chart
def along_numbers(figure: Figure, shape: Shape | None, spread: Json | None, label: str, unit: Unit) -> None:
    """It has a `shape`, a `spread`, or both."""
    ruler, panels = _ruler_of(spread), list[Axes]()
    if shape:
        panels.append(panel(figure, 0.7, 1.17 if spread else 0.5, 1.2))
        _draw_shape(panels[-1], shape, ruler)
    if spread:
        panels.append(panel(figure, 0.7, 0.5, 0.5 if shape else 0.9))
        _draw_histogram(panels[-1], spread, ruler)
    reach = [*(shape.values if shape else ()), *(spread["edges"] if spread else ())]
    low, high = min(reach), max(reach)
    marks = marks_on(ruler, low, high, unit)
    for axes in panels:
        axes.set_xticks(ruler.place(list(marks)), marks.values())
        axes.set_xlim(*ruler.place([low, high]))
        axes.tick_params(labelbottom=axes is panels[-1])
    panels[-1].set_xlabel(label + " (log scale)" * (ruler.bend is not None))


def _draw_shape(axes: Axes, shape: Shape, ruler: Ruler) -> None:
    across = ruler.place(shape.values)
    axes.axhline(1, color=PALE, linewidth=1, zorder=0)
    if shape.band:
        axes.fill_between(across, *shape.band, color=LIGHT_BLUE, linewidth=0)
    axes.plot(across, shape.factors, color=BLUE, linewidth=2, clip_on=False, zorder=3)
    for value, factor in shape.knots:
        axes.plot(ruler.place(value), factor, "o", color=BLUE, markersize=4.5, clip_on=False, zorder=3)
    axes.set(ylabel="Factor", ylim=(0, shape.top * 1.06))
    axes.yaxis.set_major_locator(ticks(3))


def _draw_histogram(axes: Axes, spread: Json, ruler: Ruler) -> None:
    for part, colour in (("counts", GREY), ("covered", BLUE)):
        if part in spread:
            axes.stairs(spread[part], ruler.place(spread["edges"]), fill=True, color=colour)
    axes.yaxis.set(major_locator=ticks(1, integer=True), major_formatter=EngFormatter(sep=""))
    axes.set_ylabel(spread.get("unit", "pairs").capitalize())


@chart
def by_category(figure: Figure, shape: Shape | None, spread: Json) -> None:
    places, height = np.arange(len(spread["counts"])), 0.28 * len(spread["counts"]) + 0.15
    panels = [panel(figure, 1.35, 0.5, height, right=1.55)] if shape else []
    panels.append(bars := panel(figure, 3.1 if shape else 1.35, 0.5, height, right=0.2))
    if shape:
        _draw_factors(panels[0], shape)
    for part, colour in (("counts", GREY), ("covered", BLUE)):
        bars.barh(places, spread[part], color=colour, height=0.7)
    bars.xaxis.set(major_locator=ticks(1 if shape else 3, integer=True), major_formatter=EngFormatter(sep=""))
    bars.set_xlabel(spread["unit"].capitalize())
    for axes in panels:
        axes.set(yticks=[], ylim=(len(places) - 0.4, -0.6))
    panels[0].set_title(printable(spread.get("signal", ""), _LONGEST_TITLE), loc="left", size=10, pad=2)
    panels[0].set_yticks(places, list(map(_name_of, spread["labels"])))


def _name_of(label: str) -> str:
    wide = any(east_asian_width(sign) in "WF" for sign in label)
    return printable(without_middle(label, _LONGEST_NAME // (1 + wide)), _LONGEST_NAME)


def _draw_factors(axes: Axes, shape: Shape) -> None:
    axes.axvline(1, color=PALE, linewidth=1, zorder=0)
    if shape.band:
        axes.hlines(shape.values, *shape.band, color=LIGHT_BLUE, linewidth=9)
    axes.plot(shape.factors, shape.values, "o", color=BLUE, clip_on=False, zorder=3)
    axes.set(xlabel="Factor", xlim=(0, shape.top * 1.06))
    axes.xaxis.set_major_locator(ticks(2))
