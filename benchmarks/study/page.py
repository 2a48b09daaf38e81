"""Writing stored results into docs/study.md. The prose around each table is left as it is."""

import re
from pathlib import Path

from study.plan import EXPERIMENTS, TIMED
from study.plots import draw_all
from study.store import Row, read_rows
from study.tables import tables

PAGE = Path(__file__).parents[2] / "docs" / "study.md"
PLOTS = PAGE.with_name("plots")
_PLACE = re.compile(r"(<!-- table: ([^>]*) -->\n).*?(<!-- end -->)", re.DOTALL)


def stored(results: Path) -> tuple[list[Row], list[Row]]:
    """The timed runs stand apart, as their plain arm is not that of the others."""
    rows = [row for name in EXPERIMENTS if name != TIMED for row in read_rows(results, name)]
    return rows, read_rows(results, TIMED)


def filled(text: str, results: Path) -> str:
    made = tables(*stored(results))
    if missing := made.keys() ^ {name for _, name, _ in _PLACE.findall(text)}:
        raise ValueError(f"The page and the tables disagree on: {', '.join(sorted(missing))}.")
    return _PLACE.sub(lambda found: f"{found[1]}{made[found[2]]}\n{found[3]}", text)


def write_page(results: Path) -> None:
    PAGE.write_text(filled(PAGE.read_text("utf-8"), results), "utf-8")
    draw_all(*stored(results), PLOTS)
