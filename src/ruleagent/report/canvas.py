"""Matplotlib figures as images for the page. Nothing can run in an image."""

import base64
import io
import threading
import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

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
