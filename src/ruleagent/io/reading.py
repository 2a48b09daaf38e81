"""From a path or a data frame to a table of cells."""

import glob
import os
import re
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ruleagent.core.errors import InputError
from ruleagent.io import pieces
from ruleagent.io.delimited import read_delimited
from ruleagent.io.frames import frame_to_arrow, snapshot
from ruleagent.io.json_lines import read_json_lines
from ruleagent.io.table import RawTable
from ruleagent.io.text import decode, read_bytes
from ruleagent.io.workbook import read_workbook

SOURCE_FILE_COLUMN = "source_file"
# The first bytes of xlsx and of xls.
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")

# A path, a folder or glob of parts, or a pandas, Polars or Arrow table.
Source = Any


def read_table(source: Source) -> RawTable:
    (table,) = _read(source, whole=True)
    return table


def read_pieces(source: Source) -> Generator[RawTable, None, None]:
    """The rows of `read_table`, a bounded number at a time. A small log is one piece."""
    return _read(source, whole=False)


def _read(source: Source, whole: bool) -> Generator[RawTable, None, None]:
    tables: Iterable[RawTable]
    if isinstance(source, str | os.PathLike):
        tables = _read_path(Path(source).expanduser(), whole)
    else:
        tables = [RawTable(frame_to_arrow(source), "the data frame", frame=snapshot(source))]
    name, found = Path(source).name if isinstance(source, str | os.PathLike) else "the data frame", False
    for table in tables:
        if table.cells.num_rows:
            found = True
            yield table
    if not found:
        raise InputError(f"There are no rows in {name}. A log needs a row for each interaction.")


def source_files(source: Source) -> list[Path]:
    """None for a frame."""
    if not isinstance(source, str | os.PathLike):
        return []
    path = Path(source).expanduser()
    if path.is_dir():
        found = _parts_in(path)
    elif path.exists():
        return [path]
    else:
        found = [Path(match) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207 (may be absolute)
    if files := sorted(part for part in found if part.is_file()):
        return files
    raise InputError(f"There is no file {'in' if path.is_dir() else 'at'} {source}. Check the path.")


def _parts_in(folder: Path) -> list[Path]:
    """Only partitions, such as `day=2024-03-01`, are entered."""
    entries = [entry for entry in folder.iterdir() if not entry.name.startswith((".", "_"))]
    return [
        part
        for each in entries
        for part in (_parts_in(each) if each.is_dir() and "=" in each.name else [each])
    ]


def _read_path(path: Path, whole: bool) -> Iterator[RawTable]:
    files = source_files(path)
    parents = [each.absolute().parent for each in files]
    root = path.absolute() if path.is_dir() else Path(os.path.commonpath(parents))
    files = [file for file in files if file.stat().st_size] or files
    notes: tuple[str, ...] = ()
    if folders_left := [each.name for each in (_parts_in(path) if path.is_dir() else ()) if each.is_dir()]:
        notes = (f"Passed over the folder(s) {', '.join(sorted(folders_left))}. A glob with ** enters them.",)
    first, waiting, rows = None, list[RawTable](), 0
    for file in files:
        for piece in _read_file(file, whole):
            part = _with_partitions(piece, file.absolute().relative_to(root).parent.parts)
            first = first or replace(part, cells=part.cells.schema.empty_table(), lines=None)
            _require_alike(part, first)
            if waiting and not whole and (part.first_row or rows >= pieces.PIECE_ROWS):
                yield _joined(waiting, path.name or root.name, len(files) > 1, notes)
                waiting, rows = [], 0
            waiting.append(part)
            rows += part.cells.num_rows
    if waiting:
        yield _joined(waiting, path.name or root.name, len(files) > 1, notes)


def _with_partitions(part: RawTable, folders: tuple[str, ...]) -> RawTable:
    cells = part.cells
    for key, equals, value in (folder.partition("=") for folder in folders):
        if equals and key not in cells.column_names:
            cells = cells.append_column(key, pa.repeat(unquote(value), cells.num_rows))
    return replace(part, cells=cells, name="/".join((*folders, part.name)))


def _read_file(path: Path, whole: bool) -> Iterator[RawTable]:
    try:
        for table in _tables_in(read_bytes(path), path) if whole else pieces.pieces_of(path, _tables_in):
            for name, count in Counter(table.cells.column_names).most_common(1):
                if count > 1:
                    raise InputError(f"{path} has {count} columns named {name!r}. Give each its own name.")
            yield table
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{path} cannot be read ({error}). Check the file and its permissions.") from None


def _require_alike(part: RawTable, first: RawTable) -> None:
    alike = set(part.cells.column_names) == set(first.cells.column_names) or (part.loose and first.loose)
    if not alike or part.from_text != first.from_text:
        raise InputError(
            f"{part.name} and {first.name} differ in their columns or their format. "
            "Pass parts of one log only, with a glob such as 'logs/*.csv'."
        )


def _tables_in(data: bytes, path: Path) -> list[RawTable]:
    if data.startswith(b"PAR1"):
        return [RawTable(pq.read_table(pa.BufferReader(data)), path.name)]
    if data.startswith(_WORKBOOKS):
        return read_workbook(data, path)
    text, notes = decode(data, path)
    del data
    is_json = re.match(r'\s*(\[\s*)?\{\s*"', text)
    table = read_json_lines(text, path.name) if is_json else read_delimited(text, path.name)
    return [replace(table, notes=(*notes, *table.notes))]


def _joined(parts: list[RawTable], name: str, several_files: bool, notes: tuple[str, ...]) -> RawTable:
    first, tables = parts[0], []
    if len(parts) == 1 and not several_files:
        return replace(first, notes=(*first.notes, *notes))
    for part in parts:
        cells = part.cells
        if SOURCE_FILE_COLUMN not in cells.column_names:
            cells = cells.append_column(SOURCE_FILE_COLUMN, pa.repeat(part.name, cells.num_rows))
        tables.append(cells)
    try:
        cells = pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise InputError(
            f"The parts of {name} disagree on a column's type ({error}). Make them agree."
        ) from None
    starts = list(zip(accumulate((part.cells.num_rows for part in parts), initial=0), parts, strict=False))
    lines = [part.lines for part in parts if part.lines is not None]
    return replace(
        first,
        cells=cells,
        name=name,
        malformed={start + row: cause for start, part in starts for row, cause in part.malformed.items()},
        lines=np.concatenate(lines) if lines else None,
        parts=tuple((start, part.name) for start, part in starts),
        notes=tuple(dict.fromkeys(note for part in parts for note in part.notes)) + notes,
    )
