"""Running independent jobs side by side."""

import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import TypeVar

from threadpoolctl import ThreadpoolController

from ruleagent.core.cache import ResultCache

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


@dataclass(frozen=True)
class Workers:
    """Runs independent jobs on threads. Results keep their order, so the thread count cannot change them."""

    threads: int
    # False for code that is not ours: its jobs run in turn, and may use the threads themselves.
    side_by_side: bool = True
    cache: ResultCache = field(default_factory=ResultCache)

    def at_most(self, threads: int | None) -> "Workers":
        return replace(self, threads=min(self.threads, threads or self.threads))

    def map(self, function: Callable[[_Job], _Result], jobs: Iterable[_Job]) -> list[_Result]:
        native = _native_pools(len(sys.modules))
        if not self.side_by_side:
            with native.limit(limits=self.threads):
                return list(map(function, jobs))
        abandoned = threading.Event()
        pool = ThreadPoolExecutor(self.threads, initializer=setattr, initargs=(_job, "abandoned", abandoned))
        try:
            # The cores go to whole jobs, so matrix products must not start threads of their own.
            with native.limit(limits=1, user_api="blas"):
                return list(pool.map(function, jobs))
        finally:
            abandoned.set()
            pool.shutdown(cancel_futures=True)
