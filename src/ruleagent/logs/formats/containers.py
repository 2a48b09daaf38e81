"""One file: what it is packed in, and which format it holds. Both are told by content, never by name."""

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

from ruleagent.core.errors import InputError, Private, empty_log
from ruleagent.logs.formats.column_names import names_a_role
from ruleagent.logs.formats.delimited import delimited_reader
from ruleagent.logs.formats.json_records import LONGEST_DOCUMENT, json_reader
from ruleagent.logs.formats.table import RawTable, Reader, joined
from ruleagent.logs.formats.text import LONGEST_LINE, Opener, Text

# MERGED Excel workbooks. A sheet is turned into text, and then read like any other table.


def read_workbook(data: bytes, path: Path) -> list[RawTable]:
    """The sheet that looks most like a log, and any others with the same header."""
    sheets: dict[str, RawTable] = {}
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        for name in book.sheet_names:
            text = io.StringIO()
            rows = book.get_sheet_by_name(name).to_python(skip_empty_area=False)
            csv.writer(text, lineterminator="\n").writerows(
                [_as_written(cell) for cell in row] if any(cell != "" for cell in row) else [] for row in rows
            )
            sheet = Text(partial(io.BytesIO, text.getvalue().encode()), path.name)
            if text.getvalue().strip() and (pieces := list(delimited_reader(sheet, ",")())):
                sheets[name] = joined(pieces)
    except CalamineError as error:
        raise InputError(
            f"{path} cannot be read as a workbook (", Private(str(error)), "). Save it as CSV."
        ) from None
    if not sheets:
        raise empty_log(path)
    best = max(
        sheets.values(),
        key=lambda sheet: (min(sum(map(names_a_role, sheet.cells.column_names)), 2), sheet.cells.num_rows),
    )
    if len(sheets) == 1:
        return [best]
    chosen = {name: each for name, each in sheets.items() if each.cells.schema == best.cells.schema}
    note = f"Read the sheet(s) {', '.join(chosen)} of the {len(sheets)} in {path.name}."
    names = {name: f"{path.name}:{name}" if len(chosen) > 1 else path.name for name in chosen}
    return [replace(each, name=names[name], notes=(note, *each.notes)) for name, each in chosen.items()]


def _as_written(cell: object) -> str:
    """Excel holds whole numbers as doubles."""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


