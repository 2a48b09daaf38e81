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

from ruleagent.core.errors import InputError, Message, Private, listed
from ruleagent.logs.formats.containers import delta_reader, file_reader
from ruleagent.logs.formats.frames import frame_to_arrow, snapshot
from ruleagent.logs.formats.table import RawTable, Reader, joined

SOURCE_FILE_COLUMN = "source_file"
PIECE_ROWS, PIECE_BYTES = 500_000, 32_000_000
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
    return joined(list(open_log(source)()))


def open_log(source: Source) -> Reader:
    """However often it is read, each file's encoding and layout are settled once."""
    if not isinstance(source, str | os.PathLike):
        table = RawTable.of(frame_to_arrow(source), "the data frame", frame=snapshot(source))
        return partial(_in_pieces, [table], table.name)
    path = Path(source).expanduser()
    files = source_files(source)
    if path.is_dir() and _table_format(path) == "Delta":
        read = delta_reader(path)
        return lambda: _in_pieces(read(), path.name)
    root = (
        path.absolute()
        if path.is_dir()
        else Path(os.path.commonpath([each.absolute().parent for each in files]))
    )
    if files != [path]:
        _refuse_parts_of_tables(files)
    sidecars = _sidecars(files)
    files, name = [file for file in files if file not in sidecars], path.name or root.name
    files = [file for file in files if file.stat().st_size] or files
    left = sorted(each.name for each in (_parts_in(path) if path.is_dir() else ()) if each.is_dir())
    others = sorted({each.name for each in sidecars})[:8]
    notes = [
        Message(before, listed(names, None), after)
        for before, names, after in (
            ("Passed over the folder(s) ", left, ". A glob with ** enters them."),
            ("Passed over ", others, ", as no part of the log."),
        )
        if names
    ]
    reader_of = cache(file_reader)

    def parts() -> Iterator[RawTable]:
        first = None
        for file in files:
            folders = file.absolute().relative_to(root).parent.parts
            for piece in filter(lambda piece: len(piece.origins), reader_of(file)()):
                part = _with_partitions(piece, folders)
                _require_alike(part, first := first or part.take(pa.array([], pa.int64())))
                part = _as_part_of(part, name) if len(files) > 1 or piece.name != file.name else part
                yield replace(part, notes=(*part.notes, *notes))

    return lambda: _in_pieces(parts(), name)


def _in_pieces(parts: Iterable[RawTable], name: str) -> Iterator[RawTable]:
    waiting, rows, size, found = list[RawTable](), 0, 0, False
    for part in filter(lambda part: len(part.cells), parts):
        waiting.append(part)
        rows, size, found = rows + len(part.cells), size + part.cells.nbytes, True
        if rows >= PIECE_ROWS or size >= PIECE_BYTES:
            yield joined(waiting)
            waiting, rows, size = [], 0, 0
    if not found:
        raise InputError(f"There are no rows in {name}. A log needs a row for each interaction.")
    if waiting:
        yield joined(waiting)


def source_files(source: Source) -> list[Path]:
    """None for a frame."""
    if not isinstance(source, str | os.PathLike):
        return []
    if not os.fspath(source).strip():
        raise InputError("A path is empty, as from a variable that is not set. Name a file, or leave it out.")
    path = Path(source).expanduser()
    if path.is_dir():
        found = list(path.rglob("*")) if _table_format(path) else _parts_in(path)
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


def _table_format(folder: Path) -> str | None:
    return next((name for name, mark in _TABLE_FORMATS.items() if any(folder.glob(mark))), None)


def _refuse_parts_of_tables(files: list[Path]) -> None:
    for folder in dict.fromkeys(parent for file in files for parent in file.absolute().parents):
        if name := _table_format(folder):
            remedy = "Pass that folder itself" if name == "Delta" else "Export its rows as Parquet"
            raise InputError(
                f"{folder} holds a table of the {name} format, whose files include deleted rows. {remedy}."
            )


def _sidecars(files: list[Path]) -> set[Path]:
    endings = _BESIDE_COLUMNAR if any(file.suffix in _COLUMNAR for file in files) else ()
    found = {file for file in files if re.search(_SIDECAR, file.name.lower()) or file.suffix in endings}
    return found if len(found) < len(files) else set()


def _with_partitions(part: RawTable, folders: tuple[str, ...]) -> RawTable:
    cells = part.cells
    for key, equals, value in (folder.partition("=") for folder in folders):
        if equals and key not in cells.column_names:
            cell = pa.scalar(None if value == _NULL_PARTITION else unquote(value), pa.string())
            cells = cells.append_column(key, pa.repeat(cell, cells.num_rows))
    return replace(part, cells=cells, name="/".join((*folders, part.name)))


def _as_part_of(part: RawTable, log_name: str) -> RawTable:
    cells, names = part.cells, pa.repeat(part.name, len(part.cells))
    if SOURCE_FILE_COLUMN not in cells.column_names:
        cells = cells.append_column(SOURCE_FILE_COLUMN, names)
    return replace(
        part,
        cells=cells,
        name=log_name,
        origins=part.origins.append_column("part", names.dictionary_encode()),
    )


def _named(part: RawTable) -> str | Private:
    return Private(part.name) if "=" in part.name else part.name


def _require_alike(part: RawTable, first: RawTable) -> None:
    for name, count in Counter(part.cells.column_names).most_common(1):
        if count > 1:
            raise InputError(_named(part), f" has {count} columns named {name!r}. Give each its own name.")
    alike = set(part.cells.column_names) == set(first.cells.column_names) or (part.loose and first.loose)
    if not alike or part.from_text != first.from_text:
        raise InputError(
            _named(part),
            " and ",
            _named(first),
            " differ in their columns or their format. "
            "Pass parts of one log only, with a glob such as 'logs/*.csv'.",
        )
