"""Terms, by which a condition names a value of a user-item pair: columns, signals, and arithmetic on them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ruleagent.core.arrays import Floats
from ruleagent.logs.arithmetic import Arithmetic as Arithmetic
from ruleagent.logs.values import format_number


@dataclass(frozen=True)
class Percentile:
    """A threshold such as `p95`, whose value is taken from the log that a rule is applied to."""

    rank: float

    def __str__(self) -> str:
        return f"p{format_number(self.rank)}"

    def of(self, values: Floats) -> float:
        """The least value that `rank` percent of the present values do not exceed: the nearest rank."""
        present = values[~np.isnan(values)]
        if len(present) == 0:
            return float("nan")
        # Rounded first, or 7% of 100 values would be the 8th.
        place = max(int(np.ceil(round(self.rank * len(present) / 100, 6))), 1) - 1
        return float(np.partition(present, place)[place])


@dataclass(frozen=True)
class Column:
    """A column of the log. For a pair, the value at its last event."""

    name: str


class ConditionBase:
    """The base of every condition, so that a signal can take one, as `count(event = 'view')` does."""


Argument = float | Percentile | Column | ConditionBase


@dataclass(frozen=True)
class Signal:
    """A feature that is computed for each pair: the name of an entry of the catalogue, with its arguments."""

    name: str
    arguments: tuple[Argument, ...] = ()


Term = Column | Signal | Arithmetic
# A "level" is a loss, given as a number or a percentile. A "window" is a count of snapshots.
Parameter = Literal["column", "level", "window", "days", "condition"]


@dataclass(frozen=True)
class Definition:
    """A signal's entry in the catalogue: what it means, what it needs, and how it is computed."""

    name: str
    # One line. "{}" stands for the column or the days, where the signal takes them.
    meaning: str
    # A function of arrays, for the search. Behaviour signals have none, as they always run as SQL.
    formula: Callable[..., Floats] | None = None
    needs: Literal["losses", "fit", "log", "time", "column", "accounts", "rows"] = field(kw_only=True)
    parameters: tuple[Parameter, ...] = ()
    optional_parameters: int = 0
    # The arguments with which the search offers it. Column signals are offered column by column.
    searched_with: tuple[tuple[Argument, ...], ...] = ((),)
    # One expression over the pairs, in the names of `rules/signals/query.py`, unless it takes a model.
    sql: str | None = None


def operands(term: Term | float) -> list[Column | Signal]:
    """The columns and signals that a term does arithmetic on, or else the term itself."""
    if isinstance(term, Arithmetic):
        return operands(term.left) + operands(term.right)
    return [term] if isinstance(term, Column | Signal) else []


def columns_of(term: Term) -> list[Column]:
    """The columns that a term reads, directly or as the arguments of its signals."""
    parts = (operand.arguments if isinstance(operand, Signal) else (operand,) for operand in operands(term))
    return [column for part in parts for column in part if isinstance(column, Column)]


def numbers_of(signal: Signal) -> list[float]:
    """Those of a signal's arguments that are numbers."""
    return [argument for argument in signal.arguments if isinstance(argument, float | int)]


def column_of(term: Term) -> Column | None:
    """The first column that a term reads, if any. Only arithmetic can read more than one."""
    return next(iter(columns_of(term)), None)


def column_behind(term: Term) -> Column | None:
    """The column that a term is, or takes the `min` or `max` of. Only such a term has its column's type."""
    match term:
        case (Column() as column) | Signal("min" | "max", (Column() as column,)):
            return column
    return None
