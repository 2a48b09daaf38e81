"""What a running job tells its caller."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Progress:
    """One report from a running job: what it is `doing`, a `result` on the way, or a `note` on the input."""

    kind: Literal["doing", "result", "note"]
    text: str


Listener = Callable[[Progress], None]


def ignore_progress(_: Progress) -> None:
    """The listener of a caller who gave none."""


@dataclass(frozen=True, eq=False)
class Reporter:
    """A listener that passes each note on only once, and keeps the notes for the summary."""

    listener: Listener
    notes: list[str] = field(default_factory=list)

    def __call__(self, progress: Progress) -> None:
        if progress.kind == "note":
            if progress.text in self.notes:
                return
            self.notes.append(progress.text)
        self.listener(progress)

    def note(self, *texts: str) -> None:
        for text in texts:
            self(Progress("note", text))
