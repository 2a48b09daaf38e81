"""The report's charts, drawn by Matplotlib as SVG images, in which no script can run."""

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
from matplotlib.ticker import EngFormatter, MaxNLocator, NullLocator, SymmetricalLogLocator

from ruleagent.core.arrays import Floats
from ruleagent.logs.values import format_number, round_significant
from ruleagent.report import Json
from ruleagent.report.wording import printable, without_middle
from ruleagent.rules.amounts import SECONDS, Duration, Unit

_Arguments = ParamSpec("_Arguments")
_INK, _GREY, _PALE, _BLUE, _LIGHT_BLUE = "#1f2933", "#b8c2cc", "#e9edf0", "#1c64c8", "#b5d0f5"
# In inches.
_WIDTH = 4.4
_STYLE: dict[str, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "ruleagent",
    "text.parse_math": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _GREY,
    "axes.formatter.useoffset": False,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"), _INK),
    **dict.fromkeys(("xtick.color", "ytick.color"), _GREY),
}
# Matplotlib's settings are global.
_DRAWING = threading.Lock()
# In characters: what fits beside a chart of categories, and above it.
_LONGEST_NAME, _LONGEST_TITLE = 15, 32
# The ticks of a logarithmic axis of time, by their seconds.
_DURATION_TICKS = {
    1: "1 s",
    SECONDS["minute"]: "1 min",
    SECONDS["hour"]: "1 h",
    SECONDS["day"]: "1 day",
    SECONDS["month"]: "30 d",
    SECONDS["year"]: "1 year",
}


@dataclass(frozen=True, eq=False)
class FactorLine:
    """A rule's factor as it is drawn: at values of a signal, or at the bars of a chart of categories."""

    values: Floats
    factors: Floats
    # The lower and upper edge of the factor's uncertainty, at the same places.
    band: tuple[Floats, Floats] | None
    # The points that the rule itself names.
    knots: tuple[tuple[float, float], ...] = ()

    @property
    def top(self) -> float:
        """The highest factor that is drawn, and at least 1."""
        return float(max(1, self.factors.max(), self.band[1].max() if self.band else 0))


def _as_svg(draw: Callable[Concatenate[Figure, _Arguments], None]) -> Callable[_Arguments, str]:
    """Decorates a function that draws on a figure, so that it returns an SVG image as a data URL."""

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


def _add_panel(figure: Figure, left: float, bottom: float, height: float, right: float = 0.3) -> Axes:
    """Adds axes at a place given in inches. The first panel sets the figure's height.

    Margins are fixed, as fitting them would draw each chart twice.
    """
    if not figure.axes:
        figure.set_size_inches(_WIDTH, bottom + height + 0.22)
    whole = figure.get_figheight()
    return figure.add_axes((left / _WIDTH, bottom / whole, 1 - (left + right) / _WIDTH, height / whole))


def _round_ticks(most: int, integer: bool = False) -> MaxNLocator:
    """A locator of about `most` ticks at round numbers."""
    return MaxNLocator(most + 1, steps=[1, 2, 5, 10], integer=integer)


@_as_svg
def mean_weight_chart(figure: Figure, groups: Sequence[Json], label: str, top: float) -> None:
    """Draws a bar for the mean weight of each group of users or items, grouped by their number of pairs."""
    axes = _add_panel(figure, 0.7, 0.66, 1.4)
    spans = [list(map("{:,}".format, sorted({group["least"], group["most"]}))) for group in groups]
    dash = "\N{EN DASH}" + "\n" * any(len("-".join(span)) > 6 for span in spans)
    means = [1 - group["removed"] for group in groups]
    bars = axes.bar(range(len(groups)), means, color=_BLUE, tick_label=[dash.join(span) for span in spans])
    axes.bar_label(bars, [format_number(round_significant(mean, 2)) for mean in means], padding=2)
    axes.set(xlabel=label, ylim=(0, top * 1.2), yticks=[], ylabel="Mean weight")


@_as_svg
def search_chart(figure: Figure, actions: Sequence[Json]) -> None:
    """Draws validation NDCG@20 after each action. Actions that kept a change are marked and numbered."""
    scores = {step["step"]: step["validation"]["ndcg@20"] for step in actions if step["validation"]}
    axes, values = _add_panel(figure, 0.85, 0.5, 1.65), list(scores.values())
    axes.step([*scores, actions[-1]["step"]], [*values, values[-1]], where="post", color=_INK, linewidth=1.3)
    axes.plot(list(scores), values, "o", color=_GREY, markersize=4)
    for number in (step["step"] for step in actions if any(trial["kept"] for trial in step["trials"])):
        place = (number, scores[number])
        axes.plot(*place, "o", color=_BLUE)
        axes.annotate(str(number), place, (0, 6), textcoords="offset points", ha="center", color=_BLUE)
    axes.set(xlabel="Action", ylabel="Validation NDCG@20")
    axes.margins(y=0.2)
    axes.xaxis.set_major_locator(_round_ticks(6, integer=True))
    axes.yaxis.set_major_locator(_round_ticks(4))


