"""Putting a run folder in place: whole or not at all, and never over something else."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ruleagent.core.errors import InputError
from ruleagent.logs.formats.writing import check_writable, naming_failures

_RUN_FILES = frozenset(
    {
        "rules.yaml",
        "summary.json",
        "scores.parquet",
        "titles.parquet",
        "clean.csv",
        "clean.parquet",
        "actions.jsonl",
        "llm.jsonl",
        "evidence.json",
        "report.html",
        "accounts.parquet",
        "model",
    }
)


def check_destination(path: Path, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    """Called before a run starts too, so that no work is done for nothing."""
    if path.is_dir() and any(path.iterdir()):
        names = {entry.name for entry in path.iterdir()}
        if "summary.json" not in names:
            raise InputError(f"{path} already holds files, and is not a run folder. Choose another --out.")
        if not overwrite:
            raise InputError(f"{path} already holds a run. Choose another --out, or pass --overwrite.")
        if foreign := sorted(name for name in names - _RUN_FILES if name != ".DS_Store"):
            raise InputError(f"Overwriting {path} would lose {foreign[0]}. Move it, or choose another --out.")
        check_inputs_outside(path, inputs)
    check_writable(path)


def check_inputs_outside(folder: Path, inputs: Iterable[Path]) -> None:
    for source in inputs:
        if source.resolve().is_relative_to(folder.resolve()):
            raise InputError(f"Overwriting {folder} would lose the input {source}. Choose another --out.")


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """The sole right to write a folder. The system gives it up when a process is killed."""
    path.resolve().parent.mkdir(parents=True, exist_ok=True)
    file = _beside(path, "lock")
    lock = FileLock(file, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"Another run is writing to {path}. Wait for it, or choose another --out.") from None
    try:
        _clear_up(path)
        yield
    finally:
        lock.release()
        with suppress(OSError):
            file.unlink()


@contextmanager
def new_folder(path: Path, overwrite: bool) -> Iterator[Path]:
    """A folder to fill, which takes the place of the `locked` path only once it is complete."""
    check_destination(path, overwrite)
    path = path.resolve()
    new = _beside(path, "writing") / "new"
    try:
        with naming_failures(path):
            new.mkdir(parents=True)
            yield new
            for written in filter(Path.is_file, new.rglob("*")):
                with written.open("rb+") as file:
                    os.fsync(file)
        if path.exists():
            path.rename(new.with_name("old"))
        new.rename(path)
    finally:
        _clear_up(path)


def _beside(path: Path, purpose: str) -> Path:
    return path.resolve().with_name(f".{path.resolve().name}.{purpose}")


def _clear_up(path: Path) -> None:
    """After a write, finished or not. If it stopped with the earlier run moved aside, that comes back."""
    scratch = _beside(path, "writing")
    if (scratch / "old").exists() and not path.exists():
        (scratch / "old").rename(path)
    shutil.rmtree(scratch, ignore_errors=True)
