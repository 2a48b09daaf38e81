"""How a condition names a value of a pair."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ruleagent.core.arrays import Floats
from ruleagent.logs.values import format_number


@dataclass(frozen=True)
class Percentile:
    rank: float

    def __str__(self) -> str:
        return f"p{format_number(self.rank)}"

    def of(self, values: Floats) -> float:
        """By nearest rank: the least value that `rank` percent of the present values do not exceed."""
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


Argument = float | Percentile | Column


@dataclass(frozen=True)
class Signal:
    """An entry of the catalogue, with its arguments."""

    name: str
    arguments: tuple[Argument, ...] = ()


Sign = Literal["+", "-", "*", "/"]


@dataclass(frozen=True)
class Arithmetic:
    """Missing where either side is, and where it divides by zero."""

    sign: Sign
    left: "Term | float"
    right: "Term | float"


Term = Column | Signal | Arithmetic

IDENTIFIER = re.compile(r"[^\W\d]\w*")


def operands(term: Term | float) -> Iterator[Column | Signal]:
    """The columns and signals that arithmetic is done on. Any other term is its own."""
    if isinstance(term, Arithmetic):
        yield from operands(term.left)
        yield from operands(term.right)
    elif isinstance(term, Column | Signal):
        yield term


def columns_of(term: Term) -> list[Column]:
    parts = (each.arguments if isinstance(each, Signal) else (each,) for each in operands(term))
    return [column for part in parts for column in part if isinstance(column, Column)]


def column_of(term: Term) -> Column | None:
    """The first. Only arithmetic can have more."""
    return next(iter(columns_of(term)), None)


# MERGED What the catalogue knows about a signal.

Needs = Literal["losses", "fit", "log", "time", "column", "accounts"]
# A "level" is a loss, given as a number or a percentile. A "window" is a count of snapshots.
Parameter = Literal["column", "level", "window", "days"]


@dataclass(frozen=True)
class Definition:
    name: str
    # One line. "{}" stands for the column or the days, where the signal takes them.
    meaning: str
    needs: Needs
    # A function of arrays, for the search. Behaviour needs none.
    formula: Callable[..., Floats] | None = None
    parameters: tuple[Parameter, ...] = ()
    optional_parameters: int = 0
    # The arguments with which the search offers it. Column signals are offered column by column.
    searched_with: tuple[tuple[Argument, ...], ...] = ((),)
    # One expression over the pairs, in the words of `rules/signals/query.py`, unless it takes a model.
    sql: str | None = None
