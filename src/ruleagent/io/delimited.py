"""Text tables, read with every cell as text. Their layout is settled once, and holds for every piece.

Arrow parses them, as it keeps a ragged row's place; DuckDB's rejects stand apart from its rows. The layout
is found first, because DuckDB's sniffer can turn a ragged file into one column, take a title for the header,
or let a stray quote swallow rows.
"""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ruleagent.core.arrays import Ints
from ruleagent.io import layout
from ruleagent.io.quotes import Blocks, Quotes
from ruleagent.io.table import RawTable, Reader, check_width
from ruleagent.io.text import Text

_SAMPLE_LINES = 200
# Stands in for a separator that a CSV parser cannot take.
_UNIT_SEPARATOR = "\x1f"


def delimited_reader(text: Text, separator: str | None = None) -> Reader:
    first_line, head = text.head()
    filled = ((number, line) for number, line in enumerate(head.split("\n"), first_line) if line.strip())
    numbers, sample = zip(*islice(filled, _SAMPLE_LINES), strict=True)
    separator = separator or layout.find_separator(list(sample), text.name)
    rows = [layout.cells_of(line, separator) for line in sample]
    if separator == layout.SPACES and layout.is_adjacency_list(rows):
        return lambda: (_adjacency_list(*block, text) for block in text.blocks())
    titles = layout.count_title_rows(rows)
    header = rows[titles] if layout.is_header(rows[titles], rows[titles + 1 :]) else None
    width = len(header) if header else Counter(map(len, rows)).most_common(1)[0][0]
    check_width(width, text.name)
    skip = numbers[titles] if header else 0
    table = _Delimited(text, separator, header, width, skip, list(sample[titles:]))
    table.notes += [f"Passed over {titles} title line(s) above the header of {text.name}."] * bool(titles)
    return table.pieces


class _Delimited:
    def __init__(
        self, text: Text, separator: str, header: list[str] | None, width: int, skip: int, sample: list[str]
    ) -> None:
        self._text, self._written, self._header, self._skip = text, separator, header, skip
        self._separator = _UNIT_SEPARATOR if separator == "::" else separator
        self._names = [name or f"column{n}" for n, name in enumerate(header or [""] * width, 1)]
        # Arrow sees no quote behind a space.
        before = "" if any('"' in line for line in sample) else '(?=")'
        padded = sample[0].count(f"{separator} ") >= width - 1
        self._padding = re.compile(f'("[^"\n]*")|(?<=[{self._separator}]) +{before}') if padded else None
        self._quotes, self.notes = Quotes(self._separator, width), list(text.notes)
        self._quoted = self._quotes.are_used(list(map(self._plainer, sample)), self._blocks())
        if not self._quoted:
            self.notes.append(
                f"The quotes in {text.name} do not pair up, so they are read as part of their cells."
            )

    def pieces(self) -> Iterator[RawTable]:
        name, semicolons = self._text.name, self._written == ";"
        for line, block, odd in self._quotes.whole_rows(self._blocks(), self._quoted):
            notes = (*self.notes, *self._quotes.doubts(odd, line, name))
            cells, origins = self._parse(line, block)
            yield RawTable(cells, name, origins, True, bool(self._header), semicolons, notes=notes)

    def _blocks(self) -> Blocks:
        return ((line, self._plainer(block)) for line, block in self._text.blocks(self._skip))

    def _plainer(self, text: str) -> str:
        """With a separator of one character, and no padding before a quote."""
        if self._written == layout.SPACES:
            return re.sub(r"(?m)^ | $", "", re.sub(r"[ \t]{2,}|\t", " ", text))
        text = text.replace(self._written, self._separator)
        return self._padding.sub(r"\1", text) if self._padding else text

    def _parse(self, first_line: int, block: str) -> tuple[pa.Table, pa.Table]:
        """A row with the wrong number of cells keeps its place."""
        data, names, ragged = block.encode(), [str(n) for n in range(len(self._names))], dict[int, str]()
        cells = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
            pyarrow.csv.ParseOptions(
                delimiter=self._separator,
                quote_char=self._quoted and '"',
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=lambda row: ragged.update({row.number - 1: row.text}) or "skip",
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
        count, flaws = len(cells) + len(ragged), dict.fromkeys(ragged, "wrong number of cells")
        if ragged:
            split = zip(*map(self._as_wide_as_the_table, ragged.values()), strict=True)
            places = np.append(np.delete(np.arange(count), list(ragged)), list(ragged))
            cells = pa.concat_tables([cells, pa.table(list(map(list, split)), names)]).take(
                np.argsort(places)
            )
        lines = np.arange(count) + first_line
        if count != block.count("\n"):
            within = sum(np.asarray(pc.count_substring(column, "\n")) for column in cells.columns)
            lines += np.cumsum(within) - within
        flaws |= dict.fromkeys(
            _rows_that_read(cells, self._header) if self._header else (), "repeated header"
        )
        origins = pa.table({"line": lines})
        if flaws:
            origins = origins.append_column("flaw", pa.array(map(flaws.get, range(count)), pa.string()))
        if len(blank := _rows_that_read(cells, [""] * len(names))):
            cells, origins = (each.take(np.delete(np.arange(count), blank)) for each in (cells, origins))
        return cells.rename_columns(self._names), origins

    def _as_wide_as_the_table(self, row: str) -> list[str]:
        """Surplus cells stay in the last column, so that the row's text is not lost."""
        width = len(self._names)
        cells = row.split(self._separator, width - 1) if row.strip(f"{self._separator} \t") else []
        return [*cells, *[""] * width][:width]


def _rows_that_read(cells: pa.Table, texts: list[str]) -> Ints:
    """Where files were joined end to end, a header may bring its byte-order mark along."""
    rows = None
    for column, text in zip(cells.columns, texts, strict=True):
        trimmed = pc.utf8_trim(column if rows is None else column.take(rows), " \t\ufeff")
        same = np.flatnonzero(np.asarray(pc.equal(trimmed, text)))
        rows = same if rows is None else rows[same]
    return np.asarray(rows)


def _adjacency_list(first_line: int, block: str, text: Text) -> RawTable:
    lines = ((number, line.split()) for number, line in enumerate(block.split("\n"), first_line))
    rows = [(number, words[0], item) for number, words in lines if words for item in words[1:] or [""]]
    numbers, users, items = ([row[place] for row in rows] for place in range(3))
    notes = (*text.notes, f"Read {text.name} as one user a line, followed by their items.")
    return RawTable(
        pa.table({"user": users, "item": items}), text.name, pa.table({"line": numbers}), True, notes=notes
    )
