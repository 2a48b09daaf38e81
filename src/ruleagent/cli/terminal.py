"""The terminal: results on stdout, progress and errors on stderr, and users' text shown as text."""

import json
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import typer
from rich.console import Console
from rich.progress import Progress as Spinner
from rich.progress import SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

from ruleagent.core.errors import InputError, RuleAgentError
from ruleagent.core.progress import Listener, Progress

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def plain(value: object, style: str = "") -> Text:
    """Never read as markup, and never as an escape sequence."""
    return Text(_CONTROL.sub(lambda found: repr(found[0])[1:-1], str(value)), style)


def console(*, stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    # A pipe has no width: wrapping there would only break lines that scripts search.
    return Console(
        stderr=stderr, markup=False, emoji=False, highlight=False, width=None if stream.isatty() else 10_000
    )


def announce(text: str, quiet: bool) -> None:
    if not quiet:
        console(stderr=True).print(plain(text))


def print_json(value: object) -> None:
    typer.echo(json.dumps(value, indent=2, default=str))


@contextmanager
def errors_as_messages() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except KeyboardInterrupt as error:
        console(stderr=True).print(plain(_with_notes("Interrupted.", error)))
        raise typer.Exit(130) from None
    except (RuleAgentError, OSError, MemoryError) as error:
        message = _with_notes(str(error) or "out of memory", error)
        console(stderr=True).print(plain("Error: ", "bold red") + plain(message))
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from None


def _with_notes(message: str, error: BaseException) -> str:
    notes = getattr(error, "__notes__", [])
    return " ".join([f"{message.removesuffix('.')}.", *notes]) if notes else message


@contextmanager
def showing_progress(quiet: bool) -> Iterator[Listener]:
    """Notes on the input are warnings, so they show even when `quiet`."""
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

    if spinner.disable:
        yield show
    else:
        with spinner:
            yield show
