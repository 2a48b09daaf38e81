"""How a condition names a value of a pair."""

import re
from dataclasses import dataclass

import numpy as np

from ruleagent.core.arrays import Floats
from ruleagent.data.values import format_number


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


Term = Column | Signal

IDENTIFIER = re.compile(r"[^\W\d]\w*")


def column_of(term: Term) -> Column | None:
    if isinstance(term, Column):
        return term
    return next((argument for argument in term.arguments if isinstance(argument, Column)), None)
