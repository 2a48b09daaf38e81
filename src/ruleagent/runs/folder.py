"""Putting a run folder in place: whole or not at all, and never over something else."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ruleagent.errors import InputError

_RUN_FILES = frozenset(
    {
        "rules.yaml",
        "summary.json",
        "scores.parquet",
        "clean.csv",
        "clean.parquet",
        "actions.jsonl",
        "llm.jsonl",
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
        for source in inputs:
            if source.resolve().is_relative_to(path.resolve()):
                raise InputError(f"Overwriting {path} would lose the input {source}. Choose another --out.")
    nearest = next(place for place in (path, *path.absolute().parents) if place.exists())
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file, not a folder. Choose another --out.")
    if not os.access(nearest, os.W_OK):
        raise InputError(f"There is no permission to write in {nearest}. Choose another --out.")


@contextmanager
def new_folder(path: Path, overwrite: bool) -> Iterator[Path]:
    """A folder to fill, which takes the place of `path` only once it is complete."""
    check_destination(path, overwrite)
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f".{path.name}.", dir=path.parent))
    new, old = scratch / "new", scratch / "old"
    try:
        new.mkdir()
        yield new
        if path.exists():
            path.rename(old)
        new.rename(path)
    finally:
        if old.exists() and not path.exists():
            old.rename(path)
        shutil.rmtree(scratch, ignore_errors=True)
