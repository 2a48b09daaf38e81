"""From a path or a data frame to a table of cells."""

import glob
import os
import re
from collections import Counter
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ruleagent.data.delimited import read_delimited
from ruleagent.data.frames import frame_to_arrow, snapshot
from ruleagent.data.json_lines import read_json_lines
from ruleagent.data.table import RawTable
from ruleagent.data.text import decode, read_bytes
from ruleagent.data.workbook import read_workbook
from ruleagent.errors import InputError

SOURCE_FILE_COLUMN = "source_file"
# The first bytes of xlsx and of xls.
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")

# A path, a folder or glob of parts, or a pandas, Polars or Arrow table.
Source = Any


def read_table(source: Source) -> RawTable:
    if isinstance(source, str | os.PathLike):
        table = _read_path(Path(source).expanduser())
    else:
        table = RawTable(frame_to_arrow(source), "the data frame", frame=snapshot(source))
    if table.cells.num_rows == 0:
        raise InputError(f"There are no rows in {table.name}. A log needs a row for each interaction.")
    return table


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


def _read_path(path: Path) -> RawTable:
    files = source_files(path)
    if files == [path]:
        return _joined(_read_file(path), path.name)
    root = (
        path.absolute()
        if path.is_dir()
        else Path(os.path.commonpath([each.absolute().parent for each in files]))
    )
    parts = []
    for file in [file for file in files if file.stat().st_size] or files:
        folders = file.absolute().relative_to(root).parent.parts
        for part in _read_file(file):
            cells = part.cells
            for key, equals, value in (folder.partition("=") for folder in folders):
                if equals and key not in cells.column_names:
                    cells = cells.append_column(key, pa.repeat(unquote(value), cells.num_rows))
            parts.append(replace(part, cells=cells, name="/".join((*folders, part.name))))
    table = _joined(parts, path.name or root.name)
    if folders_left := [each.name for each in (_parts_in(path) if path.is_dir() else ()) if each.is_dir()]:
        note = f"Passed over the folder(s) {', '.join(sorted(folders_left))}. A glob with ** enters them."
        return replace(table, notes=(*table.notes, note))
    return table


def _read_file(path: Path) -> list[RawTable]:
    try:
        tables = _tables_in(read_bytes(path), path)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{path} cannot be read ({error}). Check the file and its permissions.") from None
    for name, count in Counter(tables[0].cells.column_names).most_common(1):
        if count > 1:
            raise InputError(f"{path} has {count} columns named {name!r}. Give each its own name.")
    return tables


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


def _joined(parts: list[RawTable], name: str) -> RawTable:
    first, tables = parts[0], []
    if len(parts) == 1:
        return first
    for part in parts:
        cells = part.cells
        alike = set(cells.column_names) == set(first.cells.column_names) or (part.loose and first.loose)
        if not alike or part.from_text != first.from_text:
            raise InputError(
                f"{part.name} and {first.name} differ in their columns or their format. "
                "Pass parts of one log only, with a glob such as 'logs/*.csv'."
            )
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
        notes=tuple(dict.fromkeys(note for part in parts for note in part.notes)),
    )
