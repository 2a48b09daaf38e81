"""Errors and notes that keep a log's values apart from their words, until the reader is known."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Self

GAP = "…"
_LONGEST_CELL = 60


@dataclass(frozen=True)
class Private:
    """Text from a log, or that may quote one. Formatted into a string, it is only a gap."""

    text: str = field(repr=False)
    # The one column that it tells of, if any.
    column: str | None = None

    def __str__(self) -> str:
        return GAP


def quoted(cell: str, column: str | None = None) -> Private:
    return Private(repr(cell[:_LONGEST_CELL]), column)


class Message(str):
    """As a string it has gaps for its private parts, so passing it on carelessly gives nothing away."""

    _parts: tuple[str | Private, ...]

    def __new__(cls, *parts: str | Private) -> Self:
        message = super().__new__(cls, "".join(map(str, parts)))
        message._parts = parts
        return message


def listed(texts: Iterable[str], column: str | None) -> Message:
    return Message(*[part for text in texts for part in (", ", Private(text, column))][1:])


def revealed(message: str | Private, may_show: Callable[[Private], bool] = lambda _: True) -> str:
    """By default in full, for the log's owner."""
    if isinstance(message, Private):
        return message.text if may_show(message) else GAP
    if isinstance(message, Message):
        return "".join(revealed(part, may_show) for part in message._parts)
    return message
