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
# A thread that waits for its helpers has no core, so there may be more threads than cores.
_THREADS_PER_CORE = 4


@lru_cache(maxsize=1)
def _native_pools(modules_loaded: int) -> ThreadpoolController:
    """The controller of BLAS and OpenMP thread pools, cached until another import may have added one."""
    return ThreadpoolController()


class _ThreadGroup:
    """What the threads of one call to `Workers.map` share: its idle cores, and whether it was cancelled."""

    def __init__(self, threads: int) -> None:
        self._threads, self._idle_cores = threads, threading.Semaphore(0)
        self.cancelled = threading.Event()
        # Kept for the whole call, as a part of an ALS sweep takes little longer than starting a thread.
        self._helpers = self._pool(_THREADS_PER_CORE * threads)

    def _pool(self, threads: int) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(threads, initializer=setattr, initargs=(_thread, "group", self))

    def run_jobs(self, function: Callable[[_Job], _Result], jobs: Sequence[_Job], most: int) -> list[_Result]:
        """Maps `function` over jobs, at `most` so many at once. The caller only waits, so Ctrl-C works."""
        cores, finished = max(min(self._threads, most, len(jobs)), 1), itertools.count(1)
        for _ in range(self._threads - cores):
            self._idle_cores.release()

        def run(job: _Job) -> _Result:
            result = function(job)
            if len(jobs) - next(finished) < cores:
                self._idle_cores.release()
            return result

        pool = self._pool(cores)
        try:
            return list(pool.map(run, jobs))
        except BaseException:
            self.cancelled.set()
            raise
        finally:
            pool.shutdown(cancel_futures=True)
            self._helpers.shutdown()

    def run_parts(self, function: Callable[[_Job], _Result], parts: Sequence[_Job]) -> list[_Result]:
        """Maps `function` over the parts of a job, on the caller's core and on any that are or fall idle."""
        waiting, helpers = deque(enumerate(parts)), list[Future[None]]()
        results, errors = dict[int, _Result](), dict[int, BaseException]()
        lock, working = threading.Lock(), 1

        # It is handed itself, as a closure that named itself would keep the parts' arrays in a cycle.
        def work(itself: Callable[..., None]) -> None:
            nonlocal working
            while True:
                with lock:
                    if errors or not waiting:
                        # The last core to finish goes back to the caller.
                        if working := working - 1:
                            self._idle_cores.release()
                        return
                    place, part = waiting.popleft()
                    if waiting and self._idle_cores.acquire(blocking=False):
                        working += 1
                        helpers.append(self._helpers.submit(itself, itself))
                try:
                    results[place] = function(part)
                except BaseException as error:
                    errors[place] = error

        work(work)
        for helper in helpers:
            # One that has found no thread yet has nothing left to do but give up its core.
            if helper.cancel():
                work(work)
            else:
                helper.result()
        if errors:
            raise errors[min(errors)]
        return [results[place] for place in range(len(parts))]


def raise_if_cancelled() -> None:
    """Raises `CancelledError` in a worker after Ctrl-C or another job's error. Long jobs call it often."""
    if hasattr(_thread, "group") and _thread.group.cancelled.is_set():
        raise CancelledError


def map_on_idle_cores(function: Callable[[_Job], _Result], parts: Sequence[_Job]) -> list[_Result]:
    """Maps `function` over the parts of one job, on any cores that its sibling jobs leave idle."""
    group: _ThreadGroup | None = getattr(_thread, "group", None)
    return group.run_parts(function, parts) if group and len(parts) > 1 else list(map(function, parts))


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
    # For jobs that each take much of the memory: how many may run at once. Their parts get the other threads.
    most_jobs: int | None = None

    def limit_jobs(self, most: int | None) -> "Workers":
        """A copy that runs at `most` so many jobs at once. None sets no further limit."""
        return replace(self, most_jobs=min(filter(None, (self.most_jobs, most)), default=None))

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
            return list(map(function, jobs)) if self.most_jobs else map_on_idle_cores(function, list(jobs))
        native = _native_pools(len(sys.modules))
        if not self.side_by_side:
            with native.limit(limits=self.threads):
                return list(map(function, jobs))
        # The cores go to whole jobs, so matrix products must not start threads of their own.
        with native.limit(limits=1, user_api="blas"):
            return _ThreadGroup(self.threads).run_jobs(function, list(jobs), self.most_jobs or self.threads)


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
