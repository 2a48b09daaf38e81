"""Numbers written as text, with a decimal point or a decimal comma, and perhaps grouped in thousands."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.core.arrays import Ints
from ruleagent.core.errors import Message, private_cell
from ruleagent.core.settings import Decimal
from ruleagent.logs.formats.cells import MISSING_OR_INVALID, Encoded, all_match, as_text

_MARKS: dict[Decimal, str] = {"point": ".", "comma": ","}
_WHOLE = "([1-9][0-9]?[0-9]?([GROUP '\xa0\u202f][0-9]{3})+|[0-9]+)"
_NUMBER = f"^[+-]?({_WHOLE}([MARK][0-9]*)?|[MARK][0-9]+)([eE][+-]?[0-9]+)?$"
# With only one colon, it could be minutes or hours.
DURATION = "^([0-9]+ days?|([0-9]+ days? |-)?[0-9]+:[0-5]?[0-9]:[0-5]?[0-9]([.][0-9]+)?)$"
_DURATION_PARTS = r"^(?:(?P<days>\d+) days? ?|-)?(?:(?P<hours>\d+):(?P<minutes>\d+):(?P<seconds>[\d.]+))?$"
_SECONDS_IN = {"days": 86_400, "hours": 3600, "minutes": 60, "seconds": 1}
# The formats in which text can hold booleans, durations, and whole or any numbers with either decimal mark.
SPELLINGS = {"boolean": "(?i:^(true|false)$)", "duration": DURATION} | {
    f"{kind}{style}": pattern.replace("MARK", mark).replace("GROUP", ".,".replace(mark, ""))
    for style, mark in _MARKS.items()
    for kind, pattern in (("whole ", f"^-?{_WHOLE}$"), ("", _NUMBER))
}
# A look at so many cells spares most columns of words a full scan.
GLANCE = 1000
# Leading zeros and integers beyond a double's precision mark a code, not a quantity.
_MOST_DIGITS = 15
_CODE = rf"^(0\d+|-?\d{{{_MOST_DIGITS + 1},}})$"
_ANY_NUMBER = f"{SPELLINGS['point']}|{SPELLINGS['comma']}"
# With no more than this share of words, a column was probably meant to be numeric, and gets a note.
_MOST_STRAY_SHARE = 0.01


@dataclass(frozen=True)
class NumberFit:
    """Which number formats fit a text column. The results for its pieces add up to that for the whole."""

    # Those that fit every cell.
    spellings: frozenset[str] = frozenset(SPELLINGS)
    filled: int = 0
    words: int = 0
    # The first cell that is no number, with its place; and the first with a point or a comma.
    word: str | None = None
    marked: str | None = None
    # Whether a cell such as 1.10 would lose a digit as a number.
    padded: bool = False

    @classmethod
    def of(cls, cells: Encoded, name: str, place: Callable[[int], str]) -> "NumberFit":
        """Tests a column's cells against each number format. `place` says where a row is, for a note."""
        text = as_text(cells.values, MISSING_OR_INVALID)
        if text.null_count == len(text):
            return cls()
        present = cells.by_row(text.is_valid()) if text.null_count else None
        filled = len(cells) if present is None else present.true_count
        if pc.all(pc.ascii_is_decimal(text)).as_py():
            lengths = pc.binary_length(text)
            padded = pc.and_(pc.starts_with(text, "0"), pc.greater(lengths, 1)).true_count
            code = padded or pc.max(lengths).as_py() > _MOST_DIGITS
            return cls(frozenset(() if code else SPELLINGS) - {"boolean", "duration"}, filled)

        def at(rows: Ints) -> pa.Array:
            return text.take(rows if cells.codes is None else cells.codes[rows])

        glance = at(
            np.arange(min(filled, GLANCE))
            if present is None
            else np.flatnonzero(np.asarray(present))[:GLANCE]
        )
        likely = (spelling for spelling, pattern in SPELLINGS.items() if all_match(glance, pattern))
        if fits := {spelling for spelling in likely if all_match(text, SPELLINGS[spelling])}:
            marked = pc.or_(*(pc.match_substring(text, mark) for mark in ".,"))
            first = pc.index(cells.by_row(marked), True).as_py() if marked.true_count else None
            code = pc.match_substring_regex(text, _CODE).true_count
            cell = None if first is None else at(np.array([first]))[0].as_py()
            padded = cell is not None and pc.match_substring_regex(text, r"[.,]\d+0$").true_count > 0
            return cls(frozenset(() if code else fits), filled, marked=cell, padded=padded)
        if 2 * pc.match_substring_regex(glance, _ANY_NUMBER).true_count < len(glance):
            return cls(frozenset(), filled, filled)
        is_word = pc.invert(pc.match_substring_regex(text, _ANY_NUMBER)).fill_null(False)
        if not len(words := np.flatnonzero(np.asarray(cells.by_row(is_word)))):
            return cls(frozenset(), filled)
        word = Message(private_cell(at(words[:1])[0].as_py(), name), " (", place(int(words[0])), ")")
        return cls(frozenset(), filled, len(words), word)

    def __add__(self, later: "NumberFit") -> "NumberFit":
        counts = (self.filled + later.filled, self.words + later.words)
        firsts = (self.word or later.word, self.marked or later.marked)
        return NumberFit(self.spellings & later.spellings, *counts, *firsts, self.padded or later.padded)

    @property
    def decimal_marks(self) -> list[Decimal]:
        """The decimal marks under which every cell is a number. Empty where no mark occurs."""
        return [style for style in _MARKS if style in self.spellings and self.marked]

    def spelling(self, decimal: Decimal | None) -> str | None:
        """The key of `SPELLINGS` to parse the column by, given the file's decimal mark. None to keep text."""
        if len(self.decimal_marks) == 2 and decimal is None and "," in str(self.marked):
            return None
        style = self.decimal_marks[0] if len(self.decimal_marks) == 1 else decimal or "point"
        preferred = ("boolean", "duration", f"whole {style}", style) if self.filled else ()
        return next((spelling for spelling in preferred if spelling in self.spellings), None)

    def note(self, name: str, decimal: Decimal | None, given: bool) -> str | None:
        """A note on a column that looks numeric but stays text, or whose decimal mark was only guessed."""
        cell = private_cell(self.marked or "", name)
        if self.word and self.words <= max(_MOST_STRAY_SHARE * self.filled, self.filled > 2):
            problem = f"{name} is read as text, so rules cannot set thresholds on it"
            cause = ": among its numbers are a few cells such as "
            return Message(problem, cause, self.word, ". If it holds amounts, empty those.")
        if self.marked and self.filled and not self.spellings and not self.words:
            problem = f"{name} is read as text, as its numbers ("
            return Message(problem, cell, ") are not all written one way.")
        if len(self.decimal_marks) < 2 or given or not (decimal == "comma" or "," in str(self.marked)):
            return None
        if decimal is None:
            doubt = " may mark decimals or thousands. Settle it with --decimal comma or --decimal point."
            return Message(f"{name} is read as text: the comma in ", cell, doubt)
        other = "point" if decimal == "comma" else "comma"
        return Message(f"Read {name} (", cell, f") with a decimal {decimal}. If not, pass --decimal {other}.")


