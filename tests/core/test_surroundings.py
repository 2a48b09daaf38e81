"""Containers and Ctrl-C."""

import subprocess
import sys

from ruleagent.logs.database import database

# Code from a string has no file to cache beside, just as a read-only install has no folder.
UNCACHEABLE = "from ruleagent.core.arrays import kernel\nprint(kernel(lambda x: x + 1)(1))"
INTERRUPTED = """
import signal, threading
from ruleagent.logs.database import database
signal.signal(signal.SIGINT, signal.default_int_handler)
with database(1, 10**8) as engine:
    threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
    engine.sql("SELECT SUM(HASH(range)) FROM range(1000000000000)").fetchall()
"""


def test_a_kernel_runs_where_it_cannot_be_cached():
    done = subprocess.run([sys.executable, "-c", UNCACHEABLE], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("2\n", "")


def test_duckdb_keeps_within_a_containers_memory(monkeypatch):
    monkeypatch.setattr("ruleagent.logs.database.memory_limit_bytes", lambda: 2**30)
    with database(8, 10**9) as engine:
        limits = engine.sql("SELECT current_setting('threads'), current_setting('memory_limit')").fetchall()
    assert limits == [(1, "512.0 MiB")]


def test_ctrl_c_in_a_query_is_an_interrupt():
    done = subprocess.run([sys.executable, "-c", INTERRUPTED], capture_output=True, text=True, timeout=60)
    assert done.stderr.endswith("KeyboardInterrupt\n")
