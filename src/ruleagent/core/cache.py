"""The results of costly steps, kept so that a stopped run can go on.

A run is deterministic. So to resume is to run again, with each finished training looked up and not repeated.
"""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray


class ResultCache:
    """Memoises the arrays that costly steps give, in memory. A run with a folder keeps them on disk."""

    def __init__(self) -> None:
        self._results: dict[str, NDArray[Any]] = {}

    def get_or_compute(self, compute: Callable[[], NDArray[Any]], *identity: object) -> NDArray[Any]:
        """The result of `compute`, cached under `identity`: its inputs, besides the log and settings."""
        if (key := digest(*identity)) not in self._results:
            self._results[key] = compute()
        return self._results[key]

    def checkpoint_rules(self, text: str) -> None:
        """Checkpoints the best rules so far, given as YAML. Only a cache on disk does anything."""


class ScopedCache(ResultCache):
    """A part of another cache, for results whose training rows differ from those of its other results."""

    def __init__(self, whole: ResultCache, *scope: object) -> None:
        self._whole, self._scope = whole, scope

    def get_or_compute(self, compute: Callable[[], NDArray[Any]], *identity: object) -> NDArray[Any]:
        return self._whole.get_or_compute(compute, *self._scope, *identity)

    def checkpoint_rules(self, text: str) -> None:
        self._whole.checkpoint_rules(text)


def digest(*parts: object) -> str:
    """A stable hexadecimal hash of `parts`. Arrays count by their bytes, and anything else by its `repr`."""
    result = hashlib.blake2b(digest_size=16)
    for part in parts:
        data = np.ascontiguousarray(part).data if isinstance(part, np.ndarray) else repr(part).encode()
        result.update(hashlib.blake2b(data).digest())
    return result.hexdigest()
