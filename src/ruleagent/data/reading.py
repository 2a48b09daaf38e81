"""From a path or a data frame to a table of cells."""

import glob
import os
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ruleagent.data.delimited import read_delimited
from ruleagent.data.frames import frame_to_arrow, snapshot
from ruleagent.data.table import RawTable
from ruleagent.errors import InputError

SOURCE_FILE_COLUMN = "source_file"

# A path, a folder or glob of parts, or a pandas, Polars or Arrow table.
Source = Any


def read_table(source: Source) -> RawTable:
    if isinstance(source, str | os.PathLike):
        table = _join_parts([_read_file(path) for path in source_files(source)], Path(source).name)
    else:
        table = RawTable(frame_to_arrow(source), "the data frame", frame=snapshot(source))
    if table.cells.num_rows == 0:
        raise InputError(f"There are no rows in {table.name}. A log needs a row for each interaction.")
    return table


def source_files(source: str | os.PathLike[str]) -> list[Path]:
    path = Path(source).expanduser()
    if path.is_dir():
        found = [part for part in path.iterdir() if not part.name.startswith((".", "_"))]
    elif path.exists():
        return [path]
    else:
        found = [Path(match) for match in glob.glob(str(path))]  # noqa: PTH207 (the pattern may be absolute)
    if files := sorted(part for part in found if part.is_file()):
        return files
    raise InputError(f"There is no file {'in' if path.is_dir() else 'at'} {source}. Check the path.")


def _read_file(path: Path) -> RawTable:
    try:
        with path.open("rb") as file:
            start = file.read(4)
        if start == b"PAR1":
            table = RawTable(pq.read_table(path, partitioning=None), path.name)
        elif start.startswith((b'{"', b"[{")):
            raise InputError(f"{path} is JSON, which cannot be read. Save it as CSV, TSV or Parquet.")
        else:
            table = read_delimited(path)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{path} cannot be read ({error}). Check the file and its permissions.") from None
    name, count = Counter(table.cells.column_names).most_common(1)[0]
    if count > 1:
        raise InputError(f"{path} has {count} columns named {name!r}. Give each its own name.")
    return table


def _join_parts(parts: list[RawTable], name: str) -> RawTable:
    first = parts[0]
    if len(parts) == 1:
        return first
    tables: list[pa.Table] = []
    malformed: dict[int, str] = {}
    start = 0
    for part in parts:
        if not part.cells.schema.equals(first.cells.schema):
            raise InputError(
                f"{part.name} and {first.name} differ in their columns. Pass parts of one log only."
            )
        cells = part.cells
        if SOURCE_FILE_COLUMN not in cells.column_names:
            cells = cells.append_column(SOURCE_FILE_COLUMN, pa.repeat(part.name, cells.num_rows))
        tables.append(cells)
        malformed |= {start + row: f"{why} in {part.name}" for row, why in part.malformed.items()}
        start += cells.num_rows
    notes = tuple(note for part in parts for note in part.notes)
    return replace(first, cells=pa.concat_tables(tables), name=name, malformed=malformed, notes=notes)
