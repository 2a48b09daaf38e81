"""A log's cells as they were given, before any column has a meaning."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.core.arrays import Ints
from ruleagent.core.errors import InputError, Message, Private
from ruleagent.logs.formats.cells import with_plain_types

MOST_COLUMNS = 5000


@dataclass(frozen=True, eq=False)
class RawTable:
    cells: pa.Table
    name: str
    # For each row, its `line` or its `row`. If any has one, also its `part` and the `flaw` in its form.
    origins: pa.Table
    # From a text file: every cell is text, exactly as written.
    from_text: bool = False
    has_header: bool = True
    # Semicolons separate its cells, which hints at decimal commas.
    semicolons: bool = False
    # A column that it lacks is merely empty, as in JSON.
    loose: bool = False
    # The caller's pandas or Polars frame, so that results go back in the same kind.
    frame: Any = None
    notes: tuple[str, ...] = ()
    # The columns that were made of records' fields.
    fields: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check_width(self.cells.num_columns, self.name)

    @classmethod
    def of(cls, cells: pa.Table, name: str, first_row: int = 1, **facts: Any) -> "RawTable":
        origins = pa.table({"row": np.arange(len(cells)) + first_row})
        return cls(with_plain_types(cells), name, origins, **facts)

    def take(self, rows: Ints) -> "RawTable":
        return replace(self, cells=self.cells.take(rows), origins=self.origins.take(rows))

    @property
    def dotted(self) -> tuple[str, ...]:
        """The columns that have a dot in their own name. In JSON, a dot is taken for nesting."""
        return tuple(
            name
            for name in self.cells.column_names
            if "." in name and not self.loose and name not in self.fields
        )

    @property
    def flaws(self) -> pa.Array:
        found = "flaw" in self.origins.column_names
        return self.origins["flaw"].combine_chunks() if found else pa.nulls(len(self.cells), pa.string())

    def place(self, row: int) -> Message:
        """A part's name is private, as that of a partition holds a cell."""
        where, of, part = str(self.places(np.array([row]))[0]).partition(" of ")
        return Message(where, of, Private(part)) if part else Message(where)

    def places(self, rows: Ints) -> pa.Array:
        """Where a person would find these rows."""
        origins = self.origins.take(rows)
        part = ["of", origins["part"].cast(pa.string())] if "part" in origins.column_names else []
        words = (origins.column_names[0], origins[0].cast(pa.string()), *part)
        return pc.binary_join_element_wise(*words, " ").combine_chunks()


# Each call goes through a log from its start, a piece at a time.
Reader = Callable[[], Iterator[RawTable]]


def joined(pieces: Sequence[RawTable]) -> RawTable:
    return replace(
        pieces[0],
        cells=of_parts(pa.concat_tables, [piece.cells for piece in pieces]),
        origins=of_parts(pa.concat_tables, [piece.origins for piece in pieces]),
        notes=tuple(dict.fromkeys(note for piece in pieces for note in piece.notes)),
    )


def of_parts(unite: Callable[..., Any], parts: list[Any]) -> Any:
    """Tables or schemas as one, in the types that hold them all."""
    try:
        return unite(parts, promote_options="permissive") if len(parts) > 1 else parts[0]
    except pa.ArrowException as error:
        raise InputError(
            "The parts of the log disagree on a column's type (", Private(str(error)), "). Make them agree."
        ) from None


def check_width(columns: int, name: str) -> None:
    if columns > MOST_COLUMNS:
        raise InputError(
            f"{name} has {columns:,} columns, and the limit is {MOST_COLUMNS:,}. "
            "A log has a row for each interaction; a matrix of users by items must be unpivoted first."
        )
