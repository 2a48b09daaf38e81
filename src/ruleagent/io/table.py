"""A log's cells as they were given, before any column has a meaning."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.core.arrays import Ints
from ruleagent.core.errors import InputError

MOST_COLUMNS = 5000


@dataclass(frozen=True, eq=False)
class RawTable:
    cells: pa.Table
    name: str
    # From a text file: every cell is text, exactly as written.
    from_text: bool = False
    has_header: bool = True
    # Semicolons separate its cells, which hints at decimal commas.
    semicolons: bool = False
    # A column that it lacks is merely empty, as in JSON.
    loose: bool = False
    # Rows that could not be split into the table's columns, with the cause.
    malformed: dict[int, str] = field(default_factory=dict)
    # For a text file, the line on which each row starts.
    lines: Ints | None = None
    # For a piece of a file, the rows of that file before it.
    first_row: int = 0
    # For several files, the first row and the name of each.
    parts: tuple[tuple[int, str], ...] = ()
    # The caller's pandas or Polars frame, so that results go back in the same kind.
    frame: Any = None
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check_width(self.cells.num_columns, self.name)

    def place(self, row: int) -> str:
        return str(self.places(np.array([row]))[0])

    def places(self, rows: Ints) -> pa.Array:
        """Where a person would find these rows."""
        starts = np.array([-self.first_row, *(start for start, _ in self.parts[1:])])
        part = np.searchsorted(starts, rows, side="right") - 1
        endings = pa.array([f" of {name}" for _, name in self.parts] or [""]).take(part)
        word, numbers = (
            ("row ", rows - starts[part] + 1) if self.lines is None else ("line ", self.lines[rows])
        )
        return pc.binary_join_element_wise(word, pa.array(numbers).cast(pa.string()), endings, "")


def check_width(columns: int, name: str) -> None:
    if columns > MOST_COLUMNS:
        raise InputError(
            f"{name} has {columns:,} columns, and the limit is {MOST_COLUMNS:,}. "
            "A log has a row for each interaction; a matrix of users by items must be unpivoted first."
        )
