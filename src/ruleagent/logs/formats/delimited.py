"""Text tables, read with every cell as text. Their layout is settled once, and holds for every piece.

Arrow parses them, as it keeps a ragged row's place; DuckDB's rejects stand apart from its rows. The layout
is found first, because DuckDB's sniffer can turn a ragged file into one column, take a title for the header,
or let a stray quote swallow rows.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ruleagent.core.arrays import Ints
from ruleagent.core.errors import InputError
from ruleagent.logs.formats.cells import NUMBER_PATTERN
from ruleagent.logs.formats.column_names import MADE_UP_NAMES, names_a_role
from ruleagent.logs.formats.table import RawTable, Reader, check_width
from ruleagent.logs.formats.text import LONGEST_LINE, Text

# MERGED How a text table is laid out, judged from its first lines: the separator, any titles, and the header.

SPACES = " "
_SEPARATORS = ("\t", "::", ";", ",", "|")
_MOST_TITLE_LINES = 30


def cells_of(line: str, separator: str) -> list[str]:
    if separator == SPACES:
        return line.split()
    if separator == "::":
        return line.split("::")
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    except csv.Error:
        return line.split(separator)


def find_separator(sample: list[str], name: str) -> str:
    def merit(separator: str) -> tuple[bool, bool, float]:
        rows = [cells_of(line, separator) for line in sample]
        usual, lines = Counter(map(len, rows)).most_common(1)[0]
        # Cells that span lines can hide how wide the rows are.
        has_roles = _role_header(rows) is not None or (separator != SPACES and _role_header(rows[:1]) == 0)
        return has_roles, sum(len(row) > 1 for row in rows) * 2 > len(rows), lines if usual > 1 else 0

    merits = {separator: merit(separator) for separator in (*_SEPARATORS, SPACES)}
    # Spaces come last: they also occur inside the cells of other formats.
    best = max(_SEPARATORS, key=merits.__getitem__)
    if not merits[best][0] and merits[SPACES][0] and merits[SPACES][2] >= merits[best][2]:
        return SPACES
    for separator in (best, SPACES):
        if any(merits[separator][:2]):
            return separator
    raise InputError(
        f"{name} has only one column. A log needs a user and an item in each row, "
        "separated by commas, tabs, semicolons, bars or spaces."
    )


def _role_header(rows: list[list[str]]) -> int | None:
    """The first row that names two roles and is as wide as the rows after it."""
    for index, row in enumerate(rows[:_MOST_TITLE_LINES]):
        below = [len(each) for each in rows[index + 1 :]]
        if len(row) > 1 and (not below or len(row) in below) and sum(map(names_a_role, row[:200])) >= 2:
            return index
    return None


def count_title_rows(rows: list[list[str]]) -> int:
    """Rows above the header, when none of them could be a row of the table."""
    filled = [sum(map(bool, row)) for row in rows]
    if (index := _role_header(rows)) is not None:
        above = zip(rows[:index], filled, strict=False)
        return (
            index if all(count < filled[index] or len(row) != len(rows[index]) for row, count in above) else 0
        )
    index = next((index for index, count in enumerate(filled[:_MOST_TITLE_LINES]) if count > 1), 0)
    return index if is_header(rows[index], rows[index + 1 :]) else 0


def is_header(first: list[str], rest: list[list[str]]) -> bool:
    if sum(map(names_a_role, first)) >= 2 or first[:2] == MADE_UP_NAMES:
        return True
    if any(re.match(NUMBER_PATTERN, cell) for cell in first):
        return False
    # A name stands out from its column: it does not recur, and lacks the digits that the values have.
    columns = list(zip(*(row for row in rest if len(row) == len(first) and row != first), strict=True))
    if any(cell and cell in column for cell, column in zip(first, columns, strict=False)):
        return False
    return (
        any(map(names_a_role, first))
        or not any(re.search(r"\d", cell) for cell in first)
        or any(
            cell and all(re.match(NUMBER_PATTERN, value) for value in column)
            for cell, column in zip(first, columns, strict=False)
        )
    )


def is_adjacency_list(rows: list[list[str]]) -> bool:
    """One user a line, then their items: lines differ in length, and no user comes twice."""
    return (
        len({len(row) for row in rows}) > 2
        and len({row[0] for row in rows}) == len(rows)
        and not any(map(names_a_role, rows[0]))
        and _role_header(rows) is None
    )


# MERGED Whether a text table quotes its cells. Many do not, and there a quote is a sign like any other.

# A quoted cell has swallowed rows if more than this share of its lines are as wide as the table.
_ROW_LIKE = 0.7
_MOST_LINES_BY_CHANCE = 2

Blocks = Iterable[tuple[int, str]]


class Quotes:
    def __init__(self, separator: str, width: int) -> None:
        self._separator, self._width = separator, width
        opens, ends, inside = rf'"(?<![^{separator}\n]")', rf"(?= *[{separator}\n])", r'(?:[^"\n]++|"")*+'
        self._plain = re.compile(f'{opens}{inside}"{ends}')
        # It passes over the cells that are quoted within one line, to the next quote of any other kind.
        self._odd = re.compile(
            rf'(?:[^"]++|{self._plain.pattern})*+'
            rf'(?:(?P<odd>{opens}(?P<cell>(?:[^"]++|"")*+)(?P<closed>"(?P<whole>{ends})?)?|")|\Z)'
        )

    def are_used(self, sample: list[str], blocks: Blocks) -> bool:
        """A writer that quotes does so in most lines, or where a cell needs it; and leaves none astray."""
        if 2 * sum(bool(self._plain.search(line + "\n")) for line in sample) > len(sample):
            return True
        found: Counter[str] = Counter()
        for _, block, odd in self.whole_rows(blocks):
            found.update(self._kind_of(each) for each in odd)
            cells = self._plain.findall(block) if '"' in block else ()
            found["needed"] += sum(self._separator in cell or '""' in cell[1:-1] for cell in cells)
        stray = found["stray"] + found["unclosed"] + found["swallows rows"]
        if self._separator == "\t":
            return found["needed"] > stray or not stray + found["inches"]
        return bool(found["needed"]) or not stray

    def doubts(self, odd: list[re.Match[str]], first_line: int, name: str) -> list[str]:
        """In a file that quotes. A cell that has surely swallowed rows is an error."""
        suspects = [each for each in odd if self._kind_of(each) in ("unclosed", "swallows rows")]
        sure = [
            each
            for each in suspects
            if each["whole"] is None or each["cell"].count("\n") > _MOST_LINES_BY_CHANCE
        ]
        if not suspects:
            return []
        first = (sure or suspects)[0]
        line = first_line + first.string.count("\n", 0, first.start("odd"))
        if sure:
            raise InputError(
                f"{name} cannot be read from line {line} on. Close or remove the stray quote there."
            )
        return [f"A quoted cell holds what look like rows, at line {line} of {name}."]

    def _kind_of(self, odd: re.Match[str]) -> str:
        if odd["cell"] is None:
            return "inches"
        if odd["whole"] is None:
            return "unclosed" if "\n" in odd["cell"] else "stray"
        if '""' in odd["cell"]:
            return "needed"
        text = odd.string
        lines = text[text.rfind("\n", 0, odd.start("odd")) + 1 : text.find("\n", odd.end())].split("\n")
        rows = sum(line.count(self._separator) == self._width - 1 for line in lines)
        return "swallows rows" if rows > _ROW_LIKE * sum(map(bool, lines)) else "needed"

    def whole_rows(
        self, blocks: Blocks, quoted: bool = True
    ) -> Iterator[tuple[int, str, list[re.Match[str]]]]:
        """The blocks, cut again so that none ends within quotes, each with its odd quotes."""
        line, rest = 0, ""
        for first, block in blocks:
            line, text = line if rest else first, rest + block
            odd, cut = self._odd_in(text) if quoted else [], len(text)
            while odd and odd[-1].end() >= cut and len(odd[-1]["odd"]) < LONGEST_LINE:
                cut = text.rfind("\n", 0, odd.pop().start("odd")) + 1
            if cut:
                yield line, text[:cut], odd
            if rest := text[cut:]:
                line += text.count("\n", 0, cut)
        if rest:
            yield line, rest, self._odd_in(rest)

    def _odd_in(self, text: str) -> list[re.Match[str]]:
        return [each for each in self._odd.finditer(text) if each["odd"]] if '"' in text else []


_SAMPLE_LINES = 200
# Stands in for a separator that a CSV parser cannot take.
_UNIT_SEPARATOR = "\x1f"


def delimited_reader(text: Text, separator: str | None = None) -> Reader:
    first_line, head = text.head()
    filled = ((number, line) for number, line in enumerate(head.split("\n"), first_line) if line.strip())
    numbers, sample = zip(*islice(filled, _SAMPLE_LINES), strict=True)
    separator = separator or find_separator(list(sample), text.name)
    rows = [cells_of(line, separator) for line in sample]
    if separator == SPACES and is_adjacency_list(rows):
        return lambda: (_adjacency_list(*block, text) for block in text.blocks())
    titles = count_title_rows(rows)
    header = rows[titles] if is_header(rows[titles], rows[titles + 1 :]) else None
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
        if self._written == SPACES:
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