@_as_svg
def numeric_chart(
    figure: Figure, line: FactorLine | None, histogram: Json | None, label: str, unit: Unit
) -> None:
    """Draws a rule's factor against a numeric signal, above the signal's histogram. Either may be absent."""
    if line:
        axes = _add_panel(figure, 0.7, 1.17 if histogram else 0.5, 1.2)
        axes.axhline(1, color=_PALE, linewidth=1, zorder=0)
        if line.band:
            axes.fill_between(line.values, *line.band, color=_LIGHT_BLUE, linewidth=0)
        axes.plot(line.values, line.factors, color=_BLUE, linewidth=2, clip_on=False, zorder=3)
        for knot in line.knots:
            axes.plot(*knot, "o", color=_BLUE, markersize=4.5, clip_on=False, zorder=3)
        axes.set(ylabel="Factor", ylim=(0, line.top * 1.06))
        axes.yaxis.set_major_locator(_round_ticks(3))
    if histogram:
        axes = _add_panel(figure, 0.7, 0.5, 0.5 if line else 0.9)
        for part, colour in (("counts", _GREY), ("covered", _BLUE)):
            if part in histogram:
                axes.stairs(histogram[part], histogram["edges"], fill=True, color=colour)
        axes.yaxis.set(major_locator=_round_ticks(1, integer=True), major_formatter=EngFormatter(sep=""))
        axes.set_ylabel(histogram["unit"].capitalize())
    reach = [*(line.values if line else ()), *(histogram["edges"] if histogram else ())]
    bend = histogram["bend"] if histogram and histogram["logarithmic"] else None
    for axes in figure.axes:
        _set_signal_axis(axes, min(reach), max(reach), bend, unit)
        axes.tick_params(labelbottom=axes is figure.axes[-1])
    axes.set_xlabel(label + " (log scale)" * (bend is not None))


def _set_signal_axis(axes: Axes, low: float, high: float, bend: float | None, unit: Unit) -> None:
    """Sets the range, scale and ticks of the x-axis. With a `bend`, it is logarithmic beyond about that."""
    axes.set_xlim(low, high)
    if bend is None:
        longest = max(len(_tick_label(value)) for value in _round_ticks(5).tick_values(low, high))
        axes.xaxis.set_major_locator(_round_ticks(5) if longest <= 6 else MaxNLocator(3))
    else:
        # The linear part ends at a power of 10, and is wide enough to keep that tick apart from 0.
        linear = 10 ** np.floor(np.log10(2 * bend))
        decades = np.log10(np.maximum([high, -low], linear) / np.maximum([low, -high], linear)).sum()
        axes.set_xscale("symlog", linthresh=linear, linscale=max(0.4, decades / 7))
        # A short axis on one side of 0 has room for ticks at 3, 30 and so on.
        subs = (1, 3) if decades < 2.5 and min(high, -low) < linear else (1,)
        locator = SymmetricalLogLocator(base=10, linthresh=linear, subs=subs)
        locator.set_params(numticks=5)
        axes.xaxis.set(major_locator=locator, minor_locator=NullLocator())
    axes.xaxis.set_major_formatter(lambda value, _: _tick_label(value))
    if bend is not None and isinstance(unit, Duration) and low > -linear:
        named = {seconds / SECONDS[unit.given_in]: name for seconds, name in _DURATION_TICKS.items()}
        named = {value: name for value, name in named.items() if max(low, linear) <= value <= high}
        if len(named) > 2:
            named |= {0: "0"} if low <= 0 else {}
            axes.set_xticks(list(named), named.values())


def _tick_label(value: float) -> str:
    """A number as short text, such as `0.5` or `20k`."""
    short = EngFormatter(sep="")(value)
    return short if abs(value) >= 1e4 and len(short) <= 5 else f"{value + 0.0:.10g}"


@_as_svg
def category_chart(figure: Figure, line: FactorLine | None, histogram: Json) -> None:
    """Draws a bar of row counts for each category of a signal, beside the rule's factor for each."""
    places, height = np.arange(len(histogram["counts"])), 0.28 * len(histogram["counts"]) + 0.15
    if line:
        axes = _add_panel(figure, 1.35, 0.5, height, right=1.55)
        axes.axvline(1, color=_PALE, linewidth=1, zorder=0)
        if line.band:
            axes.hlines(line.values, *line.band, color=_LIGHT_BLUE, linewidth=9)
        axes.plot(line.factors, line.values, "o", color=_BLUE, clip_on=False, zorder=3)
        axes.set(xlabel="Factor", xlim=(0, line.top * 1.06))
        axes.xaxis.set_major_locator(_round_ticks(2))
    bars = _add_panel(figure, 3.1 if line else 1.35, 0.5, height, right=0.2)
    for part, colour in (("counts", _GREY), ("covered", _BLUE)):
        bars.barh(places, histogram[part], color=colour, height=0.7)
    bars.xaxis.set(
        major_locator=_round_ticks(1 if line else 3, integer=True), major_formatter=EngFormatter(sep="")
    )
    bars.set_xlabel(histogram["unit"].capitalize())
    for axes in figure.axes:
        axes.set(yticks=[], ylim=(len(places) - 0.4, -0.6))
    figure.axes[0].set_title(
        printable(histogram.get("signal", ""), _LONGEST_TITLE), loc="left", size=10, pad=2
    )
    figure.axes[0].set_yticks(places, list(map(_category_label, histogram["labels"])))


def _category_label(label: str) -> str:
    """A category's name, shortened to fit beside its bar. East Asian characters count double."""
    wide = any(east_asian_width(sign) in "WF" for sign in label)
    return printable(without_middle(label, _LONGEST_NAME // (1 + wide)), _LONGEST_NAME)
