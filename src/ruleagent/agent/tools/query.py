"""The `query` tool: a model's SQL on a copy of the training rows, with limits on time, memory and rows.

DuckDB's own limits do not bind within one costly expression, so the query runs in another process.
"""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

import psutil
import pyarrow as pa

from ruleagent.agent.tools.session import Result
from ruleagent.core.errors import InputError, one_line

MOST_SECONDS, MOST_BYTES, MOST_ROWS = 20, 1_000_000_000, 1000
# In characters. These keep a result within a client's context.
_LONGEST_CELL, _LONGEST_RESULT = 200, 40_000
_POLL_SECONDS = 0.02


def run_query(table: pa.Table, sql: str) -> Result:
    """The result of one SELECT on the table, which it knows as `log`. Raises `InputError` if it fails."""
    limits = {"most_rows": MOST_ROWS + 1, "longest_cell": _LONGEST_CELL, "memory": f"{MOST_BYTES}B"}
    table = table.replace_schema_metadata({"query": json.dumps({"sql": sql} | limits)})
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
        writer.write_table(table)
    reply = json.loads(_run_worker(sink.getvalue().to_pybytes()))
    if "error" in reply:
        raise InputError(one_line(reply["error"], 600))
    sizes = accumulate(len(json.dumps(line)) for line in (reply["columns"], *reply["rows"][:MOST_ROWS]))
    if (shown := sum(size <= _LONGEST_RESULT for size in sizes) - 1) < 0:
        raise InputError("The result has too many columns. Name those that you need.")
    more = {"note": f"Only the first {shown} rows are shown. For others, aggregate or use OFFSET."}
    return {"columns": reply["columns"], "rows": reply["rows"][:shown]} | (
        more if reply["rows"][shown:] else {}
    )


def _run_worker(request: bytes) -> bytes:
    """The worker's output. It is killed if it takes too long, or too much memory beyond its table."""
    command = [sys.executable, "-P", str(Path(__file__).with_name("query_worker.py"))]
    deadline, most_bytes = time.monotonic() + MOST_SECONDS, 2 * (MOST_BYTES + len(request))
    pipe = subprocess.PIPE
    with psutil.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe) as worker, ThreadPoolExecutor(1) as pool:
        output = pool.submit(worker.communicate, request)
        try:
            while not wait([output], _POLL_SECONDS).done:
                if time.monotonic() > deadline:
                    raise InputError(f"The query was stopped after {MOST_SECONDS} seconds. Simplify it.")
                with suppress(psutil.NoSuchProcess):
                    if worker.memory_info().rss > most_bytes:
                        raise InputError("The query was stopped, as it took too much memory. Simplify it.")
        finally:
            with suppress(psutil.NoSuchProcess):
                worker.kill()
    if not (text := output.result()[0]):
        raise InputError("The query failed without a message, perhaps for lack of memory. Simplify it.")
    return bytes(text)
