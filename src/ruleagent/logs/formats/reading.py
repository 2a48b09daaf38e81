"""From a path or a data frame to a table of cells."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from ruleagent.core.errors import InputError, Message, Private, private_list
from ruleagent.logs.formats.containers import delta_reader, file_reader, read_errors_explained
from ruleagent.logs.formats.frames import frame_to_arrow, is_frame_of
from ruleagent.logs.formats.table import RawTable, Reader, concat_pieces

SOURCE_FILE_COLUMN = "source_file"
# A piece ends at either size, which bounds the memory of whatever goes through a log piece by piece.
PIECE_ROWS, _PIECE_BYTES = 500_000, 32_000_000
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
# A table of these formats keeps files that it has deleted. Each is known by what lies in its folder.
_TABLE_FORMATS = {"Delta": "_delta_log", "Hudi": ".hoodie", "Iceberg": "metadata/*.metadata.json"}
# What tools leave beside the parts of a log. Beside columnar parts, so are JSON and text files.
_SIDECAR = (
    r"^(readme|licen[cs]e|schema|metadata)(\.|$)|manifest(\.|$)"
    r"|\.(md|pbtxt|crc|md5|sha\d+|ya?ml|toml|xml|pdf|sql|py|sh)$"
)
_COLUMNAR, _BESIDE_COLUMNAR = (".parquet", ".arrow", ".feather"), (".json", ".txt")

# A path, a folder or glob of parts, or a pandas, Polars or Arrow table.
Source = Any


def read_table(source: Source) -> RawTable:
    """Reads a whole log into memory."""
    return concat_pieces(list(open_log(source)()))


def open_log(source: Source) -> Reader:
    """A reader of a log, piece by piece. However often it is read, each file's layout is detected once."""
    if not isinstance(source, str | os.PathLike):
        # A copy is safe from the caller's later edits.
        frame = source.copy() if is_frame_of("pandas", source) else source
        table = RawTable.of(frame_to_arrow(source), "the data frame", frame=frame)
        return partial(_regroup_into_pieces, [table], table.name)
    path, files = Path(source).expanduser(), source_files(source)
    if path.is_dir() and _lake_table_format(path) == "Delta":
        read = delta_reader(path)
        return lambda: _regroup_into_pieces(read(), path.name)
    parents = [file.absolute().parent for file in files]
    root = path.absolute() if path.is_dir() else Path(os.path.commonpath(parents))
    if files != [path]:
        _refuse_files_of_lake_tables(files)
    notes, sidecars = [], _find_sidecars(files)
    if path.is_dir() and (left := sorted(entry.name for entry in _list_folder(path) if entry.is_dir())):
        folders = private_list(left, None)
        notes.append(Message("Passed over the folder(s) ", folders, ". A glob with ** enters them."))
    if others := sorted({file.name for file in sidecars})[:8]:
        notes.append(Message("Passed over ", private_list(others, None), ", as no part of the log."))
    files, name = [file for file in files if file not in sidecars], path.name or root.name
    files = [file for file in files if file.stat().st_size] or files
    reader_of = cache(file_reader)

    def read_file(file: Path) -> Iterator[RawTable]:
        with read_errors_explained(file):
            yield from (piece for piece in reader_of(file)() if len(piece.origins))

    def read_all_files() -> Iterator[RawTable]:
        first = None
        for file in files:
            for piece in read_file(file):
                part = _add_partition_columns(piece, file.absolute().relative_to(root).parent.parts)
                _require_same_columns(part, first := first or part.take(pa.array([], pa.int64())))
                part = _add_source_file(part, name) if len(files) > 1 or piece.name != file.name else part
                yield replace(part, notes=(*part.notes, *notes))

    return lambda: _regroup_into_pieces(read_all_files(), name)


def _regroup_into_pieces(parts: Iterable[RawTable], name: str) -> Iterator[RawTable]:
    """Concatenates small parts of a log into pieces of a useful size. Refuses a log with no rows."""
    waiting, rows, size, found = list[RawTable](), 0, 0, False
    for part in filter(lambda part: len(part.cells), parts):
        waiting.append(part)
        rows, size, found = rows + len(part.cells), size + part.cells.nbytes, True
        if rows >= PIECE_ROWS or size >= _PIECE_BYTES:
            yield concat_pieces(waiting)
            waiting, rows, size = [], 0, 0
    if not found:
        raise InputError(f"There are no rows in {name}. A log needs a row for each interaction.")
    if waiting:
        yield concat_pieces(waiting)


