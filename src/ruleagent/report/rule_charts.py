"""A rule's factor against its signal, above a histogram of the rows."""

from dataclasses import dataclass
from unicodedata import east_asian_width

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from ruleagent.core.arrays import Floats
from ruleagent.report import Json
from ruleagent.report.canvas import BLUE, GREY, LIGHT_BLUE, PALE, chart, panel, ticks
from ruleagent.report.marks import marks_on
from ruleagent.report.ruler import Ruler
from ruleagent.report.wording import printable, without_middle
from ruleagent.rules.amounts import Unit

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
