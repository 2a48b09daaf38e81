"""Writing a table a piece at a time, as Parquet or as delimited text."""

import gzip
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import reduce
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ruleagent.core.errors import InputError, Message, quoted
from ruleagent.logs.formats.cells import as_written, is_text, plain_array

# MERGED Putting a single file in place: whole or not at all, and never over an input.


def check_file_destination(path: Path, overwrite: bool, inputs: Iterable[Path]) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file to write.")
    if path.exists() and any(path.samefile(source) for source in inputs):
        raise InputError(f"Writing {path} would lose an input. Choose another --out.")
    if path.exists() and not overwrite:
        raise InputError(f"{path} already exists. Choose another --out, or pass --overwrite.")
    check_writable(path.absolute().parent)


def check_writable(folder: Path) -> None:
    nearest = next(place for place in (folder, *folder.absolute().parents) if place.exists())
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file, not a folder. Choose another --out.")
    if not os.access(nearest, os.W_OK):
        raise InputError(f"There is no permission to write in {nearest}. Choose another --out.")


@contextmanager
def new_file(path: Path) -> Iterator[IO[bytes]]:
    """A file to fill, which takes the place of `path` only once it is complete."""
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    with naming_failures(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("wb") as file:
                yield file
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


@contextmanager
def naming_failures(path: Path) -> Iterator[None]:
    """A full disk does not say what was being written."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, f"Cannot write {path}: {error.strerror or error}") from error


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
