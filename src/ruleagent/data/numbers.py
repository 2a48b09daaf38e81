"""Numbers written as text, with a decimal point or a decimal comma, and perhaps grouped in thousands."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.core.settings import Decimal
from ruleagent.io.cells import MISSING_SPELLINGS, all_match, as_text

_MARKS: dict[Decimal, str] = {"point": ".", "comma": ","}
_WHOLE = r"([1-9]\d?\d?([GROUP '\x{a0}\x{202f}]\d{3})+|\d+)"
_NUMBER = rf"^[+-]?({_WHOLE}([MARK]\d*)?|[MARK]\d+)([eE][+-]?\d+)?$"
# The ways in which a column of text can be something else.
SPELLINGS = {"boolean": "(?i:^(true|false)$)"} | {
    f"{kind}{style}": pattern.replace("MARK", mark).replace("GROUP", ".,".replace(mark, ""))
    for style, mark in _MARKS.items()
    for kind, pattern in (("whole ", f"^-?{_WHOLE}$"), ("", _NUMBER))
}
_INFINITIES = ("inf", "-inf", "Inf", "-Inf", "Infinity", "-Infinity")
NOT_NUMBERS = (*MISSING_SPELLINGS, *_INFINITIES, "#DIV/0!", "#VALUE!", "#NUM!")
# Most columns of words show it in their first cells.
_GLANCE = 1000
# Leading zeros and integers beyond a double's precision mark a code, not a quantity.
_MOST_DIGITS = 15
_CODE = rf"^(0\d+|-?\d{{{_MOST_DIGITS + 1},}})$"
_ANY_NUMBER = f"{SPELLINGS['point']}|{SPELLINGS['comma']}"
_MOST_STRAY_SHARE = 0.01


@dataclass(frozen=True)
class Fit:
    """What some cells of a column show. Added up, those of its pieces give that of the whole."""

    spellings: frozenset[str] = frozenset(SPELLINGS)
    filled: int = 0
    words: int = 0
    # The first cell that is no number, with its place; and the first with a point or a comma.
    word: str | None = None
    marked: str | None = None

    @classmethod
    def of(cls, array: pa.Array, place: Callable[[int], str]) -> "Fit":
        text = as_text(array, NOT_NUMBERS)
        if not (filled := len(text) - text.null_count):
            return cls()
        if pc.all(pc.ascii_is_decimal(text)).as_py():
            lengths = pc.binary_length(text)
            padded = pc.and_(pc.starts_with(text, "0"), pc.greater(lengths, 1)).true_count
            code = padded or pc.max(lengths).as_py() > _MOST_DIGITS
            return cls(frozenset(() if code else SPELLINGS) - {"boolean"}, filled)
        glance = text.drop_null()[:_GLANCE]
        fits = {name for name, each in SPELLINGS.items() if all_match(glance, each) and all_match(text, each)}
        if fits:
            marked = (pc.index(pc.match_substring(text, mark), True).as_py() for mark in ".,")
            first = min((row for row in marked if row >= 0), default=None)
            code = pc.match_substring_regex(text, _CODE).true_count
            return cls(
                frozenset(() if code else fits), filled, marked=None if first is None else text[first].as_py()
            )
        if 2 * pc.match_substring_regex(glance, _ANY_NUMBER).true_count < len(glance):
            return cls(frozenset(), filled, filled)
        words = pc.indices_nonzero(pc.invert(pc.match_substring_regex(text, _ANY_NUMBER))).to_pylist()
        word = f"{text[words[0]].as_py()[:40]!r} ({place(words[0])})" if words else None
        return cls(frozenset(), filled, len(words), word)

    def __add__(self, later: "Fit") -> "Fit":
        counts = (self.filled + later.filled, self.words + later.words)
        return Fit(
            self.spellings & later.spellings, *counts, self.word or later.word, self.marked or later.marked
        )

    @property
    def styles(self) -> list[Decimal]:
        """The decimal marks under which every cell is a number. Empty where no mark occurs."""
        return [style for style in _MARKS if style in self.spellings and self.marked]

    def spelling(self, decimal: Decimal | None) -> str | None:
        """None for a column that stays text."""
        if len(self.styles) == 2 and decimal is None and "," in str(self.marked):
            return None
        style = self.styles[0] if len(self.styles) == 1 else decimal or "point"
        fitting = (each for each in ("boolean", f"whole {style}", style) if each in self.spellings)
        return next(fitting, None) if self.filled else None

    def doubt(self, name: str, decimal: Decimal | None, given: bool) -> str | None:
        if self.word and self.words <= max(_MOST_STRAY_SHARE * self.filled, self.filled > 2):
            return (
                f"{name} is read as text, so rules cannot set thresholds on it: among its numbers are a few "
                f"cells such as {self.word}. If it holds amounts, empty those."
            )
        if self.marked and self.filled and not self.spellings and not self.words:
            return f"{name} is read as text, as its numbers ({self.marked!r}) are not all written one way."
        if len(self.styles) < 2 or given or not (decimal == "comma" or "," in str(self.marked)):
            return None
        if decimal is None:
            return (
                f"{name} is read as text: the comma in {self.marked!r} may mark decimals or thousands. "
                "Settle it with --decimal comma or --decimal point."
            )
        other = "point" if decimal == "comma" else "comma"
        return f"Read {name} ({self.marked!r}) with a decimal {decimal}. If not, pass --decimal {other}."


def style_of_file(fits: Iterable[Fit], semicolons: bool) -> Decimal | None:
    """What the columns that leave no doubt agree on. It settles those such as `1,234` that do."""
    certain = {fit.styles[0] for fit in fits if len(fit.styles) == 1}
    if len(certain) == 1:
        return certain.pop()
    return "comma" if semicolons and not certain else None


def parse_cells(array: pa.Array, spelling: str) -> pa.Array:
    """Null for a cell that is not so spelled, as in a row of totals."""
    kind, text = pa.int64() if "whole" in spelling else pa.float64(), as_text(array, NOT_NUMBERS)
    if spelling not in ("boolean", "comma"):
        with suppress(pa.ArrowInvalid):
            return text.cast(kind)
    text = pc.if_else(pc.match_substring_regex(text, SPELLINGS[spelling]), text, None)
    if spelling == "boolean":
        return pc.equal(pc.utf8_lower(text), "true")
    bare = pc.replace_substring_regex(text, rf"[^\deE{',' if 'comma' in spelling else '.'}+-]", "")
    return pc.replace_substring(bare, ",", ".").cast(pa.float64()).cast(kind, safe=False)
