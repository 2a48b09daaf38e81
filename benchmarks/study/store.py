"""Results, a line of JSON for each arm and seed; and the trainings behind them, kept for resuming."""

import json
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

import ruleagent
from ruleagent.core.cache import ResultCache, digest
from ruleagent.logs.formats.writing import atomic_write

Row = dict[str, Any]
KEY = ("data", "model", "arm", "seed")


def key_of(row: Row) -> tuple[Any, ...]:
    return tuple(row[name] for name in KEY)


def read_rows(results: Path, experiment: str) -> list[Row]:
    path = results / f"{experiment}.jsonl"
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def add_row(results: Path, experiment: str, row: Row) -> None:
    """Sorted, so that the file does not depend on which worker finished first."""
    results.mkdir(parents=True, exist_ok=True)
    with FileLock(results / ".lock"):
        rows = {key_of(stored): stored for stored in (*read_rows(results, experiment), row)}
        with atomic_write(results / f"{experiment}.jsonl") as file:
            file.write("".join(json.dumps(rows[key]) + "\n" for key in sorted(rows)).encode())


@cache
def _source_digest() -> str:
    return digest(*(path.read_bytes() for path in sorted(Path(ruleagent.__file__).parent.rglob("*.py"))))


class Trainings(ResultCache):
    """`identity` names the data and the seed. Any change to the package starts afresh."""

    def __init__(self, work: Path, *identity: object) -> None:
        self._folder = work / digest(_source_digest(), *identity)

    def get_or_compute(self, compute: Callable[[], NDArray[Any]], *identity: object) -> NDArray[Any]:
        path = self._folder / f"{digest(*identity)}.npy"
        if not path.exists():
            result = compute()
            with atomic_write(path) as file:
                np.save(file, result)
        return np.asarray(np.load(path))
