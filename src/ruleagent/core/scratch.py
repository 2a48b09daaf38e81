"""Temporary files that last as long as the object that they belong to."""

import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray


def scratch_folder(owner: object) -> Path:
    """A new folder in `TMPDIR`, which is deleted with its owner, or else when the program ends."""
    folder = Path(tempfile.mkdtemp(prefix="ruleagent-"))
    weakref.finalize(owner, shutil.rmtree, folder, ignore_errors=True)
    return folder


class ArrayOnDisk:
    """An array in a temporary file, which takes memory only while a copy that was read is in use."""

    def __init__(self, dtype: DTypeLike) -> None:
        self._dtype, self._file = np.dtype(dtype), scratch_folder(self) / "array"
        self._file.touch()

    def append(self, values: NDArray[Any]) -> None:
        with self._file.open("ab") as file:
            file.write(np.ascontiguousarray(values, self._dtype).data)

    def read(self) -> NDArray[Any]:
        return np.fromfile(self._file, self._dtype)
