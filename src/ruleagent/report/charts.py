"""The report's charts, and which of them show a rule. They are SVG images, in which no script can run."""

import base64
import io
import textwrap
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec
from unicodedata import east_asian_width

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from matplotlib.ticker import (
    EngFormatter,
    Formatter,
    FuncFormatter,
    MaxNLocator,
    NullLocator,
    PercentFormatter,
    SymmetricalLogLocator,
)

from ruleagent.core.arrays import Floats, Mask
from ruleagent.logs.values import Numbers
from ruleagent.report import Json
from ruleagent.report.histograms import FARTHEST
from ruleagent.report.wording import printable, without_middle
from ruleagent.rules.amounts import SECONDS, Duration, Share, Unit
from ruleagent.rules.conditions import Comparison, comparisons, parts_of, percentile_name
from ruleagent.rules.curves import exponential_decay
from ruleagent.rules.descriptions import Description
from ruleagent.rules.matching import compare
from ruleagent.rules.parser import parse_term
from ruleagent.rules.schema import Rule, condition_of, term_of
from ruleagent.rules.signals.catalogue import write_term
from ruleagent.rules.signals.terms import Percentile
from ruleagent.rules.vocabulary import Vocabulary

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
# In characters: what fits beside a chart of categories, above it, and under a numeric chart.
_LONGEST_NAME, _LONGEST_TITLE, _LONGEST_LABEL = 15, 32, 42
# The room beside a chart of categories, which a name in capitals fills sooner.
_NAME_POINTS = 86
# A curve is drawn through so many points, as its straight pieces bend on a logarithmic axis.
_POINTS = 150
# Beyond so many half-lives, a decay cannot be told from 0.
_VISIBLE_HALVINGS = 8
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


@dataclass(frozen=True)
class Picture:
    """A chart of a rule, with the facts for its caption."""

    image: str
    # None where it only sets the covered rows against the others.
    topic: str | None = None
    has_factor: bool = True
    # The factor holds only where the rest of the rule does.
    partial: bool = False
    # The share that has no value of the signal.
    missing: float = 0
    # How many values have no bar.
    more: int = 0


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


def _factor_ticks(line: FactorLine) -> Formatter:
    """Writes factors as percentages, or as multiples where those would be long."""
    if line.top < 10:
        return PercentFormatter(1, decimals=0)
    return FuncFormatter(lambda value, _: f"{_tick_label(value)}\N{MULTIPLICATION SIGN}")


@_as_svg
def search_chart(figure: Figure, actions: Sequence[Json]) -> None:
    """Draws validation NDCG@20 after each action. Actions that kept a change are marked and numbered."""
    scores = {step["step"]: step["validation"]["ndcg@20"] for step in actions if step["validation"]}
    axes, values = _add_panel(figure, 0.85, 0.5, 1.65), list(scores.values())
    axes.step([*scores, actions[-1]["step"]], [*values, values[-1]], where="post", color=_INK, linewidth=1.3)
    axes.plot(list(scores), values, "o", color=_GREY, markersize=4)
    kept = (step["step"] for step in actions if any(trial["kept"] for trial in step["trials"]))
    for number in filter(scores.__contains__, kept):
        place = (number, scores[number])
        axes.plot(*place, "o", color=_BLUE)
        axes.annotate(str(number), place, (0, 6), textcoords="offset points", ha="center", color=_BLUE)
    axes.set(xlabel="Action", ylabel="Validation NDCG@20")
    axes.margins(y=0.2)
    axes.xaxis.set_major_locator(_round_ticks(6, integer=True))
    axes.yaxis.set_major_locator(_round_ticks(4))


