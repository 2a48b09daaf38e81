"""From a path or a data frame to a table of cells. A file's format is told by content, never by name."""

import bz2
import csv
import glob
import gzip
import io
import lzma
import os
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq
from python_calamine import CalamineError, CalamineWorkbook

from ruleagent.core.errors import InputError, Message, Private, empty_log, private_list
from ruleagent.logs.formats.column_names import names_a_role
from ruleagent.logs.formats.delimited import delimited_reader
from ruleagent.logs.formats.frames import frame_to_arrow, is_frame_of
from ruleagent.logs.formats.records import LONGEST_DOCUMENT, json_reader
from ruleagent.logs.formats.table import RawTable, Reader, as_input_error, concat_pieces
from ruleagent.logs.formats.text import LONGEST_LINE, Opener, TextFile, first_bytes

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

# Bounds the memory that reading Parquet takes.
_BATCH_ROWS = 250_000
# Allows for a gzip within a zip, but not for an archive that holds itself.
_MAX_COMPRESSION_LAYERS = 3
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd": partial(pa.input_stream, compression="zstd"),
    rb"\x04\x22\x4d\x18": partial(pa.input_stream, compression="lz4"),
}
_ZIP, _XLS = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_PARQUET, _ARROW_FILE, _ARROW_STREAM = b"PAR1", b"ARROW1\0", b"\xff\xff\xff\xff"
# In any encoding, and perhaps below a comment.
_JSON = re.compile(rb'[\xef\xbb\xbf\xfe\xff\s\0]*((//|#|`).*\s+)?(?P<array>\[[\s\0]*)?\{[\s\0]*"')
# Read as a table of text, some of these would give columns that look right.
_REFUSED_FORMATS = {
    rb"ORC[\0-\x1f]|ORC.{0,8}\0": "an ORC file",
    rb"Obj\x01": "an Avro file",
    rb"SQLite format 3|.{8}DUCK.\0": "a database file",
    rb"\x80[\x02-\x05]": "a pickle",
    rb"\x93NUMPY|\x89HDF": "a NumPy or HDF5 file",
    rb"7z\xbc\xaf|Rar!\x1a|(?s:.{257})ustar[\0 ]": "a tar, 7z or rar archive",
    rb"\s*\[?\{u?'": "not JSON, but Python's dictionaries, with single quotes",
    rb"(\S+ ){3,4}\[\d\d/\w{3}/\d{4}:[^]]+\] \"": "a web server's access log",
    rb"(\xef\xbb\xbf)?\d+:\r?\n": "in the Netflix Prize's format, with each item on a line above its rows",
}
_DAMAGED = (gzip.BadGzipFile, zipfile.BadZipFile, EOFError, zlib.error, lzma.LZMAError)
_UNREADABLE = (OSError, UnicodeError, NotImplementedError, pa.ArrowException)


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
        read = _delta_reader(path)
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
    reader_of = cache(_file_reader)

    def read_file(file: Path) -> Iterator[RawTable]:
        with _read_errors_explained(file):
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


def _file_reader(path: Path) -> Reader:
    """Detects a file's compression, format, encoding and layout, and gives a reader of its rows."""
    opener = _decompressing_opener(path)
    start = first_bytes(opener)
    if start.startswith((_PARQUET, _ARROW_FILE, _ARROW_STREAM)):
        return partial(_read_parquet_or_arrow, opener, start, path.name)
    if start.startswith((_ZIP, _XLS)):
        with opener() as file:
            return _read_workbook(file.read(), path).__iter__
    if other := next((name for mark, name in _REFUSED_FORMATS.items() if re.match(mark, start)), None):
        remedy = "Write it as CSV, JSON or Parquet, with a row for each record."
        raise InputError(f"{path.name} is {other}. {remedy}")
    is_json = _JSON.match(start)
    longest_line = LONGEST_DOCUMENT if is_json and is_json["array"] else LONGEST_LINE
    text = TextFile(opener, path.name, longest_line).detect_encoding()
    return json_reader(text) if is_json else delimited_reader(text)


def _delta_reader(folder: Path) -> Reader:
    """A reader of a Delta table's live rows. Every pass reads the same version, in the same order."""
    # It is slow to load.
    from deltalake import DeltaTable
    from deltalake.exceptions import DeltaError

    with as_input_error(DeltaError, f"The Delta table {folder} cannot be read", "Export it as Parquet"):
        table = DeltaTable(folder).to_pyarrow_dataset()

    def read_live_rows() -> Iterator[RawTable]:
        with _read_errors_explained(folder):
            parts = sorted(table.get_fragments(), key=lambda part: part.path)
            batches = (batch for part in parts for batch in part.to_batches(schema=table.schema))
            yield from _number_batches(batches, folder.name)

    return read_live_rows


