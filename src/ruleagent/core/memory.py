"""How much memory this process may have."""

from contextlib import suppress
from pathlib import Path

import psutil


def memory_bytes() -> int:
    """A container may be allowed less than its host has."""
    limits: list[int] = [psutil.virtual_memory().total]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)
