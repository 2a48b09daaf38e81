"""Numbers written as text, with a decimal point or a decimal comma, and perhaps grouped in thousands."""

from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.core.settings import Decimal
from ruleagent.io.cells import MISSING_SPELLINGS, all_match, as_text, is_text

_MARKS: dict[Decimal, str] = {"point": ".", "comma": ","}
_NUMBER = r"^[+-]?(([1-9]\d?\d?([GROUP '\x{a0}\x{202f}]\d{3})+|\d+)([MARK]\d*)?|[MARK]\d+)([eE][+-]?\d+)?$"
_PATTERNS: dict[Decimal, str] = {
    "point": _NUMBER.replace("MARK", ".").replace("GROUP", ","),
    "comma": _NUMBER.replace("MARK", ",").replace("GROUP", "."),
}
_NOT_NUMBERS = (
    *MISSING_SPELLINGS,
    "inf",
    "-inf",
    "Inf",
    "-Inf",
    "Infinity",
    "-Infinity",
    "#DIV/0!",
    "#VALUE!",
    "#NUM!",
)
_BOOLEAN = "(?i:^(true|false)$)"
# Most columns of words show it in their first cells.
_GLANCE = 100
# Leading zeros and integers beyond a double's precision mark a code, not a quantity.
_CODE_PATTERN = r"^(0\d+|-?\d{16,})$"


def styles_of(array: pa.Array) -> list[Decimal]:
    """The decimal marks under which every cell is a number. Empty where no mark occurs."""
    if not is_text(array.type) or not pc.any(pc.match_substring_regex(array, "[.,]")).as_py():
        return []
    text = as_text(pc.unique(array), _NOT_NUMBERS)
    return [style for style, pattern in _PATTERNS.items() if all_match(text, pattern)]


def style_of_file(styles: Iterable[list[Decimal]], semicolons: bool) -> Decimal | None:
    """What the columns that leave no doubt agree on. It settles those such as `1,234` that do."""
    certain = {fitting[0] for fitting in styles if len(fitting) == 1}
    if len(certain) == 1:
        return certain.pop()
    return "comma" if semicolons and not certain else None


def parse_cells(array: pa.Array, style: Decimal = "point") -> pa.Array:
    """Text as integers, doubles or booleans when every value is one; otherwise the array as it is."""
    if not is_text(array.type):
        return array
    text = as_text(array[:_GLANCE], _NOT_NUMBERS)
    if text.null_count < len(text) and not all_match(text, f"{_PATTERNS[style]}|{_BOOLEAN}"):
        return array
    text = as_text(array, _NOT_NUMBERS)
    if text.null_count == len(text):
        return array
    if all_match(text, _BOOLEAN):
        return pc.equal(pc.utf8_lower(text), "true")
    if not all_match(text, _PATTERNS[style]) or pc.any(pc.match_substring_regex(text, _CODE_PATTERN)).as_py():
        return array
    if not all_match(text, r"^-?\d+$" if style == "comma" else r"^-?[\d.]+$"):
        text = pc.replace_substring_regex(text, rf"[^\deE{_MARKS[style]}+-]", "")
        text = pc.replace_substring(text, ",", ".")
    return text.cast(pa.int64() if all_match(text, r"^-?\d{1,18}$") else pa.float64())
