"""Small tables for a notebook. Every cell is escaped."""

from collections.abc import Iterable, Sequence
from html import escape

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
