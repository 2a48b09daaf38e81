"""A log's cells as they were given, before any column has a meaning."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.core.arrays import Ints, Mask
from ruleagent.core.errors import InputError, Message, Private
from ruleagent.logs.formats.cells import Encoded, plain_array, with_computable_types

# A file with no header gets names that start so, and keeps them when it is written out again.
DEFAULT_NAMES = ["column1", "column2"]
# A wider table is likelier a matrix of users by items than a log.
_MAX_COLUMNS = 5000

# Each call goes through a log from its start, a piece at a time.
Reader = Callable[[], Iterator["RawTable"]]


@dataclass(frozen=True, eq=False)
class RawTable:
    """A table, or a piece of one, as it was read: its cells, where each row came from, and its format."""

    cells: pa.Table
    name: str
    # For each row, its `line`, `record` or `row`. If any row has one, also its file (`part`) and its `flaw`.
    origins: pa.Table
    # From a text file: every cell is text, exactly as written.
    from_text: bool = False
    has_header: bool = True
    # Semicolons separate its cells, which hints at decimal commas.
    semicolons: bool = False
    # In JSON, a column that one piece lacks is merely empty there.
    from_json: bool = False
    # The caller's pandas or Polars frame, so that results go back in the same kind.
    frame: Any = None
    notes: tuple[str, ...] = ()
    # The columns that were made of records' fields.
    fields: tuple[str, ...] = ()
    _encoded: dict[str, Encoded] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        check_width(self.cells.num_columns, self.name)

    @classmethod
    def of(cls, cells: pa.Table, name: str, first_row: int = 1, frame: Any = None) -> "RawTable":
        """Wraps an Arrow table, and numbers its rows from `first_row`."""
        origins = pa.table({"row": np.arange(len(cells)) + first_row})
        return cls(with_computable_types(cells), name, origins, frame=frame)

    @property
    def column_names(self) -> list[str]:
        return list(self.cells.column_names)

    def column(self, name: str) -> pa.Array:
        return plain_array(self.cells[name])

    def encoded(self, name: str) -> Encoded:
        """A column, dictionary-encoded. This table keeps it for the next reader, and a copy does not."""
        if name not in self._encoded:
            self._encoded[name] = Encoded.of(self.cells[name])
        return self._encoded[name]

    def take(self, rows: Ints) -> "RawTable":
        return replace(self, cells=self.cells.take(rows), origins=self.origins.take(rows))

    @property
    def dotted(self) -> tuple[str, ...]:
        """The columns that have a dot in their own name. In JSON, a dot is taken for nesting."""
        names = () if self.from_json else self.column_names
        return tuple(name for name in names if "." in name and name not in self.fields)

    @property
    def flaws(self) -> pa.Array:
        """For each row, how it is malformed, such as "wrong number of cells". Null for a well-formed row."""
        found = "flaw" in self.origins.column_names
        return self.origins["flaw"].combine_chunks() if found else pa.nulls(len(self.cells), pa.string())

    @property
    def well_formed(self) -> Mask:
        found = "flaw" in self.origins.column_names
        return np.asarray(self.flaws.is_null()) if found else np.ones(len(self.cells), bool)

    def location(self, row: int) -> Message:
        """Where a row is in the input, for a message. The file is private: a partition's name is a cell."""
        where, of, part = str(self.locations(np.array([row]))[0]).partition(" of ")
        return Message(where, of, Private(part)) if part else Message(where)

    def locations(self, rows: Ints) -> pa.Array:
        """Where each of these rows is in the input, as text such as "line 7 of b.csv"."""
        origins = self.origins.take(rows)
        part = ["of", origins["part"].cast(pa.string())] if "part" in origins.column_names else []
        words = (origins.column_names[0], origins[0].cast(pa.string()), *part)
        return pc.binary_join_element_wise(*words, " ").combine_chunks()


def concat_pieces(pieces: Sequence[RawTable]) -> RawTable:
    """One table from the pieces that a log was read in, with each of their notes once."""
    return replace(
        pieces[0],
        cells=unify(pa.concat_tables, [piece.cells for piece in pieces]),
        origins=unify(pa.concat_tables, [piece.origins for piece in pieces]),
        notes=tuple(dict.fromkeys(note for piece in pieces for note in piece.notes)),
    )


def unify(combine: Callable[..., Any], parts: list[Any]) -> Any:
    """Combines Arrow tables or schemas into one, widening each column to a type that holds all its parts."""
    problem = "The parts of the log disagree on a column's type"
    with as_input_error(pa.ArrowException, problem, "Make them agree"):
        return combine(parts, promote_options="permissive") if len(parts) > 1 else parts[0]


def check_width(columns: int, name: str) -> None:
    """Refuses a table that has too many columns to be a log."""
    if columns > _MAX_COLUMNS:
        raise InputError(
            f"{name} has {columns:,} columns, and the limit is {_MAX_COLUMNS:,}. "
            "A log has a row for each interaction; a matrix of users by items must be unpivoted first."
        )


@contextmanager
def as_input_error(errors: Any, problem: str, remedy: str) -> Iterator[None]:
    """Raises a library's `errors` as `InputError`. Their own text is private, as it may quote a cell."""
    try:
        yield
    except errors as error:
        raise InputError(f"{problem} (", Private(str(error)), f"). {remedy}.") from None
