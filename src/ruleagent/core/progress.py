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


@dataclass(frozen=True, eq=False)
class Reporter:
    """Tells the caller's listener, if there is one. Each note is told once, and kept for the summary."""

    listener: Listener | None = None
    notes: list[str] = field(default_factory=list)

    def tell(self, kind: Literal["doing", "result", "note"], text: str) -> None:
        if self.listener:
            self.listener(Progress(kind, text))

    def note(self, *texts: str) -> None:
        for text in texts:
            if text not in self.notes:
                self.notes.append(text)
                self.tell("note", text)
