"""JSON, read with every value as text, so that no ID is rounded and a field may change its type."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from ruleagent.core.errors import InputError
from ruleagent.logs.formats.table import RawTable, Reader, check_width
from ruleagent.logs.formats.text import Text

# An array is parsed whole.
LONGEST_DOCUMENT = 300_000_000
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)
_NEXT_VALUE = re.compile(r"[^\s,]")


def json_reader(text: Text) -> Reader:
    lines = [line for line in text.head()[1].split("\n", 20)[:20] if line.strip()]
    if (
        2 * sum(isinstance(decoded(line), dict) for line in lines) >= len(lines)
        and lines[0].strip()[0] != "["
    ):
        return lambda: (_of_lines(*block, text) for block in text.blocks())
    table = _table_of(list(enumerate(_records(text), 1)), "record", text)
    return lambda: iter([table])


def decoded(text: str) -> Any:
    """The text itself, if it is not JSON."""
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError):
        return text


def fields_of(values: Sequence[dict[str, Any]], name: str) -> dict[str, pa.Array]:
    """A nested object's fields become columns such as `user.id`. A list stays one cell."""
    rows = [dict(_flattened(value, "")) for value in values]
    keys = dict.fromkeys(key for row in rows for key in row)
    # A record that is null in some rows is no column of its own.
    records = {key[: dot.start()] for key in keys for dot in re.finditer(r"\.", key)}
    keys = {key: None for key in keys if key not in records or any(row.get(key) for row in rows)}
    check_width(len(keys), name)
    return {_whole(key): pa.array([_whole(row.get(key, "")) for row in rows], pa.string()) for key in keys}


def _whole(text: str) -> str:
    """An escape can spell half of a character, which no table can hold."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _of_lines(first_line: int, block: str, text: Text) -> RawTable:
    lines = enumerate(block.split("\n"), first_line)
    return _table_of([(number, decoded(line)) for number, line in lines if line.strip()], "line", text)


def _records(text: Text) -> Iterator[Any]:
    """Of an array, or of objects that span lines."""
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


def _table_of(numbered: list[tuple[int, Any]], counted_in: str, text: Text) -> RawTable:
    flaws = [None if isinstance(value, dict) and value else "not a JSON object" for _, value in numbered]
    rows = [
        {"unread_line": value} if flaw else value for (_, value), flaw in zip(numbered, flaws, strict=True)
    ]
    origins = pa.table({counted_in: [number for number, _ in numbered], "flaw": pa.array(flaws, pa.string())})
    return RawTable(
        pa.table(fields_of(rows, text.name)), text.name, origins, True, loose=True, notes=text.notes
    )


def _flattened(fields: dict[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in fields.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif isinstance(value, str):
            yield prefix + key, value
        else:
            yield prefix + key, "" if value is None else json.dumps(value, ensure_ascii=False)
