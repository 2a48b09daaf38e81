"""A private DuckDB connection, which spills to disk beyond a bound on its memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any

import duckdb

from ruleagent.core.errors import RuleAgentError
from ruleagent.core.resources import memory_limit_bytes

Database = duckdb.DuckDBPyConnection
_MEMORY_WHEN_IDLE = "200MB"


@contextmanager
def database(threads: int, bytes_per_thread: int) -> Iterator[Database]:
    """Opens an in-memory DuckDB that takes at most half of the machine's memory, and spills the rest."""
    # With many cores and little memory, fewer threads work, as each needs its share.
    room = memory_limit_bytes() // 2
    threads = min(threads, max(room // bytes_per_thread, 1))
    limit = f"{min(max(threads, 2) * bytes_per_thread, room)}B"
    config: dict[str, Any] = {"threads": threads, "memory_limit": limit}
    with TemporaryDirectory() as spill, duckdb.connect(config=config | {"temp_directory": spill}) as opened:
        opened.execute("SET enable_progress_bar = false")
        try:
            yield opened
        except (duckdb.OutOfMemoryException, duckdb.IOException) as error:
            raise RuleAgentError(
                f"Computing signals ran out of room ({str(error).splitlines()[0]}). "
                "Point TMPDIR at a disk with more space."
            ) from None
        except (RuntimeError, duckdb.InterruptException) as error:
            # That is how DuckDB reports Ctrl-C.
            if "interrupt" in str(error).lower():
                raise KeyboardInterrupt from None
            raise


@contextmanager
def memory_released(engine: Database) -> Iterator[None]:
    """Makes DuckDB move its tables to disk for a while, so that arrays can have their memory."""
    [(limit,)] = engine.execute("SELECT current_setting('memory_limit')").fetchall()
    engine.execute(f"SET memory_limit = '{_MEMORY_WHEN_IDLE}'")
    yield
    engine.execute(f"SET memory_limit = '{limit}'")
