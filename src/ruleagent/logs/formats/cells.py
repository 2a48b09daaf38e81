"""Arrow arrays as text, and the spellings of numbers and of missing values."""

import json
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.core.arrays import Mask

MISSING_SPELLINGS = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", "\\N")
_INFINITIES = ("inf", "-inf", "Inf", "-Inf", "Infinity", "-Infinity")
# No rule can compare an infinity or a spreadsheet's error, so outside ID columns they are missing too.
MISSING_OR_INVALID = (*MISSING_SPELLINGS, *_INFINITIES, "#DIV/0!", "#VALUE!", "#NUM!")
NUMBER_PATTERN = "^[+-]?([0-9]+[.]?[0-9]*|[.][0-9]+)([eE][+-]?[0-9]+)?$"
_COMPUTABLE_TYPES = {
    pa.string_view(): pa.large_string(),
    pa.binary_view(): pa.large_binary(),
    pa.float16(): pa.float32(),
}


def is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def plain_array(column: pa.ChunkedArray | pa.Array) -> pa.Array:
    """The column as one contiguous array, with categoricals decoded and any text as `large_string`."""
    array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if pa.types.is_dictionary(array.type):
        array = plain_array(array.dictionary).take(array.indices)
    return array.cast(pa.large_string()) if is_text(array.type) else array


def null_unless(array: pa.Array, rows: Mask) -> pa.Array:
    """The array with null wherever `rows` is False."""
    return array if rows.all() else array.take(pa.array(np.arange(len(rows)), mask=~rows))


def cast_to_text(array: pa.Array) -> pa.Array:
    """Any array cast to text, with nothing trimmed. Lists and records become JSON."""
    try:
        return array.cast(pa.large_string())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        # Python's own times cannot hold nanoseconds.
        kind = _map_type(array.type, lambda leaf: pa.string() if getattr(leaf, "unit", "") == "ns" else leaf)
        cells = (array if kind == array.type else array.cast(kind)).to_pylist()
        return pa.array([None if cell is None else _json_or_str(cell) for cell in cells], pa.large_string())


def _json_or_str(cell: object) -> str:
    return json.dumps(cell, ensure_ascii=False, default=str) if isinstance(cell, list | dict) else str(cell)


def as_text(array: pa.Array, missing: tuple[str, ...] = MISSING_SPELLINGS) -> pa.Array:
    """Any array as trimmed text, null where it is blank or spells a missing value."""
    if pa.types.is_floating(array.type):
        # Frames turn integer IDs with gaps into floats; 1e15 must not become "1e+15".
        array = pc.if_else(pc.is_nan(array), None, array)
        if pc.all(pc.and_(pc.equal(array, pc.floor(array)), pc.less(pc.abs(array), 2.0**63))).as_py():
            array = array.cast(pa.int64(), safe=False)
    text = pc.utf8_trim_whitespace(cast_to_text(array))
    absent = pc.is_in(text, pa.array(missing, pa.large_string()))
    return pc.if_else(absent, None, text) if absent.true_count else text


def all_match(text: pa.Array, pattern: str) -> bool:
    """Whether every cell that is not null matches the regular expression. False if all are null."""
    return bool(pc.all(pc.match_substring_regex(text, pattern)).as_py())


def with_computable_types(table: pa.Table) -> pa.Table:
    """The table with string views and half floats cast to types that Arrow's compute functions take."""
    fields = _map_type(pa.struct(list(table.schema)), lambda leaf: _COMPUTABLE_TYPES.get(leaf, leaf))
    schema = pa.schema(list(fields), table.schema.metadata)
    return table if schema == table.schema else table.cast(schema)


def _map_type(kind: pa.DataType, change: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    """The type with `change` applied to each leaf type, at any depth of structs, maps and lists."""
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_map_type(field.type, change)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(_map_type(kind.key_type, change), _map_type(kind.item_type, change))
    if not hasattr(kind, "value_type"):
        return change(kind)
    if (inner := _map_type(kind.value_type, change)) == kind.value_type:
        return kind
    return pa.dictionary(kind.index_type, inner) if pa.types.is_dictionary(kind) else pa.large_list(inner)
