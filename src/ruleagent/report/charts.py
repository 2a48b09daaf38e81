"""The report's charts, drawn by Matplotlib. Each is an image, in which nothing can run."""

import base64
import io
import threading
import warnings
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, Concatenate, ParamSpec

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator, NullLocator, PercentFormatter

from ruleagent.data.values import format_number, round_significant

_Arguments = ParamSpec("_Arguments")
_INK, _GREY, _BLUE = "#1f2933", "#b8c2cc", "#1c64c8"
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
    height: float,
) -> Callable[[Callable[Concatenate[Axes, _Arguments], None]], Callable[_Arguments, str]]:
    """Turns a function that draws on axes into one that gives the `src` of an image."""

    def decorate(draw: Callable[Concatenate[Axes, _Arguments], None]) -> Callable[_Arguments, str]:
        @wraps(draw)
        def drawn(*arguments: _Arguments.args, **named: _Arguments.kwargs) -> str:
            with _DRAWING, style.context(["default", _STYLE]), warnings.catch_warnings():
                # The browser's fonts set the text, so a glyph that Matplotlib lacks is no loss.
                warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
                figure, image = Figure(figsize=(_WIDTH, height), layout="tight"), io.BytesIO()
                draw(figure.subplots(), *arguments, **named)
                figure.savefig(
                    image, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
                )
            return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()

        return drawn

    return decorate


@_chart(2.3)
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


@_chart(1.9)
def distribution(axes: Axes, spread: dict[str, Any]) -> None:
    counts, covered = spread["counts"], spread["covered"]
    if "labels" in spread:
        for values, colour in ((counts, _GREY), (covered, _BLUE)):
            axes.barh(range(len(counts)), values, color=colour)
        labels = [
            "".join(sign if sign.isprintable() else " " for sign in label[:18]) for label in spread["labels"]
        ]
        axes.set_yticks(range(len(counts)), labels)
        axes.invert_yaxis()
        axes.xaxis.set(major_locator=_ticks(4, integer=True), major_formatter=EngFormatter(sep=""))
        axes.set_xlabel(spread["unit"].capitalize())
        return
    edges, threshold = np.array(spread["edges"]), spread["threshold"]
    for values, colour in ((counts, _GREY), (covered, _BLUE)):
        axes.stairs(values, edges, fill=True, color=colour)
    if spread["logarithmic"]:
        axes.set_xscale("symlog", linthresh=1, linscale=0.4)
        axes.xaxis.set_minor_locator(NullLocator())
        axes.set_xlim(edges[0], edges[-1])
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    else:
        axes.xaxis.set(
            major_locator=_ticks(5), major_formatter=FuncFormatter(lambda value, _: f"{value:.6g}")
        )
    if threshold is not None and edges[0] <= threshold <= edges[-1]:
        axes.axvline(threshold, color=_INK, linestyle="--", linewidth=1.2)
        text = f"threshold {format_number(round_significant(threshold, 4))}"
        axes.annotate(text, (threshold, 1.03), xycoords=("data", "axes fraction"), ha="center")
    axes.yaxis.set(major_locator=_ticks(3, integer=True), major_formatter=EngFormatter(sep=""))
    axes.set_ylabel(spread["unit"].capitalize())


@_chart(2.2)
def weight_removed(axes: Axes, groups: Sequence[dict[str, Any]], label: str, top: float) -> None:
    names = [
        f"{each['least']:,}" + f"\N{EN DASH}{each['most']:,}" * (each["most"] > each["least"])
        for each in groups
    ]
    shares = [each["removed"] for each in groups]
    axes.bar_label(
        axes.bar(range(len(groups)), shares, color=_BLUE), [f"{share:.0%}" for share in shares], padding=2
    )
    axes.set_xticks(
        range(len(groups)),
        [name.replace("\N{EN DASH}", "\N{EN DASH}\n") if len(name) > 8 else name for name in names],
    )
    axes.set(xlabel=label, ylabel="Weight removed", ylim=(0, max(top, 0.01) * 1.2))
    axes.yaxis.set(major_locator=_ticks(3), major_formatter=PercentFormatter(1))


@_chart(2.3)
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