_BATCH_ROWS = 250_000
_PACKERS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd": partial(pa.input_stream, compression="zstd"),
    rb"\x04\x22\x4d\x18": partial(pa.input_stream, compression="lz4"),
}
_ZIP, _XLS = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_MOST_PACKINGS = 3
_PARQUET, _ARROW_FILE, _ARROW_STREAM = b"PAR1", b"ARROW1\0", b"\xff\xff\xff\xff"
# In any encoding, and perhaps below a comment.
_JSON = re.compile(rb'[\xef\xbb\xbf\xfe\xff\s\0]*((//|#|`).*\s+)?(?P<array>\[[\s\0]*)?\{[\s\0]*"')
# Read as a table of text, some of these would give columns that look right.
_OTHER_FORMATS = {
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


def file_reader(path: Path) -> Reader:
    with _naming(path):
        opener = _unpacked(path)
        start = _start_of(opener)
        if start.startswith((_PARQUET, _ARROW_FILE, _ARROW_STREAM)):
            read: Reader = partial(_columnar_pieces, opener, start, path.name)
        elif start.startswith((_ZIP, _XLS)):
            with opener() as file:
                read = read_workbook(file.read(), path).__iter__
        elif other := next((name for mark, name in _OTHER_FORMATS.items() if re.match(mark, start)), None):
            raise InputError(
                f"{path.name} is {other}. Write it as CSV, JSON or Parquet, with a row for each record."
            )
        elif found := _JSON.match(start):
            read = json_reader(
                Text(opener, path.name, LONGEST_DOCUMENT if found["array"] else LONGEST_LINE).settled()
            )
        else:
            read = delimited_reader(Text(opener, path.name).settled())

    def pieces() -> Iterator[RawTable]:
        with _naming(path):
            yield from read()

    return pieces


def delta_reader(folder: Path) -> Reader:
    """Of the rows that are live now. Every pass reads that version, in one order."""
    # It is slow to load.
    from deltalake import DeltaTable
    from deltalake.exceptions import DeltaError

    try:
        table = DeltaTable(folder).to_pyarrow_dataset()
    except DeltaError as error:
        raise InputError(
            f"The Delta table {folder} cannot be read (", Private(str(error)), "). Export it as Parquet."
        ) from None

    def pieces() -> Iterator[RawTable]:
        with _naming(folder):
            parts = sorted(table.get_fragments(), key=lambda part: part.path)
            batches = (batch for part in parts for batch in part.to_batches(schema=table.schema))
            yield from _numbered(batches, folder.name)

    return pieces


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (gzip.BadGzipFile, zipfile.BadZipFile, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(
            path.name, " is a damaged gzip, zip or workbook (", Private(str(error)), "). Export it again."
        ) from None
    except (OSError, UnicodeError, NotImplementedError, pa.ArrowException) as error:
        raise InputError(
            path.name, " cannot be read (", Private(str(error)), "). Check the file and its permissions."
        ) from None


def _start_of(opener: Opener) -> bytes:
    with opener() as file:
        return file.read(4096)


def _unpacked(path: Path) -> Opener:
    # A pipe can be read only once.
    opener: Opener = (lambda: path.open("rb")) if path.is_file() else partial(io.BytesIO, path.read_bytes())
    for _ in range(_MOST_PACKINGS):
        start = _start_of(opener)
        unpack = next((each for mark, each in _PACKERS.items() if re.match(mark, start)), None)
        if (unpack := _unzipper(opener, path) if start.startswith(_ZIP) else unpack) is None:
            break
        opener = partial(_unpacking, opener, unpack)
    return opener


@contextmanager
def _unpacking(opener: Opener, unpack: Callable[[IO[bytes]], Any]) -> Iterator[IO[bytes]]:
    with opener() as packed, unpack(packed) as file:
        yield file


def _unzipper(opener: Opener, path: Path) -> Callable[[Any], Any] | None:
    """None for a workbook, which is a zip too."""
    with opener() as file, zipfile.ZipFile(file) as archive:
        entries = [
            each for each in archive.infolist() if not re.search(r"(^|/)(\.|__MACOSX|$)", each.filename)
        ]
    names = [each.filename for each in entries]
    if {"[Content_Types].xml", "mimetype"} & {*names}:
        return None
    if len(entries) != 1 or entries[0].flag_bits & 1:
        held = f"holds {len(names)} files ({', '.join(names[:8])})" if len(names) != 1 else "has a password"
        raise InputError(f"{path} {held}. Unzip it, and pass the log.")
    return lambda file: zipfile.ZipFile(file).open(names[0])


def _columnar_pieces(opener: Opener, start: bytes, name: str) -> Iterator[RawTable]:
    with opener() as file:
        source = (
            pa.OSFile(str(file.name)) if isinstance(file, io.BufferedReader) else pa.BufferReader(file.read())
        )
    with source:
        if start.startswith(_PARQUET):
            batches = pq.ParquetFile(source, pre_buffer=False).iter_batches(_BATCH_ROWS)
        elif start.startswith(_ARROW_FILE):
            table = pa.ipc.open_file(source)
            batches = map(table.get_batch, range(table.num_record_batches))
        else:
            batches = pa.ipc.open_stream(source)
        yield from _numbered(batches, name)


def _numbered(batches: Iterable[pa.RecordBatch], name: str) -> Iterator[RawTable]:
    first_row = 1
    for batch in batches:
        yield RawTable.of(pa.Table.from_batches([batch]), name, first_row)
        first_row += len(batch)
