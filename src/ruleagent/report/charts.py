"""The report's charts, drawn by Matplotlib. Each is an image, in which nothing can run."""

import base64
import io
import threading
import warnings
from collections.abc import Callable, Sequence
from functools import wraps
from itertools import pairwise
from typing import Any, Concatenate, ParamSpec

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator, NullLocator

from ruleagent.data.values import format_number, round_significant
from ruleagent.rules.curves import Curve

_Arguments = ParamSpec("_Arguments")
_INK, _GREY, _PALE, _BLUE = "#1f2933", "#b8c2cc", "#dde3e8", "#1c64c8"
_WIDTH = 4.4
_BLANK = {"color": "white", "pad": 0}
_STYLE: dict[str, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "ruleagent",
    "text.parse_math": False,
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _GREY,
    "axes.formatter.useoffset": False,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"), _INK),
    **dict.fromkeys(("xtick.color", "ytick.color"), _GREY),
}
# Matplotlib's settings are global.
_DRAWING = threading.Lock()


def _ticks(most: int, integer: bool = False) -> MaxNLocator:
    return MaxNLocator(most + 1, steps=[1, 2, 5, 10], integer=integer)


def _chart(
    height: float, left: float = 0.6, bottom: float = 0.48, top: float = 0.1
) -> Callable[[Callable[Concatenate[Axes, _Arguments], None]], Callable[_Arguments, str]]:
    """Turns a function that draws on axes into one that gives the `src` of an image.

    Sizes are in inches. The margins are given, as fitting them would draw each chart twice.
    """
    box = (left / _WIDTH, bottom / height, 1 - (left + 0.22) / _WIDTH, 1 - (bottom + top) / height)

    def decorate(draw: Callable[Concatenate[Axes, _Arguments], None]) -> Callable[_Arguments, str]:
        @wraps(draw)
        def drawn(*arguments: _Arguments.args, **named: _Arguments.kwargs) -> str:
            with _DRAWING, style.context(["default", _STYLE]), warnings.catch_warnings():
                # The browser's fonts set the text, so a glyph that Matplotlib lacks is no loss.
                warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
                figure, image = Figure(figsize=(_WIDTH, height)), io.BytesIO()
                draw(figure.add_axes(box), *arguments, **named)
                figure.savefig(
                    image, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
                )
            return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()

        return drawn

    return decorate


@_chart(2.7, left=1.25)
def arms(axes: Axes, results: dict[str, tuple[float, float, float]]) -> None:
    """For each arm, its NDCG@20 and the ends of its interval. The first is the plain one."""
    axes.axvline(next(iter(results.values()))[0], color=_GREY, linestyle="--", linewidth=1)
    for place, (name, (value, low, high)) in enumerate(results.items()):
        colour = _BLUE if name == "Cleaned" else _INK
        axes.plot([low, high], [place, place], color=colour, linewidth=2)
        axes.plot(value, place, "o", color=colour)
        axes.annotate(
            f"{value:.4f}",
            (value, place),
            (0, 6),
            textcoords="offset points",
            ha="center",
            color=colour,
            bbox=_BLANK,
        )
    axes.set_yticks(range(len(results)), list(results))
    axes.set(ylim=(len(results) - 0.5, -0.8), xlabel="Test NDCG@20 (higher is better)")
    axes.margins(x=0.12)
    axes.xaxis.set_major_locator(_ticks(4))


@_chart(1.9, left=1.4)
def categories(axes: Axes, spread: dict[str, Any]) -> None:
    places = range(len(spread["counts"]))
    for values, colour in ((spread["counts"], _GREY), (spread["covered"], _BLUE)):
        axes.barh(places, values, color=colour)
    labels = ("".join(sign if sign.isprintable() else " " for sign in each[:18]) for each in spread["labels"])
    axes.set_yticks(places, labels)
    axes.invert_yaxis()
    axes.xaxis.set(major_locator=_ticks(4, integer=True), major_formatter=EngFormatter(sep=""))
    axes.set_xlabel(spread["unit"].capitalize())


