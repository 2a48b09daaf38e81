"""Text files: find the encoding, the separator and the header, then read every cell as text."""

import codecs
import csv
import gzip
import io
import re
import zlib
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.csv

from ruleagent.data.roles import names_a_role
from ruleagent.data.table import RawTable
from ruleagent.data.values import NUMBER_PATTERN
from ruleagent.errors import InputError

_SAMPLE_LINES = 200
_SPACES = " "
_SEPARATORS = ("\t", "::", ",", ";", "|", _SPACES)
# Stands in for separators that a CSV parser cannot take.
_UNIT_SEPARATOR = "\x1f"


def read_delimited(path: Path) -> RawTable:
    text = _decode(path)
    sample = [line for line in text[:1_000_000].split("\n")[:_SAMPLE_LINES] if line.strip()]
    if not sample:
        raise InputError(f"{path} is empty. A log needs a row for each interaction, with a user and an item.")
    separator = _find_separator(sample, path)
    if separator == _SPACES and _is_adjacency_list(sample):
        return _read_adjacency_list(text, path)
    if separator == _SPACES:
        text = re.sub(r"[ \t]+", _UNIT_SEPARATOR, re.sub(r"(?m)^[ \t]+|[ \t]+$", "", text))
    elif separator == "::":
        text = text.replace("::", _UNIT_SEPARATOR)
    delimiter = _UNIT_SEPARATOR if separator in (_SPACES, "::") else separator

    titles = _count_title_lines(sample, separator)
    # Blanked and not cut, so that line numbers stay true.
    text = re.sub(r"(?m)^.*\S.*$", "", text, count=titles) if titles else text
    rows = [_cells(line, separator) for line in sample[titles:]]
    has_header = _is_header(rows[0], rows[1:])
    cells, malformed = _parse(text, delimiter, len(rows[0]), path)
    notes = [f"Passed over {titles} title line(s) above the header of {path.name}."] if titles else []
    if has_header:
        names = [column[0].as_py().strip() or f"column{n}" for n, column in enumerate(cells.columns, 1)]
        cells = cells.slice(1).rename_columns(names)
    return RawTable(
        cells,
        path.name,
        from_text=True,
        has_header=has_header,
        decimal_comma=separator == ";",
        malformed={
            row - has_header: f"wrong number of cells (line {line})" for row, line in malformed.items()
        },
        notes=tuple(notes),
    )


def _decode(path: Path) -> str:
    data = path.read_bytes()
    if data.startswith(b"\x1f\x8b"):
        try:
            data = gzip.decompress(data)
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"{path} is a damaged gzip file ({error}). Export it again.") from None
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if not wide and b"\0" in data[:4096]:
        raise InputError(f"{path} is neither text nor Parquet. Save it as CSV, TSV or Parquet.")
    for encoding in ("utf-16",) if wide else ("utf-8-sig", "cp1252", "latin-1"):
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        return text.replace("\r\n", "\n") if "\n" in text else text.replace("\r", "\n")
    raise InputError(f"{path} is damaged UTF-16 text. Save it again as UTF-8.")


def _cells(line: str, separator: str) -> list[str]:
    if separator == _SPACES:
        return line.split()
    if separator == "::":
        return line.split("::")
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator))]
    except csv.Error:
        return [line]


def _find_separator(sample: list[str], path: Path) -> str:
    def regularity(separator: str) -> tuple[bool, float]:
        widths = [len(_cells(line, separator)) for line in sample]
        splits_most = sum(width > 1 for width in widths) * 2 > len(widths)
        usual, lines = Counter(widths).most_common(1)[0]
        return splits_most, lines / len(widths) if usual > 1 else 0

    # Spaces come last: they also occur inside the cells of other formats.
    for group in (_SEPARATORS[:-1], (_SPACES,)):
        best = max(group, key=regularity)
        if regularity(best)[0]:
            return best
    raise InputError(
        f"{path} has only one column. A log needs a user and an item in each row, "
        "separated by commas, tabs, semicolons, bars or spaces."
    )


def _count_title_lines(sample: list[str], separator: str) -> int:
    """Lines above the first row that names a column role, when none of them could be a row of the table."""
    rows = [[cell for cell in _cells(line, separator) if cell] for line in sample[:10]]
    for index, row in enumerate(rows):
        if sum(map(names_a_role, row)) >= 2:
            return index if all(len(above) < len(row) for above in rows[:index]) else 0
    return 0


def _is_header(first: list[str], rest: list[list[str]]) -> bool:
    if any(map(names_a_role, first)):
        return True
    if any(re.match(NUMBER_PATTERN, cell) for cell in first):
        return False
    # A name stands out from its column: it does not recur, and lacks the digits that the values have.
    columns = list(zip(*(row for row in rest if len(row) == len(first)), strict=True))
    if any(cell in column for cell, column in zip(first, columns, strict=False)):
        return False
    return not all(re.search(r"\d", cell) for cell in first[:2]) or any(
        all(re.match(NUMBER_PATTERN, cell) for cell in column) for column in columns
    )


def _is_adjacency_list(sample: list[str]) -> bool:
    """One user a line, then their items: lines differ in length, and no user comes twice."""
    rows = [line.split() for line in sample]
    return (
        len({len(row) for row in rows}) > 2
        and len({row[0] for row in rows}) == len(rows)
        and not any(map(names_a_role, rows[0]))
    )


def _read_adjacency_list(text: str, path: Path) -> RawTable:
    users: list[str] = []
    items: list[str] = []
    for line in filter(str.strip, text.split("\n")):
        user, *touched = line.split()
        items += touched or [""]
        users += [user] * (len(items) - len(users))
    note = f"Read {path.name} as one user a line, followed by their items."
    return RawTable(pa.table({"user": users, "item": items}), path.name, from_text=True, notes=(note,))


def _parse(text: str, delimiter: str, width: int, path: Path) -> tuple[pa.Table, dict[int, int]]:
    """Every row, the header included, and the line number of each row of the wrong width."""
    names = [f"column{n}" for n in range(1, width + 1)]
    # Arrow reads on to the end of the file after a quote that never closes, so it gets only balanced text.
    if text.count('"') % 2 == 0:
        try:
            return pyarrow.csv.read_csv(
                pa.BufferReader(text.encode()),
                pyarrow.csv.ReadOptions(column_names=names),
                pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            ), {}
        except pa.ArrowInvalid:
            pass
    return _parse_irregular(text, delimiter, names, path)


def _parse_irregular(
    text: str, delimiter: str, names: list[str], path: Path
) -> tuple[pa.Table, dict[int, int]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True)
    rows: list[list[str]] = []
    malformed: dict[int, int] = {}
    width, line = len(names), 1
    try:
        for row in reader:
            if len(row) > 1 or (row and row[0].strip()):
                if len(row) != width:
                    malformed[len(rows)] = line
                    # Surplus cells stay in the last column, so that the row's text is not lost.
                    row = [*row[: width - 1], delimiter.join(row[width - 1 :]), *[""] * width][:width]
                rows.append(row)
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path} cannot be read from line {line} on ({error}). Close or remove the stray quote there."
        ) from None
    return pa.table([pa.array(column, pa.string()) for column in zip(*rows, strict=True)], names), malformed
