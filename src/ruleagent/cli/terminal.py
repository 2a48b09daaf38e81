"""The terminal: results on stdout, progress and errors on stderr, and users' text shown as text."""

import json
import re
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import typer
from rich.console import Console
from rich.progress import Progress as Spinner
from rich.progress import SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

from ruleagent.core.errors import InputError, RuleAgentError
from ruleagent.core.progress import Listener, Progress

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def plain(value: object, style: str = "") -> Text:
    """`value` as Rich text that shows literally: markup is not parsed, and control codes are escaped."""
    return Text(_CONTROL.sub(lambda found: repr(found[0])[1:-1], str(value)), style)


def console(*, stderr: bool = False) -> Console:
    """A Rich console that prints text as it is, with no markup or highlighting."""
    stream = sys.stderr if stderr else sys.stdout
    # A pipe has no width: wrapping there would only break lines that scripts search.
    return Console(
        stderr=stderr, markup=False, emoji=False, highlight=False, width=None if stream.isatty() else 10_000
    )


def print_line(text: str = "", style: str = "", *, stderr: bool = False) -> None:
    """Prints `text` literally in a Rich style, by default to stdout."""
    console(stderr=stderr).print(plain(text, style))


def announce(text: str, quiet: bool) -> None:
    """Prints a status line to stderr, unless `quiet`."""
    if not quiet:
        print_line(text, stderr=True)


def print_json(value: object) -> None:
    typer.echo(json.dumps(value, indent=2, default=str))


@contextmanager
def warnings_as_notes() -> Iterator[None]:
    """Prints the Python warnings that the block raised as notes on stderr, once it ends."""
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        yield
    for warning in caught:
        print_line(f"Note: {warning.message}", "yellow", stderr=True)


@contextmanager
def errors_as_messages() -> Iterator[None]:
    """Turns Ctrl-C or an expected error into one line on stderr and an exit status, with no traceback."""
    try:
        yield
    except BrokenPipeError:
        raise
    except KeyboardInterrupt as error:
        print_line(_with_notes("Interrupted.", error), stderr=True)
        raise typer.Exit(130) from None
    except (RuleAgentError, OSError, MemoryError) as error:
        message = _with_notes(str(error) or "out of memory", error)
        console(stderr=True).print(plain("Error: ", "bold red") + plain(message))
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from None


def _with_notes(message: str, error: BaseException) -> str:
    """`message`, followed by any notes that `add_note` attached to `error`."""
    notes = getattr(error, "__notes__", [])
    return " ".join([f"{message.removesuffix('.')}.", *notes]) if notes else message


@contextmanager
def showing_progress(quiet: bool) -> Iterator[Listener]:
    """Yields a listener that shows progress on stderr. With `quiet`, it shows only notes on the input."""
    screen = console(stderr=True)
    columns = (SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    spinner = Spinner(*columns, console=screen, transient=True, disable=quiet or not screen.is_terminal)
    task, started = spinner.add_task("Starting"), time.monotonic()

    def show(progress: Progress) -> None:
        if progress.kind == "note":
            screen.print(plain(f"Note: {progress.text}", "yellow"))
        elif progress.kind == "doing":
            spinner.update(task, description=progress.text)
        elif not quiet:
            screen.print(plain(f"[{time.monotonic() - started:3.0f}s] ", "dim") + plain(progress.text))

    with nullcontext() if spinner.disable else spinner:
        yield show
