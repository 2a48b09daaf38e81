"""Giving memory back between the stages of a large run."""

import ctypes
import gc
import platform


def release_free_memory() -> None:
    """Folds are left in reference cycles, and glibc keeps the gaps that their arrays leave in its heap."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