def infer_decimal_mark(fits: Iterable[NumberFit], semicolons: bool) -> Decimal | None:
    """The decimal mark that a file's unambiguous columns agree on. It settles cells such as `1,234`."""
    certain = {fit.decimal_marks[0] for fit in fits if len(fit.decimal_marks) == 1}
    if len(certain) == 1:
        return certain.pop()
    return "comma" if semicolons and not certain else None


def parse_cells(array: pa.Array, spelling: str) -> pa.Array:
    """Parses text as numbers, booleans or seconds, by a key of `SPELLINGS`. Null where a cell fails."""
    kind, text = pa.int64() if "whole" in spelling else pa.float64(), as_text(array, MISSING_OR_INVALID)
    if spelling not in ("boolean", "duration", "comma"):
        with suppress(pa.ArrowInvalid):
            return text.cast(kind)
    text = pc.if_else(pc.match_substring_regex(text, SPELLINGS[spelling]), text, None)
    if spelling == "boolean":
        return pc.equal(pc.utf8_lower(text), "true")
    if spelling == "duration":
        return _durations_to_seconds(text)
    bare = pc.replace_substring_regex(text, rf"[^\deE{',' if 'comma' in spelling else '.'}+-]", "")
    return pc.replace_substring(bare, ",", ".").cast(pa.float64()).cast(kind, safe=False)


def _durations_to_seconds(durations: pa.Array) -> pa.Array:
    parts, total = pc.extract_regex(durations, _DURATION_PARTS), pa.scalar(0.0)
    for name, seconds in _SECONDS_IN.items():
        count = pc.utf8_lpad(pc.struct_field(parts, name), 1, "0").cast(pa.float64())
        total = pc.add(total, pc.multiply(count, seconds))
    return pc.if_else(pc.starts_with(durations, "-"), pc.negate(total), total)
