"""Giving each column its type, and saying whatever was doubtful about it."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.core.arrays import Mask
from ruleagent.core.settings import Decimal
from ruleagent.data.numbers import parse_cells, style_of_file, styles_of
from ruleagent.data.values import Texts
from ruleagent.io.cells import MISSING_SPELLINGS, as_text, plain_array
from ruleagent.io.table import RawTable


def only(array: pa.Array, rows: Mask) -> pa.Array:
    """The same array, with null in the other rows."""
    return array if rows.all() else array.take(pa.array(np.arange(len(rows)), mask=~rows))


def read_ids(raw: RawTable, name: str, notes: list[str]) -> Texts:
    array = plain_array(raw.cells[name])
    # Text in a frame is deliberate; in a file, "NA" is how tools write a missing ID.
    ids = Texts.encode(as_text(array, MISSING_SPELLINGS if raw.from_text else ("",)))
    if pa.types.is_floating(array.type):
        exact_below = 2.0 ** (53 if pa.types.is_float64(array.type) else 24)
        rounded = pc.any(pc.greater_equal(pc.abs(array.cast(pa.float64())), exact_below)).as_py()
    else:
        rounded = pc.any(pc.match_substring_regex(ids.labels, r"^\d[.,]\d+[eE]\+\d+$")).as_py()
    if rounded:
        notes.append(
            f"{name} holds IDs that were rounded to floating point before they got here, so different IDs "
            "may have merged. Export them as text or as integers."
        )
    pointed = ids.labels.filter(pc.ends_with(ids.labels, ".0"))
    if len(twins := pointed.filter(pc.is_in(pc.utf8_slice_codeunits(pointed, 0, -2), ids.labels))):
        twin = twins[0].as_py()[:40]
        notes.append(f"{name} holds both {twin[:-2]!r} and {twin!r}. IDs are text, so those count as two.")
    return ids


class ColumnParser:
    """`well_formed` rows are those whose cells are in the right columns; `usable` ones also have both IDs."""

    def __init__(
        self, raw: RawTable, names: list[str], well_formed: Mask, usable: Mask, decimal: Decimal | None
    ) -> None:
        self._raw, self._well_formed, self._usable, self._given = raw, well_formed, usable, decimal
        self._styles = {name: styles_of(only(plain_array(raw.cells[name]), usable)) for name in names}
        self.decimal = decimal or style_of_file(self._styles.values(), raw.semicolons)

    def parse(self, name: str, notes: list[str]) -> pa.Array:
        array, styles = only(plain_array(self._raw.cells[name]), self._well_formed), self._styles[name]
        style = styles[0] if len(styles) == 1 else self.decimal
        if len(styles) == 2 and self._given is None:
            marked = array.filter(pc.match_substring_regex(array, "[.,]"))[0].as_py().strip()
            if style is None and "," in marked:
                notes.append(
                    f"{name} is read as text: the comma in {marked!r} may mark decimals or thousands. "
                    "Settle it with --decimal comma or --decimal point."
                )
                return array
            if style == "comma" or "," in marked:
                other = "point" if style == "comma" else "comma"
                notes.append(
                    f"Read {name} ({marked!r}) with a decimal {style}. If not, pass --decimal {other}."
                )
        parsed = parse_cells(array, style or "point")
        if parsed is array and not self._usable.all():
            # A row that is skipped anyway, such as a total, must not turn a column of numbers into text.
            of_usable = only(array, self._usable)
            parsed = parse_cells(of_usable, style or "point")
            return array if parsed is of_usable else parsed
        return parsed