def source_files(source: Source) -> list[Path]:
    """The files that a path, folder or glob names. Empty for a data frame."""
    if not isinstance(source, str | os.PathLike):
        return []
    if not os.fspath(source).strip():
        raise InputError("A path is empty, as from a variable that is not set. Name a file, or leave it out.")
    path = Path(source).expanduser()
    if path.is_dir():
        found = list(path.rglob("*")) if _lake_table_format(path) else _list_folder(path)
    elif path.exists():
        return [path]
    else:
        found = [Path(match) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207 (may be absolute)
    if files := sorted(part for part in found if part.is_file()):
        return files
    raise InputError(f"There is no file {'in' if path.is_dir() else 'at'} {source}. Check the path.")


def _list_folder(folder: Path) -> list[Path]:
    """A folder's entries, less hidden ones. Only partitions, such as `day=2024-03-01`, are entered."""
    found = []
    for entry in folder.iterdir():
        if not entry.name.startswith((".", "_")):
            found += _list_folder(entry) if entry.is_dir() and "=" in entry.name else [entry]
    return found


def _lake_table_format(folder: Path) -> str | None:
    """Delta, Hudi or Iceberg, if the folder holds a table of that format."""
    return next((name for name, mark in _TABLE_FORMATS.items() if any(folder.glob(mark))), None)


def _refuse_files_of_lake_tables(files: list[Path]) -> None:
    for folder in dict.fromkeys(parent for file in files for parent in file.absolute().parents):
        if name := _lake_table_format(folder):
            remedy = "Pass that folder itself" if name == "Delta" else "Export its rows as Parquet"
            raise InputError(
                f"{folder} holds a table of the {name} format, whose files include deleted rows. {remedy}."
            )


def _find_sidecars(files: list[Path]) -> set[Path]:
    """The files that are no part of the log, such as a README or a checksum."""
    endings = _BESIDE_COLUMNAR if any(file.suffix in _COLUMNAR for file in files) else ()
    found = {file for file in files if re.search(_SIDECAR, file.name.lower()) or file.suffix in endings}
    return found if len(found) < len(files) else set()


def _add_partition_columns(part: RawTable, folders: tuple[str, ...]) -> RawTable:
    """Adds a constant column for each Hive-style folder, `key=value`, that a file lies in."""
    cells = part.cells
    for key, equals, value in (folder.partition("=") for folder in folders):
        if equals and key not in cells.column_names:
            cell = pa.scalar(None if value == _NULL_PARTITION else unquote(value), pa.string())
            cells = cells.append_column(key, pa.repeat(cell, cells.num_rows))
    return replace(part, cells=cells, name="/".join((*folders, part.name)))


def _add_source_file(part: RawTable, log_name: str) -> RawTable:
    """Records each row's file in a column and in its origin, and gives the part the whole log's name."""
    cells, names = part.cells, pa.repeat(part.name, len(part.cells))
    if SOURCE_FILE_COLUMN not in cells.column_names:
        cells = cells.append_column(SOURCE_FILE_COLUMN, names)
    origins = part.origins.append_column("part", names.dictionary_encode())
    return replace(part, cells=cells, name=log_name, origins=origins)


def _require_same_columns(part: RawTable, first: RawTable) -> None:
    """Refuses a file that repeats a column name, or whose columns or format differ from the first file's."""
    # A partition's name holds a cell.
    part_name, first_name = (Private(raw.name) if "=" in raw.name else raw.name for raw in (part, first))
    for name, count in Counter(part.column_names).most_common(1):
        if count > 1:
            raise InputError(part_name, f" has {count} columns named {name!r}. Give each its own name.")
    alike = set(part.column_names) == set(first.column_names) or (part.from_json and first.from_json)
    if not alike or part.from_text != first.from_text:
        remedy = " Pass parts of one log only, with a glob such as 'logs/*.csv'."
        raise InputError(part_name, " and ", first_name, " differ in their columns or their format.", remedy)
