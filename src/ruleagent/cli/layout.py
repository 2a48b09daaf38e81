"""The tables, lists of rules and sparklines that several commands print."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

from rich.table import Table
from rich.text import Text

from ruleagent.cli.terminal import console, plain

if TYPE_CHECKING:
    from ruleagent import Rule

_BARS = "▁▂▃▄▅▆▇█"
# These keep a curve to about one line of a terminal.
_MAX_CURVE_POINTS, _SPARKLINE_WIDTH = 5, 9

_Curve = Sequence[Sequence[float]]


def print_table(headings: Iterable[str], rows: Iterable[Iterable[object]], text_columns: int = 1) -> None:
    """Prints a table whose first `text_columns` are aligned left, and the rest right. None is left blank."""
    table = Table(box=None, pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(plain(heading), justify="left" if index < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*(plain("" if cell is None else cell) for cell in row))
    console().print(table)


def rule_list(texts: dict[str, Text]) -> Table:
    """A grid of rule IDs in bold, each with its text beside it, which wraps with a hanging indent."""
    grid = Table.grid(padding=(0, 1, 0, 0))
    for rule_id, text in texts.items():
        grid.add_row(plain(rule_id, "bold"), text)
    grid.columns[-1].overflow = "fold"
    return grid


def describe_rule(rule: "Rule") -> Text:
    """A rule's label, and beneath it a line with its condition, its factor and its kind."""
    parts = [plain(rule.when, "cyan")] if rule.when else []
    if rule.weight is not None:
        parts.append(plain(f"-> weight {rule.weight:g}"))
    if rule.by is not None:
        parts.append(plain("by ") + plain(rule.by, "cyan"))
    if rule.curve is not None:
        parts.append(plain(describe_curve(rule.curve)))
    if rule.half_life is not None:
        floor = f", floor {rule.floor:g}" if rule.floor else ""
        parts.append(plain(f"{decay_sparkline(rule.floor)} half-life {rule.half_life:.15g}{floor}".lstrip()))
    if parts and rule.kind != "noisy":
        parts.append(plain(f"[{rule.kind}]", "magenta"))
    return Text("\n").join(filter(None, (plain(rule.label, "bold"), Text(" ").join(parts))))


def describe_curve(curve: _Curve) -> str:
    """A curve on one line, as `█▆▄▂ 1 at 0, 0.5 at 30`. A long one keeps its ends, middle and extremes."""
    shown = list(range(len(curve)))
    if len(curve) > _MAX_CURVE_POINTS:
        extremes = (extreme(shown, key=lambda place: curve[place][1]) for extreme in (min, max))
        shown = sorted({0, len(curve) // 2, len(curve) - 1, *extremes})
    text = ", ".join(f"{curve[place][1]:g} at {curve[place][0]:.15g}" for place in shown)
    text += f" ({len(curve)} points in all)" * (len(shown) < len(curve))
    return f"{sparkline(curve)} {text}".lstrip()


def decay_sparkline(floor: float | None) -> str:
    """The sparkline of an exponential decay over its first four half-lives."""
    return sparkline([(step, max(0.5 ** (step / 2), floor or 0)) for step in range(_SPARKLINE_WIDTH)])


def sparkline(curve: _Curve) -> str:
    """A curve's factors as block characters, evenly spaced. Empty where the terminal cannot show those."""
    options = console().options
    if options.ascii_only or options.legacy_windows:
        return ""
    factors = [factor for _, factor in curve]
    steps, top = max((_SPARKLINE_WIDTH - 1) // (len(factors) - 1), 1), max(*factors, 1)
    heights = [one + (two - one) * step / steps for one, two in pairwise(factors) for step in range(steps)]
    heights = [*heights[:: len(heights) // (2 * _SPARKLINE_WIDTH) + 1], factors[-1]]
    return "".join(_BARS[round(height / top * (len(_BARS) - 1))] for height in heights)