@contextmanager
def _read_errors_explained(path: Path) -> Iterator[None]:
    """Raises the errors of a damaged or unreadable file as `InputError`, with its name and a remedy."""
    with (
        as_input_error(_UNREADABLE, f"{path.name} cannot be read", "Check the file and its permissions"),
        as_input_error(_DAMAGED, f"{path.name} is a damaged gzip, zip or workbook", "Export it again"),
    ):
        yield


def _decompressing_opener(path: Path) -> Opener:
    """A function that opens the file and undoes each layer of its compression."""
    # A pipe can be read only once.
    opener: Opener = (lambda: path.open("rb")) if path.is_file() else partial(io.BytesIO, path.read_bytes())
    for _ in range(_MAX_COMPRESSION_LAYERS):
        start = first_bytes(opener)
        unpack = next((unpack for mark, unpack in _DECOMPRESSORS.items() if re.match(mark, start)), None)
        if (unpack := _zip_member_opener(opener, path) if start.startswith(_ZIP) else unpack) is None:
            break
        opener = partial(_open_decompressed, opener, unpack)
    return opener


@contextmanager
def _open_decompressed(opener: Opener, unpack: Callable[[IO[bytes]], Any]) -> Iterator[IO[bytes]]:
    with opener() as packed, unpack(packed) as file:
        yield file


def _zip_member_opener(opener: Opener, path: Path) -> Callable[[Any], Any] | None:
    """A function that opens the one file within a zip. None for a workbook, which is a zip too."""
    with opener() as file, zipfile.ZipFile(file) as archive:
        names = [name for name in archive.namelist() if not re.search(r"(^|/)(\.|__MACOSX|$)", name)]
    if {"[Content_Types].xml", "mimetype"} & {*names}:
        return None
    if len(names) != 1 or archive.getinfo(names[0]).flag_bits & 1:
        held = f"holds {len(names)} files ({', '.join(names[:8])})" if len(names) != 1 else "has a password"
        raise InputError(f"{path} {held}. Unzip it, and pass the log.")
    return lambda file: zipfile.ZipFile(file).open(names[0])


def _read_parquet_or_arrow(opener: Opener, start: bytes, name: str) -> Iterator[RawTable]:
    with opener() as file:
        on_disk = isinstance(file, io.BufferedReader)
        source = pa.OSFile(str(file.name)) if on_disk else pa.BufferReader(file.read())
    with source:
        if start.startswith(_PARQUET):
            batches = pq.ParquetFile(source, pre_buffer=False).iter_batches(_BATCH_ROWS)
        elif start.startswith(_ARROW_FILE):
            table = pa.ipc.open_file(source)
            batches = map(table.get_batch, range(table.num_record_batches))
        else:
            batches = pa.ipc.open_stream(source)
        yield from _number_batches(batches, name)


def _number_batches(batches: Iterable[pa.RecordBatch], name: str) -> Iterator[RawTable]:
    """Each batch as a raw table, with its rows numbered on from the batch before."""
    first_row = 1
    for batch in batches:
        yield RawTable.of(pa.Table.from_batches([batch]), name, first_row)
        first_row += len(batch)


def _read_workbook(data: bytes, path: Path) -> list[RawTable]:
    """Reads the sheet of a workbook that looks most like a log, and any others with the same header."""
    sheets: dict[str, RawTable] = {}
    with as_input_error(CalamineError, f"{path} cannot be read as a workbook", "Save it as CSV"):
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        for name in book.sheet_names:
            rows = book.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False)
            text = _sheet_as_csv(rows)
            sheet = TextFile(partial(io.BytesIO, text.encode()), path.name)
            if text.strip() and (pieces := list(delimited_reader(sheet, ",")())):
                sheets[name] = concat_pieces(pieces)
    if not sheets:
        raise empty_log(path)
    roles = {raw: min(sum(map(names_a_role, raw.column_names)), 2) for raw in sheets.values()}
    best = max(roles, key=lambda raw: (roles[raw], len(raw.cells)))
    if len(sheets) == 1:
        return [best]
    chosen = {name: raw for name, raw in sheets.items() if raw.cells.schema == best.cells.schema}
    note = f"Read the sheet(s) {', '.join(chosen)} of the {len(sheets)} in {path.name}."
    names = {name: f"{path.name}:{name}" if len(chosen) > 1 else path.name for name in chosen}
    return [replace(raw, name=names[name], notes=(note, *raw.notes)) for name, raw in chosen.items()]


def _sheet_as_csv(rows: list[list[Any]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for row in rows:
        # Excel holds whole numbers as doubles.
        cells = [str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell) for cell in row]
        writer.writerow(cells if any(cells) else [])
    return text.getvalue()
