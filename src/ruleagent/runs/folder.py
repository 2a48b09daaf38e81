"""Putting a run folder in place: whole or not at all, and never over something else."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ruleagent.core.errors import InputError
from ruleagent.logs.formats.writing import check_writable, path_in_os_errors

_RUN_FILES = {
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


def check_destination(path: Path, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    """Refuses a path that cannot be written, or where a run would replace what it may not."""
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
    """Refuses to overwrite a folder that holds one of the run's input files."""
    for source in inputs:
        if source.resolve().is_relative_to(folder.resolve()):
            raise InputError(f"Overwriting {folder} would lose the input {source}. Choose another --out.")


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Holds an exclusive lock on a run folder. The system releases it if the process is killed."""
    path.resolve().parent.mkdir(parents=True, exist_ok=True)
    file = _hidden_sibling(path, "lock")
    lock = FileLock(file, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"Another run is writing to {path}. Wait for it, or choose another --out.") from None
    try:
        _clean_up_after_write(path)
        yield
    finally:
        lock.release()
        with suppress(OSError):
            file.unlink()


@contextmanager
def new_folder(path: Path, overwrite: bool) -> Iterator[Path]:
    """Yields a temporary folder to fill, which replaces the `locked` path only once it is complete."""
    check_destination(path, overwrite)
    path = path.resolve()
    new = _hidden_sibling(path, "writing") / "new"
    try:
        with path_in_os_errors(path):
            new.mkdir(parents=True)
            yield new
            for written in filter(Path.is_file, new.rglob("*")):
                with written.open("rb+") as file:
                    os.fsync(file)
        if path.exists():
            path.rename(new.with_name("old"))
        new.rename(path)
    finally:
        _clean_up_after_write(path)


def _hidden_sibling(path: Path, purpose: str) -> Path:
    """The path `.NAME.purpose`, in the same folder as `path`."""
    return path.resolve().with_name(f".{path.resolve().name}.{purpose}")


def _clean_up_after_write(path: Path) -> None:
    """Removes the temporary folder. If a write stopped with the earlier run moved aside, restores that."""
    scratch = _hidden_sibling(path, "writing")
    if (scratch / "old").exists() and not path.exists():
        (scratch / "old").rename(path)
    shutil.rmtree(scratch, ignore_errors=True)