@_as_svg
def numeric_chart(
    figure: Figure, line: FactorLine | None, histogram: Json | None, words: Description
) -> None:
    """Draws a rule's factor against a numeric signal, above the signal's histogram. Either may be absent."""
    reach = [*(line.values if line else ()), *(histogram["edges"] if histogram else ())]
    scale = min(reach), max(reach), histogram["bend"] if histogram and histogram["logarithmic"] else None
    ticks_have_units = isinstance(words.unit, Share) or _duration_ticks(*scale, words.unit)
    label = printable(words.title if ticks_have_units else words.axis_title, 3 * _LONGEST_LABEL)
    lines = textwrap.wrap(label, _LONGEST_LABEL, max_lines=3, placeholder="…")
    bottom = 0.33 + 0.17 * len(lines)
    if line:
        axes = _add_panel(figure, 0.75, bottom + 0.67 * bool(histogram), 1.2)
        axes.axhline(1, color=_PALE, linewidth=1, zorder=0)
        if line.band:
            axes.fill_between(line.values, *line.band, color=_LIGHT_BLUE, linewidth=0)
        axes.plot(line.values, line.factors, color=_BLUE, linewidth=2, clip_on=False, zorder=3)
        for knot in line.knots:
            axes.plot(*knot, "o", color=_BLUE, markersize=4.5, clip_on=False, zorder=3)
        axes.set(ylabel="A row counts", ylim=(0, line.top * 1.06))
        axes.yaxis.set(major_locator=_round_ticks(3), major_formatter=_factor_ticks(line))
    if histogram:
        axes = _add_panel(figure, 0.75, bottom, 0.5 if line else 0.9)
        for part, colour in (("counts", _GREY), ("covered", _BLUE)):
            if part in histogram:
                axes.stairs(histogram[part], histogram["edges"], fill=True, color=colour)
        axes.yaxis.set(major_locator=_round_ticks(1, integer=True), major_formatter=EngFormatter(sep=""))
        axes.set_ylabel(histogram["unit"].capitalize())
    for axes in figure.axes:
        _set_signal_axis(axes, *scale, words.unit)
        axes.tick_params(labelbottom=axes is figure.axes[-1])
    axes.set_xlabel("\n".join(lines))


def _set_signal_axis(axes: Axes, low: float, high: float, bend: float | None, unit: Unit) -> None:
    """Sets the range, scale and ticks of the x-axis. With a `bend`, it is logarithmic beyond about that."""
    axes.set_xlim(low, high)
    if bend is None:
        longest = max(len(_tick_label(value)) for value in _round_ticks(5).tick_values(low, high))
        axes.xaxis.set_major_locator(_round_ticks(5) if longest <= 6 else MaxNLocator(3))
    else:
        linear = _linear_reach(bend)
        decades = np.log10(np.maximum([high, -low], linear) / np.maximum([low, -high], linear)).sum()
        axes.set_xscale("symlog", linthresh=linear, linscale=max(0.4, decades / 7))
        # A short axis on one side of 0 has room for ticks at 3, 30 and so on.
        subs = (1, 3) if decades < 2.5 and min(high, -low) < linear else (1,)
        locator = SymmetricalLogLocator(base=10, linthresh=linear, subs=subs)
        locator.set_params(numticks=5)
        axes.xaxis.set(major_locator=locator, minor_locator=NullLocator())
    scale, sign = (100, "%") if isinstance(unit, Share) else (1, "")
    axes.xaxis.set_major_formatter(lambda value, _: _tick_label(scale * value) + sign)
    if named := _duration_ticks(low, high, bend, unit):
        axes.set_xticks(list(named), named.values())


def _duration_ticks(low: float, high: float, bend: float | None, unit: Unit) -> dict[float, str]:
    """The ticks of a logarithmic axis of time, as people say them. Empty if too few would fit."""
    if bend is None or not isinstance(unit, Duration) or low <= -(linear := _linear_reach(bend)):
        return {}
    named = {seconds / SECONDS[unit.given_in]: name for seconds, name in _DURATION_TICKS.items()}
    named = {value: name for value, name in named.items() if max(low, linear) <= value <= high}
    return named | ({0: "0"} if low <= 0 else {}) if len(named) > 2 else {}


def _linear_reach(bend: float) -> float:
    """Where the linear part of an axis ends: at a power of 10, and far enough to keep that tick from 0."""
    return float(10 ** np.floor(np.log10(2 * bend)))


