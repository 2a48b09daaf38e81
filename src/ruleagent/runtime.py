"""Random streams, worker threads and progress reports."""

import hashlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Literal, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

_Job = TypeVar("_Job")
_Result = TypeVar("_Result")


def stream(*parts: int | str) -> int:
    """The key of a random stream. It depends on its parts alone, never on what ran before."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def generator(*parts: int | str) -> np.random.Generator:
    return np.random.default_rng(stream(*parts))


@cache
def _native_pools() -> ThreadpoolController:
    return ThreadpoolController()


@dataclass(frozen=True)
class Workers:
    """Runs independent jobs on threads. Results keep their order, so the thread count cannot change them."""

    threads: int

    def map(self, function: Callable[[_Job], _Result], jobs: Iterable[_Job]) -> list[_Result]:
        pool = ThreadPoolExecutor(self.threads)
        try:
            # The cores go to whole jobs, so matrix products must not start threads of their own.
            with _native_pools().limit(limits=1, user_api="blas"):
                return list(pool.map(function, jobs))
        finally:
            pool.shutdown(cancel_futures=True)


@dataclass(frozen=True)
class Progress:
    """One report from a running job: what it is `doing`, a `result` on the way, or a `note` on the input."""

    kind: Literal["doing", "result", "note"]
    text: str


Listener = Callable[[Progress], None]


def ignore_progress(_: Progress) -> None:
    """The listener of a caller who gave none."""
