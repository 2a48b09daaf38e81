"""Arrow arrays as text, and the spellings of numbers and of missing values."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.core.arrays import Mask

MISSING_SPELLINGS = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", "\\N")
NUMBER_PATTERN = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"


def is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind))


def plain_array(column: pa.ChunkedArray | pa.Array) -> pa.Array:
    """One contiguous array, with categoricals decoded and one kind of text."""
    array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if pa.types.is_dictionary(array.type):
        array = plain_array(array.dictionary).take(array.indices)
    return array.cast(pa.large_string()) if is_text(array.type) else array


def only(array: pa.Array, rows: Mask) -> pa.Array:
    """The same array, with null in the other rows."""
    return array if rows.all() else array.take(pa.array(np.arange(len(rows)), mask=~rows))


def as_written(array: pa.Array) -> pa.Array:
    try:
        return array.cast(pa.large_string())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        if "[ns" in str(array.type):
            array = array.cast(_nanoseconds_as_text(array.type))
        cells = [None if cell is None else str(cell) for cell in array.to_pylist()]
        return pa.array(cells, pa.large_string())


def _nanoseconds_as_text(kind: pa.DataType) -> pa.DataType:
    """Python's own times cannot hold them."""
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_nanoseconds_as_text(field.type)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(*map(_nanoseconds_as_text, (kind.key_type, kind.item_type)))
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return pa.large_list(_nanoseconds_as_text(kind.value_type))
    return pa.string() if getattr(kind, "unit", None) == "ns" else kind


def as_text(array: pa.Array, missing: tuple[str, ...] = MISSING_SPELLINGS) -> pa.Array:
    """Any array as trimmed text, null where it is blank or spells a missing value."""
    if pa.types.is_floating(array.type):
        # Frames turn integer IDs with gaps into floats; 1e15 must not become "1e+15".
        array = pc.if_else(pc.is_nan(array), None, array)
        if pc.all(pc.and_(pc.equal(array, pc.floor(array)), pc.less(pc.abs(array), 2.0**63))).as_py():
            array = array.cast(pa.int64(), safe=False)
    text = pc.utf8_trim_whitespace(as_written(array))
    absent = pc.is_in(text, pa.array(missing, pa.large_string()))
    return pc.if_else(absent, None, text) if absent.true_count else text


def all_match(text: pa.Array, pattern: str) -> bool:
    """Of the values that are there; False if there are none."""
    return bool(pc.all(pc.match_substring_regex(text, pattern)).as_py())
