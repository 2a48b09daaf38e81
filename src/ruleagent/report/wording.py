"""Text helpers that the report shares with the terminal and with notebooks."""

from collections.abc import Iterable, Sequence
from html import escape

from ruleagent.core.errors import shell_quoted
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


def window_gain(window: Json) -> str:
    """A test window's gain as a signed percentage, or `n/a` where the plain model scored 0."""
    return "n/a" if window["gain"] is None else f"{window['gain']:+.0%}"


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
