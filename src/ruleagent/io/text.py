"""A file's text, in blocks of whole lines."""

import io
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import IO

from ruleagent.core.errors import InputError, empty_log

LONGEST_LINE = 10_000_000
# Less than the longest line, so that only a block's last line can be too long.
BLOCK = 8_000_000
_HEAD, _SAMPLE = 1_000_000, 4096
_WIDE, _NARROW = ["utf_16", "utf_16_le", "utf_16_be"], ["cp1252"]

Opener = Callable[[], IO[bytes]]


@dataclass(frozen=True)
class Text:
    opener: Opener
    name: str
    longest_line: int = LONGEST_LINE
    encoding: str = "utf-8-sig"
    notes: tuple[str, ...] = ()

    def settled(self) -> "Text":
        """With the one encoding that all of it is read in."""
        with self.opener() as file:
            sample = file.read(_SAMPLE)
        wide = b"\0" in sample
        try:
            # For UTF-16 one block will do, to refuse a file that is one endless line.
            deque(islice(self.blocks(), 1 if wide else None), maxlen=0)
            if not wide:
                return self
        except UnicodeDecodeError as error:
            sample += b"" if wide else error.object[error.start :][:_SAMPLE]
        from charset_normalizer import from_bytes

        found = from_bytes(sample, cp_isolation=_WIDE if wide else _NARROW, threshold=1.0).best()
        if wide and found is None:
            raise InputError(f"{self.name} holds zero bytes, so it is neither text, Parquet nor a workbook.")
        encoding = found.encoding if found else _NARROW[0]
        note = f"{self.name} is not all UTF-8, so it was read as {encoding}. If wrong, save it as UTF-8."
        return replace(self, encoding=encoding, notes=() if wide else (note,))

    def blocks(self, skip: int = 0, size: int | None = None) -> Iterator[tuple[int, str]]:
        """Each with the number of its first line. Every line ends in a bare newline."""
        errors = "strict" if self.encoding == "utf-8-sig" else "backslashreplace"
        with io.TextIOWrapper(self.opener(), self.encoding, errors) as file:
            line = 1 + sum(bool(file.readline()) for _ in range(skip))
            while block := file.read(size or BLOCK):
                block = (block + file.readline(self.longest_line + 1)).removesuffix("\n")
                last = line + block.count("\n")
                if len(block) - block.rfind("\n") - 1 > self.longest_line:
                    raise InputError(
                        f"Line {last} of {self.name} is too long: the limit is {self.longest_line:,} "
                        "characters. A log needs a line for each interaction; check its line endings."
                    )
                yield line, block + "\n"
                line = last + 1

    def head(self) -> tuple[int, str]:
        """The first block that is not blank."""
        for line, block in self.blocks(size=_HEAD):
            if not block.isspace():
                return line, block
        raise empty_log(self.name)
