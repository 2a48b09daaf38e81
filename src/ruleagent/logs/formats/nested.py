"""Lists and records within cells. A list that holds the items gives a row for each of its elements."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.core.arrays import Ints
from ruleagent.core.errors import InputError
from ruleagent.logs.formats.cells import as_text, is_text, plain_array
from ruleagent.logs.formats.frames import kind_only
from ruleagent.logs.formats.json_records import decoded, fields_of
from ruleagent.logs.formats.table import RawTable

_JSON_LIST = r'^\[\s*(["{\d].*)?\]$'
_LISTS_TO_SEE, _MOST_DEPTH = 1000, 4

# The columns to open, in turn. Lists that run side by side are opened together.
Nesting = tuple[tuple[str, ...], ...]


@dataclass(frozen=True, eq=False)
class Leaf:
    """A column or a nested field, with some of its values."""

    values: pa.Array
    # The columns to open to reach it, and the lists among those.
    path: tuple[str, ...] = ()
    lists: tuple[str, ...] = ()

    def goes_with(self, other: "Leaf") -> bool:
        beside = len(self.lists) == len(other.lists) and len(self.values) == len(other.values)
        return beside or {*self.lists} <= {*other.lists}


def leaves_of(head: RawTable) -> dict[str, Leaf]:
    found: dict[str, Leaf] = {}

    def enter(name: str, leaf: Leaf) -> None:
        found[name], values, inner = leaf, leaf.values, replace(leaf, path=(*leaf.path, name))
        if len(leaf.path) < _MOST_DEPTH and _holds_lists(values, head.loose):
            filled = (
                values.filter(pc.greater(pc.utf8_length(values), 2))
                if is_text(values.type)
                else values.drop_null()
            )
            fields, inner = (
                _elements(name, filled[:_LISTS_TO_SEE])[1],
                replace(inner, lists=(*leaf.lists, name)),
            )
            del found[name]
        else:
            fields = _fields(name, values) if holds_records(values) else {}
        for key, each in fields.items():
            enter(key, replace(inner, values=plain_array(each)))

    for name, column in zip(head.cells.column_names, head.cells.columns, strict=True):
        enter(name, Leaf(plain_array(column)))
    return found


def nesting_for(head: RawTable, paths: Collection[tuple[str, ...]]) -> Nesting:
    """What to open for these leaves. With a list goes every other whose lengths vary just as its own do."""
    steps, opened = list[tuple[str, ...]](), [name for path in dict.fromkeys(paths) for name in path]
    for name in opened:
        columns = {key: plain_array(head.cells[key]) for key in head.cells.column_names}
        lists = {
            key: _elements(key, each)[0] for key, each in columns.items() if _holds_lists(each, head.loose)
        }
        if name not in lists and not (name in columns and holds_records(columns[name])):
            continue
        varied = name in lists and np.ptp(lists[name]) > 0
        beside = [
            key for key in lists if key in opened or (varied and np.array_equal(lists[key], lists[name]))
        ]
        steps.append(tuple(beside) if name in lists else (name,))
        head = unnested(head, (steps[-1],))
    return tuple(steps)


def with_records_opened(raw: RawTable) -> RawTable:
    """Each nested field is a column. Lists stay whole, so that the rows do too."""
    for _ in range(_MOST_DEPTH):
        records = tuple(field.name for field in raw.cells.schema if pa.types.is_struct(field.type))
        raw = unnested(raw, (records,))
    return raw


def unnested(raw: RawTable, nesting: Nesting) -> RawTable:
    """An empty list keeps one row, with nothing in the list's columns."""
    for names in nesting:
        columns = {name: plain_array(raw.cells[name]) for name in names if name in raw.cells.column_names}
        if any(map(holds_records, columns.values())):
            opened = {name: _fields(name, each) for name, each in columns.items()}
        elif lists := {name: _elements(name, each) for name, each in columns.items()}:
            (lengths, _), *others = lists.values()
            if len(uneven := np.flatnonzero(np.any([lengths != each for each, _ in others], axis=0))):
                differ = f"The lists in {' and '.join(names)} differ in length at "
                raise InputError(differ, raw.place(uneven[0]), f" of {raw.name}. Make them agree.")
            rows = np.repeat(np.arange(len(lengths)), np.maximum(lengths, 1))
            raw, places = raw.take(rows), pa.array(np.cumsum(lengths[rows] > 0) - 1, mask=lengths[rows] == 0)
            opened = {
                name: {key: each.take(places) for key, each in found.items()}
                for name, (_, found) in lists.items()
            }
        else:
            continue
        kept = (opened.get(name, {name: raw.cells[name]}) for name in raw.cells.column_names)
        cells = pa.table({key: each for fields in kept for key, each in fields.items()})
        fields = (*raw.fields, *(key for each in opened.values() for key in each))
        raw = replace(raw, cells=cells, frame=kind_only(raw.frame), fields=fields)
    return raw


def _holds_lists(values: pa.Array, in_json: bool) -> bool:
    if not is_text(values.type):
        return isinstance(values.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    lists = values.filter(pc.match_substring_regex(values, _JSON_LIST))
    enough = len(lists) > (0 if in_json else pc.not_equal(values, "").true_count / 2)
    return enough and isinstance(decoded(lists[0].as_py()), list)


def holds_records(values: pa.Array) -> bool:
    """Typed as such, or as JSON objects in text."""
    if not is_text(values.type):
        return bool(pa.types.is_struct(values.type))
    objects = values.filter(pc.starts_with(values, "{"))
    most = len(objects) > 0 and 2 * len(objects) > as_text(values).is_valid().true_count
    return most and any(isinstance(decoded(cell), dict) for cell in objects[:10].to_pylist())


def _fields(name: str, records: pa.Array) -> dict[str, pa.Array]:
    if is_text(records.type):
        objects = (decoded(cell or "") for cell in records.to_pylist())
        return fields_of([{name: each if isinstance(each, dict) else {}} for each in objects], name)
    return {f"{name}.{field.name}": each for field, each in zip(records.type, records.flatten(), strict=True)}


def _elements(name: str, lists: pa.Array) -> tuple[Ints, dict[str, pa.Array]]:
    """Each list's length, and the columns of all their elements."""
    if not is_text(lists.type):
        flat = pc.list_flatten(lists)
        lengths = np.asarray(pc.list_value_length(lists).fill_null(0))
        return lengths, _fields(name, flat) if pa.types.is_struct(flat.type) else {name: flat}
    values = (decoded(cell) if cell and cell[0] == "[" else cell for cell in lists.to_pylist())
    cells = [value if isinstance(value, list) else [value] * bool(value) for value in values]
    return np.array(list(map(len, cells)), int), fields_of(
        [{name: each} for cell in cells for each in cell], name
    )
