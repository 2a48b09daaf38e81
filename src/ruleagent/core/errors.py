"""The errors that RuleAgent raises on purpose."""

import re
import shlex
from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec
from typing import Any

from pydantic import ValidationError

from ruleagent.core.messages import Message, Private, revealed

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
