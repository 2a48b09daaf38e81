"""Writes tables as Parquet or delimited text. A file is written whole or not at all, never over an input."""

import gzip
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ruleagent.core.errors import InputError, Message, private_cell
from ruleagent.core.resources import map_ahead
from ruleagent.logs.formats.cells import Encoded, bytes_of, cast_to_text, is_text, plain_array
from ruleagent.logs.formats.reading import Source, source_files

# Bounds the text that is held in memory.
_ROWS_AT_ONCE = 65_536
# It starts as a formula does, but runs nothing.
_SIGNED_NUMBER = r"^[-+][\d.,eE+ -]*$"
_STARTS_FORMULA = np.isin(np.arange(256), list(b"=+-@\t\r"))
_DELIMITERS = {".csv": ",", ".tsv": "\t", ".csv.gz": ",", ".tsv.gz": "\t"}


def checked_destination(
    out: str | os.PathLike[str] | None, overwrite: bool, *inputs: Source, is_table: bool = True
) -> Path | None:
    """`out` as a path, once it is known that a file may be written there without losing an input."""
    if out is None:
        return None
    file = Path(out).expanduser()
    if is_table:
        is_parquet(file.name)
    check_file_destination(file, overwrite, [path for source in inputs for path in source_files(source)])
    return file


def check_file_destination(path: Path, overwrite: bool, inputs: Iterable[Path]) -> None:
    """Refuses to write over a folder, an input or, without `overwrite`, any file."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file to write.")
    if path.exists() and any(path.samefile(source) for source in inputs):
        raise InputError(f"Writing {path} would lose an input. Choose another --out.")
    if path.exists() and not overwrite:
        raise InputError(f"{path} already exists. Choose another --out, or pass --overwrite.")
    check_writable(path.absolute().parent)


def check_writable(folder: Path) -> None:
    """Refuses a folder that could not be made or written in, judged by its nearest existing ancestor."""
    nearest = next(place for place in (folder, *folder.absolute().parents) if place.exists())
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file, not a folder. Choose another --out.")
    if not os.access(nearest, os.W_OK):
        raise InputError(f"There is no permission to write in {nearest}. Choose another --out.")


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Opens a temporary file to write, which replaces `path` only once it is complete."""
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    with path_in_os_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("wb") as file:
                yield file
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


