"""The errors that RuleAgent raises on purpose, and helpers that word messages.

An error or a note keeps a log's values apart from its own words, until it is known who will read it.
"""

import re
import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from difflib import get_close_matches
from importlib.util import find_spec
from typing import Any, Self

from pydantic import ValidationError

# What stands in a message for a value that its reader may not see.
REDACTED = "…"
# These keep a message to a line or two.
_MAX_CELL_LENGTH, _MAX_LISTED_NAMES = 60, 12


@dataclass(frozen=True)
class Private:
    """A part of a message that comes from a log, or may quote one. `str()` of it is only an ellipsis."""

    text: str = field(repr=False)
    # The column that the text comes from, if it is a single one.
    column: str | None = None

    def __str__(self) -> str:
        return REDACTED


def private_cell(cell: str, column: str | None = None) -> Private:
    """A cell of the log, shortened and in quotes, as a private part of a message."""
    return Private(repr(cell[:_MAX_CELL_LENGTH]), column)


class Message(str):
    """A string in which each `Private` part is redacted. It keeps those parts, so they can be revealed."""

    _parts: tuple[str | Private, ...]

    def __new__(cls, *parts: str | Private) -> Self:
        message = super().__new__(cls, "".join(map(str, parts)))
        message._parts = parts
        return message


def private_list(texts: Iterable[str], column: str | None) -> Message:
    """A message that lists values of a column with commas, each of them private."""
    return Message(*[part for text in texts for part in (", ", Private(text, column))][1:])


def unredacted(message: str | Private, may_show: Callable[[Private], bool] = lambda _: True) -> str:
    """A message's text, with the private parts that `may_show` allows put back: by default, all of them."""
    if isinstance(message, Private):
        return message.text if may_show(message) else REDACTED
    if isinstance(message, Message):
        return "".join(unredacted(part, may_show) for part in message._parts)
    return message


class RuleAgentError(Exception):
    """Base of every error that RuleAgent raises on purpose."""

    def __init__(self, *parts: str | Private) -> None:
        self._message = Message(*parts)
        super().__init__(unredacted(self._message))

    @property
    def message(self) -> str:
        """Its text with gaps for the log's values, for a reader who may not see those."""
        return self._message


class InputError(RuleAgentError, ValueError):
    """A log, rule, folder or setting cannot be used. The message names the cause and the remedy."""


class DivergedError(RuleAgentError):
    """Training produced numbers that are not finite."""


class LlmError(RuleAgentError):
    """The language model's endpoint failed during the search. `run` holds the work up to then."""

    def __init__(self, message: str, run: Any = None) -> None:
        super().__init__(message)
        self.run = run


class DriftError(RuleAgentError):
    """A rule covers much more or less of the log than it did. `result` is what `apply` made."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class DriftWarning(UserWarning):
    """A rule covers much more or less of the log than it did."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name nearest to a mistyped one, or else lists the known names."""
    names = list(known)
    by_folded = {candidate.casefold(): candidate for candidate in reversed(names)}
    if close := get_close_matches(name.casefold(), by_folded, n=1):
        return f"Did you mean {by_folded[close[0]]!r}?"
    more = ", ..." if len(names) > _MAX_LISTED_NAMES else "."
    return f"Choose from: {', '.join(names[:_MAX_LISTED_NAMES])}{more}"


def no_such_column(name: str, known: Iterable[str]) -> InputError:
    """The error to raise for a column that the log lacks, with the nearest known name."""
    return InputError(f"The log has no column {name!r}. {suggest(name, known)}")


def empty_log(name: object) -> InputError:
    """The error to raise for a log with no rows."""
    return InputError(f"{name} is empty. A log needs a row for each interaction, with a user and an item.")


def install_hint(package: str, needed_for: str, extra: str | None = None) -> str | None:
    """A message that says how to install an optional package, or None if it is installed."""
    install = f'"{extra}"' if extra else package
    return None if find_spec(package) else f"{needed_for} needs {package}. Run: pip install {install}"


def first_problem(error: ValidationError) -> str:
    """The first problem of a pydantic validation error, as `place: reason`."""
    problem = error.errors()[0]
    place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"])
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "extra_forbidden":
        message = "this key is not known; remove it or correct its spelling"
    return f"{place.lstrip('.')}: {message}" if place else message


def shell_quoted(text: str) -> str:
    """`text` quoted so that it is safe to paste into a shell, in double quotes where those are enough."""
    # A shell looks up its history at any ! but that of !=.
    return shlex.quote(text) if re.search(r'["$`\\]|!(?!=)', text) else f'"{text}"'


def one_line(text: str, longest: int) -> str:
    """Text from a log or a language model as one printable line, cut to at most `longest` characters."""
    line = " ".join("".join(char if char.isprintable() else " " for char in text[: 8 * longest]).split())
    return line if len(line) <= longest else line[: longest - 3] + "..."
