"""Decodes a file into blocks of whole lines."""

import codecs
import io
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from typing import IO

from ruleagent.core.errors import InputError, empty_log

# In characters. It stops a file with no line breaks from being read into memory whole.
LONGEST_LINE = 10_000_000
# Less than the longest line, so that only a block's last line can be too long.
BLOCK = 8_000_000
_BYTES_TO_CHECK = 1 << 20
_UTF_16 = ["utf_16", "utf_16_le", "utf_16_be"]

Opener = Callable[[], AbstractContextManager[IO[bytes]]]


def first_bytes(opener: Opener) -> bytes:
    """Enough of a file's start to tell its format and its encoding by."""
    with opener() as file:
        return file.read(4096)


@dataclass(frozen=True)
class TextFile:
    """A text file that can be read again and again, always in the same encoding."""

    opener: Opener
    name: str
    longest_line: int = LONGEST_LINE
    encoding: str = "utf-8-sig"
    notes: tuple[str, ...] = ()
    # False once it is known to hold no double quote.
    may_quote: bool = True

    def detect_encoding(self) -> "TextFile":
        """A copy with its encoding detected: UTF-16, or UTF-8 if the whole file is, or else cp1252."""
        # Among narrow encodings, charset-normalizer takes a lone pound sign for Japanese.
        if b"\0" in (start := first_bytes(self.opener)):
            from charset_normalizer import from_bytes

            if found := from_bytes(start, cp_isolation=_UTF_16, threshold=1.0).best():
                return replace(self, encoding=found.encoding)
            raise InputError(
                f"{self.name} holds zero bytes, so it is neither text, Parquet, Arrow nor a workbook."
            )
        with suppress(UnicodeDecodeError):
            return replace(self, may_quote=self._check_utf8())
        note = f"{self.name} is not all UTF-8, so it was read as cp1252. If wrong, save it as UTF-8."
        return replace(self, encoding="cp1252", notes=(note,))

    def _check_utf8(self) -> bool:
        """Raises `UnicodeDecodeError` unless all the file is UTF-8. Tells if it may hold a double quote."""
        decoder, has_quotes, unbroken = codecs.getincrementaldecoder("utf-8")(), False, 0
        with self.opener() as file:
            while data := file.read(_BYTES_TO_CHECK):
                has_quotes |= b'"' in data
                # The decoder may hold the start of a character that the bytes before ended in.
                if not data.isascii() or decoder.getstate()[0]:
                    decoder.decode(data)
                unbroken = 0 if b"\n" in data or b"\r" in data else unbroken + len(data)
                if unbroken > self.longest_line:
                    # That refuses the line, unless it has fewer characters than bytes.
                    deque(self.blocks(), maxlen=0)
                    return True
        decoder.decode(b"", final=True)
        return has_quotes

    def blocks(self, skip: int = 0, size: int | None = None) -> Iterator[tuple[int, str]]:
        """Yields blocks of whole lines, each with its first line's number. Lines end in a bare newline."""
        errors = "strict" if self.encoding == "utf-8-sig" else "backslashreplace"
        with self.opener() as data, io.TextIOWrapper(data, self.encoding, errors) as file:
            line = 1 + sum(bool(file.readline()) for _ in range(skip))
            while block := file.read(size or BLOCK):
                block += file.readline(self.longest_line + 1)
                block += "\n" * (not block.endswith("\n"))
                last = line + block.count("\n") - 1
                if len(block) - block.rfind("\n", 0, -1) - 2 > self.longest_line:
                    raise InputError(
                        f"Line {last} of {self.name} is too long: the limit is {self.longest_line:,} "
                        "characters. A log needs a line for each interaction; check its line endings."
                    )
                yield line, block
                line = last + 1

    def head(self) -> tuple[int, str]:
        """The first block that is not blank, with the number of its first line."""
        for line, block in self.blocks(size=1_000_000):
            if not block.isspace():
                return line, block
        raise empty_log(self.name)
