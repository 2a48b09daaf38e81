"""Running independent jobs side by side."""

import ctypes
import gc
import itertools
import platform
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import ParamSpec, TypeVar

import psutil
from threadpoolctl import ThreadpoolController

from ruleagent.core.cache import ResultCache

_Given = ParamSpec("_Given")
_Job = TypeVar("_Job")
_Result = TypeVar("_Result")
_job = threading.local()


@lru_cache(maxsize=1)
def _native_pools(modules_loaded: int) -> ThreadpoolController:
    """Looked for again after any import, which may have brought a pool of its own."""
    return ThreadpoolController()


@dataclass(frozen=True)
class _Team:
    """The threads of one call to `Workers.map`."""

    idle_cores: threading.Semaphore
    abandoned: threading.Event = field(default_factory=threading.Event)

    def run(self, function: Callable[[_Job], _Result], parts: Sequence[_Job], cores: int) -> list[_Result]:
        """A core is let go once no part is left for it. The last goes back to the caller."""
        finished = itertools.count(1)

        def run(part: _Job) -> _Result:
            result = function(part)
            if 0 < len(parts) - next(finished) < cores:
                self.idle_cores.release()
            return result

        pool = ThreadPoolExecutor(cores, initializer=setattr, initargs=(_job, "team", self))
        try:
            return list(pool.map(run, parts))
        except BaseException:
            if not hasattr(_job, "team"):
                self.abandoned.set()
            raise
        finally:
            pool.shutdown(cancel_futures=True)


def stop_if_abandoned() -> None:
    """Long jobs call this often, so that Ctrl-C or another job's error need not wait for them."""
    if hasattr(_job, "team") and _job.team.abandoned.is_set():
        raise CancelledError


def spread(function: Callable[[_Job], _Result], parts: Sequence[_Job]) -> list[_Result]:
    """The parts of one job, on the cores that the jobs beside it leave idle just now."""
    team: _Team | None = getattr(_job, "team", None)
    cores = 1
    while team and cores < len(parts) and team.idle_cores.acquire(blocking=False):
        cores += 1
    return team.run(function, parts, cores) if team and cores > 1 else list(map(function, parts))


@dataclass(frozen=True)
class Workers:
    """Runs independent jobs on threads. Results keep their order, so the thread count cannot change them."""

    threads: int
    # False for code that is not ours: its jobs run in turn, and may use the threads themselves.
    side_by_side: bool = True
    cache: ResultCache = field(default_factory=ResultCache)

    def at_most(self, threads: int | None) -> "Workers":
        return replace(self, threads=min(self.threads, threads or self.threads))

    def for_kernels(self) -> "Workers":
        return replace(self, side_by_side=True)

    def run(
        self, function: Callable[_Given, _Result], *args: _Given.args, **kwargs: _Given.kwargs
    ) -> _Result:
        return self.map(lambda _: function(*args, **kwargs), [None])[0]

    def map(self, function: Callable[[_Job], _Result], jobs: Iterable[_Job]) -> list[_Result]:
        if hasattr(_job, "team"):
            return spread(function, list(jobs))
        native = _native_pools(len(sys.modules))
        if not self.side_by_side:
            with native.limit(limits=self.threads):
                return list(map(function, jobs))
        jobs = list(jobs)
        cores = max(min(self.threads, len(jobs)), 1)
        # The cores go to whole jobs, so matrix products must not start threads of their own.
        with native.limit(limits=1, user_api="blas"):
            return _Team(threading.Semaphore(self.threads - cores)).run(function, jobs, cores)


# MERGED How much memory this process may have.


def memory_bytes() -> int:
    """A container may be allowed less than its host has."""
    limits: list[int] = [psutil.virtual_memory().total]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)


# MERGED Giving memory back between the stages of a large run.


def release_free_memory() -> None:
    """Folds are left in reference cycles, and glibc keeps the gaps that their arrays leave in its heap."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
