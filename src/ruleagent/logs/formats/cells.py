"""Arrow arrays as text, and the spellings of numbers and of missing values."""

import json
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.core.arrays import Ints, Mask, renumbered

MISSING_SPELLINGS = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", "\\N")
_INFINITIES = ("inf", "-inf", "Inf", "-Inf", "Infinity", "-Infinity")
# No rule can compare an infinity or a spreadsheet's error, so outside ID columns they are missing too.
MISSING_OR_INVALID = (*MISSING_SPELLINGS, *_INFINITIES, "#DIV/0!", "#VALUE!", "#NUM!")
NUMBER_PATTERN = "^[+-]?([0-9]+[.]?[0-9]*|[.][0-9]+)([eE][+-]?[0-9]+)?$"
# So many cells tell whether encoding a column pays. It changes no result.
_ROWS_TO_TRY = 50_000
# The bytes that an array of the type `string` can hold.
_MOST_IN_STRINGS = 2**31 - 1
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


@dataclass(frozen=True, eq=False)
class Encoded:
    """A dictionary-encoded column, so that the work on a cell is done once for all that are equal to it."""

    # Each is the cell of some row. They may repeat, and may be null.
    values: pa.Array
    # Each row's place among the values. None if there is simply a value for each row.
    codes: Ints | None = None

    @classmethod
    def of(cls, column: pa.ChunkedArray, always: bool = False) -> "Encoded":
        """Encodes a column if it is text or numbers and, unless `always`, its first cells often repeat."""
        kind = column.type
        if pa.types.is_dictionary(kind):
            column, kind = pa.chunked_array([plain := plain_array(column)]), plain.type
        if pa.types.is_floating(kind):
            # By their bits, as 0.0 and -0.0 are equal but are written differently.
            bits = cls.of(pa.chunked_array([plain_array(column).view(f"int{kind.bit_width}")]), always)
            return cls(bits.values.view(kind), bits.codes)
        if not (len(column) and (is_text(kind) or pa.types.is_integer(kind))):
            return cls(plain_array(column))
        if not always and 2 * len(pc.unique(head := column[:_ROWS_TO_TRY])) > len(head):
            return cls(plain_array(column))
        if column.nbytes >= _MOST_IN_STRINGS and is_text(kind):
            column = column.cast(pa.large_string())
        chunks = column.dictionary_encode(null_encoding="encode").chunks
        codes = np.concatenate([chunk.indices.to_numpy() for chunk in chunks])
        return cls(plain_array(chunks[-1].dictionary), codes)

    def __len__(self) -> int:
        return len(self.values if self.codes is None else self.codes)

    def by_row(self, of_values: pa.Array) -> pa.Array:
        """From an array with an entry for each value, to one with an entry for each row."""
        return of_values if self.codes is None else of_values.take(self.codes)

    def null_unless(self, rows: Mask) -> "Encoded":
        """The column with null wherever `rows` is False, and without the values that only those rows had."""
        if self.codes is None or rows.all():
            return Encoded(null_unless(self.values, rows)) if self.codes is None else self
        values = pa.concat_arrays([self.values, pa.nulls(1, self.values.type)])
        codes, used = renumbered(np.where(rows, self.codes, np.int32(len(self.values))), len(values))
        return Encoded(values.filter(used), codes)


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
    text = cast_to_text(array)
    offsets, data = bytes_of(text)
    if len(data) and (_may_be_space(data, offsets[:-1]) or _may_be_space(data, offsets[1:] - 1)):
        text = pc.utf8_trim_whitespace(text)
    if (pc.min(pc.binary_length(text)).as_py() or 0) > max(map(len, missing), default=0):
        return text
    absent = pc.is_in(text, pa.array(missing, pa.large_string()))
    return pc.if_else(absent, None, text) if absent.true_count else text


def _may_be_space(data: Ints, places: Ints) -> bool:
    """Whether any of these bytes is a space, a control character, or part of a character beyond ASCII."""
    return bool(data.view(np.int8).take(places, mode="clip").min() <= ord(" "))


def bytes_of(text: pa.Array) -> tuple[Ints, Ints]:
    """Where each cell of a `large_string` array starts, and then where the last ends; and all their bytes."""
    if not len(text):
        return np.zeros(1, np.int64), np.zeros(0, np.uint8)
    _, starts, data = text.buffers()
    offsets = np.frombuffer(starts, np.int64, len(text) + 1, 8 * text.offset)
    own = np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]
    return offsets - offsets[0] if offsets[0] else offsets, own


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
