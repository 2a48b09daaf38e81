"""What a running job tells its caller."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from ruleagent.core.errors import unredacted


@dataclass(frozen=True)
class Progress:
    """One report from a running job: what it is `doing`, a `result` on the way, or a `note` on the input."""

    kind: Literal["doing", "result", "note"]
    text: str


Listener = Callable[[Progress], None]


@dataclass(frozen=True, eq=False)
class Reporter:
    """Sends progress to the caller's listener, if any. Each note is sent once, and kept for the summary."""

    listener: Listener | None = None
    # Maps each note's full text to its redacted form.
    messages: dict[str, str] = field(default_factory=dict)

    @property
    def notes(self) -> list[str]:
        """The full text of each note so far, in order."""
        return list(self.messages)

    def tell(self, kind: Literal["doing", "result", "note"], text: str) -> None:
        if self.listener:
            self.listener(Progress(kind, text))

    def tell_share(self, doing: str, done: int, total: int) -> None:
        """Tells how far a long step has come."""
        self.tell("doing", f"{doing}: {done / total:.0%}" if done else doing)

    def note(self, *texts: str) -> None:
        """Records each warning or remark on the input, and sends it to the listener unless it is a repeat."""
        for message in texts:
            if (text := unredacted(message)) not in self.messages:
                self.messages[text] = message
                self.tell("note", text)
