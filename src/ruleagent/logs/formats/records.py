"""Nested records and lists, in JSON files or within cells.

JSON is read with every value as text, so that no ID is rounded and a field may change its type. A record's
fields become columns such as `user.id`. A list that holds the items gives a row for each of its elements.
"""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.core.arrays import Ints
from ruleagent.core.errors import InputError
from ruleagent.logs.formats.cells import as_text, is_text, plain_array
from ruleagent.logs.formats.frames import is_frame_of
from ruleagent.logs.formats.table import RawTable, Reader, check_width
from ruleagent.logs.formats.text import TextFile

# In characters. A JSON array is parsed whole, so this bounds the memory that it takes.
LONGEST_DOCUMENT = 300_000_000
# These bound the work of looking for roles within nested columns.
_SAMPLED_LISTS, _MAX_DEPTH = 1000, 4
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)
_NEXT_VALUE = re.compile(r"[^\s,]")
_JSON_LIST = r'^\[\s*(["{\d].*)?\]$'

# The columns to unnest, in turn. Parallel lists are unnested together.
Nesting = list[tuple[str, ...]]


def json_reader(text: TextFile) -> Reader:
    """A reader of a JSON file: a block at a time for JSON Lines, and otherwise all at once."""
    lines = [line for line in text.head()[1].split("\n", 20)[:20] if line.strip()]
    objects = sum(isinstance(_decode(line), dict) for line in lines)
    if 2 * objects >= len(lines) and lines[0].strip()[0] != "[":
        return lambda: (_parse_json_lines(*block, text) for block in text.blocks())
    return [_table_of_records(dict(enumerate(_parse_document(text), 1)), "record", text)].__iter__


def _decode(text: str) -> Any:
    """Parses JSON, with its numbers kept as text. Gives the text itself if it is not JSON."""
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError):
        return text


def _parse_json_lines(first_line: int, block: str, text: TextFile) -> RawTable:
    lines = enumerate(block.split("\n"), first_line)
    return _table_of_records({number: _decode(line) for number, line in lines if line.strip()}, "line", text)


def _parse_document(text: TextFile) -> Iterator[Any]:
    """Yields each record of a JSON array, or of a run of objects that span lines."""
    whole, end = "", 0
    for _, block in text.blocks():
        if len(whole := whole + block) > LONGEST_DOCUMENT:
            raise InputError(
                f"{text.name} has over {LONGEST_DOCUMENT:,} characters, the limit for JSON that is not "
                "JSON Lines. Write one object on each line."
            )
    while start := _NEXT_VALUE.search(whole, end):
        try:
            value, end = _DECODER.raw_decode(whole, start.start())
        except (ValueError, RecursionError) as error:
            raise InputError(f"{text.name} is not valid JSON ({error}). Export it again.") from None
        yield from value if isinstance(value, list) else [value]


def _table_of_records(by_number: dict[int, Any], counted_in: str, text: TextFile) -> RawTable:
    """A row for each JSON value, by its line or record number. One that is no object is marked as flawed."""
    values = by_number.values()
    flaws = [None if isinstance(value, dict) and value else "not a JSON object" for value in values]
    rows = [{"unread_line": value} if flaw else value for value, flaw in zip(values, flaws, strict=True)]
    origins = pa.table({counted_in: list(by_number), "flaw": pa.array(flaws, pa.string())})
    cells = pa.table(_objects_to_columns(rows, text.name))
    return RawTable(cells, text.name, origins, from_text=True, from_json=True, notes=text.notes)


def _objects_to_columns(objects: Iterable[dict[str, Any]], name: str) -> dict[str, pa.Array]:
    """A column of text for each field of the JSON objects, with dotted names. A list stays one cell."""
    rows = [dict(_flatten_object(fields, "")) for fields in objects]
    keys = dict.fromkeys(key for row in rows for key in row)
    # A record that is null in some rows is no column of its own.
    records = {key[: dot.start()] for key in keys for dot in re.finditer(r"\.", key)}
    keys = {key: None for key in keys if key not in records or any(row.get(key) for row in rows)}
    check_width(len(keys), name)
    columns = ((key, [_to_utf8(row.get(key, "")) for row in rows]) for key in keys)
    return {_to_utf8(key): pa.array(cells, pa.string()) for key, cells in columns}