def _tick_label(value: float) -> str:
    """A number as short text, such as `0.5` or `20k`."""
    short = EngFormatter(sep="")(value)
    if 0 < abs(value) < 1e-4 and len(plain := np.format_float_positional(value, 10, trim="-")) <= 9:
        return plain
    return short if abs(value) >= 1e4 and len(short) <= 5 else f"{value + 0.0:.10g}"


@_as_svg
def category_chart(figure: Figure, line: FactorLine | None, histogram: Json, title: str = "") -> None:
    """Draws a bar of row counts for each category of a signal, beside the rule's factor for each."""
    places, height = np.arange(len(histogram["counts"])), 0.28 * len(histogram["counts"]) + 0.15
    if line:
        axes = _add_panel(figure, 1.35, 0.5, height, right=1.68)
        axes.axvline(1, color=_PALE, linewidth=1, zorder=0)
        if line.band:
            axes.hlines(line.values, *line.band, color=_LIGHT_BLUE, linewidth=9)
        axes.plot(line.factors, line.values, "o", color=_BLUE, clip_on=False, zorder=3)
        axes.set(xlabel="A row counts", xlim=(0, line.top * 1.06))
        axes.xaxis.set(major_locator=_round_ticks(2), major_formatter=_factor_ticks(line))
    bars = _add_panel(figure, 3.1 if line else 1.35, 0.5, height, right=0.2)
    for part, colour in (("counts", _GREY), ("covered", _BLUE)):
        bars.barh(places, histogram[part], color=colour, height=0.7)
    bars.xaxis.set(
        major_locator=_round_ticks(1 if line else 3, integer=True), major_formatter=EngFormatter(sep="")
    )
    bars.set_xlabel(histogram["unit"].capitalize())
    for axes in figure.axes:
        axes.set(yticks=[], ylim=(len(places) - 0.4, -0.6))
    figure.axes[0].set_title(printable(title, _LONGEST_TITLE), loc="left", size=10, pad=2)
    figure.axes[0].set_yticks(places, list(map(_category_label, histogram["labels"])))


