"""Runs one SELECT on one table, as a process of its own that can be killed. See `query.py`.

It reads the table from standard input, with the query in its metadata, and writes the result as JSON.
"""

import json
import sys
from typing import Any

import duckdb
import pyarrow as pa


def answer(table: pa.Table, sql: str, most_rows: int, longest_cell: int, memory: str) -> dict[str, Any]:
    """The columns and the first rows of the query's result, with every cell as text."""
    settings: dict[str, Any] = {
        "enable_external_access": False,
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "memory_limit": memory,
        "temp_directory": "",
        # One thread gives the same order of rows every time, so a repeated run sends the same prompts.
        "threads": 1,
    }
    database = duckdb.connect(config=settings)
    database.register("log", table)
    database.execute("SET python_enable_replacements = false; SET lock_configuration = true")
    if [statement.type for statement in database.extract_statements(sql)] != [duckdb.StatementType.SELECT]:
        return {"error": "Give one SELECT statement."}
    result = database.sql(sql).limit(most_rows)
    cells = (f"left(#{place}::VARCHAR, {longest_cell})" for place in range(1, len(result.columns) + 1))
    return {"columns": result.columns, "rows": result.project(", ".join(cells)).fetchall()}


if __name__ == "__main__":
    given = pa.ipc.open_stream(sys.stdin.buffer).read_all()
    try:
        reply = answer(given.replace_schema_metadata(), **json.loads(given.schema.metadata[b"query"]))
    except duckdb.Error as error:
        reply = {"error": str(error)}
    json.dump(reply, sys.stdout)
