"""Delimited text, read with every cell as text.

The separator, title lines, header and quoting are detected once, and hold for every piece of the file.
DuckDB's sniffer will not do: it can turn a ragged file into one column, take a title for the header, or let
a stray quote swallow rows. Arrow does the parsing, as it keeps a ragged row in its place.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ruleagent.core.arrays import Ints
from ruleagent.core.errors import InputError
from ruleagent.core.resources import map_ahead
from ruleagent.logs.formats.cells import NUMBER_PATTERN
from ruleagent.logs.formats.column_names import names_a_role
from ruleagent.logs.formats.table import DEFAULT_NAMES, RawTable, Reader, check_width
from ruleagent.logs.formats.text import LONGEST_LINE, TextFile

_SPACES = " "
_SEPARATORS = ("\t", "::", ";", ",", "|")
# Stands in for "::", as Arrow takes only a separator of one character.
_UNIT_SEPARATOR = "\x1f"
# The layout is judged from so many lines, and the header must be near their top.
_SAMPLE_LINES, _MAX_TITLE_LINES = 200, 30
# A quoted cell has swallowed rows if more than this share of its lines are as wide as the table.
_ROW_LIKE_SHARE = 0.7
# Up to so many line breaks in such a cell may be chance, and get a note instead of an error.
_CHANCE_BREAKS = 2

# Blocks of whole lines, each with the number of its first line.
_Blocks = Iterable[tuple[int, str]]
_OddQuotes = list[re.Match[str]]


def delimited_reader(text: TextFile, separator: str | None = None) -> Reader:
    """Detects the layout of a text table from its first lines, and gives a reader of its rows."""
    first_line, head = text.head()
    filled = ((number, line) for number, line in enumerate(head.split("\n"), first_line) if line.strip())
    numbers, sample = zip(*islice(filled, _SAMPLE_LINES), strict=True)
    separator = separator or _detect_separator(sample, text.name)
    if separator == _SPACES and _is_adjacency_list([line.split() for line in sample]):
        return lambda: (_parse_adjacency_list(*block, text) for block in text.blocks())
    return _DelimitedParser(text, separator, sample, numbers).pieces


def _split_line(line: str, separator: str) -> list[str]:
    if separator in (_SPACES, "::"):
        return line.split(None if separator == _SPACES else separator)
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    except csv.Error:
        return line.split(separator)


def _detect_separator(sample: Sequence[str], name: str) -> str:
    """The separator that reveals a header of roles, or else splits most lines into equally many cells."""

    def merit(separator: str) -> tuple[bool, bool, int]:
        """Whether it reveals roles, whether it splits most lines, and how many have the usual width."""
        rows = [_split_line(line, separator) for line in sample]
        usual, lines = Counter(map(len, rows)).most_common(1)[0]
        # Cells that span lines can hide how wide the rows are, so the first row is also judged alone.
        on_top = separator != _SPACES and _find_role_header(rows[:1]) == 0
        has_roles = on_top or _find_role_header(rows) is not None
        return has_roles, sum(len(row) > 1 for row in rows) * 2 > len(rows), lines if usual > 1 else 0

    merits = {separator: merit(separator) for separator in (*_SEPARATORS, _SPACES)}
    # Spaces come last: they also occur inside the cells of other formats.
    best = max(_SEPARATORS, key=merits.__getitem__)
    if not merits[best][0] and merits[_SPACES][0] and merits[_SPACES][2] >= merits[best][2]:
        return _SPACES
    for separator in (best, _SPACES):
        if any(merits[separator][:2]):
            return separator
    raise InputError(
        f"{name} has only one column. A log needs a user and an item in each row, "
        "separated by commas, tabs, semicolons, bars or spaces."
    )


def _find_role_header(rows: list[list[str]]) -> int | None:
    """The index of the first row that names two roles and is as wide as some row after it."""
    for index, row in enumerate(rows[:_MAX_TITLE_LINES]):
        below = list(map(len, rows[index + 1 :]))
        if len(row) > 1 and (not below or len(row) in below) and sum(map(names_a_role, row[:200])) >= 2:
            return index
    return None


def _count_title_rows(rows: list[list[str]]) -> int:
    """How many rows lie above the header. 0 if any of them could be a row of the table."""
    filled = [sum(map(bool, row)) for row in rows]
    if (index := _find_role_header(rows)) is not None:
        above = zip(rows[:index], filled, strict=False)
        has_data = any(count >= filled[index] and len(row) == len(rows[index]) for row, count in above)
        return 0 if has_data else index
    index = next((index for index, count in enumerate(filled[:_MAX_TITLE_LINES]) if count > 1), 0)
    return index if _is_header(rows[index], rows[index + 1 :]) else 0


def _is_header(first: list[str], rest: list[list[str]]) -> bool:
    """Whether the row `first` holds column names, judged against the rows below it."""
    if sum(map(names_a_role, first)) >= 2 or first[:2] == DEFAULT_NAMES:
        return True
    if any(re.match(NUMBER_PATTERN, cell) for cell in first):
        return False
    # A name stands out from its column: it does not recur, and lacks the digits that the values have.
    columns = zip(*(row for row in rest if len(row) == len(first) and row != first), strict=True)
    named = [(cell, column) for cell, column in zip(first, columns, strict=False) if cell]
    if any(cell in column for cell, column in named):
        return False
    above_numbers = any(all(re.match(NUMBER_PATTERN, value) for value in column) for _, column in named)
    return above_numbers or any(map(names_a_role, first)) or not re.search(r"\d", "".join(first))


def _is_adjacency_list(rows: list[list[str]]) -> bool:
    """Whether each line is a user followed by their items: lengths differ, and no user comes twice."""
    return (
        len({len(row) for row in rows}) > 2
        and len({row[0] for row in rows}) == len(rows)
        and not any(map(names_a_role, rows[0]))
        and _find_role_header(rows) is None
    )


class _QuoteScanner:
    """Finds out how a text table uses double quotes. Many never quote, and there a quote is plain text.

    An odd quote is any but those around a cell that lies within one line.
    """

    def __init__(self, separator: str, width: int) -> None:
        self._separator, self._width = separator, width
        opens, ends, inside = rf'"(?<![^{separator}\n]")', rf"(?= *[{separator}\n])", r'(?:[^"\n]++|"")*+'
        self._plain = re.compile(f'{opens}{inside}"{ends}')
        # It passes over the cells that are quoted within one line, to the next quote of any other kind.
        self._odd = re.compile(
            rf'(?:[^"]++|{self._plain.pattern})*+'
            rf'(?:(?P<odd>{opens}(?P<cell>(?:[^"]++|"")*+)(?P<closed>"(?P<whole>{ends})?)?|")|\Z)'
        )

    def are_used(self, sample: list[str], blocks: _Blocks) -> bool:
        """Whether the file quotes its cells: in most lines, or where a cell needs it, with none astray."""
        if 2 * sum(bool(self._plain.search(line + "\n")) for line in sample) > len(sample):
            return True
        found: Counter[str] = Counter()
        for _, block, odd in self.align_blocks(blocks):
            found.update(map(self._classify, odd))
            cells = self._plain.findall(block) if '"' in block else ()
            found["needed"] += sum(self._separator in cell or '""' in cell[1:-1] for cell in cells)
        stray = found["stray"] + found["unclosed"] + found["swallows rows"]
        if self._separator == "\t":
            return found["needed"] > stray or not stray + found["inches"]
        return bool(found["needed"]) or not stray

    def check_swallowed_rows(self, odd: _OddQuotes, first_line: int, name: str) -> list[str]:
        """Refuses a quote that has surely swallowed rows, and returns a note on one that may have."""
        suspects = [quote for quote in odd if self._classify(quote) in ("unclosed", "swallows rows")]
        if not suspects:
            return []
        sure = [hit for hit in suspects if hit["whole"] is None or hit["cell"].count("\n") > _CHANCE_BREAKS]
        first = (sure or suspects)[0]
        line = first_line + first.string.count("\n", 0, first.start("odd"))
        if sure:
            remedy = "Close or remove the stray quote there."
            raise InputError(f"{name} cannot be read from line {line} on. {remedy}")
        return [f"A quoted cell holds what look like rows, at line {line} of {name}."]

    def _classify(self, odd: re.Match[str]) -> str:
        """What an odd quote is: an inch sign, unclosed, stray, needed, or one that swallows rows."""
        if odd["cell"] is None:
            return "inches"
        if odd["whole"] is None:
            return "unclosed" if "\n" in odd["cell"] else "stray"
        if '""' in odd["cell"]:
            return "needed"
        text = odd.string
        lines = text[text.rfind("\n", 0, odd.start("odd")) + 1 : text.find("\n", odd.end())].split("\n")
        rows = sum(line.count(self._separator) == self._width - 1 for line in lines)
        return "swallows rows" if rows > _ROW_LIKE_SHARE * sum(map(bool, lines)) else "needed"

    def align_blocks(self, blocks: _Blocks, quoted: bool = True) -> Iterator[tuple[int, str, _OddQuotes]]:
        """Cuts the blocks again so that none ends within quotes, and yields each with its odd quotes."""
        line, rest = 0, ""
        for first, block in blocks:
            line, text = line if rest else first, rest + block
            odd, cut = self._find_odd_quotes(text) if quoted else [], len(text)
            while odd and odd[-1].end() >= cut and len(odd[-1]["odd"]) < LONGEST_LINE:
                cut = text.rfind("\n", 0, odd.pop().start("odd")) + 1
            if cut:
                yield line, text[:cut], odd
            if rest := text[cut:]:
                line += text.count("\n", 0, cut)
        if rest:
            yield line, rest, self._find_odd_quotes(rest)

    def _find_odd_quotes(self, text: str) -> _OddQuotes:
        return [quote for quote in self._odd.finditer(text) if quote["odd"]] if '"' in text else []


class _DelimitedParser:
    """Finds a text table's header and quoting from a sample of numbered lines, and parses it by blocks."""

    def __init__(self, text: TextFile, separator: str, sample: Sequence[str], numbers: Sequence[int]) -> None:
        rows, self._notes = [_split_line(line, separator) for line in sample], list(text.notes)
        if titles := _count_title_rows(rows):
            self._notes.append(f"Passed over {titles} title line(s) above the header of {text.name}.")
        header = rows[titles] if _is_header(rows[titles], rows[titles + 1 :]) else None
        width = len(header) if header else Counter(map(len, rows)).most_common(1)[0][0]
        check_width(width, text.name)
        self._text, self._written, self._header = text, separator, header
        self._skip, sample = numbers[titles] if header else 0, sample[titles:]
        self._separator = _UNIT_SEPARATOR if separator == "::" else separator
        self._names = [name or f"column{n}" for n, name in enumerate(header or [""] * width, 1)]
        # Arrow sees no quote behind a space.
        before = "" if any('"' in line for line in sample) else '(?=")'
        padded = sample[0].count(f"{separator} ") >= width - 1
        self._padding = re.compile(f'("[^"\n]*")|(?<=[{self._separator}]) +{before}') if padded else None
        self._quotes = _QuoteScanner(self._separator, width)
        blocks = self._normalized_blocks() if text.may_quote else ()
        self._quoted = self._quotes.are_used(list(map(self._normalize, sample)), blocks)
        if not self._quoted:
            note = f"The quotes in {text.name} do not pair up, so they are read as part of their cells."
            self._notes.append(note)

    def pieces(self) -> Iterator[RawTable]:
        """Reads the file from its start, and gives a table for each block."""
        blocks = self._quotes.align_blocks(self._normalized_blocks(), self._quoted)
        return map_ahead(self._piece, blocks, pa.cpu_count())

    def _piece(self, aligned: tuple[int, str, _OddQuotes]) -> RawTable:
        (line, block, odd), name = aligned, self._text.name
        notes = (*self._notes, *self._quotes.check_swallowed_rows(odd, line, name))
        cells, origins = self._parse(line, block)
        return RawTable(cells, name, origins, True, bool(self._header), self._written == ";", notes=notes)

    def _normalized_blocks(self) -> _Blocks:
        return ((line, self._normalize(block)) for line, block in self._text.blocks(self._skip))

    def _normalize(self, text: str) -> str:
        """Rewrites text for Arrow: with a separator of one character, and no padding before a quote."""
        if self._written == _SPACES:
            return re.sub(r"(?m)^ | $", "", re.sub(r"[ \t]{2,}|\t", " ", text))
        text = text.replace(self._written, self._separator)
        return self._padding.sub(r"\1", text) if self._padding else text

    def _parse(self, first_line: int, block: str) -> tuple[pa.Table, pa.Table]:
        """A block's cells, and each row's line number and flaw. A ragged row keeps its place."""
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
            split = zip(*map(self._split_ragged_row, ragged.values()), strict=True)
            places = np.append(np.delete(np.arange(count), list(ragged)), list(ragged))
            repaired = pa.table(list(map(list, split)), names)
            cells = pa.concat_tables([cells, repaired]).take(np.argsort(places))
        lines = np.arange(count) + first_line
        if count != np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")):
            within = sum(np.asarray(pc.count_substring(column, "\n")) for column in cells.columns)
            lines += np.cumsum(within) - within
        if self._header:
            flaws |= dict.fromkeys(_rows_equal_to(cells, self._header), "repeated header")
        origins = pa.table({"line": lines})
        if flaws:
            origins = origins.append_column("flaw", pa.array(map(flaws.get, range(count)), pa.string()))
        if len(blank := _rows_equal_to(cells, [""] * len(names))):
            cells, origins = (table.take(np.delete(np.arange(count), blank)) for table in (cells, origins))
        return cells.rename_columns(self._names), origins

    def _split_ragged_row(self, row: str) -> list[str]:
        """Splits a ragged row into as many cells as the table has. Surplus text stays in the last."""
        width = len(self._names)
        cells = row.split(self._separator, width - 1) if row.strip(f"{self._separator} \t") else []
        return [*cells, *[""] * width][:width]


def _rows_equal_to(cells: pa.Table, texts: list[str]) -> Ints:
    """The rows whose cells are these texts, but for padding or the byte-order mark of a joined file."""
    rows = None
    for column, text in zip(cells.columns, texts, strict=True):
        trimmed = pc.utf8_trim(column if rows is None else column.take(rows), " \t\ufeff")
        same = np.flatnonzero(np.asarray(pc.equal(trimmed, text)))
        rows = same if rows is None else rows[same]
        if not len(rows):
            break
    return np.asarray(rows)


def _parse_adjacency_list(first_line: int, block: str, text: TextFile) -> RawTable:
    lines = ((number, line.split()) for number, line in enumerate(block.split("\n"), first_line))
    rows = [(number, words[0], item) for number, words in lines if words for item in words[1:] or [""]]
    numbers, users, items = ([row[index] for row in rows] for index in range(3))
    notes = (*text.notes, f"Read {text.name} as one user a line, followed by their items.")
    cells = pa.table({"user": users, "item": items})
    return RawTable(cells, text.name, pa.table({"line": numbers}), from_text=True, notes=notes)
