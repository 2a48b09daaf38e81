"""A log's cells as they were given, before any column has a meaning."""

from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa


@dataclass(frozen=True)
class RawTable:
    cells: pa.Table
    name: str
    # From a text file: every cell is text, exactly as written.
    from_text: bool = False
    has_header: bool = True
    decimal_comma: bool = False
    # Rows that could not be split into the table's columns, with the reason.
    malformed: dict[int, str] = field(default_factory=dict)
    # The caller's pandas or Polars frame, so that results go back in the same kind.
    frame: Any = None
    notes: tuple[str, ...] = ()
