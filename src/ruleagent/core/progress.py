"""What a running job tells its caller."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Progress:
    """One report from a running job: what it is `doing`, a `result` on the way, or a `note` on the input."""

    kind: Literal["doing", "result", "note"]
    text: str


Listener = Callable[[Progress], None]


def ignore_progress(_: Progress) -> None:
    """The listener of a caller who gave none."""
