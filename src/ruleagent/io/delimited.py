"""Text tables, read with every cell as text."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ruleagent.core.arrays import Ints
from ruleagent.core.errors import InputError, empty_log
from ruleagent.io import layout
from ruleagent.io.table import RawTable, check_width
from ruleagent.io.text import LONGEST_LINE, filled_lines

_SAMPLE_LINES, _SAMPLE_CHARACTERS = 200, 1_000_000
_ROWS_AT_ONCE = 65_536
# Stands in for separators that a CSV parser cannot take.
_UNIT_SEPARATOR = "\x1f"
_FILLED_LINE = re.compile(r"(?m)^[^\S\n]*\S.*$")

# The cells, the line of each row, and the rows that have the wrong number of cells.
_Parsed = tuple[pa.Table, Ints, list[int]]


def read_delimited(text: str, name: str, separator: str | None = None) -> RawTable:
    sample = _sample(text, name)
    separator = separator or layout.find_separator(sample, name)
    rows = [layout.cells_of(line, separator) for line in sample]
    if separator == layout.SPACES and layout.is_adjacency_list(rows):
        return _read_adjacency_list(text, name)
    titles = layout.count_title_rows(rows)
    notes = [f"Passed over {titles} title line(s) above the header of {name}."] if titles else []
    if titles:
        # Blanked and not cut, so that line numbers stay true.
        text = _FILLED_LINE.sub("", text, count=titles)
    first, *rest = rows[titles:]
    has_header = layout.is_header(first, rest)
    width = len(first) if has_header else Counter(map(len, rows)).most_common(1)[0][0]
    check_width(width, name)
    cells, lines, ragged = _parse(*_with_one_character_separator(text, separator), width, name)
    malformed = dict.fromkeys(ragged, "wrong number of cells")
    if has_header:
        malformed |= dict.fromkeys(_repeats_of_first_row(cells), "repeated header")
        cells, lines = cells.slice(1).rename_columns(_names(cells)), lines[1:]
    return RawTable(
        cells,
        name,
        from_text=True,
        has_header=has_header,
        semicolons=separator == ";",
        malformed={row - has_header: cause for row, cause in malformed.items() if row >= has_header},
        lines=lines,
        notes=tuple(notes),
    )


def _sample(text: str, name: str) -> list[str]:
    sample: list[str] = []
    for line in islice(_FILLED_LINE.finditer(text), _SAMPLE_LINES):
        if line.end() > _SAMPLE_CHARACTERS:
            filled_lines(text[: line.end()].encode(), name)
            return sample or [line[0]]
        sample.append(line[0])
    if not sample:
        raise empty_log(name)
    return sample


def _with_one_character_separator(text: str, separator: str) -> tuple[str, str]:
    if separator == "::":
        return text.replace("::", _UNIT_SEPARATOR), _UNIT_SEPARATOR
    if separator == layout.SPACES:
        return re.sub(r"(?m)^ | $", "", re.sub(r"[ \t]{2,}|\t", " ", text)), separator
    return text, separator


def _names(cells: pa.Table) -> list[str]:
    return [column[0].as_py().strip() or f"column{n}" for n, column in enumerate(cells.columns, 1)]


def _repeats_of_first_row(cells: pa.Table) -> list[int]:
    """As when files were joined end to end. A later file may bring its byte-order mark along."""
    same = np.ones(cells.num_rows, bool)
    for column in cells.columns:
        same &= np.asarray(pc.is_in(column, pa.array([column[0].as_py(), f"\ufeff{column[0].as_py()}"])))
        if same.sum() == 1:
            break
    return [int(row) for row in np.flatnonzero(same)[1:]]


def _read_adjacency_list(text: str, name: str) -> RawTable:
    users: list[str] = []
    items: list[str] = []
    lines: list[int] = []
    for number, line in enumerate(text.split("\n"), 1):
        if words := line.split():
            items += words[1:] or [""]
            lines += [number] * (len(items) - len(users))
            users += [words[0]] * (len(items) - len(users))
    note = f"Read {name} as one user a line, followed by their items."
    cells = pa.table({"user": users, "item": items})
    return RawTable(cells, name, from_text=True, lines=np.array(lines), notes=(note,))


def _parse(text: str, delimiter: str, width: int, name: str) -> _Parsed:
    """Arrow is quick, but is trusted only when it finds one whole row on each line."""
    names, data = [f"column{n}" for n in range(1, width + 1)], text.encode()
    lines = filled_lines(data, name)
    if f'{delimiter} "' not in text:
        with suppress(pa.ArrowInvalid):
            cells = pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(column_names=names),
                pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            )
            if cells.num_rows == len(lines):
                return cells, lines, []
    with _long_cells():
        return _parse_irregular(text, delimiter, names, name)


@contextmanager
def _long_cells() -> Iterator[None]:
    usual = csv.field_size_limit(LONGEST_LINE)
    try:
        yield
    finally:
        csv.field_size_limit(usual)


def _parse_irregular(text: str, delimiter: str, names: list[str], name: str) -> _Parsed:
    records, width = _records(text, delimiter, name), len(names)
    tables: list[pa.Table] = []
    lines: list[int] = []
    ragged: list[int] = []
    while batch := list(islice(records, _ROWS_AT_ONCE)):
        for line, row in batch:
            if len(row) != width:
                ragged.append(len(lines))
                # Surplus cells stay in the last column, so that the row's text is not lost.
                row[:] = [*row[: width - 1], delimiter.join(row[width - 1 :]), *[""] * width][:width]
            lines.append(line)
        columns = zip(*(row for _, row in batch), strict=True)
        tables.append(pa.table([pa.array(column, pa.string()) for column in columns], names))
    return pa.concat_tables(tables), np.array(lines), ragged


def _records(text: str, delimiter: str, name: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with the line that it starts on."""
    taken: list[str] = []

    def taking() -> Iterator[str]:
        for each in io.StringIO(text.replace("\r", "\n")):
            taken.append(each)
            yield each

    padded = f'{delimiter} "' in text
    line = 1
    try:
        for row in csv.reader(taking(), delimiter=delimiter, skipinitialspace=padded):
            if len(taken) > 1:
                # A cell may span lines, but a stray quote swallows the rows after it in the same way.
                next(csv.reader(taken, delimiter=delimiter, skipinitialspace=padded, strict=True))
            if len(row) > 1 or (row and row[0].strip()):
                yield line, row
            line += len(taken)
            taken.clear()
    except csv.Error as error:
        raise InputError(
            f"{name} cannot be read from line {line} on ({error}). Close or remove the stray quote there."
        ) from None