def _along(axes: Axes, low: float, high: float, logarithmic: bool) -> None:
    if logarithmic:
        axes.set_xscale("symlog", linthresh=1, linscale=0.4)
        axes.xaxis.set_minor_locator(NullLocator())
        axes.set_xlim(low, high)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    else:
        axes.xaxis.set(
            major_locator=_ticks(5), major_formatter=FuncFormatter(lambda value, _: f"{value:.6g}")
        )


@_chart(1.9)
def curve(axes: Axes, points: Curve, spread: dict[str, Any] | None, label: str) -> None:
    """Behind it, on no scale, is where the pairs lie."""
    (xs, factors), edges = np.array(points).T, spread["edges"] if spread else []
    low, high, top = min([xs[0], *edges[:1]]), max([xs[-1], *edges[-1:]]), max(factors.max(), 1)
    if spread:
        axes.stairs(np.array(spread["counts"]) * (top / max(spread["counts"])), edges, fill=True, color=_PALE)
    # On a logarithmic axis the straight pieces bend.
    across = np.concatenate([np.linspace(*ends, 24) for ends in pairwise([low, *xs, high])])
    axes.plot(across, np.interp(across, xs, factors), color=_BLUE)
    axes.plot(xs, factors, "o", color=_BLUE, markersize=4, clip_on=False)
    _along(axes, low, high, bool(spread and spread["logarithmic"]))
    axes.set(xlabel=label, ylabel="Factor", ylim=(0, top * 1.06))
    axes.yaxis.set_major_locator(_ticks(3))


@_chart(1.9, bottom=0.3, top=0.25)
def histogram(axes: Axes, spread: dict[str, Any]) -> None:
    counts, covered = spread["counts"], spread["covered"]
    edges, threshold = np.array(spread["edges"]), spread["threshold"]
    for values, colour in ((counts, _GREY), (covered, _BLUE)):
        axes.stairs(values, edges, fill=True, color=colour)
    _along(axes, edges[0], edges[-1], spread["logarithmic"])
    if threshold is not None and edges[0] <= threshold <= edges[-1]:
        axes.axvline(threshold, color=_INK, linestyle="--", linewidth=1.2)
        text = f"threshold {format_number(round_significant(threshold, 4))}"
        axes.annotate(text, (threshold, 1.03), xycoords=("data", "axes fraction"), ha="center")
    axes.yaxis.set(major_locator=_ticks(3, integer=True), major_formatter=EngFormatter(sep=""))
    axes.set_ylabel(spread["unit"].capitalize())


@_chart(2.2, bottom=0.62)
def mean_weight(axes: Axes, groups: Sequence[dict[str, Any]], label: str, top: float) -> None:
    names = [
        f"{each['least']:,}" + f"\N{EN DASH}{each['most']:,}" * (each["most"] > each["least"])
        for each in groups
    ]
    means = [1 - each["removed"] for each in groups]
    axes.bar_label(
        axes.bar(range(len(groups)), means, color=_BLUE),
        [format_number(round_significant(mean, 2)) for mean in means],
        padding=2,
    )
    axes.set_xticks(
        range(len(groups)),
        [name.replace("\N{EN DASH}", "\N{EN DASH}\n") if len(name) > 8 else name for name in names],
    )
    axes.set(xlabel=label, ylabel="Mean weight", ylim=(0, top * 1.2))
    axes.yaxis.set_major_locator(_ticks(3))


@_chart(2.3, left=0.8)
def search(axes: Axes, scores: dict[int, float], kept: Sequence[int], last: int) -> None:
    """Validation NDCG@20 by action. Actions that kept a change are marked with their numbers."""
    values = list(scores.values())
    axes.step([*scores, last], [*values, values[-1]], where="post", color=_INK, linewidth=1.3)
    axes.plot(list(scores), values, "o", color=_GREY, markersize=4)
    for number in kept:
        axes.plot(number, scores[number], "o", color=_BLUE)
        axes.annotate(
            str(number),
            (number, scores[number]),
            (0, 6),
            textcoords="offset points",
            ha="center",
            color=_BLUE,
        )
    axes.set(xlabel="Action", ylabel="Validation NDCG@20")
    axes.margins(y=0.2)
    axes.xaxis.set_major_locator(_ticks(6, integer=True))
    axes.yaxis.set_major_locator(_ticks(4))
