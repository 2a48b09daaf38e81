"""The one list of signals. The parser, the search and error messages all draw on it."""

import re
from collections.abc import Collection

from ruleagent.core.errors import InputError, no_such_column
from ruleagent.logs.events import Events
from ruleagent.logs.values import Values, format_number
from ruleagent.rules.signals.accounts import ACCOUNT_SIGNALS, KIND_OF, KINDS
from ruleagent.rules.signals.behaviour import BEHAVIOUR_SIGNALS
from ruleagent.rules.signals.columns import COLUMN_SIGNALS
from ruleagent.rules.signals.losses import LOSS_SIGNALS
from ruleagent.rules.signals.rows import ACTION_BURST, BURST, ROW_SIGNALS, SIGNATURES
from ruleagent.rules.signals.terms import Argument, Arithmetic, Column, Definition, Signal, Term, operands

AGE, FIT = Signal("age_days"), Signal("fit")
_FIT_SIGNAL = Definition(
    FIT.name,
    "the rank, from 0 to 1 among its user's pairs, of the pair's score under an ALS trained without it",
    needs="fit",
)
CATALOGUE = {
    signal.name: signal
    for group in (
        LOSS_SIGNALS,
        [_FIT_SIGNAL],
        BEHAVIOUR_SIGNALS,
        COLUMN_SIGNALS,
        ACCOUNT_SIGNALS,
        ROW_SIGNALS,
    )
    for signal in group
}
IDENTIFIER = re.compile(r"[^\W\d]\w*")
KEYWORDS = frozenset({"and", "or", "not", "in", "is", "null", "true", "false", "any", "none"})
# Written without brackets, these names mean the signal. A column of the same name goes in double quotes.
BARE_NAMES = frozenset(
    name
    for name, signal in CATALOGUE.items()
    if len(signal.parameters) == signal.optional_parameters and name not in ("count", *KIND_OF, *SIGNATURES)
)


def write_term(term: Term | Argument) -> str:
    """A term, or a signal's argument, as text that the parser reads back."""
    match term:
        case Column(name):
            plain = IDENTIFIER.fullmatch(name) and name not in BARE_NAMES and name.casefold() not in KEYWORDS
            return name if plain else '"' + name.replace('"', '""') + '"'
        case Signal(name, ()) if name in BARE_NAMES:
            return name
        case Signal(name, arguments):
            return f"{name}({', '.join(map(write_term, arguments))})"
        case Arithmetic():
            return _write_arithmetic(term)
    return format_number(term) if isinstance(term, float | int) else str(term)


def _write_arithmetic(term: Arithmetic) -> str:
    """Arithmetic as text, with the brackets that keep its order of operations and so its last digits."""

    def write_side(side: Term | float, is_right: bool) -> str:
        if not isinstance(side, Arithmetic):
            return write_term(side) if isinstance(side, Column | Signal) else format_number(side)
        binds, outer = side.sign in "*/", term.sign in "*/"
        text = write_term(side)
        return f"({text})" if binds < outer or (binds == outer and is_right) else text

    return f"{write_side(term.left, False)} {term.sign} {write_side(term.right, True)}"


def usage(signal: Definition) -> str:
    """How a signal is written, with the names of its parameters: `loss_swings(level, level)`."""
    if signal.name in SIGNATURES:
        return SIGNATURES[signal.name].usage
    is_bare = signal.name in BARE_NAMES and not signal.parameters
    return signal.name if is_bare else f"{signal.name}({', '.join(signal.parameters)})"


def needs_losses(term: Term) -> bool:
    """Whether a term reads a signal of the pair's training loss."""
    return any(isinstance(part, Signal) and CATALOGUE[part.name].needs == "losses" for part in operands(term))


def needs_model(term: Term) -> bool:
    """Whether a term reads a signal that takes a trained model: a loss, or `fit`."""
    return FIT in operands(term) or needs_losses(term)


def needs_accounts(term: Term) -> bool:
    """Whether a term reads the suspicion score of a detector of fake accounts."""
    return any(isinstance(part, Signal) and part.name in KIND_OF for part in operands(term))


def is_stored(term: Term) -> bool:
    """Whether SQL cannot compute a term, so that a query must join a stored table of its values."""
    return needs_model(term) or needs_accounts(term)


def needs_time(signal: Signal) -> bool:
    if kind := KIND_OF.get(signal.name):
        return KINDS[kind].needs_times
    return CATALOGUE[signal.name].needs == "time" or signal.name in (BURST, ACTION_BURST)


def is_row_signal(term: Term) -> bool:
    """Whether a term is a test of one row beside the others, such as `is_duplicate()`."""
    return isinstance(term, Signal) and term.name in SIGNATURES


def column_values(events: Events, column: Column) -> Values:
    """A column's value in each row of a log. Raises if the log lacks it."""
    if (values := events.column(column.name)) is None:
        raise missing_column_error(column.name, events.columns, BARE_NAMES)
    return values


def missing_column_error(name: str, columns: Collection[str], signals: Collection[str] = ()) -> InputError:
    """The error for a column that a rule names and the log lacks, with a hint at what may have been meant."""
    if name in BARE_NAMES:
        return InputError(
            f"The log has no column {name!r}. For the signal, write it without quotes, in a rule with "
            "'format_version: 3'. It describes a whole pair, so it cannot stand inside count(), any() or "
            "none(), nor in a target, --keep or a drop rule."
        )
    for column in columns:
        if any(column.startswith(name + sign) for sign in "+-*/"):
            return InputError(
                f"The log has no column {name!r}. A name with a sign goes in double quotes, "
                f"as in {write_term(Column(column))}."
            )
    return no_such_column(name, [*columns, *sorted(signals)])


def missing_time_error(name: str) -> InputError:
    """The error for a signal or an option that needs a time column, on a log that has none."""
    return InputError(f"{name} needs a time column, and the log has none. Pass --time-col.")
