"""From a file's bytes to its text and its lines."""

import codecs
import gzip
import zlib
from pathlib import Path

import numpy as np

from ruleagent.core.arrays import Ints
from ruleagent.core.errors import InputError

LONGEST_LINE = 10_000_000
GZIP_MARK = b"\x1f\x8b"
_BLOCK = 2**24


def read_bytes(path: Path) -> bytes:
    data = path.read_bytes()
    if not data.startswith(GZIP_MARK):
        return data
    try:
        return gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise damaged_gzip(path, error) from None


def damaged_gzip(path: Path, error: Exception) -> InputError:
    return InputError(f"{path} is a damaged gzip file ({error}). Export it again.")


def decode(data: bytes, path: Path) -> tuple[str, tuple[str, ...]]:
    """The text, with every line ending in a bare newline, and a note if its encoding was a guess."""
    for encoding in _encodings(data, path):
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        notes = () if "utf" in encoding else (f"{path.name} is not UTF-8, so it was read as {encoding}.",)
        return text.replace("\r\n", "\n") if "\n" in text else text.replace("\r", "\n"), notes
    raise InputError(f"{path} is damaged UTF-16 text. Save it again as UTF-8.")


def _encodings(data: bytes, path: Path) -> tuple[str, ...]:
    start = data[:4096]
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return ("utf-16",)
    if b"\0" not in start:
        return ("utf-8-sig", "cp1252", "latin-1")
    # With no mark, UTF-16 shows itself by the zero beside each ASCII character.
    for encoding, high, low in (
        ("utf-16-le", start[1::2], start[::2]),
        ("utf-16-be", start[::2], start[1::2]),
    ):
        if high.count(0) > len(high) / 2 and low.count(0) < len(low) / 10:
            return (encoding,)
    raise InputError(
        f"{path} holds zero bytes, so it is neither text, Parquet nor a workbook. Save it as CSV."
    )


def filled_lines(data: bytes, name: str) -> Ints:
    """The numbers of the lines that are not empty."""
    view = np.frombuffer(data, np.uint8)
    ends = [np.flatnonzero(view[at : at + _BLOCK] == ord("\n")) + at for at in range(0, len(view), _BLOCK)]
    lengths = np.diff(np.concatenate([[-1], *ends, [len(view)]])) - 1
    if lengths.max() > LONGEST_LINE:
        raise InputError(
            f"Line {lengths.argmax() + 1} of {name} has {lengths.max():,} bytes, and the limit is "
            f"{LONGEST_LINE:,}. A log needs a line for each interaction; check its line endings."
        )
    return np.flatnonzero(lengths) + 1
