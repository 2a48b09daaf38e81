"""Writing a table a piece at a time, as Parquet or as delimited text."""

import gzip
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import reduce
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ruleagent.core.errors import InputError
from ruleagent.io.cells import as_written, is_text, plain_array
from ruleagent.io.files import new_file

_ROWS_AT_ONCE = 65_536
_HARMLESS = r"^[-+][\d.,eE+ -]*$"
_DELIMITERS = {".csv": ",", ".tsv": "\t", ".csv.gz": ",", ".tsv.gz": "\t"}


def is_parquet(name: str) -> bool:
    """Refuses a name whose ending says no format that can be written."""
    if not name.lower().endswith((".parquet", *_DELIMITERS)):
        raise InputError(
            f"Cannot tell the format of {name}. End its name in .parquet, {', '.join(_DELIMITERS)}."
        )
    return name.lower().endswith(".parquet")


def write_file(tables: Iterable[pa.Table], path: Path) -> list[str]:
    """Gives any warning for whoever opens it in a spreadsheet."""
    notes: list[str] = []

    def checked(table: pa.Table) -> pa.Table:
        notes.extend(() if notes or is_parquet(path.name) else notes_on_formulas(table, path.name))
        return table

    with new_file(path) as file:
        write_tables(map(checked, tables), file, path.name)
    return notes


def notes_on_formulas(table: pa.Table, file: str) -> list[str]:
    """A data file keeps each cell exact, though a spreadsheet would run some."""
    names = pa.chunked_array([table.column_names], pa.string())
    for cells in (
        each for each in (names, *table.columns) if is_text(getattr(each.type, "value_type", each.type))
    ):
        cells = as_written(plain_array(cells))
        signed = cells.filter(reduce(pc.or_, (pc.starts_with(cells, sign) for sign in "=+-@")))
        if len(found := signed.filter(pc.invert(pc.match_substring_regex(signed, _HARMLESS)))):
            return [
                f"{file} keeps cells such as {found[0].as_py()[:40]!r} exactly, and a spreadsheet would run "
                "them as formulas. To see it in one, import its columns as text."
            ]
    return []


def write_tables(tables: Iterable[pa.Table], file: IO[bytes], name: str) -> None:
    """The tables share their columns. The ending of `name` gives the format."""
    with ExitStack() as stack:
        if is_parquet(name):
            _write_parquet(iter(tables), file)
            return
        out: Any = file
        if name.lower().endswith(".gz"):
            out = stack.enter_context(gzip.GzipFile("", "wb", 6, file, mtime=0))
        delimiter = next(sign for ending, sign in _DELIMITERS.items() if name.lower().endswith(ending))
        for number, table in enumerate(tables):
            if number == 0:
                out.write(_lines([pa.array([name]) for name in table.column_names], delimiter))
            for batch in table.to_batches(_ROWS_AT_ONCE):
                out.write(_lines(batch.columns, delimiter))


def _write_parquet(tables: Iterator[pa.Table], file: IO[bytes]) -> None:
    """Each table is encoded on another thread while the next is made."""
    first = next(tables)
    with pq.ParquetWriter(file, first.schema) as writer, ThreadPoolExecutor(1) as pool:
        writing = pool.submit(writer.write_table, first)
        for table in tables:
            writing.result()
            writing = pool.submit(writer.write_table, table)
        writing.result()


def _lines(columns: list[pa.Array], delimiter: str) -> bytes:
    """Arrow's own writer would put quotes around every cell."""

    def joined(*parts: pa.Array | str) -> pa.Array:
        typed = (pa.scalar(part, pa.large_string()) if isinstance(part, str) else part for part in parts)
        return pc.binary_join_element_wise(*typed)

    def cells(column: pa.Array) -> pa.Array:
        text = as_written(column).fill_null("")
        if pa.types.is_floating(column.type):
            return pc.replace_substring_regex(text, r"^(-?\d+)$", r"\1.0")
        special = pc.match_substring_regex(text, f'["\r\n{delimiter}]')
        if not special.true_count:
            return text
        return pc.if_else(special, joined('"', pc.replace_substring(text, '"', '""'), '"', ""), text)

    lines = joined(joined(*map(cells, columns), delimiter), "\n", "")
    return bytes(lines.buffers()[2][: pc.sum(pc.binary_length(lines)).as_py()]) if len(lines) else b""
