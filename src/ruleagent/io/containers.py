"""One file: what it is packed in, and which format it holds. Both are told by content, never by name."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from ruleagent.core.errors import InputError
from ruleagent.io.delimited import delimited_reader
from ruleagent.io.json_records import LONGEST_DOCUMENT, json_reader
from ruleagent.io.table import RawTable, Reader
from ruleagent.io.text import LONGEST_LINE, Opener, Text
from ruleagent.io.workbook import read_workbook

_PARQUET_ROWS = 250_000
_PACKERS: dict[bytes, Any] = {rb"\x1f\x8b": gzip, rb"BZh\d1AY": bz2, rb"\xfd7zXZ": lzma}
_ZIP, _XLS = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
# In any encoding, and perhaps below a comment.
_JSON = re.compile(rb'[\xef\xbb\xbf\xfe\xff\s\0]*((//|#|`).*\s+)?(?P<array>\[[\s\0]*)?\{[\s\0]*"')


def file_reader(path: Path) -> Reader:
    with _naming(path):
        opener = _unpacked(path)
        with opener() as file:
            start = file.read(4096)
        if start.startswith(b"PAR1"):
            read: Reader = partial(_parquet_pieces, opener, path.name)
        elif start.startswith((_ZIP, _XLS)):
            with opener() as file:
                read = read_workbook(file.read(), path).__iter__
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


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (gzip.BadGzipFile, zipfile.BadZipFile, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{path} is a damaged gzip, zip or workbook ({error}). Export it again.") from None
    except (OSError, UnicodeError, NotImplementedError, pa.ArrowException) as error:
        raise InputError(f"{path} cannot be read ({error}). Check the file and its permissions.") from None


def _unpacked(path: Path) -> Opener:
    # A pipe can be read only once.
    piped = None if path.is_file() else path.read_bytes()

    def opener() -> IO[bytes]:
        return path.open("rb") if piped is None else io.BytesIO(piped)

    with opener() as file:
        start = file.read(8)

    def source() -> Path | IO[bytes]:
        return path if piped is None else opener()

    if packer := next((each for mark, each in _PACKERS.items() if re.match(mark, start)), None):
        return lambda: packer.open(source())
    if not start.startswith(_ZIP):
        return opener
    with zipfile.ZipFile(source()) as archive:
        entries = [
            each for each in archive.infolist() if not re.search(r"(^|/)(\.|__MACOSX|$)", each.filename)
        ]
    names = [each.filename for each in entries]
    if {"[Content_Types].xml", "mimetype"} & {*names}:
        return opener
    if len(entries) != 1 or entries[0].flag_bits & 1:
        held = f"holds {len(names)} files ({', '.join(names[:8])})" if len(names) != 1 else "has a password"
        raise InputError(f"{path} {held}. Unzip it, and pass the log.")
    return lambda: zipfile.ZipFile(source()).open(names[0])


def _parquet_pieces(opener: Opener, name: str) -> Iterator[RawTable]:
    with opener() as file:
        source = file.name if isinstance(file, io.BufferedReader) else pa.BufferReader(file.read())
    with pq.ParquetFile(source, pre_buffer=False) as table:
        first_row = 1
        for batch in table.iter_batches(_PARQUET_ROWS):
            yield RawTable.of(pa.Table.from_batches([batch]), name, first_row)
            first_row += len(batch)
