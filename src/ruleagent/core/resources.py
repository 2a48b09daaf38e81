"""The machine's cores and memory: running independent jobs on threads, and how much memory there is."""

import ctypes
import gc
import itertools
import platform
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import ParamSpec, TypeVar

import psutil
from threadpoolctl import ThreadpoolController

from ruleagent.core.cache import ResultCache

_Params = ParamSpec("_Params")
_Job = TypeVar("_Job")
_Result = TypeVar("_Result")
# Bounds the memory that the jobs of `map_ahead` and their results take.
_MOST_JOBS_AHEAD = 4
# In a worker thread, `group` is its `_ThreadGroup`.
_thread = threading.local()


@lru_cache(maxsize=1)
def _native_pools(modules_loaded: int) -> ThreadpoolController:
    """The controller of BLAS and OpenMP thread pools, cached until another import may have added one."""
    return ThreadpoolController()


@dataclass(frozen=True)
class _ThreadGroup:
    """What the threads of one call to `Workers.map` share: its idle cores, and whether it was cancelled."""

    idle_cores: threading.Semaphore
    cancelled: threading.Event = field(default_factory=threading.Event)

    def run(self, function: Callable[[_Job], _Result], parts: Sequence[_Job], cores: int) -> list[_Result]:
        """Maps `function` over `parts` on `cores` threads. As parts run out, all cores but one fall idle."""
        finished = itertools.count(1)

        def run(part: _Job) -> _Result:
            result = function(part)
            if 0 < len(parts) - next(finished) < cores:
                self.idle_cores.release()
            return result

        pool = ThreadPoolExecutor(cores, initializer=setattr, initargs=(_thread, "group", self))
        try:
            return list(pool.map(run, parts))
        except BaseException:
            if not hasattr(_thread, "group"):
                self.cancelled.set()
            raise
        finally:
            pool.shutdown(cancel_futures=True)


def raise_if_cancelled() -> None:
    """Raises `CancelledError` in a worker after Ctrl-C or another job's error. Long jobs call it often."""
    if hasattr(_thread, "group") and _thread.group.cancelled.is_set():
        raise CancelledError


def map_on_idle_cores(function: Callable[[_Job], _Result], parts: Sequence[_Job]) -> list[_Result]:
    """Maps `function` over the parts of one job, on any cores that its sibling jobs leave idle."""
    group: _ThreadGroup | None = getattr(_thread, "group", None)
    cores = 1
    while group and cores < len(parts) and group.idle_cores.acquire(blocking=False):
        cores += 1
    return group.run(function, parts, cores) if group and cores > 1 else list(map(function, parts))


def map_ahead(function: Callable[[_Job], _Result], jobs: Iterable[_Job], threads: int) -> Iterator[_Result]:
    """Yields `function` of each job in order, while up to so many threads work on the next few."""
    threads = min(threads, _MOST_JOBS_AHEAD)
    with ThreadPoolExecutor(threads) as pool:
        running = deque[Future[_Result]]()
        for job in jobs:
            running.append(pool.submit(function, job))
            if len(running) > threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


@dataclass(frozen=True)
class Workers:
    """Runs independent jobs on threads. Results keep their order, so the thread count cannot change them."""

    threads: int
    # False for code that is not ours: its jobs run in turn, and may use the threads themselves.
    side_by_side: bool = True
    cache: ResultCache = field(default_factory=ResultCache)
    # For jobs that each take much of the memory. They run in turn, with their parts on all the threads.
    one_at_a_time: bool = False

    def limit_threads(self, threads: int | None) -> "Workers":
        """A copy that uses no more than `threads` threads. None sets no limit."""
        return replace(self, threads=min(self.threads, threads or self.threads))

    def for_kernels(self) -> "Workers":
        """A copy whose jobs run side by side, for our own kernels, which are safe on threads."""
        return replace(self, side_by_side=True)

    def run(
        self, function: Callable[_Params, _Result], *args: _Params.args, **kwargs: _Params.kwargs
    ) -> _Result:
        """Runs one call as a job, so that its parts can be spread over all the threads."""
        return self.map(lambda _: function(*args, **kwargs), [None])[0]

    def map(self, function: Callable[[_Job], _Result], jobs: Iterable[_Job]) -> list[_Result]:
        """`function` of each job, in order. Called within a job, it uses only the cores that are idle."""
        if hasattr(_thread, "group"):
            return map_on_idle_cores(function, list(jobs))
        native = _native_pools(len(sys.modules))
        if not self.side_by_side:
            with native.limit(limits=self.threads):
                return list(map(function, jobs))
        jobs = list(jobs)
        if self.one_at_a_time and len(jobs) > 1:
            return [self.run(function, job) for job in jobs]
        cores = max(min(self.threads, len(jobs)), 1)
        # The cores go to whole jobs, so matrix products must not start threads of their own.
        with native.limit(limits=1, user_api="blas"):
            return _ThreadGroup(threading.Semaphore(self.threads - cores)).run(function, jobs, cores)


def memory_limit_bytes() -> int:
    """The memory that this process may use: the machine's, or its container's limit if that is lower."""
    limits: list[int] = [psutil.virtual_memory().total]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)


def release_free_memory() -> None:
    """Gives unused memory back to the system: that in reference cycles, and the gaps in glibc's heap."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