@contextmanager
def path_in_os_errors(path: Path) -> Iterator[None]:
    """Adds the path to any `OSError`, as that of a full disk does not say what was being written."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, f"Cannot write {path}: {error.strerror or error}") from error


def is_parquet(name: str) -> bool:
    """Whether a file name ends in .parquet. Refuses an ending that is no format that can be written."""
    if not name.lower().endswith((".parquet", *_DELIMITERS)):
        endings = ", ".join(_DELIMITERS)
        raise InputError(f"Cannot tell the format of {name}. End its name in .parquet, {endings}.")
    return name.lower().endswith(".parquet")


def write_file(tables: Iterable[pa.Table], path: Path) -> list[str]:
    """Writes the tables to one file. Returns a warning if a spreadsheet would run cells as formulas."""
    notes: list[str] = []

    def note_formulas(table: pa.Table) -> pa.Table:
        notes.extend(() if notes or is_parquet(path.name) else notes_on_formulas(table, path.name))
        return table

    with atomic_write(path) as file:
        write_tables(map(note_formulas, tables), file, path.name)
    return notes


def notes_on_formulas(table: pa.Table, file: str) -> list[str]:
    """A warning, if the table has cells that a spreadsheet would run as formulas. They are kept exact."""
    for cells in (pa.array(table.column_names, pa.string()), *table.columns):
        holds_text = is_text(getattr(cells.type, "value_type", cells.type))
        if holds_text and len(found := _spreadsheet_formulas(cast_to_text(plain_array(cells)))):
            risk = " exactly, and a spreadsheet would run them as formulas."
            remedy = " To see it in one, import its columns as text."
            return [Message(f"{file} keeps cells such as ", private_cell(found[0].as_py()), risk, remedy)]
    return []


def with_formulas_escaped(table: pa.Table) -> pa.Table:
    """The table with an apostrophe before each cell that a spreadsheet would run, which marks it as text."""
    for index, field in enumerate(table.schema):
        if is_text(field.type):
            cells = plain_array(table[index])
            risky = pc.is_in(cells, _spreadsheet_formulas(cells))
            escaped = pc.if_else(risky, pc.utf8_replace_slice(cells, 0, 0, "'"), cells)
            table = table.set_column(index, field.name, escaped)
    return table


def _spreadsheet_formulas(cells: pa.Array) -> pa.Array:
    """Those of the cells that a spreadsheet would run as formulas."""
    offsets, data = bytes_of(cells)
    # An empty cell is taken for the one after it here.
    signed = cells.filter(_STARTS_FORMULA[data.take(offsets[:-1], mode="clip")]) if len(data) else cells[:0]
    signed = signed.filter(pc.not_equal(signed, ""))
    return signed.filter(pc.invert(pc.match_substring_regex(signed, _SIGNED_NUMBER)))


def write_tables(tables: Iterable[pa.Table], file: IO[bytes], name: str) -> None:
    """Writes tables with the same columns to an open file, in the format that `name` ends in."""
    rest = iter(tables)
    first = next(rest)
    # Each table is encoded on another thread while the next is made.
    with _table_writer(first.schema, file, name) as write, ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write, first)
        for table in rest:
            writing.result()
            writing = pool.submit(write, table)
        writing.result()


@contextmanager
def _table_writer(schema: pa.Schema, file: IO[bytes], name: str) -> Iterator[Callable[[pa.Table], None]]:
    """Gives a function that appends a table to the file, as Parquet or as delimited text."""
    if is_parquet(name):
        with pq.ParquetWriter(file, schema) as writer:
            yield writer.write_table
        return
    delimiter = next(sign for ending, sign in _DELIMITERS.items() if name.lower().endswith(ending))
    gzipped = name.lower().endswith(".gz")
    with gzip.GzipFile("", "wb", 6, file, mtime=0) if gzipped else nullcontext(file) as out:
        out.write(_encode_csv_rows([pa.array([name]) for name in schema.names], delimiter))
        encode = partial(_encode_csv_rows, delimiter=delimiter)
        yield lambda table: out.writelines(
            map_ahead(encode, (batch.columns for batch in table.to_batches(_ROWS_AT_ONCE)), pa.cpu_count())
        )


def _encode_csv_rows(columns: list[pa.Array], delimiter: str) -> bytes:
    """The rows as delimited text, quoted only where needed. Arrow's own writer would quote every string."""

    def join(*parts: pa.Array | str) -> pa.Array:
        typed = (pa.scalar(part, pa.large_string()) if isinstance(part, str) else part for part in parts)
        return pc.binary_join_element_wise(*typed)

    def format_cells(column: pa.Array) -> pa.Array:
        if pa.types.is_floating(column.type):
            numbers = Encoded.of(pa.chunked_array([column]))
            text = cast_to_text(numbers.values).fill_null("")
            whole = pc.ascii_is_decimal(pc.ascii_ltrim(text, "-"))
            return numbers.by_row(pc.if_else(whole, join(text, ".0", ""), text))
        text, signs = cast_to_text(column).fill_null(""), f'"\r\n{delimiter}'
        data = bytes_of(text)[1].tobytes()
        if not any(sign in data for sign in signs.encode()):
            return text
        special = pc.match_substring_regex(text, f"[{signs}]")
        return pc.if_else(special, join('"', pc.replace_substring(text, '"', '""'), '"', ""), text)

    lines = join(join(*map(format_cells, columns), delimiter), "\n", "")
    return bytes_of(lines)[1].tobytes()
