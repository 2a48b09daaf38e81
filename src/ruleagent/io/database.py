"""A private DuckDB, which works on disk beyond a bound on its memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any

import duckdb
import psutil

from ruleagent.core.errors import RuleAgentError

Database = duckdb.DuckDBPyConnection


@contextmanager
def database(threads: int, bytes_per_thread: int) -> Iterator[Database]:
    # With many cores and little memory, fewer threads work, as each needs its share.
    threads = min(threads, max(psutil.virtual_memory().total // 2 // bytes_per_thread, 1))
    limits: dict[str, Any] = {"threads": threads, "memory_limit": f"{max(threads, 2) * bytes_per_thread}B"}
    with TemporaryDirectory() as spill, duckdb.connect(config=limits | {"temp_directory": spill}) as opened:
        opened.execute("SET enable_progress_bar = false")
        try:
            yield opened
        except (duckdb.OutOfMemoryException, duckdb.IOException) as error:
            raise RuleAgentError(
                f"Computing signals ran out of room ({str(error).splitlines()[0]}). "
                "Point TMPDIR at a disk with more space."
            ) from None
