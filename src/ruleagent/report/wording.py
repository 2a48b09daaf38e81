"""Text of any length and origin, made fit for a line of the page; and the words that the terminal shares."""

from collections.abc import Iterable, Sequence
from html import escape

from ruleagent.core.errors import shell_quoted
from ruleagent.report import Json


def objective_flags(settings: Json) -> list[str]:
    """Those that say what counts as a hit, as they would be typed."""
    named = [name for name in ("value", "candidates") if settings.get(name)]
    flags = [f"--{name} {shell_quoted(settings[name])}" for name in named]
    return ["--repeats"] * bool(settings.get("repeats")) + flags


def on_served(summary: Json) -> str | None:
    if (served := summary["arms"].get("served")) is None:
        return None
    listed, share = summary["arms"][served["list"]]["model"].replace("_", "-"), served["share"]
    if share in (0, 1):
        return f"the {listed} list alone" if share else "the model alone"
    return f"a blend of {1 - share:.0%} model and {share:.0%} {listed} list"


def window_dates(windows: list[Json]) -> list[str]:
    """Each one's cutoff, with the time of day only where two share a date."""
    cutoffs = [window["cutoff"] for window in windows]
    length = 10 if len({cutoff[:10] for cutoff in cutoffs}) == len(cutoffs) else 16
    return [cutoff[:length].replace("T", " ") for cutoff in cutoffs]


def window_gain(window: Json) -> str:
    """There is none where the plain model scored 0."""
    return "n/a" if window["gain"] is None else f"{window['gain']:+.0%}"


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def printable(text: str, length: int) -> str:
    return shortened("".join(sign if sign.isprintable() else " " for sign in text), length)


def without_middle(text: str, length: int) -> str:
    """Names that begin alike often end differently."""
    return text if len(text) <= length else f"{text[: length // 2]}…{text[length // 2 + 1 - length :]}"


# MERGED Small tables for a notebook. Every cell is escaped.

_STYLE = "text-align: left; vertical-align: top"


def html_table(rows: Iterable[Sequence[object]], headings: Sequence[str] = ()) -> str:
    """Without `headings`, each row's first cell heads it."""

    def line(cells: Sequence[object], heads: int) -> str:
        tags = ("th" if place < heads else "td" for place in range(len(cells)))
        texts = ("" if cell is None else escape(str(cell)) for cell in cells)
        return "".join(
            f'<{tag} style="{_STYLE}">{text}</{tag}>' for tag, text in zip(tags, texts, strict=True)
        )

    head = f"<thead><tr>{line(headings, len(headings))}</tr></thead>" if headings else ""
    body = "".join(f"<tr>{line(row, 0 if headings else 1)}</tr>" for row in rows)
    # Jupyter would set what lies between two dollar signs as mathematics.
    return f'<table class="tex2jax_ignore mathjax_ignore">{head}<tbody>{body}</tbody></table>'