def _category_label(label: str) -> str:
    """A category's name, shortened to fit beside its bar. East Asian characters count double."""
    wide = any(east_asian_width(sign) in "WF" for sign in label)
    for length in range(_LONGEST_NAME // (1 + wide), 2, -1):
        text = printable(without_middle(label, length), length)
        if text_to_path.get_text_width_height_descent(text, FontProperties(), False)[0] <= _NAME_POINTS:
            break
    return text


def curve_picture(path: tuple[Rule, ...], histogram: Json | None, band: Json | None) -> Picture:
    """The chart of the curve or decay of the last rule in `path`. Only a curve has a band."""
    rule, term = path[-1], term_of(path[-1])
    assert rule.by and term is not None
    factor: Callable[[Floats], Floats]
    if rule.half_life is not None:
        # A decay has a dot at its half-life, and one where it meets its floor.
        to_floor = -np.log2(rule.floor) if rule.floor else np.inf
        dots = rule.half_life * np.array([1.0] * bool(to_floor > 1) + [to_floor] * bool(rule.floor))
        knots = np.union1d(dots, rule.half_life * np.arange(_VISIBLE_HALVINGS + 1.0))
        factor, band = partial(exponential_decay, rule.half_life, rule.floor), None
    else:
        knots, heights = np.array(rule.curve, float).T
        dots, factor = knots, lambda values: np.interp(values, knots, heights)
    # The range is that of the rows, which a far knot would squeeze to a line.
    edges = np.clip(histogram["edges"] if histogram else knots, -FARTHEST, FARTHEST)
    between = np.interp(np.linspace(0, len(edges) - 1, _POINTS), np.arange(len(edges)), edges)
    values = np.union1d(between, knots.clip(edges[0], edges[-1]))
    dots = dots[(edges[0] <= dots) & (dots <= edges[-1])]
    limits = (np.interp(values, knots, band["low"]), np.interp(values, knots, band["high"])) if band else None
    line = FactorLine(values, factor(values), limits, tuple(zip(dots, factor(dots), strict=True)))
    words = Vocabulary().words_for(term)
    limited, missing = any(above.when for above in path), histogram["missing"] if histogram else 0
    return Picture(numeric_chart(line, histogram, words), words.topic, partial=limited, missing=missing)


def condition_pictures(
    path: tuple[Rule, ...], histograms: list[Json], band: Json | None, share: float, rows: int
) -> list[Picture]:
    """The charts of a rule's condition: one for each signal, with the weight where that signal decides it.

    If none does, a first chart sets the rows that the rule covers against the others.
    """
    pictures = list(filter(None, (_signal_picture(path, histogram, band) for histogram in histograms)))
    if path[-1].weight is None or any(picture.has_factor for picture in pictures):
        return sorted(pictures, key=lambda picture: not picture.has_factor)
    covered = round(share * rows)
    bars = {"labels": ["Covered", "Others"], "counts": [covered, rows - covered], "covered": [covered, 0]}
    line = _two_level_line(np.arange(2.0), np.array([True, False]), path[-1].weight, band)
    return [Picture(category_chart(line, bars | {"unit": "rows"})), *pictures]


def _signal_picture(path: tuple[Rule, ...], histogram: Json, band: Json | None) -> Picture | None:
    """The chart of one signal in a rule's condition. None for a number that is tested for being missing."""
    rule, condition = path[-1], condition_of(path[-1])
    assert condition is not None
    clauses = parts_of(condition, "and")
    tests = [test for test in comparisons(condition) if write_term(test.term) == histogram["signal"]]
    # Within `or`, `any` or `none`, a value does not settle whether the rule fires.
    weight = rule.weight if tests and all(test in clauses for test in tests) else None
    words = Vocabulary().words_for(parse_term(histogram["signal"]))
    if "labels" in histogram:
        holds = np.array(histogram["holds"]) > 0
        line = None if weight is None else _two_level_line(np.arange(float(len(holds))), holds, weight, band)
        image = category_chart(line, histogram, words.title)
    elif not tests or any(test.operator == "is null" for test in tests):
        return None
    else:
        # A step cannot show one value among the many of a bar.
        weight = None if any(isinstance(value, str) for test in tests for value in test.constants) else weight
        weight = weight if histogram.get("one_value_each") or all(test.side for test in tests) else None
        line = None if weight is None else _step_line(rule, tests, histogram, band)
        image = numeric_chart(line, histogram, words)
    limited = weight is not None and (len(tests) < len(clauses) or any(above.when for above in path[:-1]))
    caption = {key: histogram[key] for key in ("missing", "more") if key in histogram}
    return Picture(image, words.topic, has_factor=weight is not None, partial=limited, **caption)


def _step_line(rule: Rule, tests: list[Comparison], histogram: Json, band: Json | None) -> FactorLine:
    """A rule's factor along a numeric signal: its weight where the tests hold, and 1 elsewhere."""
    assert rule.weight is not None
    found = rule.found.percentiles if rule.found else {}
    tests = [
        replace(test, value=found.get(percentile_name(test, False), np.nan))
        if isinstance(test.value, Percentile)
        else test
        for test in tests
    ]
    edges = np.array(histogram["edges"])
    named = [value for test in tests for value in test.constants if isinstance(value, float)]
    inside = [value for value in named if edges[0] < value < edges[-1]]
    # A bar that stands for one value is not cut through.
    breaks = edges if histogram.get("one_value_each") else np.union1d(edges, inside)
    middles = (breaks[:-1] + breaks[1:]) / 2
    for value in inside:
        middles[np.abs(middles - value) < np.diff(breaks) / 1000] = value
    holds = np.logical_and.reduce([compare(Numbers(middles), test) for test in tests])
    return _two_level_line(np.repeat(breaks, 2)[1:-1], np.repeat(holds, 2), rule.weight, band)


def _two_level_line(values: Floats, holds: Mask, weight: float, band: Json | None) -> FactorLine:
    """A factor of `weight` at the values where the rule holds, and of 1 at the others."""
    limits = (np.where(holds, band["low"][0], 1.0), np.where(holds, band["high"][0], 1.0)) if band else None
    return FactorLine(values, np.where(holds, weight, 1.0), limits)