def _flatten_object(fields: dict[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    """Yields the dotted name and the text of each field of a JSON object, at any depth."""
    for key, value in fields.items():
        if isinstance(value, dict):
            yield from _flatten_object(value, f"{prefix}{key}.")
        elif isinstance(value, str):
            yield prefix + key, value
        else:
            yield prefix + key, "" if value is None else json.dumps(value, ensure_ascii=False)


def _to_utf8(text: str) -> str:
    """Escapes lone surrogates, which JSON can spell but Arrow cannot hold."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


@dataclass(frozen=True, eq=False)
class Leaf:
    """A column or a nested field, with a sample of its values and the way to reach it."""

    values: pa.Array
    # The columns to unnest to reach it, and the lists among those.
    path: tuple[str, ...] = ()
    lists: tuple[str, ...] = ()

    def aligns_with(self, other: "Leaf") -> bool:
        """Whether it has one value for each of the other's, once the other's lists are unnested."""
        parallel = len(self.lists) == len(other.lists) and len(self.values) == len(other.values)
        return parallel or {*self.lists} <= {*other.lists}


def find_leaves(head: RawTable) -> dict[str, Leaf]:
    """Every column and nested field of a table's first rows, by its dotted name."""
    found: dict[str, Leaf] = {}

    def add_leaves(name: str, values: pa.Array, path: tuple[str, ...], lists: tuple[str, ...]) -> None:
        found[name] = Leaf(values, path, lists)
        if len(path) < _MAX_DEPTH and _holds_lists(values, head.from_json):
            filled = pc.greater(pc.utf8_length(values), 2) if is_text(values.type) else values.is_valid()
            fields, lists = _flatten_lists(name, values.filter(filled)[:_SAMPLED_LISTS])[1], (*lists, name)
            del found[name]
        else:
            fields = _record_fields(name, values) if holds_records(values) else {}
        for key, field in fields.items():
            add_leaves(key, plain_array(field), (*path, name), lists)

    for name, column in zip(head.column_names, head.cells.columns, strict=True):
        add_leaves(name, plain_array(column), (), ())
    return found


def plan_unnesting(head: RawTable, paths: Collection[tuple[str, ...]]) -> Nesting:
    """The columns to unnest to reach these paths. With a list goes any other whose lengths vary alike."""
    steps, wanted = Nesting(), [name for path in dict.fromkeys(paths) for name in path]
    for name in wanted:
        columns = {key: head.column(key) for key in head.column_names}
        lists = [key for key in columns if _holds_lists(columns[key], head.from_json)]
        if name in lists:
            sizes = {key: _flatten_lists(key, columns[key])[0] for key in lists}
            alike = [key for key in lists if np.ptp(sizes[name]) and np.array_equal(sizes[key], sizes[name])]
            steps.append(tuple(key for key in lists if key in wanted or key in alike))
        elif name in columns and holds_records(columns[name]):
            steps.append((name,))
        else:
            continue
        head = unnest(head, steps[-1:])
    return steps


def unnest_structs(raw: RawTable) -> RawTable:
    """Makes each field of a struct a column. Lists stay whole, so that no row is added."""
    for _ in range(_MAX_DEPTH):
        raw = unnest(raw, [tuple(field.name for field in raw.cells.schema if pa.types.is_struct(field.type))])
    return raw


def unnest(raw: RawTable, nesting: Nesting) -> RawTable:
    """Turns these records into columns, and these lists into rows. An empty list keeps a row, of nulls."""
    for names in nesting:
        if not (columns := {name: raw.column(name) for name in names if name in raw.column_names}):
            continue
        if any(map(holds_records, columns.values())):
            opened = {name: _record_fields(name, records) for name, records in columns.items()}
        else:
            lists = {name: _flatten_lists(name, cells) for name, cells in columns.items()}
            lengths, *others = (lengths for lengths, _ in lists.values())
            if len(uneven := np.flatnonzero(np.any([lengths != other for other in others], axis=0))):
                differ = f"The lists in {' and '.join(names)} differ in length at "
                raise InputError(differ, raw.location(uneven[0]), f" of {raw.name}. Make them agree.")
            rows = np.repeat(np.arange(len(lengths)), np.maximum(lengths, 1))
            raw, filled = raw.take(rows), lengths[rows] > 0
            elements = pa.array(np.cumsum(filled) - 1, mask=~filled)
            opened = {
                name: {key: field.take(elements) for key, field in found.items()}
                for name, (_, found) in lists.items()
            }
        kept = (opened.get(name, {name: raw.cells[name]}) for name in raw.column_names)
        cells = pa.table({key: field for fields in kept for key, field in fields.items()})
        fields = (*raw.fields, *(key for found in opened.values() for key in found))
        # The rows and columns are no longer those of the caller's frame, so only its kind is kept.
        frame = raw.frame[:0] if is_frame_of("pandas", raw.frame) else raw.frame
        raw = replace(raw, cells=cells, frame=frame, fields=fields)
    return raw


def _holds_lists(values: pa.Array, from_json: bool) -> bool:
    """Whether a column holds Arrow lists, or JSON lists as text: in most cells, or in any of a JSON file."""
    if not is_text(values.type):
        return isinstance(values.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    lists = values.filter(pc.match_substring_regex(values, _JSON_LIST))
    enough = len(lists) > (0 if from_json else pc.not_equal(values, "").true_count / 2)
    return enough and isinstance(_decode(lists[0].as_py()), list)


def holds_records(values: pa.Array) -> bool:
    """Whether a column holds Arrow structs, or mostly JSON objects as text."""
    if not is_text(values.type):
        return bool(pa.types.is_struct(values.type))
    objects = values.filter(pc.starts_with(values, "{"))
    most = len(objects) > 0 and 2 * len(objects) > as_text(values).is_valid().true_count
    return most and any(isinstance(_decode(cell), dict) for cell in objects[:10].to_pylist())


def _record_fields(name: str, records: pa.Array) -> dict[str, pa.Array]:
    """A column `name.field` for each field of a column of structs or of JSON objects."""
    if is_text(records.type):
        values = (_decode(cell or "") for cell in records.to_pylist())
        objects = ({name: value if isinstance(value, dict) else {}} for value in values)
        return _objects_to_columns(objects, name)
    return dict(zip((f"{name}.{field.name}" for field in records.type), records.flatten(), strict=True))


def _flatten_lists(name: str, lists: pa.Array) -> tuple[Ints, dict[str, pa.Array]]:
    """Each list's length, and the columns that hold the elements of all the lists, end to end."""
    if not is_text(lists.type):
        flat = pc.list_flatten(lists)
        lengths = np.asarray(pc.list_value_length(lists).fill_null(0))
        return lengths, _record_fields(name, flat) if pa.types.is_struct(flat.type) else {name: flat}
    values = (_decode(cell) if cell and cell[0] == "[" else cell for cell in lists.to_pylist())
    cells = [value if isinstance(value, list) else [value] * bool(value) for value in values]
    elements = ({name: element} for cell in cells for element in cell)
    return np.array(list(map(len, cells)), int), _objects_to_columns(elements, name)
