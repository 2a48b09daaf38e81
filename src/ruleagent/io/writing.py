"""Writing a table a piece at a time, as Parquet or as delimited text."""

import gzip
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import reduce
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ruleagent.core.errors import InputError
from ruleagent.core.messages import Message, quoted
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
        if len(found := _formulas_among(cells)):
            return [
                Message(
                    f"{file} keeps cells such as ",
                    quoted(found[0].as_py()),
                    " exactly, and a spreadsheet would run "
                    "them as formulas. To see it in one, import its columns as text.",
                )
            ]
    return []


def with_formulas_escaped(table: pa.Table) -> pa.Table:
    """For a file that people open. A leading apostrophe is how a spreadsheet is told that a cell is text."""
    for place, field in enumerate(table.schema):
        if is_text(field.type):
            cells = plain_array(table[place])
            escaped = pc.utf8_replace_slice(cells, 0, 0, "'")
            table = table.set_column(
                place, field.name, pc.if_else(pc.is_in(cells, _formulas_among(cells)), escaped, cells)
            )
    return table


def _formulas_among(cells: pa.Array) -> pa.Array:
    signed = cells.filter(reduce(pc.or_, (pc.starts_with(cells, sign) for sign in "=+-@\t\r")))
    return signed.filter(pc.invert(pc.match_substring_regex(signed, _HARMLESS)))


def write_tables(tables: Iterable[pa.Table], file: IO[bytes], name: str) -> None:
    """The tables share their columns. The ending of `name` gives the format."""
    rest = iter(tables)
    first = next(rest)
    # Each table is encoded on another thread while the next is made.
    with _writer(first.schema, file, name) as write, ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write, first)
        for table in rest:
            writing.result()
            writing = pool.submit(write, table)
        writing.result()


@contextmanager
def _writer(schema: pa.Schema, file: IO[bytes], name: str) -> Iterator[Callable[[pa.Table], None]]:
    if is_parquet(name):
        with pq.ParquetWriter(file, schema) as writer:
            yield writer.write_table
        return
    delimiter = next(sign for ending, sign in _DELIMITERS.items() if name.lower().endswith(ending))
    packed: Any = (
        gzip.GzipFile("", "wb", 6, file, mtime=0) if name.lower().endswith(".gz") else nullcontext(file)
    )
    with packed as out:
        out.write(_lines([pa.array([name]) for name in schema.names], delimiter))
        yield lambda table: out.writelines(
            _lines(batch.columns, delimiter) for batch in table.to_batches(_ROWS_AT_ONCE)
        )


def _lines(columns: list[pa.Array], delimiter: str) -> bytes:
    """Arrow's own writer would put quotes around every cell."""

    def joined(*parts: pa.Array | str) -> pa.Array:
        typed = (pa.scalar(part, pa.large_string()) if isinstance(part, str) else part for part in parts)
        return pc.binary_join_element_wise(*typed)

    def cells(column: pa.Array) -> pa.Array:
        text = as_written(column).fill_null("")
        if pa.types.is_floating(column.type):
            return pc.if_else(pc.ascii_is_decimal(pc.ascii_ltrim(text, "-")), joined(text, ".0", ""), text)
        special = pc.match_substring_regex(text, f'["\r\n{delimiter}]')
        if not special.true_count:
            return text
        return pc.if_else(special, joined('"', pc.replace_substring(text, '"', '""'), '"', ""), text)

    lines = joined(joined(*map(cells, columns), delimiter), "\n", "")
    return bytes(lines.buffers()[2][: pc.sum(pc.binary_length(lines)).as_py()]) if len(lines) else b""
