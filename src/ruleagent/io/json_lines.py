"""JSON Lines, read with every value as text, so that no ID is rounded and a field may change its type."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from ruleagent.core.errors import InputError
from ruleagent.io.table import RawTable, check_width
from ruleagent.io.text import filled_lines

_ROWS_AT_ONCE = 65_536
_UNREAD = "unread_line"
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)


def read_json_lines(text: str, name: str) -> RawTable:
    """A nested object's fields become columns such as `user.id`. A list stays one cell."""
    filled_lines(text.encode(), name)
    numbered = ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())
    tables: list[pa.Table] = []
    lines: list[int] = []
    malformed: dict[int, str] = {}
    fields: dict[str, None] = {}
    while batch := list(islice(numbered, _ROWS_AT_ONCE)):
        rows = []
        for number, line in batch:
            if (row := _row_of(line)) is None:
                malformed[len(lines)], row = "not a JSON object", {_UNREAD: line}
            rows.append(row)
            lines.append(number)
            fields |= dict.fromkeys(row)
        check_width(len(fields), name)
        tables.append(
            pa.table({key: pa.array([row.get(key) for row in rows], pa.string()) for key in fields})
        )
    if len(malformed) * 2 > len(lines):
        raise InputError(f"{name} looks like JSON, but not JSON Lines. Write one object on each line.")
    cells = pa.concat_tables(tables, promote_options="default")
    cells = pa.table([column.fill_null("") for column in cells.columns], cells.column_names)
    return RawTable(cells, name, from_text=True, loose=True, malformed=malformed, lines=np.array(lines))


def _row_of(line: str) -> dict[str, str] | None:
    try:
        value = _DECODER.decode(line)
        row = dict(_flattened(value, "")) if isinstance(value, dict) else None
        if row and "\\u" in line:
            # An escape can spell half of a character, which no table can hold.
            json.dumps(row, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return None
    return row or None


def _flattened(fields: dict[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in fields.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif isinstance(value, str):
            yield prefix + key, value
        else:
            yield prefix + key, "" if value is None else json.dumps(value, ensure_ascii=False)
