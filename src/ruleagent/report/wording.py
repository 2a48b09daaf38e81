"""Text helpers that the report shares with the terminal and with notebooks."""

import re
from collections.abc import Iterable, Sequence
from html import escape

from ruleagent.core.errors import shell_quoted
from ruleagent.core.settings import horizon_in_seconds
from ruleagent.report import Json

_CELL_STYLE = "text-align: left; vertical-align: top"


def objective_flags(settings: Json) -> list[str]:
    """The run's `--repeats`, `--value` and `--candidates` flags, as they would be typed."""
    named = [name for name in ("value", "candidates") if settings[name]]
    flags = [f"--{name} {shell_quoted(settings[name])}" for name in named]
    return ["--repeats"] * bool(settings["repeats"]) + flags


def describe_served(summary: Json) -> str | None:
    """What `recommend` serves: the model, a popularity list or a blend. None if the run does not say."""
    if (served := summary["arms"].get("served")) is None:
        return None
    listed, share = summary["arms"][served["list"]]["model"].replace("_", "-"), served["share"]
    if share in (0, 1):
        return f"the {listed} list alone" if share else "the model alone"
    return f"a blend of {1 - share:.0%} model and {share:.0%} {listed} list"


def window_dates(windows: list[Json]) -> list[str]:
    """Each test window's cutoff date, with the time of day only if two share a date."""
    cutoffs = [window["cutoff"] for window in windows]
    length = 10 if len({cutoff[:10] for cutoff in cutoffs}) == len(cutoffs) else 16
    return [cutoff[:length].replace("T", " ") for cutoff in cutoffs]


def signed_percent(gain: float | None) -> str:
    """A gain as a signed percentage, or `n/a` where what it is over scored 0."""
    return "n/a" if gain is None else f"{gain:+.0%}".replace("-0%", "+0%")


def percent(share: float) -> str:
    """A share as a percentage, which is rounded to 0% or 100% only if it is so."""
    if 0 < share < 0.0005 or 0.9995 <= share < 1:
        return "under 0.1%" if share < 0.5 else "over 99.9%"
    return f"{share:.1%}".replace(".0%", "%")


def spoken_horizon(horizon: str) -> str:
    """A horizon such as `7d` in words."""
    hours = horizon_in_seconds(horizon) / 3600
    amount, unit = (hours, "hour") if hours % 24 else (hours / 24, "day")
    return f"{amount:g} {unit}{'s' * (amount != 1)}"


def bare_id(cell: str) -> str:
    """An ID without the ".0" that it got from being stored as a floating-point number."""
    return re.sub(r"^(\d+)\.0$", r"\1", cell)


def with_bare_ids(sentence: str) -> str:
    """A sentence of the audit, with the users and items that it names as `bare_id` gives them."""
    return re.sub(r"\b((?:[Uu]ser|[Ii]tem) \d+)\.0\b(?!\.\d)", r"\1", sentence)


def shortened(text: str, length: int) -> str:
    """The text cut to at most `length` characters, ending in an ellipsis if it was cut."""
    return text if len(text) <= length else text[: length - 1] + "…"


def printable(text: str, length: int) -> str:
    """The text with unprintable characters replaced by spaces, cut to at most `length`."""
    return shortened("".join(sign if sign.isprintable() else " " for sign in text), length)


def without_middle(text: str, length: int) -> str:
    """The text cut to `length` by an ellipsis in its middle, as names often differ only at the end."""
    return text if len(text) <= length else f"{text[: length // 2]}…{text[length // 2 + 1 - length :]}"


def html_table(rows: Iterable[Sequence[object]], headings: Sequence[str] = ()) -> str:
    """A small HTML table for a notebook, with cells escaped. Without `headings`, first cells head rows."""

    def line(cells: Sequence[object], heads: int) -> str:
        html = ""
        for place, cell in enumerate(cells):
            tag, text = "th" if place < heads else "td", "" if cell is None else escape(str(cell))
            html += f'<{tag} style="{_CELL_STYLE}">{text}</{tag}>'
        return html

    head = f"<thead><tr>{line(headings, len(headings))}</tr></thead>" if headings else ""
    body = "".join(f"<tr>{line(row, 0 if headings else 1)}</tr>" for row in rows)
    # Jupyter would set what lies between two dollar signs as mathematics.
    return f'<table class="tex2jax_ignore mathjax_ignore">{head}<tbody>{body}</tbody></table>'
