"""Putting a single file in place: whole or not at all, and never over an input."""

import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from ruleagent.core.errors import InputError


def check_file_destination(path: Path, overwrite: bool, inputs: Iterable[Path]) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file to write.")
    if path.exists() and any(path.samefile(source) for source in inputs):
        raise InputError(f"Writing {path} would lose an input. Choose another --out.")
    if path.exists() and not overwrite:
        raise InputError(f"{path} already exists. Choose another --out, or pass --overwrite.")
    check_writable(path.absolute().parent)


def check_writable(folder: Path) -> None:
    nearest = next(place for place in (folder, *folder.absolute().parents) if place.exists())
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file, not a folder. Choose another --out.")
    if not os.access(nearest, os.W_OK):
        raise InputError(f"There is no permission to write in {nearest}. Choose another --out.")


@contextmanager
def new_file(path: Path) -> Iterator[IO[bytes]]:
    """A file to fill, which takes the place of `path` only once it is complete."""
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    with naming_failures(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("wb") as file:
                yield file
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


@contextmanager
def naming_failures(path: Path) -> Iterator[None]:
    """A full disk does not say what was being written."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, f"Cannot write {path}: {error.strerror or error}") from error
