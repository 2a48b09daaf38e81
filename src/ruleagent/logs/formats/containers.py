"""Opens one file of a log. Its compression and its format are told by content, never by name."""

import bz2
import csv
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq
from python_calamine import CalamineError, CalamineWorkbook

from ruleagent.core.errors import InputError, empty_log
from ruleagent.logs.formats.column_names import names_a_role
from ruleagent.logs.formats.delimited import delimited_reader
from ruleagent.logs.formats.records import LONGEST_DOCUMENT, json_reader
from ruleagent.logs.formats.table import RawTable, Reader, as_input_error, concat_pieces
from ruleagent.logs.formats.text import LONGEST_LINE, Opener, TextFile, first_bytes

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


def file_reader(path: Path) -> Reader:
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


def delta_reader(folder: Path) -> Reader:
    """A reader of a Delta table's live rows. Every pass reads the same version, in the same order."""
    # It is slow to load.
    from deltalake import DeltaTable
    from deltalake.exceptions import DeltaError

    with as_input_error(DeltaError, f"The Delta table {folder} cannot be read", "Export it as Parquet"):
        table = DeltaTable(folder).to_pyarrow_dataset()

    def read_live_rows() -> Iterator[RawTable]:
        with read_errors_explained(folder):
            parts = sorted(table.get_fragments(), key=lambda part: part.path)
            batches = (batch for part in parts for batch in part.to_batches(schema=table.schema))
            yield from _number_batches(batches, folder.name)

    return read_live_rows


@contextmanager
def read_errors_explained(path: Path) -> Iterator[None]:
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
