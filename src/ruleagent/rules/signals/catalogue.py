"""The one list of signals. The parser, the search, labels and error messages all draw on it."""

from collections.abc import Callable, Collection

from ruleagent.auditing.detection import KINDS
from ruleagent.core.errors import InputError, no_such_column
from ruleagent.logs.values import format_number
from ruleagent.rules.signals.accounts import ACCOUNT_SIGNALS, KIND_OF
from ruleagent.rules.signals.behaviour import BEHAVIOUR_SIGNALS
from ruleagent.rules.signals.columns import COLUMN_SIGNALS
from ruleagent.rules.signals.losses import LOSS_SIGNALS
from ruleagent.rules.signals.terms import (
    IDENTIFIER,
    Argument,
    Arithmetic,
    Column,
    Definition,
    Percentile,
    Signal,
    Term,
    operands,
)

AGE, FIT = Signal("age_days"), Signal("fit")
_FIT_SIGNAL = Definition(
    FIT.name,
    "the rank, from 0 to 1 among its user's pairs, of the pair's score under an ALS trained without it",
    "fit",
)
CATALOGUE = {
    signal.name: signal
    for signal in (*LOSS_SIGNALS, _FIT_SIGNAL, *BEHAVIOUR_SIGNALS, *COLUMN_SIGNALS, *ACCOUNT_SIGNALS)
}
KEYWORDS = frozenset({"and", "or", "not", "in", "is", "null", "true", "false", "any", "none"})
# Written without brackets, these names mean the signal. A column of the same name goes in double quotes.
BARE_NAMES = frozenset(
    name
    for name, signal in CATALOGUE.items()
    if len(signal.parameters) == signal.optional_parameters and name not in ("count", *KIND_OF)
)


def write_term(term: Term | Argument) -> str:
    """As the parser reads it."""
    match term:
        case Column(name):
            plain = IDENTIFIER.fullmatch(name) and name not in BARE_NAMES and name.casefold() not in KEYWORDS
            return name if plain else '"' + name.replace('"', '""') + '"'
        case Signal(name, ()) if name in BARE_NAMES:
            return name
        case Signal(name, arguments):
            return f"{name}({', '.join(map(write_term, arguments))})"
        case Arithmetic():
            return _spelled(term, write_term)
        case Percentile():
            return str(term)
    return format_number(term)


def _spelled(term: Arithmetic, spell: Callable[[Term], str]) -> str:
    """With the brackets that keep its order of operations, on which the last digits depend."""

    def side(part: Term | float, is_right: bool) -> str:
        if not isinstance(part, Arithmetic):
            return spell(part) if isinstance(part, Column | Signal) else format_number(part)
        binds, outer = part.sign in "*/", term.sign in "*/"
        text = _spelled(part, spell)
        return f"({text})" if binds < outer or (binds == outer and is_right) else text

    return f"{side(term.left, False)} {term.sign} {side(term.right, True)}"


def usage(signal: Definition) -> str:
    return (
        signal.name
        if signal.name in BARE_NAMES and not signal.parameters
        else (f"{signal.name}({', '.join(signal.parameters)})")
    )


def meaning(term: Term) -> str:
    if isinstance(term, Column):
        return term.name
    if isinstance(term, Arithmetic):
        return _spelled(term, meaning)
    given = (each.name if isinstance(each, Column) else write_term(each) for each in term.arguments)
    return CATALOGUE[term.name].meaning.format(next(given, None))


def needs_losses(term: Term) -> bool:
    return any(isinstance(each, Signal) and CATALOGUE[each.name].needs == "losses" for each in operands(term))


def needs_model(term: Term) -> bool:
    return FIT in operands(term) or needs_losses(term)


def needs_accounts(term: Term) -> bool:
    return any(isinstance(each, Signal) and each.name in KIND_OF for each in operands(term))


def is_stored(term: Term) -> bool:
    """Whether no query can compute it, so that one must join a table of it."""
    return needs_model(term) or needs_accounts(term)


def needs_time(signal: Signal) -> bool:
    kind = KIND_OF.get(signal.name)
    return KINDS[kind].needs_times if kind else CATALOGUE[signal.name].needs == "time"


def absent_column(name: str, columns: Collection[str], signals: Collection[str] = ()) -> InputError:
    if name in BARE_NAMES:
        return InputError(
            f"The log has no column {name!r}. For the signal, write it without quotes, in a rule with "
            "'format_version: 3'. A target and --keep cannot use it."
        )
    for column in columns:
        if any(column.startswith(name + sign) for sign in "+-*/"):
            return InputError(
                f"The log has no column {name!r}. A name with a sign goes in double quotes, "
                f"as in {write_term(Column(column))}."
            )
    return no_such_column(name, [*columns, *sorted(signals)])


def no_time_for(name: str) -> InputError:
    return InputError(f"{name} needs a time column, and the log has none. Pass --time-col.")
