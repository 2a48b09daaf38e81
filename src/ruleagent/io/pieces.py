"""A large file a piece at a time, each read just as it would be within the whole."""

import gzip
import re
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from io import BufferedIOBase
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from ruleagent.io.table import RawTable
from ruleagent.io.text import GZIP_MARK, damaged_gzip

PIECE_ROWS, PIECE_BYTES = 500_000, 32_000_000
# More than the layout of a text table is judged from.
_HEAD_LINES = 400
_MOST_LINES_IN_A_CELL = 1000
# Only a quote at the start of a cell opens anything: that in 7" does not.
_QUOTED_CELL = re.compile(rb'"(?<![^,;\t|\n ]")(?:[^"]++|"")*+("?)')
# Workbooks, gzipped Parquet, UTF-16 and one JSON array cannot be cut at a newline.
_INDIVISIBLE = re.compile(rb"PK\x03\x04|\xd0\xcf|PAR1|\xff\xfe|\xfe\xff|[^\0]*\0|\s*\[")


def pieces_of(path: Path, read: Callable[[bytes, Path], list[RawTable]]) -> Iterator[RawTable]:
    """`read` gives the tables in the bytes of a whole file."""
    with path.open("rb") as file:
        mark = file.peek(4)[:4]
        if mark == b"PAR1":
            yield from _parquet_pieces(path)
        elif not mark.startswith(GZIP_MARK):
            yield from _text_pieces(file, lambda data: read(data, path))
        else:
            try:
                with gzip.open(file) as unzipped:
                    yield from _text_pieces(unzipped, lambda data: read(data, path))
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise damaged_gzip(path, error) from None


def _parquet_pieces(path: Path) -> Iterator[RawTable]:
    with pq.ParquetFile(path, pre_buffer=False) as file:
        first_row = 0
        for batch in file.iter_batches(PIECE_ROWS):
            yield RawTable(pa.Table.from_batches([batch]), path.name, first_row=first_row)
            first_row += batch.num_rows


def _text_pieces(file: BufferedIOBase, read: Callable[[bytes], list[RawTable]]) -> Iterator[RawTable]:
    """Each piece is read behind the file's first lines, so that all get one header and one layout."""
    head = _to_end_of_row(b"".join(islice(file, _HEAD_LINES)), file)
    if _INDIVISIBLE.match(head[:4096]):
        yield from read(head + file.read())
        return
    block = _to_end_of_row(file.read(PIECE_BYTES), file)
    (first,) = read(head + block)
    yield first
    first_row, lines_passed = first.cells.num_rows, block.count(b"\n")
    while block := _to_end_of_row(file.read(PIECE_BYTES), file):
        (table,) = read(head + block)
        assert table.lines is not None
        repeated = int((table.lines <= head.count(b"\n")).sum())
        yield replace(
            table,
            cells=table.cells.slice(repeated),
            malformed={row - repeated: cause for row, cause in table.malformed.items() if row >= repeated},
            lines=table.lines[repeated:] + lines_passed,
            first_row=first_row,
        )
        first_row, lines_passed = first_row + len(table.lines) - repeated, lines_passed + block.count(b"\n")


def _to_end_of_row(data: bytes, file: BufferedIOBase) -> bytes:
    """Reads on to a newline outside quotes. A quote that nothing closes is taken for an ordinary sign."""
    data += b"" if data.endswith(b"\n") else file.readline()
    start, further = _open_quote(data), list[bytes]()
    tail = b"" if start is None else data[start:]
    while tail and len(further) < _MOST_LINES_IN_A_CELL and (line := file.readline()):
        further.append(line)
        tail += line
        tail = b"" if (start := _open_quote(tail)) is None else tail[start:]
    return b"".join([data, *further])


def _open_quote(data: bytes) -> int | None:
    """Where a quoted cell begins that has not ended."""
    last = deque(_QUOTED_CELL.finditer(data), maxlen=1)
    return last[0].start() if last and not last[0][1] else None
