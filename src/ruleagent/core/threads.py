"""Running independent jobs side by side."""

import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import ParamSpec, TypeVar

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


def stop_if_abandoned() -> None:
    """Long jobs call this often, so that Ctrl-C or another job's error need not wait for them."""
    if hasattr(_job, "abandoned") and _job.abandoned.is_set():
        raise CancelledError


def spread(function: Callable[[_Job], _Result], parts: Sequence[_Job]) -> list[_Result]:
    """The parts of one job, on the cores that the jobs beside it leave idle."""
    threads = min(getattr(_job, "threads", 1), len(parts))
    if threads <= 1:
        return list(map(function, parts))
    with ThreadPoolExecutor(threads, initializer=_begin_job, initargs=(_job.abandoned, 1)) as pool:
        return list(pool.map(function, parts))


def _begin_job(abandoned: threading.Event, threads: int) -> None:
    _job.abandoned, _job.threads = abandoned, threads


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
        if hasattr(_job, "threads"):
            return spread(function, list(jobs))
        native = _native_pools(len(sys.modules))
        if not self.side_by_side:
            with native.limit(limits=self.threads):
                return list(map(function, jobs))
        jobs, abandoned = list(jobs), threading.Event()
        share = max(self.threads // max(len(jobs), 1), 1)
        pool = ThreadPoolExecutor(self.threads, initializer=_begin_job, initargs=(abandoned, share))
        try:
            # The cores go to whole jobs, so matrix products must not start threads of their own.
            with native.limit(limits=1, user_api="blas"):
                return list(pool.map(function, jobs))
        finally:
            abandoned.set()
            pool.shutdown(cancel_futures=True)
