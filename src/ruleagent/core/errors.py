"""The errors that RuleAgent raises on purpose."""

import re
import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from difflib import get_close_matches
from importlib.util import find_spec
from typing import Any, Self

from pydantic import ValidationError

# MERGED Errors and notes that keep a log's values apart from their words, until the reader is known.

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


_MOST_LISTED = 12


class RuleAgentError(Exception):
    """Base of every error that RuleAgent raises on purpose."""

    def __init__(self, *parts: str | Private) -> None:
        self._message = Message(*parts)
        super().__init__(revealed(self._message))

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
    """A sentence that offers the nearest known name, or else lists them."""
    names = list(known)
    by_folded = {candidate.casefold(): candidate for candidate in reversed(names)}
    if close := get_close_matches(name.casefold(), by_folded, n=1):
        return f"Did you mean {by_folded[close[0]]!r}?"
    more = ", ..." if len(names) > _MOST_LISTED else "."
    return f"Choose from: {', '.join(names[:_MOST_LISTED])}{more}"


def no_such_column(name: str, known: Iterable[str]) -> InputError:
    return InputError(f"The log has no column {name!r}. {suggest(name, known)}")


def empty_log(name: object) -> InputError:
    return InputError(f"{name} is empty. A log needs a row for each interaction, with a user and an item.")


def missing_extra(package: str, needed_for: str, extra: str | None = None) -> str | None:
    install = f'"{extra}"' if extra else package
    return None if find_spec(package) else f"{needed_for} needs {package}. Run: pip install {install}"


def first_problem(error: ValidationError) -> str:
    """Where and why validation first failed, without pydantic's framing."""
    problem = error.errors()[0]
    place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"])
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "extra_forbidden":
        message = "this key is not known; remove it or correct its spelling"
    return f"{place.lstrip('.')}: {message}" if place else message


def shell_quoted(text: str) -> str:
    """Safe to paste into a shell, in double quotes where that reads better."""
    # A shell looks up its history at any ! but that of !=.
    return shlex.quote(text) if re.search(r'["$`\\]|!(?!=)', text) else f'"{text}"'


# MERGED Text from a log or a model, made fit to stand in a line of ours.


def one_line(text: str, longest: int) -> str:
    """Printable, on one line and bounded."""
    line = " ".join("".join(char if char.isprintable() else " " for char in text[: 8 * longest]).split())
    return line if len(line) <= longest else line[: longest - 3] + "..."
